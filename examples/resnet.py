"""A ResNet for inference on ruda, from weights named as in Hugging Face's `ResNetForImageClassification`.

Each layer is a plain call. Under `jit` the batch norms, ReLUs and additions fuse into the convolutions.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ruda import dnn, prim
from ruda.kernels import Tensor, asarray


class Conv(NamedTuple):
    """A convolution and its batch norm. The padding keeps the size at a stride of 1."""

    weight: Tensor
    gain: Tensor
    bias: Tensor
    mean: Tensor
    variance: Tensor
    stride: int

    def __call__(self, x: Tensor) -> Tensor:
        x = dnn.conv2d(x, self.weight, stride=self.stride, padding=self.weight.shape[-1] // 2)
        return dnn.batch_norm(x, self.gain, self.bias, running_mean=self.mean, running_var=self.variance)


class Block(NamedTuple):
    """`relu(layers(x) + shortcut(x))`, with a ReLU between the layers."""

    layers: list[Conv]
    shortcut: Conv | None

    def __call__(self, x: Tensor) -> Tensor:
        residual = x if self.shortcut is None else self.shortcut(x)
        for conv in self.layers[:-1]:
            x = prim.relu(conv(x))
        return prim.relu(self.layers[-1](x) + residual)


class ResNet:
    """The network that `config` describes. It maps images, `[N, 3, H, W]`, to logits."""

    def __init__(self, config: Mapping[str, Any], weights: Mapping[str, NDArray[Any]]) -> None:
        if config.get("hidden_act", "relu") != "relu":
            raise ValueError(f"the activation is {config['hidden_act']!r}, and this example only runs 'relu'")

        def upload(name: str) -> Tensor:
            return asarray(weights[name], np.float32)

        def conv(name: str, stride: int) -> Conv:
            gain, bias, mean, variance = (
                upload(f"{name}.normalization.{part}") for part in ("weight", "bias", "running_mean", "running_var")
            )
            return Conv(upload(f"{name}.convolution.weight"), gain, bias, mean, variance, stride)

        is_bottleneck = config.get("layer_type", "bottleneck") == "bottleneck"
        strided_layer = int(is_bottleneck and not config.get("downsample_in_bottleneck", False))
        self._stem, self._blocks = conv("resnet.embedder.embedder", 2), []
        for stage, depth in enumerate(config["depths"]):
            for index in range(depth):
                name = f"resnet.encoder.stages.{stage}.layers.{index}"
                stride = 2 if index == 0 and (stage > 0 or config.get("downsample_in_first_stage", False)) else 1
                layers = [
                    conv(f"{name}.layer.{i}", stride if i == strided_layer else 1)
                    for i in range(3 if is_bottleneck else 2)
                ]
                projects = f"{name}.shortcut.convolution.weight" in weights
                self._blocks.append(Block(layers, conv(f"{name}.shortcut", stride) if projects else None))
        self._classifier = upload("classifier.1.weight"), upload("classifier.1.bias")

    def __call__(self, images: Tensor) -> Tensor:
        x = dnn.max_pool2d(prim.relu(self._stem(images)), 3, stride=2, padding=1)
        for block in self._blocks:
            x = block(x)
        return dnn.linear(dnn.adaptive_avg_pool2d(x, 1)[:, :, 0, 0], *self._classifier)
