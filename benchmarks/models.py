"""Whole models. The peer gets the same folded batch norms, and does its additions and ReLUs in place."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch.nn import functional

from benchmarks import resnet50
from benchmarks.conv import channels_last
from benchmarks.method import Setting, Workload, our_dtype, upload
from resnet import Conv, Layers, ResNet

Model = Callable[[torch.Tensor], torch.Tensor]


def eager(layers: Layers, setting: Setting, arrange: Model) -> Model:
    def move(array: object) -> torch.Tensor:
        return torch.as_tensor(array).to(setting.device, setting.dtype)

    def prepare(conv: Conv) -> Model:
        weight, bias = arrange(move(conv.weight)), move(conv.bias)
        return lambda x: functional.conv2d(x, weight, bias, conv.stride, conv.padding)

    stem, (weight, bias) = prepare(layers.stem), map(move, layers.classifier)
    blocks = [
        (list(map(prepare, b.layers)), None if b.shortcut is None else prepare(b.shortcut)) for b in layers.blocks
    ]

    def model(x: torch.Tensor) -> torch.Tensor:
        x = functional.max_pool2d(stem(x).relu_(), 3, 2, 1)
        for (*first, last), shortcut in blocks:
            y = x
            for conv in first:
                y = conv(y).relu_()
            x = last(y).add_(x if shortcut is None else shortcut(x)).relu_()
        return functional.linear(functional.adaptive_avg_pool2d(x, 1).flatten(1), weight, bias)

    return model


def workloads(setting: Setting) -> Iterator[Workload]:
    layers = resnet50.random_layers()
    ours = ResNet(layers, our_dtype(setting))
    formats: list[Model] = [channels_last, torch.Tensor.contiguous]
    peers = [(eager(layers, setting, arrange), arrange) for arrange in formats]
    for batch in (1, 8 * setting.scale):
        x = setting.normal(batch, 3, 224, 224)
        yield Workload(
            f"ResNet-50, batch {batch}, prepared",
            functools.partial(ours, upload(channels_last(x))),
            [functools.partial(peer, arrange(x)) for peer, arrange in peers],
            batch * resnet50.FLOPS,
        )
