"""Reductions, scans, sorts and sets, against NumPy's."""

import numpy as np
import pytest

import ruda.array as xp
from ruda.core import OptionError, ShapeError
from tests.support.numpy_twin import assert_agrees, assert_like_numpy

pytestmark = [pytest.mark.host, pytest.mark.float64]

_rng = np.random.default_rng(0)
REALS = _rng.normal(size=(3, 5))
MASK = np.array([True, False, True, True, False])
SMALL = _rng.integers(200, 204, (3, 5)).astype(np.uint8)
TIES = np.array([2.0, np.nan, -1.0, 2.0, np.inf, np.nan, 0.0, -1.0, 2.0])


def test_reductions_of_integers_have_numpys_types():
    assert_like_numpy(lambda xp, x: [xp.sum(x, 1), xp.mean(x, 1), xp.cumsum(x, 1), xp.count_nonzero(x, 1)], SMALL)


def test_reductions_take_where_initial_and_out():
    def reductions(xp, x, mask, out):
        assert xp.sum(x, 1, out=out, initial=2.5, where=mask) is out
        return [
            xp.mean(x, 1, where=mask),
            xp.std(x, 1, where=mask, correction=1, keepdims=True),
            xp.var(x, 1, ddof=1),
            xp.max(x, 1, initial=0.25, where=mask),
            xp.max(x[:, :0], 1, initial=3),
            xp.cumulative_sum(x, axis=1, include_initial=True),
        ]

    assert_like_numpy(reductions, REALS, MASK, np.zeros(3))


def test_complex_extremes_go_by_the_real_part_and_then_the_imaginary_one():
    z = np.array([[1 + 5j, 2 - 1j, 2 + 1j, 0, 2 + 1j], [1, complex(0, np.nan), 3, 0, 0], [-1, -1j, -2, -1j, -3]])
    assert_like_numpy(lambda xp, z: [xp.max(z, 1), xp.argmax(z, 1)], z)


def test_sorts_are_stable():
    assert_like_numpy(lambda xp, x: [xp.argsort(x, stable=True), xp.lexsort((-x, x * x))], TIES)
    assert_agrees(xp.argsort(TIES, descending=True), np.array([1, 5, 4, 0, 3, 8, 6, 2, 7]))


def test_unique_and_sets():
    def sets(xp, x, y):
        return [
            xp.unique(x, True, True, True),
            xp.unique_all(x),
            xp.isin(x, y, invert=True),
            xp.intersect1d(x, y, return_indices=True),
            xp.setdiff1d(x, y),
            xp.setxor1d(x, y),
            xp.union1d(x, y),
        ]

    assert_like_numpy(sets, TIES, np.array([7.0, 2.0, np.nan, 0.0, 2.0]))


def test_isin_tells_large_integers_of_mixed_signs_apart():
    x, tests = np.array([2**63 - 1, 2**63 - 2, 2**64 - 1], np.uint64), np.array([2**63 - 1, -1])
    assert_agrees(xp.isin(x, tests), np.array([True, False, False]))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: xp.max(x, where=MASK), OptionError, "where needs initial"),
        (lambda x: xp.max(x[:0]), ValueError, "no element"),
        (lambda x: xp.sum(x[0], where=REALS > 0), ShapeError, "does not broadcast"),
        (lambda x: xp.sum(x, 1, out=x), ShapeError, "out has shape"),
        (lambda x: xp.var(x, ddof=1, correction=1), ValueError, "not both"),
        (lambda x: xp.cumulative_sum(x), ValueError, "axis is needed"),
        (lambda x: xp.sort(x, order="a"), ValueError, "order"),
        (lambda x: xp.partition(x, 5), ValueError, "kth 5"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(xp.asarray(REALS))
