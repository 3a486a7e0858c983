import numpy as np
import pytest
import torch

import ruda.kernels as rk
from benchmarks.method import Setting
from benchmarks.models import eager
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
    peer = eager(layers, Setting(torch.device("cpu"), torch.float64), torch.Tensor.contiguous)
    assert_close(logits(layers, images), peer(exact(images)))


@pytest.mark.simulator
def test_cuda_agrees_with_opencl(network):
    with rk.use("opencl"):
        expected = logits(*network).numpy().astype(np.float64)
    assert logits(*network).runtime.device.backend == "cuda"
    assert_close(logits(*network), expected)
