"""A ResNet for inference on ruda, from weights named as in Hugging Face's `ResNetForImageClassification`."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ruda import dnn
from ruda.kernels import Tensor, asarray

Weights = Mapping[str, NDArray[Any]]

BATCH_NORM_EPSILON = 1e-5


class Conv(NamedTuple):
    """A convolution with its batch norm folded in. The padding keeps the size at a stride of 1."""

    weight: NDArray[np.float32]
    bias: NDArray[np.float32]
    stride: int

    @property
    def padding(self) -> int:
        return int(self.weight.shape[-1]) // 2


class Block(NamedTuple):
    """`relu(layers(x) + shortcut(x))`, with a ReLU between the layers."""

    layers: list[Conv]
    shortcut: Conv | None


class Layers(NamedTuple):
    stem: Conv
    blocks: list[Block]
    classifier: tuple[NDArray[np.float32], NDArray[np.float32]]


def _folded(weights: Weights, name: str, stride: int) -> Conv:
    gain, shift, mean, variance = (
        weights[f"{name}.normalization.{part}"].astype(np.float64)
        for part in ("weight", "bias", "running_mean", "running_var")
    )
    scale = gain / np.sqrt(variance + BATCH_NORM_EPSILON)
    weight = weights[f"{name}.convolution.weight"].astype(np.float32) * scale.astype(np.float32)[:, None, None, None]
    return Conv(weight, (shift - mean * scale).astype(np.float32), stride)


def fold(config: Mapping[str, Any], weights: Weights) -> Layers:
    """The network that `config` describes, with every batch norm folded into its convolution."""
    if config.get("hidden_act", "relu") != "relu":
        raise ValueError(f"the activation is {config['hidden_act']!r}, and this example only runs 'relu'")
    is_bottleneck = config.get("layer_type", "bottleneck") == "bottleneck"
    strided_layer = int(is_bottleneck and not config.get("downsample_in_bottleneck", False))
    blocks = []
    for stage, depth in enumerate(config["depths"]):
        for place in range(depth):
            name = f"resnet.encoder.stages.{stage}.layers.{place}"
            stride = 2 if place == 0 and (stage > 0 or config.get("downsample_in_first_stage", False)) else 1
            layers = [
                _folded(weights, f"{name}.layer.{i}", stride if i == strided_layer else 1)
                for i in range(3 if is_bottleneck else 2)
            ]
            projects = f"{name}.shortcut.convolution.weight" in weights
            blocks.append(Block(layers, _folded(weights, f"{name}.shortcut", stride) if projects else None))
    weight, bias = (weights[f"classifier.1.{part}"].astype(np.float32) for part in ("weight", "bias"))
    return Layers(_folded(weights, "resnet.embedder.embedder", 2), blocks, (weight, bias))


class ResNet:
    """Maps images, `[N, 3, H, W]`, to logits. It is fastest when they are channels-last."""

    def __init__(self, layers: Layers, dtype: Any = np.float32, progress: Callable[[], object] = lambda: None):
        """`progress` is called after each block."""

        def prepare(conv: Conv, activation: str | None = "relu") -> dnn.PreparedConv:
            weight = asarray(conv.weight, dtype)
            return dnn.prepare_conv(weight, conv.bias, stride=conv.stride, padding=conv.padding, activation=activation)

        self._stem = prepare(layers.stem)
        self._blocks = []
        for block in layers.blocks:
            shortcut = None if block.shortcut is None else prepare(block.shortcut, None)
            self._blocks.append(([prepare(conv) for conv in block.layers], shortcut))
            progress()
        self._classifier = asarray(layers.classifier[0], dtype), asarray(layers.classifier[1])

    def __call__(self, images: Tensor, progress: Callable[[], object] = lambda: None) -> Tensor:
        x = dnn.max_pool2d(self._stem(images), 3, stride=2, padding=1)
        for (*first, last), shortcut in self._blocks:
            y = x
            for conv in first:
                y = conv(y)
            x = last(y, residual=x if shortcut is None else shortcut(x))
            progress()
        return dnn.linear(dnn.adaptive_avg_pool2d(x, 1)[:, :, 0, 0], *self._classifier)
