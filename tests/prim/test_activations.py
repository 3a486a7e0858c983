import numpy as np
import pytest
import torch
from torch.nn import functional as F

from ruda import prim
from ruda.core import OptionError
from ruda.kernels import asarray
from tests.support.arrays import FLOATS, assert_close, exact, normal

CASES = [(name, {}) for name in ("relu", "gelu", "silu", "sigmoid", "tanh")] + [("gelu", {"approximate": "tanh"})]


@pytest.mark.parametrize(("name", "options"), CASES)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_activations_are_pytorchs(name, options, dtype, rng):
    x = (3 * normal(rng, 5, 21)).astype(dtype)
    assert_close(getattr(prim, name)(x, **options), getattr(F, name)(exact(x), **options), dtype)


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
