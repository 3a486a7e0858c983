"""The same PyTorch modules on the ruda device and on PyTorch's own."""

import copy
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from benchmarks.method import Setting, Workload

_RESNET18_FLOPS = 3.63e9
_GPT2_TOKENS = 512


def _layer(inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)]


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(*_layer(inputs, outputs, 3, stride), nn.ReLU(True), *_layer(outputs, outputs, 3))
        self.shortcut = nn.Sequential(*_layer(inputs, outputs, 1, stride) if stride > 1 else [])

    def forward(self, x: torch.Tensor) -> Any:
        return self.body(x).add_(self.shortcut(x)).relu_()


def resnet18(width: int = 64) -> nn.Module:
    widths = [width << (block // 2) for block in range(8)]
    return nn.Sequential(
        *_layer(3, width, 7, 2),
        nn.ReLU(True),
        nn.MaxPool2d(3, 2, 1),
        *map(_Block, [width, *widths], widths),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(widths[-1], 1000),
    )


def _training(model: Any, x: torch.Tensor, labels: torch.Tensor, device: Any, layout: Any) -> Callable[[], Any]:
    model = copy.deepcopy(model).to(device, x.dtype, memory_format=layout)
    x, labels = x.to(device, memory_format=layout), labels.to(device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, 0.9)

    def step() -> Any:
        with torch.inference_mode(False):
            optimizer.zero_grad()
            logits = model(x)
            torch.autograd.backward(nn.functional.cross_entropy(logits, labels))
            optimizer.step()
        return logits.detach()

    return step


def _gpt2(setting: Setting) -> Workload:
    transformers = importlib.import_module("transformers")
    peer = transformers.GPT2LMHeadModel(transformers.GPT2Config()).eval().to(setting.device, setting.dtype)
    ours, tokens = copy.deepcopy(peer).to("ruda"), torch.randint(50257, (1, _GPT2_TOKENS), device=setting.device)
    our_tokens = tokens.to("ruda")
    return Workload(
        f"GPT-2 forward, {_GPT2_TOKENS} tokens",
        lambda: ours(our_tokens).logits,
        [lambda: peer(tokens).logits],
        2 * _GPT2_TOKENS * peer.num_parameters(),
    )


def workloads(setting: Setting) -> Iterator[Workload]:
    # Only now, so that the other groups also run beside a PyTorch that `ruda.torch` refuses.
    importlib.import_module("ruda.torch")
    problem = resnet18(), setting.normal(16, 3, 224, 224), torch.randint(1000, (16,))
    layouts = {"NCHW": torch.contiguous_format, "channels-last": torch.channels_last}
    for name, layout in layouts.items():
        yield Workload(
            f"ResNet-18 training step, batch 16, {name}",
            _training(*problem, "ruda", layout),
            [_training(*problem, setting.device, each) for each in layouts.values()],
            3 * 16 * _RESNET18_FLOPS,
        )
    yield _gpt2(setting)
