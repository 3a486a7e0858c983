import numpy as np
import pytest
from torch.nn import functional

import ruda.kernels as rk
from resnet import ResNet
from tests.support.arrays import assert_close, exact, normal, on_device

STEM, FIRST, SECOND = "resnet.embedder.embedder", *(f"resnet.encoder.stages.0.layers.{i}" for i in range(2))
CONFIG = {"depths": [2], "downsample_in_first_stage": True}
# The outputs, inputs and size of each convolution.
CONVOLUTIONS = {
    STEM: (8, 3, 7),
    f"{FIRST}.shortcut": (16, 8, 1),
    **{f"{FIRST}.layer.{i}": shape for i, shape in enumerate([(4, 8, 1), (4, 4, 3), (16, 4, 1)])},
    **{f"{SECOND}.layer.{i}": shape for i, shape in enumerate([(4, 16, 1), (4, 4, 3), (16, 4, 1)])},
}
NORM = "running_mean", "running_var", "weight", "bias"


@pytest.fixture
def network(rng):
    weights = {"classifier.1.weight": normal(rng, 10, 16), "classifier.1.bias": normal(rng, 10)}
    for name, (outputs, inputs, size) in CONVOLUTIONS.items():
        weights[f"{name}.convolution.weight"] = normal(rng, outputs, inputs, size, size) / size / 2
        weights |= {f"{name}.normalization.{part}": rng.uniform(0.5, 1.5, outputs).astype(np.float32) for part in NORM}
    return weights, normal(rng, 2, 3, 17, 20)


def jitted_logits(weights, images):
    return rk.jit(ResNet(CONFIG, weights))(on_device(images, "channels_last"))


def test_a_small_resnet_agrees_with_pytorch(network):
    weights, images = network

    def conv(x, name, stride=1):
        x = functional.conv2d(x, exact(weights[f"{name}.convolution.weight"]), None, stride, CONVOLUTIONS[name][2] // 2)
        return functional.batch_norm(x, *(exact(weights[f"{name}.normalization.{part}"]) for part in NORM))

    def branch(x, name, stride):
        return conv(conv(conv(x, f"{name}.layer.0").relu(), f"{name}.layer.1", stride).relu(), f"{name}.layer.2")

    x = functional.max_pool2d(conv(exact(images), STEM, 2).relu(), 3, 2, 1)
    x = (branch(x, FIRST, 2) + conv(x, f"{FIRST}.shortcut", 2)).relu()
    x = (branch(x, SECOND, 1) + x).relu()
    classifier = exact(weights["classifier.1.weight"]), exact(weights["classifier.1.bias"])
    assert_close(jitted_logits(weights, images), functional.linear(x.mean((2, 3)), *classifier))


@pytest.mark.simulator
def test_cuda_agrees_with_opencl(network):
    with rk.use("opencl"):
        expected = jitted_logits(*network).numpy().astype(np.float64)
    logits = jitted_logits(*network)
    assert logits.runtime.device.backend == "cuda"
    assert_close(logits, expected)
