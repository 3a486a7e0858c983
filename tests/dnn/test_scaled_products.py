"""The product behind the PyTorch device's `addmm` and its kin, for half types."""

import numpy as np
import pytest

import ruda.kernels as rk
from ruda.dnn._gemm.scaled import plan_scaled


@pytest.mark.parametrize(
    ("m", "n", "k"), [(3, 5, 64), pytest.param(256, 256, 256, marks=pytest.mark.large, id="tensor cores")]
)
def test_sums_are_scaled_before_they_are_rounded(m, n, k):
    random = np.random.default_rng(0)
    host = [random.integers(30, 50, shape).astype(np.float16) for shape in [(m, k), (k, n), (m, n)]]
    a, b, c = map(rk.asarray, host)
    got = plan_scaled(a.runtime, a._layout, b._layout, c._layout, (0.125, -3.0), a.dtype)(a, b, c)
    expected = 0.125 * (host[0].astype(float) @ host[1].astype(float)) - 3 * host[2].astype(float)
    np.testing.assert_array_equal(got.numpy(), expected.astype(np.float16))
