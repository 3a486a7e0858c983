"""Convolutions and their gradients, with the packing and the transforms of the weights inside the timing."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, cast

import torch

from benchmarks.method import Setting, Workload, upload
from ruda import dnn


class Layer(NamedTuple):
    inputs: int
    outputs: int
    size: tuple[int, ...]
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    batch: int = 8
    channels_last: bool = True
    transposed: bool = False

    def __str__(self) -> str:
        options = [f"{name}{value}" for name, value in zip("ksdg", self[3:7], strict=True) if value > 1 or name == "k"]
        layout = "" if self.channels_last else " NCHW"
        return f"{self.inputs}→{self.outputs} {'×'.join(map(str, self.size))} {' '.join(options)}{layout}"


def resnet50_layers() -> list[Layer]:
    layers, inputs, size = [Layer(3, 64, (224, 224), 7, 2)], 64, 56
    for width, stride in ((64, 1), (128, 2), (256, 2), (512, 2)):
        before, after = (size, size), (size // stride, size // stride)
        layers += [
            Layer(inputs, width, before),
            Layer(width, width, before, 3, stride),
            Layer(width, 4 * width, after),
            Layer(inputs, 4 * width, before, 1, stride),
            Layer(4 * width, width, after),
            Layer(width, width, after, 3),
        ]
        inputs, size = 4 * width, size // stride
    return list(dict.fromkeys(layers))


# Channels, size and stride of MobileNetV2's depthwise layers.
_DEPTHWISE = [
    (32, 112, 1),
    (96, 112, 2),
    (144, 56, 1),
    (144, 56, 2),
    (192, 28, 1),
    (192, 28, 2),
    (384, 14, 1),
    (576, 14, 1),
    (576, 14, 2),
    (960, 7, 1),
]
OTHER_LAYERS = [
    *(Layer(c, c, (size, size), 3, stride, groups=c) for c, size, stride in _DEPTHWISE),
    Layer(128, 128, (56, 56), 3, groups=32),
    Layer(512, 512, (14, 14), 3, groups=32),
    Layer(256, 256, (28, 28), 3, dilation=2),
    Layer(256, 256, (3000,), 3),
    Layer(32, 32, (32, 32, 32), 3, batch=2),
    Layer(64, 64, (56, 56), 3, channels_last=False),
    Layer(256, 1024, (14, 14), channels_last=False),
    Layer(256, 256, (28, 28), 3, 2, channels_last=False),
]
LAYERS = [*resnet50_layers(), *OTHER_LAYERS]
TRANSPOSED_LAYERS = [
    *(Layer(c, c // 2, (size, size), 4, 2, transposed=True) for c, size in ((1024, 4), (512, 8), (256, 16))),
    Layer(128, 3, (32, 32), 4, 2, transposed=True),
    *(Layer(c, c // 2, (size, size), 2, 2, transposed=True) for c, size in ((1024, 14), (256, 56), (128, 112))),
    *(Layer(c, c // 2, (size,) * 3, 2, 2, batch=2, transposed=True) for c, size in ((256, 8), (64, 32))),
]


def channels_last(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def convolution(setting: Setting, layer: Layer, which: str) -> Workload:
    rank, padding = len(layer.size), (layer.kernel - 1) // 2 * layer.dilation
    x = setting.normal(layer.batch * setting.scale, layer.inputs, *layer.size)
    channels = (layer.inputs, layer.outputs) if layer.transposed else (layer.outputs, layer.inputs)
    weight = setting.normal(channels[0], channels[1] // layer.groups, *[layer.kernel] * rank)
    options = {"stride": layer.stride, "padding": padding, "dilation": layer.dilation, "groups": layer.groups}
    name = f"conv{'_transpose' * layer.transposed}{rank}d"
    peer: Callable[..., torch.Tensor] = functools.partial(getattr(torch.nn.functional, name), **options)
    result, operands = peer(x, weight), [x, weight]
    if which != "forward":
        operands.append(setting.normal(*result.shape))
        name, wanted = f"{name}_{which}_backward", ["x", "weight"].index(which)
        geometry = [layer.stride] * rank, [padding] * rank, [layer.dilation] * rank, layer.transposed, [0] * rank

        def peer(x: torch.Tensor, weight: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
            needs = [wanted == place for place in range(3)]
            found = torch.ops.aten.convolution_backward(grad, x, weight, None, *geometry, layer.groups, needs)
            return cast(torch.Tensor, found[wanted])

    formats = [operands, list(map(channels_last, operands))]
    ours = functools.partial(getattr(dnn, name), *map(upload, formats[layer.channels_last]), **options)
    positions = len(x) * math.prod((x if layer.transposed else result).shape[2:])
    moved = x.nbytes + weight.nbytes + result.nbytes
    peers = [functools.partial(peer, *each) for each in formats]
    return Workload(str(layer), ours, peers, 2.0 * positions * weight.numel(), moved)


def workloads(layers: list[Layer], which: str = "forward") -> Callable[[Setting], Iterator[Workload]]:
    """`which` is "forward", or "x" or "weight" for that gradient."""
    return lambda setting: (convolution(setting, layer, which) for layer in layers)
