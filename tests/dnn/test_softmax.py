import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from ruda import dnn
from ruda.core import DTypeError, ShapeError, float32
from tests.support.arrays import assert_close, exact, floats, layouts, normal, on_device, seeds

NAMES = ["softmax", "log_softmax"]
shapes = st.lists(st.sampled_from([1, 2, 5, 19, 70]), min_size=1, max_size=3).filter(lambda s: np.prod(s) < 2000)


@given(st.sampled_from(NAMES), shapes, st.integers(-3, 2), layouts, floats, seeds)
def test_any_axis_and_layout(name, shape, axis, layout, dtype, rng):
    x, axis = normal(rng, *shape, dtype=dtype), axis % len(shape) - len(shape) * (axis < 0)
    assert_close(getattr(dnn, name)(on_device(x, layout), axis), getattr(F, name)(exact(x), axis), dtype)


@pytest.mark.parametrize(
    ("name", "shape", "axis", "layout"),
    [
        ("softmax", (3, 70), 1, "contiguous"),
        ("softmax", (2, 5, 19), 1, "flipped"),
        ("log_softmax", (37, 9), 1, "offset"),
    ],
)
def test_the_gradients_are_pytorchs(name, shape, axis, layout, rng):
    x, grad = exact(normal(rng, *shape)).requires_grad_(), normal(rng, *shape)
    output = getattr(F, name)(x, axis)
    (expected,) = torch.autograd.grad(output, x, exact(grad))
    saved = output.detach().numpy().astype(float32)
    assert_close(getattr(dnn, f"{name}_backward")(saved, on_device(grad, layout), axis=axis), expected)


@pytest.mark.large
@pytest.mark.parametrize(("shape", "axis"), [((8, 1000), 1), ((3, 50257), 1), ((3000, 37), 0), ((2, 21, 128, 128), 1)])
def test_long_and_many_rows(shape, axis, rng):
    x = 4 * normal(rng, *shape)
    assert_close(dnn.softmax(x, axis=axis), F.softmax(exact(x), axis))


@pytest.mark.parametrize("name", NAMES)
def test_extremes_are_pytorchs(name):
    x = np.tile(
        np.array([[1e30, 1e30], [-np.inf, 0], [-np.inf, -np.inf], [np.nan, 0], [np.inf, 0], [-1e4, -9e3]], float32), 9
    )
    np.testing.assert_allclose(getattr(dnn, name)(x).numpy(), getattr(F, name)(exact(x), -1), rtol=1e-6, atol=1e-30)


def test_denormal_results_are_kept():
    x = np.tile(float32.type([0, -95]), (3, 35))
    np.testing.assert_allclose(dnn.softmax(x).numpy(), F.softmax(exact(x), -1), rtol=1e-5, atol=3e-45)


@pytest.mark.parametrize("shape", [(), (0, 3), (3, 0)])
def test_empty_and_0d_tensors(shape):
    assert_close(dnn.softmax(np.zeros(shape, float32)), np.ones(shape))


@pytest.mark.host
def test_bad_input_is_named():
    with pytest.raises(ShapeError, match="softmax: axis 1 is out of range for a tensor with 1 axes"):
        dnn.softmax([1.0], 1)
    with pytest.raises(ShapeError, match="softmax: axis must be an integer"):
        dnn.softmax([1.0], 0.5)
    with pytest.raises(DTypeError, match="softmax: x is int64"):
        dnn.softmax([1, 2])
    with pytest.raises(ShapeError, match=r"softmax_backward: grad must have shape \(1,\), as output"):
        dnn.softmax_backward([1.0], [1.0, 2.0])
