"""Hugging Face's models, unmodified and with no `torch.compile`, on the ruda device and on PyTorch's own."""

import copy
import functools
import importlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from benchmarks.method import Setting, Workload


class Model(NamedTuple):
    """`kind` and `config` name classes of transformers. Each of `inputs` is the shape of one row's input."""

    name: str
    kind: str
    config: str
    options: dict[str, Any]
    inputs: tuple[tuple[int, ...], ...]


def _encoder(layers: int, heads: int) -> dict[str, Any]:
    return {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": layers, "num_attention_heads": heads}


_IMAGES = (1, 3, 224, 224), (8, 3, 224, 224)
MODELS = [
    Model("ResNet-50", "ResNetModel", "ResNetConfig", {}, _IMAGES),
    Model("MobileNetV2", "MobileNetV2Model", "MobileNetV2Config", {}, _IMAGES),
    Model("ConvNeXt-T", "ConvNextModel", "ConvNextConfig", {"layer_scale_init_value": 0.5}, _IMAGES),
    Model("ViT-S", "ViTModel", "ViTConfig", _encoder(12, 6), _IMAGES),
    Model("MiniLM", "BertModel", "BertConfig", _encoder(6, 12), ((1, 24), (16, 128))),
    Model("Whisper-tiny's encoder", "WhisperModel", "WhisperConfig", {}, ((1, 80, 3000),)),
]


def _example(shape: tuple[int, ...]) -> torch.Tensor:
    return torch.randint(1000, 30000, shape) if len(shape) == 2 else torch.randn(shape)


def build(model: Model) -> Any:
    """With random weights. Its batch norms get the statistics of an input, so that the outputs do not vanish."""
    transformers = importlib.import_module("transformers")
    module = getattr(transformers, model.kind)(getattr(transformers, model.config)(**model.options))
    module = module.encoder if model.kind == "WhisperModel" else module
    norms = [each for each in module.modules() if isinstance(each, nn.BatchNorm2d)]
    for each in norms:
        each.momentum = 1.0
    if norms:
        with torch.no_grad():
            module.train()(_example((2, *model.inputs[0][1:])))
    return module.eval()


def _output(module: Any, x: torch.Tensor) -> Any:
    return module(x).last_hidden_state


def workloads(setting: Setting) -> Iterator[Workload]:
    """The peer also gets channels-last images and weights, if that is faster. Ours are as the user made them."""
    importlib.import_module("ruda.torch")
    if setting.dtype != torch.float32:
        return
    for model in MODELS:
        module = build(model)
        ours, peers = copy.deepcopy(module).to("ruda"), [module.to(setting.device)]
        if len(model.inputs[0]) == 4:
            peers.append(copy.deepcopy(module).to(memory_format=torch.channels_last))
        for shape in model.inputs:
            x = _example(shape).to(setting.device)
            inputs = [x, *([x.contiguous(memory_format=torch.channels_last)] if x.ndim == 4 else [])]
            calls = [functools.partial(_output, *pair) for pair in zip(peers, inputs, strict=True)]
            size = "×".join(map(str, shape)) if x.ndim == 2 else f"batch {shape[0]}"
            yield Workload(f"{model.name}, {size}", functools.partial(_output, ours, x.to("ruda")), calls, 0)
