"""Deformable convolution, with a mask and a bias. A backward row computes all five gradients."""

import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch.nn import functional

from benchmarks.method import Setting, Workload, upload
from ruda import dnn
from ruda.kernels import Tensor

Peer = Callable[..., torch.Tensor]


class Layer(NamedTuple):
    """A 3×3 filter with a padding of 1."""

    inputs: int
    outputs: int
    size: tuple[int, int]
    offset_groups: int = 1
    batch: int = 2
    channels_last: bool = True

    def __str__(self) -> str:
        groups = f" {self.offset_groups} offset groups" * (self.offset_groups > 1)
        return f"{self.inputs}→{self.outputs} {self.size[0]}×{self.size[1]}{groups}{' NCHW' * (not self.channels_last)}"


LAYERS = [
    Layer(64, 64, (56, 56)),
    Layer(64, 64, (56, 56), channels_last=False),
    Layer(51, 70, (45, 61), batch=3),
    Layer(64, 64, (64, 64), offset_groups=8),
    Layer(256, 256, (25, 38)),
]


def by_grid_sample(
    x: torch.Tensor, offset: torch.Tensor, weight: torch.Tensor, mask: torch.Tensor, bias: torch.Tensor
) -> torch.Tensor:
    batch, channels, height, width = x.shape
    planes = batch * mask.shape[1] // 9
    rows, columns, taps = (torch.arange(n, device=x.device) for n in (height, width, 9))
    dy, dx = offset.reshape(planes, 9, 2, height, width).unbind(2)
    down = (dy + (rows[:, None] + taps[:, None, None] // 3 - 0.5)) * (2 / height) - 1
    across = (dx + (columns + taps[:, None, None] % 3 - 0.5)) * (2 / width) - 1
    grid = torch.stack((across, down), -1).view(planes, 9, height * width, 2)
    samples = functional.grid_sample(x.reshape(planes, -1, height, width).to(grid.dtype), grid, align_corners=False)
    samples = (samples * mask.reshape(planes, 1, 9, -1)).to(x.dtype).view(batch, channels * 9, -1)
    return torch.baddbmm(bias[:, None], weight.flatten(1).expand(batch, -1, -1), samples).view(batch, -1, height, width)


def _peer(setting: Setting) -> Peer:
    """torchvision raises a `RuntimeError` beside a PyTorch that it was not built for, and has no bfloat16."""
    try:
        operator = importlib.import_module("torchvision.ops").deform_conv2d
    except (ImportError, RuntimeError):
        return by_grid_sample
    if setting.dtype == torch.bfloat16:
        return by_grid_sample
    return lambda x, offset, weight, mask, bias: operator(x, offset, weight, bias, padding=1, mask=mask)


def _peer_backward(peer: Peer, operands: Sequence[torch.Tensor], grad: torch.Tensor) -> Peer:
    """The forward pass is outside the timing, so the peer keeps whatever it saved."""
    leaves = [operand.detach().requires_grad_() for operand in operands]
    result = peer(*leaves)
    return lambda: torch.autograd.grad(result, leaves, grad, retain_graph=True)[0]


def _our_backward(*operands: Tensor) -> Tensor:
    x_grad = dnn.deform_conv2d_backward(*operands, padding=1).x
    assert x_grad is not None
    return x_grad


def _passes(setting: Setting, layer: Layer) -> Iterator[Workload]:
    batch, pairs, peer = layer.batch * setting.scale, 9 * layer.offset_groups, _peer(setting)
    x, offset, mask, grad = (
        setting.normal(batch, channels, *layer.size) for channels in (layer.inputs, 2 * pairs, pairs, layer.outputs)
    )
    weight, bias = setting.normal(layer.outputs, layer.inputs, 3, 3), setting.normal(layer.outputs)
    contiguous = [x, offset, weight, mask.sigmoid(), bias, grad]
    formats = [contiguous, [t.contiguous(memory_format=torch.channels_last) if t.ndim > 1 else t for t in contiguous]]
    ours = list(map(upload, formats[layer.channels_last]))
    flops = 2.0 * weight.numel() * grad[:, 0].numel()

    forward = functools.partial(dnn.deform_conv2d, *ours[:5], padding=1)
    yield Workload(f"{layer} forward", forward, [functools.partial(peer, *each[:5]) for each in formats], flops)
    peers = [_peer_backward(peer, each[:5], each[5]) for each in formats]
    yield Workload(f"{layer} backward", functools.partial(_our_backward, *ours), peers, 2 * flops)


def workloads(setting: Setting) -> Iterator[Workload]:
    return (workload for layer in LAYERS for workload in _passes(setting, layer))
