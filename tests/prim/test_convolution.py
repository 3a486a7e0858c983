import numpy as np
import pytest

from ruda import prim
from ruda.prim import _convolution
from tests.support.arrays import assert_close, assert_same, normal, on_device


@pytest.mark.parametrize(("n", "k", "mode"), [(90, 6, "same"), (6, 90, "valid"), (70, 70, "full")])
def test_convolve_is_numpys(n, k, mode, rng):
    a, v = normal(rng, n), normal(rng, k)
    assert_close(prim.convolve(on_device(a, "flipped"), v, mode), np.convolve(a.astype(float), v, mode))


def test_an_infinity_reaches_only_its_own_sums_even_across_launches(monkeypatch):
    monkeypatch.setattr(_convolution, "_MOST_TERMS", 100)
    a, v = np.arange(1, 61, dtype=np.float32), np.array([1, 2, np.inf, 3, 4], np.float32)
    assert_same(prim.convolve(a, v), np.convolve(a, v))
