"""Reductions, scans, sorts and sets, against NumPy's."""

import numpy as np
import pytest

import ruda.array as xp
from ruda.core import OptionError, ShapeError
from ruda.kernels import jit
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


HOLES = np.where([[0, 1, 0, 0, 1], [0] * 5, [1] * 5], np.nan, REALS)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_reductions_pass_over_nans():
    def reductions(xp, x):
        names = ["nansum", "nanmean", "nanstd", "nanmax", "nancumsum", "nanmedian", "median"]
        others = xp.nanvar(x, 1, ddof=3), xp.nanmax(x, 1, initial=0.5), xp.nanargmax(x[:2], 1)
        return [*(getattr(xp, name)(x, 1) for name in names), *others, xp.nanpercentile(x, [10, 75], 1)]

    assert_like_numpy(reductions, HOLES)


def test_a_bad_value_on_the_device_is_a_value_error_at_the_next_read():
    with pytest.raises(ValueError, match="all NaN"):
        xp.nanargmax(xp.asarray(HOLES), 1).numpy()


# Ten times 0.3 rounds to 3, and a fused multiply-add would see a little less.
@pytest.mark.parametrize("method", ["linear", "averaged_inverted_cdf", "closest_observation", "hazen", "midpoint"])
def test_quantiles(method):
    x = np.random.default_rng(1).normal(size=(2, 3, 5))
    x[0, 1, 0] = np.nan
    assert_like_numpy(lambda xp, x: xp.quantile(x, [0, 0.25, 0.3, 0.35, 0.7, 1], (0, 2), method=method), x)


def test_weighted_means_and_covariances():
    def moments(xp, x, w):
        counts = [1, 2, 0, 3, 1]
        return [xp.average(x, 1, w, True), xp.cov(x, fweights=counts, aweights=w), xp.corrcoef(x), xp.cov(x[0])]

    assert_like_numpy(moments, REALS, abs(REALS[0]))


def test_histograms_put_elements_on_an_edge_where_numpy_does():
    def histograms(xp, x, w):
        return [
            xp.histogram(x, 30),
            xp.histogram(x, 10, (0.1, 0.9), True, w),
            xp.histogram(x, [0.0, 0.3, 0.3, 1.0]),
            xp.histogram2d(x, w, (3, 4)),
        ]

    x = np.concatenate([np.linspace(-0.3, 1.7, 31), np.linspace(0.1, 0.9, 11), np.arange(10) / 10])
    assert_like_numpy(histograms, x, np.random.default_rng(2).random(x.size))


def test_bincount_under_jit_has_minlength_bins():
    counted = jit(lambda x, w: xp.bincount(x, w, minlength=4))
    for labels in ([0, 2, 2, 1, 0], [3, 3, 1, 0, 1]):
        assert_agrees(counted(xp.asarray(labels), xp.asarray(REALS[0])), np.bincount(labels, REALS[0], 4))
    for bad in (4, -1):
        with pytest.raises(IndexError, match="minlength"):
            counted(xp.asarray([0, 2, bad, 1, 0]), xp.asarray(REALS[0])).numpy()
