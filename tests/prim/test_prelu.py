import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

import ruda.kernels as rk
from ruda import prim
from ruda.core import DeviceError, DTypeError, OptionError, ShapeError, bfloat16, float16, float32, float64
from ruda.kernels import asarray
from tests.support.arrays import assert_close, assert_same, exact, is_channels_last, layouts, normal, on_device, seeds
from tests.support.runtimes import twin


def check(x, alpha, grad, layout="contiguous", grad_layout=None):
    operands = on_device(x, layout), on_device(alpha, layout), on_device(grad, grad_layout or layout)
    inputs = exact(x).requires_grad_(), exact(alpha).requires_grad_()
    expected = F.prelu(*inputs)
    expected.backward(exact(grad))
    gradients = prim.prelu_backward(*operands)
    assert_close(prim.prelu(*operands[:2]), expected.detach(), x.dtype)
    assert_close(gradients.x, inputs[0].grad, x.dtype)
    assert_close(gradients.alpha, inputs[1].grad, alpha.dtype)
    return gradients


@pytest.mark.parametrize(
    ("shape", "slopes", "types", "layout"),
    [
        ((2, 3, 9, 11), 3, (float32, float16, bfloat16), "contiguous"),
        ((2, 24, 3, 5), 24, (bfloat16, float32, float16), "channels_last"),
        pytest.param((70001,), 1, (float16, bfloat16, float32), "offset", marks=pytest.mark.large),
        pytest.param((), 1, (float64, float64, float64), "contiguous", marks=pytest.mark.host),
    ],
)
def test_each_operand_has_its_own_type(shape, slopes, types, layout, rng):
    x, alpha, grad = (normal(rng, *s, dtype=t) for s, t in zip((shape, (slopes,), shape), types, strict=True))
    gradients = check(x, alpha, grad, layout)
    assert layout != "channels_last" or is_channels_last(gradients.x)


@pytest.mark.host
@settings(max_examples=settings().max_examples // 2)
@given(st.lists(st.integers(1, 19), min_size=2, max_size=4), st.booleans(), layouts, layouts, seeds)
def test_any_shape_and_strides(shape, is_shared, layout, grad_layout, rng):
    check(normal(rng, *shape), normal(rng, 1 if is_shared else shape[1]), abs(normal(rng, *shape)), layout, grad_layout)


@pytest.mark.host
def test_the_arithmetic_is_float32_with_one_rounding(rng):
    x, alpha = -abs(normal(rng, 2, 3, 99, dtype=float16)), normal(rng, 3)
    assert_same(prim.prelu(x, alpha), (x.astype(float32) * alpha[:, None]).astype(float16))


@pytest.mark.host
def test_slopes_follow_axis_1_and_apply_below_zero():
    x = np.array([[[-1, -2], [-3, -4]]], float32)
    assert prim.prelu_backward(x, [0.1, 0.5], np.ones_like(x)).alpha.numpy().tolist() == [-3, -7]
    gradients = prim.prelu_backward([0.0, -0.0, -2, 5], [0.5], [3.0, 3, 3, np.inf])
    assert (gradients.x.numpy().tolist(), gradients.alpha.item()) == ([3, 3, 1.5, np.inf], -6)


@pytest.mark.parametrize(("shape", "slopes"), [((0, 3, 4), 3), ((2, 0), 0), ((2, 3, 0), 1)])
def test_empty_tensors_have_a_slope_gradient_of_zero(shape, slopes):
    x, alpha = rk.empty(shape), np.ones(slopes, float32)
    gradients = prim.prelu_backward(x, alpha, x)
    assert gradients.x.shape == shape
    assert_same(gradients.alpha, np.zeros(slopes, float32))


@pytest.mark.host
def test_what_is_not_needed_is_not_allocated(runtime, rng):
    x, alpha, grad = (asarray(normal(rng, *shape)) for shape in ((8, 4, 4096), (4,), (8, 4, 4096)))
    both = [gradient.numpy() for gradient in prim.prelu_backward(x, alpha, grad)]
    for needs in itertools.product((False, True), repeat=2):
        runtime.reset_peak()
        before = runtime.stats()
        gradients = prim.prelu_backward(x, alpha, grad, needs=needs)
        after = runtime.stats()
        scratch = after.peak_bytes - before.bytes_in_use - needs[0] * 4 * x.size
        assert 0 <= scratch <= needs[1] * x.size // 16
        assert needs[1] or after.launches == before.launches + needs[0]
        for gradient, expected, is_needed in zip(gradients, both, needs, strict=True):
            assert_close(gradient, expected) if is_needed else np.testing.assert_equal(gradient, None)
        del gradients, gradient


@pytest.mark.host
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"alpha": [1.0, 2]}, ShapeError, "alpha holds 2 slopes but x has 3 channels"),
        ({"alpha": [[1.0, 2, 3]]}, ShapeError, r"alpha must have one axis, but its shape is \(1, 3\)"),
        ({"alpha": 1.0}, ShapeError, r"alpha must have one axis, but its shape is \(\)"),
        ({"x": [1.0, 2, 3]}, ShapeError, "has no channels, so alpha must hold 1 slope, not 3"),
        ({"x": [[1, 2, 3]]}, DTypeError, "x is int64; cast it"),
        ({"alpha": [1j]}, DTypeError, "alpha is complex64; cast it"),
        ({"grad": [[True] * 3]}, DTypeError, "grad is bool; cast it"),
        ({"grad": [1.0, 2, 3]}, ShapeError, r"grad must have the shape of x, \(1, 3\), but it has \(3,\)"),
        ({"needs": (True,)}, OptionError, "needs must be 2 bools"),
    ],
)
def test_bad_input_is_named(change, error, message):
    with pytest.raises(error, match=f"prelu_backward: .*{message}"):
        prim.prelu_backward(**{"x": [[1.0, 2, 3]], "alpha": [1.0, 2, 3], "grad": [[1.0, 2, 3]], **change})


@pytest.mark.host
def test_operands_on_another_queue_are_refused(runtime):
    with pytest.raises(DeviceError, match="prelu: operands are on different queues"):
        prim.prelu(asarray([1.0]), asarray([1.0], runtime=twin(runtime)))
