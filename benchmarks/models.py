"""Hugging Face's models, unmodified. Their weights are seeded, so timing them needs no download."""

import importlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from benchmarks.method import Setting

Shape = tuple[int, ...]
_EXPORTS = Path(__file__).resolve().parent.parent / "build" / "exports"


class Model(NamedTuple):
    """`kind` names a class of transformers, and `options` its configuration. Each of `inputs` is one row's shape."""

    name: str
    kind: str
    options: dict[str, Any]
    inputs: tuple[Shape, ...]


def encoder(layers: int, heads: int) -> dict[str, Any]:
    return {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": layers, "num_attention_heads": heads}


def images(*batches: int) -> tuple[Shape, ...]:
    return tuple((batch, 3, 224, 224) for batch in batches)


RESNET50 = Model("ResNet-50", "ResNetModel", {}, images(1, 8))
INFERENCE = [
    RESNET50,
    Model("MobileNetV2", "MobileNetV2Model", {}, images(1, 8)),
    Model("ConvNeXt-T", "ConvNextModel", {"layer_scale_init_value": 0.5}, images(1, 8)),
    Model("ViT-S", "ViTModel", encoder(12, 6), images(1, 8)),
    Model("MiniLM", "BertModel", encoder(6, 12), ((1, 24), (16, 128))),
    Model("Whisper-tiny's encoder", "WhisperModel", {}, ((1, 80, 3000),)),
]


def example(shape: Shape) -> torch.Tensor:
    """Token numbers if `shape` has two axes, or else normal values."""
    seeded = torch.Generator().manual_seed(0)
    if len(shape) == 2:
        return torch.randint(1000, 30000, shape, generator=seeded)
    return torch.randn(shape, generator=seeded)


def build(model: Model) -> Any:
    """The module, in evaluation mode. Its batch norms get an input's statistics, so that the outputs do not vanish."""
    kind = getattr(importlib.import_module("transformers"), model.kind)
    torch.manual_seed(0)
    module = kind(kind.config_class(**model.options))
    module = module.encoder if model.kind == "WhisperModel" else module
    if norms := {each: each.momentum for each in module.modules() if isinstance(each, nn.BatchNorm2d)}:
        for each in norms:
            each.momentum = 1.0
            # With the usual zero biases, ResNet-50 magnifies float32's rounding a thousand times.
            nn.init.uniform_(each.weight, 0.5, 1)
            nn.init.uniform_(each.bias, 0, 1)
        with torch.no_grad():
            module.train()(example((2, *model.inputs[0][1:])))
        for each, momentum in norms.items():
            each.momentum = momentum
    return module.eval()


def cases(models: Sequence[Model], setting: Setting) -> Iterator[tuple[str, Any, torch.Tensor]]:
    """The name, module and input of each row that is wanted, on the CPU."""
    importlib.import_module("ruda.torch")
    for model in models:
        for shape in model.inputs:
            name = f"{model.name}, {'×'.join(map(str, shape)) if len(shape) == 2 else f'batch {shape[0]}'}"
            if setting.pattern in name and setting.dtype == torch.float32:
                # Otherwise Dynamo would remember the last row's shapes, and compile this one for any.
                torch.compiler.reset()
                yield name, build(model), example(shape)


def hidden_state(module: Any, x: torch.Tensor) -> Any:
    return module(x).last_hidden_state


def formats(x: torch.Tensor) -> list[torch.memory_format]:
    """The memory formats of which the peer gets the faster."""
    return [torch.preserve_format, *([torch.channels_last] if x.ndim == 4 else [])]


def export_path(name: str) -> Path:
    """Where a model that was exported for a peer is kept. Another version of its libraries may draw other weights."""
    versions = (importlib.import_module(library).__version__ for library in ("torch", "transformers"))
    folder = Path(os.environ.get("BENCHMARK_EXPORTS") or _EXPORTS, "-".join(versions))
    folder.mkdir(parents=True, exist_ok=True)
    return folder / name
