import numpy as np
import pytest
from torch.nn import functional

import ruda.kernels as rk
from resnet import Block, Conv, Layers, ResNet
from tests.support.arrays import assert_close, exact, normal, on_device


@pytest.fixture
def network(rng):
    def conv(inputs, outputs, kernel=1, stride=1):
        return Conv(normal(rng, outputs, inputs, kernel, kernel) / kernel / 2, normal(rng, outputs), stride)

    blocks = [
        Block([conv(8, 4), conv(4, 4, 3, 2), conv(4, 16)], conv(8, 16, 1, 2)),
        Block([conv(16, 4), conv(4, 4, 3), conv(4, 16)], None),
    ]
    return Layers(conv(3, 8, 7, 2), blocks, (normal(rng, 10, 16), normal(rng, 10))), normal(rng, 2, 3, 17, 20)


def logits(layers, images):
    return ResNet(layers)(on_device(images, "channels_last"))


def test_a_small_resnet_agrees_with_pytorch(network):
    layers, images = network

    def conv(x, layer):
        return functional.conv2d(x, exact(layer.weight), exact(layer.bias), layer.stride, layer.padding)

    x = functional.max_pool2d(conv(exact(images), layers.stem).relu(), 3, 2, 1)
    for (first, second, third), shortcut in layers.blocks:
        x = (conv(conv(conv(x, first).relu(), second).relu(), third) + (conv(x, shortcut) if shortcut else x)).relu()
    assert_close(logits(layers, images), functional.linear(x.mean((2, 3)), *map(exact, layers.classifier)))


@pytest.mark.simulator
def test_cuda_agrees_with_opencl(network):
    with rk.use("opencl"):
        expected = logits(*network).numpy().astype(np.float64)
    assert logits(*network).runtime.device.backend == "cuda"
    assert_close(logits(*network), expected)
