"""`interpolate` and `grid_sample` at the sizes of well-known networks, forward and backward, in both memory formats."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from benchmarks.method import Setting, Workload, upload
from benchmarks.pooling import Call, both_passes, formats, peer_backward
from ruda import dnn
from ruda.kernels import Tensor


class Resize(NamedTuple):
    network: str
    mode: str
    shape: tuple[int, ...]
    size: tuple[int, ...]
    align_corners: bool = False
    antialias: bool = False


class Warp(NamedTuple):
    """The grid is the identity plus noise of about `shift` pixels."""

    network: str
    mode: str
    shape: tuple[int, ...]
    size: tuple[int, ...]
    shift: float = 1
    padding_mode: str = "zeros"


RESIZES = [
    Resize("FPN", "nearest", (8, 256, 25, 38), (50, 76)),
    Resize("U-Net", "bilinear", (8, 128, 32, 32), (64, 64)),
    Resize("DeepLab", "bilinear", (8, 21, 33, 33), (257, 257), align_corners=True),
    Resize("HRNet", "bilinear", (8, 144, 7, 7), (14, 14)),
    Resize("ViT positions", "bicubic", (1, 768, 14, 14), (37, 37)),
    Resize("photos", "bilinear", (8, 3, 480, 640), (224, 224), antialias=True),
    Resize("3-D U-Net", "trilinear", (2, 32, 16, 24, 24), (32, 48, 48)),
    Resize("wav2vec2", "linear", (8, 768, 499), (300,)),
]
WARPS = [
    Warp("photos", "bilinear", (8, 3, 224, 224), (224, 224)),
    Warp("PWC-Net", "bilinear", (8, 64, 48, 64), (48, 64), padding_mode="border"),
    Warp("Deformable DETR", "bilinear", (16, 32, 50, 67), (900, 4), shift=20),
    Warp("photos", "bicubic", (8, 3, 128, 128), (111, 111), padding_mode="reflection"),
    Warp("VoxelMorph", "bilinear", (2, 1, 48, 56, 48), (48, 56, 48)),
]


def _name(layer: Resize | Warp, what: str) -> str:
    return f"{layer.network} {what} {'×'.join(map(str, layer.shape[1:]))}→{'×'.join(map(str, layer.size))}"


def resize_passes(setting: Setting, layer: Resize) -> Iterator[Workload]:
    options: dict[str, Any] = {"mode": layer.mode, "antialias": layer.antialias}
    options |= {"align_corners": True} if layer.align_corners else {}

    def ours(x: Tensor, grad: Tensor) -> tuple[Call, Call]:
        forward = functools.partial(dnn.interpolate, x, layer.size, **options)
        return forward, functools.partial(dnn.interpolate_backward, x, grad, **options)

    x = setting.normal(layer.shape[0] * setting.scale, *layer.shape[1:])
    peer = functools.partial(functional.interpolate, size=layer.size, **options)
    return both_passes(_name(layer, "antialiased " * layer.antialias + layer.mode), x, peer, ours)


def _image_gradient(*operands: Tensor, **options: Any) -> Any:
    return dnn.grid_sample_backward(*operands, **options).x


def warp_passes(setting: Setting, layer: Warp) -> Iterator[Workload]:
    """A backward row computes both gradients."""
    batch, (channels, *lengths) = layer.shape[0] * setting.scale, layer.shape[1:]
    x, grad = setting.normal(batch, channels, *lengths), setting.normal(batch, channels, *layer.size)
    places = torch.meshgrid([torch.linspace(-1, 1, n, device=x.device) for n in layer.size], indexing="ij")
    noise = setting.normal(batch, *layer.size, len(lengths)) * (2 * layer.shift / max(lengths))
    grid = (torch.stack(places[::-1], -1) + noise).to(x.dtype)
    options: dict[str, Any] = {"mode": layer.mode, "padding_mode": layer.padding_mode, "align_corners": False}
    peer, each = functools.partial(functional.grid_sample, **options), formats(x, grad)
    forwards = [functools.partial(peer, images[0], grid) for _, images in each]
    backwards = [peer_backward(peer, images[1], images[0], grid) for _, images in each]
    name, nbytes = _name(layer, f"{layer.mode} grid"), x.nbytes + grad.nbytes + grid.nbytes
    for suffix, images in each[channels == 1 :]:
        operands = upload(images[0]), upload(grid), upload(images[1])
        forward = functools.partial(dnn.grid_sample, *operands[:2], **options)
        yield Workload(f"{name}{suffix}", forward, forwards, 0, nbytes)
        backward = functools.partial(_image_gradient, *operands, **options)
        yield Workload(f"{name}{suffix} backward", backward, backwards, 0, nbytes + x.nbytes + grid.nbytes)


def workloads(setting: Setting) -> Iterator[Workload]:
    resizes = (resize_passes(setting, layer) for layer in RESIZES)
    return itertools.chain.from_iterable(itertools.chain(resizes, (warp_passes(setting, layer) for layer in WARPS)))
