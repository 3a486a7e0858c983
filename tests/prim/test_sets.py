"""`unique` and `isin`, against NumPy's."""

import numpy as np
import pytest

from ruda import prim


@pytest.mark.parametrize("count", [0, 5, 100])
def test_isin_compares_with_a_few_and_searches_among_many(count):
    rng = np.random.default_rng(count)
    x, tests = (np.append(rng.integers(0, 150, n), [np.nan] * bool(n)).astype(np.float32) for n in (299, count))
    np.testing.assert_array_equal(prim.isin(x.reshape(3, -1), tests).numpy(), np.isin(x.reshape(3, -1), tests))


@pytest.mark.host
def test_isin_of_many_complex_numbers():
    x, tests = (np.random.default_rng(n).integers(0, 15, (n, 2)).astype(np.float32).view(np.complex64) for n in (9, 99))
    np.testing.assert_array_equal(prim.isin(x, tests, invert=True).numpy(), np.isin(x, tests, invert=True))
