"""Pooling at the sizes of well-known networks, forward and backward, in both memory formats."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from benchmarks.method import Setting, Workload, upload
from ruda import dnn
from ruda.kernels import Tensor

Call = Callable[..., Any]


class Layer(NamedTuple):
    """`window` is the size of the kernel, or of the result if the pooling is adaptive."""

    network: str
    kind: str
    shape: tuple[int, ...]
    window: int
    options: tuple[tuple[str, int], ...] = ()


_HALVING = ("stride", 2), ("padding", 1)
_ALSO_TRAINED = "ResNet", "VGG"
LAYERS = [
    Layer("ResNet", "max", (8, 64, 112, 112), 3, _HALVING),
    Layer("VGG", "max", (8, 512, 28, 28), 2),
    Layer("SqueezeNet", "max", (8, 96, 55, 55), 3, (("stride", 2), ("ceil_mode", True))),
    Layer("YOLO", "max", (8, 256, 20, 20), 5, (("stride", 1), ("padding", 2))),
    Layer("3-D U-Net", "max", (2, 32, 32, 48, 48), 2),
    Layer("ResNet-D", "avg", (8, 256, 56, 56), 2),
    Layer("Inception", "avg", (8, 768, 17, 17), 3, (("stride", 1), ("padding", 1), ("count_include_pad", False))),
    Layer("SEW", "avg", (8, 512, 999), 2),
    Layer("ResNet", "adaptive_avg", (8, 2048, 7, 7), 1),
    Layer("PSPNet", "adaptive_avg", (2, 512, 65, 65), 6),
    Layer("SPP-net", "adaptive_max", (8, 256, 13, 13), 4),
]


def formats(*images: torch.Tensor) -> list[tuple[str, Sequence[torch.Tensor]]]:
    """The images in each memory format, with its name."""
    return [("", [x.movedim(1, -1).contiguous().movedim(-1, 1) for x in images]), (" NCHW", images)]


def peer_backward(forward: Call, grad: torch.Tensor, *operands: torch.Tensor) -> Call:
    """The nodes that autograd would run, without its engine. The forward pass is outside the timing."""
    nodes = [forward(*[operand.detach().requires_grad_() for operand in operands]).grad_fn]
    while (earlier := nodes[-1].next_functions[0][0]).next_functions:
        nodes.append(earlier)

    def run() -> torch.Tensor:
        passed = grad
        for node in nodes:
            grads = node(passed)
            passed = grads[0] if isinstance(grads, tuple) else grads
        return passed

    return run


def both_passes(
    name: str, x: torch.Tensor, peer: Call, ours: Callable[[Tensor, Tensor], tuple[Call, Call]]
) -> Iterator[Workload]:
    """`ours(x, grad)` gives the calls of the two passes. The peer takes whichever format it is faster in."""
    grad = torch.randn_like(peer(x))
    each, nbytes = formats(x, grad), (x.numel() + grad.numel()) * x.element_size()
    forwards = [functools.partial(peer, images[0]) for _, images in each]
    backwards = [peer_backward(peer, images[1], images[0]) for _, images in each]
    for suffix, images in each:
        forward, backward = ours(*map(upload, images))
        yield Workload(f"{name}{suffix}", forward, forwards, 0, nbytes)
        yield Workload(f"{name}{suffix} backward", backward, backwards, 0, nbytes)


def _with_indices(operator: str, x: Tensor, **options: int) -> Any:
    return getattr(dnn, f"{operator}_with_indices")(x, **options).output


def passes(setting: Setting, layer: Layer) -> Iterator[Workload]:
    (batch, *shape), options = layer.shape, dict(layer.options)
    operator = f"{layer.kind}_pool{len(shape) - 1}d"
    geometry = {} if layer.kind.startswith("adaptive") else {"kernel_size": layer.window, **options}

    def ours(x: Tensor, grad: Tensor) -> tuple[Call, Call]:
        forward = functools.partial(getattr(dnn, operator), x, layer.window, **options)
        if layer.kind.endswith("avg"):
            return forward, functools.partial(getattr(dnn, f"{operator}_backward"), x, grad, **geometry)
        indices = getattr(dnn, f"{operator}_with_indices")(x, layer.window, **options).indices
        return forward, functools.partial(
            getattr(dnn, f"{operator}_with_indices_backward"), x, grad, indices, **geometry
        )

    def peer(x: torch.Tensor) -> Any:
        return getattr(functional, operator)(x, layer.window, **options)

    name = f"{layer.network} {layer.kind.replace('_', ' ')} pool {'×'.join(map(str, shape))}"
    x = setting.normal(batch * setting.scale, *shape)
    yield from both_passes(name, x, peer, ours)
    if layer.kind == "max" and layer.network in _ALSO_TRAINED:
        peers = [functools.partial(peer, images[0]) for _, images in formats(x)]
        for suffix, images in formats(x):
            call = functools.partial(_with_indices, operator, upload(images[0]), **geometry)
            yield Workload(f"{name}{suffix} with indices", call, peers, 0, x.nbytes + 3 * peer(x).nbytes)


def workloads(setting: Setting) -> Iterator[Workload]:
    return (workload for layer in LAYERS for workload in passes(setting, layer))
