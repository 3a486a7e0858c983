"""The folds and the scan that only the PyTorch device calls. Its own tests run on one schedule."""

import numpy as np
import pytest

from ruda.kernels import asarray
from ruda.prim import _norms, _scans


@pytest.mark.parametrize(("order", "dtype"), [(2, np.float32), (3, np.float32), (2, np.complex64)])
def test_norms_of_huge_and_tiny_numbers(order, dtype, rng):
    x = (rng.standard_normal((3, 40)) * np.c_[[1e30, 1, 1e-30]] * (0.6 + 0.8j if dtype == np.complex64 else 1)).astype(
        dtype
    )
    found = _norms.vector_norm(asarray(x), order, 1, False, x.dtype)
    np.testing.assert_allclose(found.numpy(), np.linalg.norm(x.astype(complex), order, 1), rtol=1e-5)


def test_sums_of_exponentials_that_overflow(rng):
    x = (rng.standard_normal((3, 70)) + np.c_[[200, 5, -200]]).astype(np.float32)
    expected = np.logaddexp.accumulate(x.astype(np.float64), 1)
    np.testing.assert_allclose(_scans.logcumsumexp(asarray(x), 1).numpy(), expected, rtol=1e-6)
    np.testing.assert_allclose(_norms.logsumexp(asarray(x), 1, False, x.dtype).numpy(), expected[:, -1], rtol=1e-6)
