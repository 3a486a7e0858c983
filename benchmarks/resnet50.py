"""ResNet-50 with random weights, so that timing it needs no download."""

import numpy as np

from resnet import Block, Conv, Layers

FLOPS = 8.18e9


def random_layers() -> Layers:
    rng = np.random.default_rng(0)

    def conv(inputs: int, outputs: int, kernel: int = 1, stride: int = 1) -> Conv:
        weight = rng.standard_normal((outputs, inputs, kernel, kernel), np.float32) / np.float32(kernel * inputs**0.5)
        return Conv(weight, rng.standard_normal(outputs, np.float32), stride)

    blocks, inputs = [], 64
    for width, depth, first_stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        for place in range(depth):
            stride = 1 if place else first_stride
            layers = [conv(inputs, width), conv(width, width, 3, stride), conv(width, 4 * width)]
            blocks.append(Block(layers, None if place else conv(inputs, 4 * width, 1, stride)))
            inputs = 4 * width
    classifier = conv(inputs, 1000)
    return Layers(conv(3, 64, 7, 2), blocks, (classifier.weight[:, :, 0, 0], classifier.bias))
