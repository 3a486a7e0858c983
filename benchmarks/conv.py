"""Forward convolutions, with the packing of the weights inside the timing."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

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
_DEPTHWISE = [(32, 112, 1), (96, 112, 2), (144, 56, 1), (144, 56, 2), (192, 28, 1), (192, 28, 2), (384, 14, 1),
              (576, 14, 1), (576, 14, 2), (960, 7, 1)]  # fmt: skip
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


def channels_last(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def forward(setting: Setting, layer: Layer) -> Workload:
    rank = len(layer.size)
    x = setting.normal(layer.batch * setting.scale, layer.inputs, *layer.size)
    weight = setting.normal(layer.outputs, layer.inputs // layer.groups, *[layer.kernel] * rank)
    options = {"stride": layer.stride, "padding": layer.kernel // 2 * layer.dilation, "dilation": layer.dilation,
               "groups": layer.groups}  # fmt: skip
    formats = [(x, weight), (channels_last(x), channels_last(weight))]
    peers = [functools.partial(getattr(torch.nn.functional, f"conv{rank}d"), *pair, **options) for pair in formats]
    ours = functools.partial(getattr(dnn, f"conv{rank}d"), *map(upload, formats[layer.channels_last]), **options)
    positions = len(x) * math.prod(-(-size // layer.stride) for size in layer.size)
    return Workload(str(layer), ours, peers, 2.0 * positions * weight.numel())


def resnet50(setting: Setting) -> Iterator[Workload]:
    return (forward(setting, layer) for layer in resnet50_layers())


def others(setting: Setting) -> Iterator[Workload]:
    return (forward(setting, layer) for layer in OTHER_LAYERS)
