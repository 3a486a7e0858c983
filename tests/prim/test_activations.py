import numpy as np
import pytest
import torch
from torch.nn import functional as F

from ruda import prim
from ruda.core import DTypeError, OptionError, ShapeError, bfloat16
from ruda.kernels import asarray
from tests.support.arrays import FLOATS, assert_close, exact, normal

CASES = [(name, {}) for name in ("relu", "gelu", "silu", "sigmoid", "tanh")] + [("gelu", {"approximate": "tanh"})]
CASES += [("leaky_relu", {"negative_slope": 0.2}), ("elu", {"alpha": 1.5})]


@pytest.mark.parametrize(("name", "options"), CASES)
def test_activations_are_pytorchs(name, options, rng):
    x = 3 * normal(rng, 5, 21)
    assert_close(getattr(prim, name)(x, **options), getattr(F, name)(exact(x), **options))


@pytest.mark.host
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_activations_and_gradients_in_every_type(dtype, rng):
    def everything(x, grad):
        forward = [getattr(prim, name)(x, **options) for name, options in CASES]
        return (*forward, *(getattr(prim, f"{name}_backward")(x, grad, **options) for name, options in CASES))

    x, grad = np.append(3 * normal(rng, 99), [0, -200, 200]).astype(dtype), normal(rng, 102, dtype=dtype)
    results, leaf = prim.elementwise(everything)(x, grad), exact(x).requires_grad_()
    for place, (name, options) in enumerate(CASES):
        expected = getattr(F, name)(leaf, **options)
        assert_close(results[place], expected.detach(), dtype)
        assert_close(results[len(CASES) + place], torch.autograd.grad(expected, leaf, exact(grad))[0], dtype)


@pytest.mark.host
def test_a_gradient_has_the_type_and_shape_of_x():
    x = asarray([-1.0, 2.0], bfloat16)
    assert_close(prim.leaky_relu_backward(x, [4.0, 4.0], negative_slope=0.5), [2, 4], bfloat16)
    with pytest.raises(ShapeError, match=r"relu_backward: grad must have the shape of x, \(2,\), but it has \(1,\)"):
        prim.relu_backward(x, [1.0])
    with pytest.raises(DTypeError, match="silu_backward: x is int64"):
        prim.silu_backward([1], [1.0])
    with pytest.raises(OptionError, match="elu: alpha must be a real number"):
        prim.elu(x, alpha="1")


@pytest.mark.parametrize(("name", "options"), CASES)
def test_large_inputs_saturate_and_nan_passes(name, options):
    x = np.array([-1e30, -200, -6, 0, 6, 200, 1e30, np.nan], np.float32)
    expected = getattr(F, name)(exact(x), **options)
    np.testing.assert_allclose(getattr(prim, name)(x, **options).numpy(), expected, rtol=1e-5, atol=1e-15)


def test_gelu_is_accurate_in_its_negative_tail():
    x = np.linspace(-9, 0, 64, dtype=np.float32)
    expected = exact(x) * torch.special.erfc(-exact(x) / 2**0.5) / 2
    np.testing.assert_allclose(prim.gelu(x).numpy(), expected, rtol=1e-5)


def test_out_may_be_the_input():
    x = asarray([-1.0, 2.0])
    assert prim.relu(x, out=x) is x
    assert x.numpy().tolist() == [0, 2]
    with pytest.raises(OptionError, match="gelu: approximate"):
        prim.gelu(x, approximate="fast")


@pytest.mark.parametrize("name", ["sigmoid", "silu"])
def test_the_negative_tail_outlasts_the_range_of_the_exponential(name):
    x = np.float32([-80, -89, -91])
    expected = getattr(F, name)(torch.from_numpy(x).double())
    np.testing.assert_allclose(getattr(prim, name)(x).numpy(), expected, rtol=1e-5)
