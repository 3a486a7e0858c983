import numpy as np
import pytest
import torch
from torch.nn import functional as F

import ruda.kernels as rk
from ruda import dnn, prim
from ruda.core import ShapeError
from tests.support.arrays import assert_close, assert_same, differentiated, exact, normal

pytestmark = pytest.mark.host


@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
def test_convolutions_and_their_gradients(name, rng):
    x, weight = normal(rng, 3, 6, 7), normal(rng, 3, 3, 2, 2)
    result, grad, (of_x, of_weight) = differentiated(getattr(F, name), rng, x, weight)
    assert_close(getattr(dnn, name)(x, weight), result)
    assert_close(getattr(dnn, f"{name}_x_backward")(x, weight, grad), of_x)
    assert_close(getattr(dnn, f"{name}_weight_backward")(x, weight, grad), of_weight)


def test_a_prepared_convolution_with_a_residual(rng):
    x, weight, residual = normal(rng, 3, 7), normal(rng, 4, 3, 2), normal(rng, 4, 6)
    assert_close(dnn.prepare_conv(weight)(x, residual), F.conv1d(exact(x), exact(weight)) + exact(residual))


def test_a_graph_fuses_the_padding_and_an_epilogue(rng, runtime):
    x, weight, scale = (rk.asarray(normal(rng, *shape)) for shape in [(8, 6, 7), (8, 8, 2, 2), (7, 6)])
    step = rk.jit(lambda x: dnn.conv2d(prim.pad(x, [(0, 0), (1, 1), (0, 0)]), weight) * scale)
    expected = F.conv2d(exact(x), exact(weight), padding=(1, 0)) * exact(scale)
    assert_close(step(x), expected)
    launches = runtime.stats().launches
    step(x)
    assert runtime.stats().launches == launches + 1


@pytest.mark.parametrize(
    ("name", "option"), [("max_pool2d", {"kernel_size": 2}), ("adaptive_max_pool2d", {"output_size": 3})]
)
def test_max_pooling_and_its_gradient(name, option, rng):
    x = normal(rng, 3, 6, 6)
    result, grad, (of_x,) = differentiated(lambda x: getattr(F, name)(x, **option), rng, x)
    output, indices = getattr(dnn, f"{name}_with_indices")(x, **option)
    assert_close(output, result)
    assert_close(getattr(dnn, name)(x, **option), result)
    assert_same(indices, getattr(F, name)(torch.from_numpy(x), **option, return_indices=True)[1])
    window = option if name == "max_pool2d" else {}
    assert_close(getattr(dnn, f"{name}_with_indices_backward")(x, grad, indices, **window), of_x)


@pytest.mark.parametrize(
    ("name", "option"), [("avg_pool1d", {"kernel_size": 2}), ("adaptive_avg_pool1d", {"output_size": 3})]
)
def test_average_pooling_and_its_gradient(name, option, rng):
    x = normal(rng, 3, 6)
    result, grad, (of_x,) = differentiated(lambda x: getattr(F, name)(x, **option), rng, x)
    assert_close(getattr(dnn, name)(x, **option), result)
    assert_close(getattr(dnn, f"{name}_backward")(x, grad, **(option if name == "avg_pool1d" else {})), of_x)


def test_an_error_says_that_the_image_was_taken_as_a_batch_of_one():
    x, weight = np.ones((3, 6, 7), np.float32), np.ones((3, 3, 2, 2), np.float32)
    with pytest.raises(ShapeError, match=r"grad must have .* \(x, of shape \(3, 6, 7\), was taken as a batch of one"):
        dnn.conv2d_x_backward(x, weight, np.ones((1, 3, 5, 6), np.float32))
