import enum

import numpy as np
import pytest

from ruda import prim
from ruda.core import DTypeError, OptionError, ShapeError
from ruda.kernels import use, zeros
from ruda.kernels.plan import plans
from tests.support.arrays import assert_same, normal, on_device
from tests.support.runtimes import twin
from tests.support.single_precision import supported


@pytest.mark.parametrize(
    ("shape", "density"),
    [((7, 13), 0.5), ((1, 4200), 0.02), ((3, 17), 0), ((3, 0), 1), pytest.param((31, 333), 1, marks=pytest.mark.large)],
)
def test_nonzero_lists_indices_in_row_major_order(rng, shape, density):
    mask = rng.random(shape) < density
    for found, expected in zip(prim.nonzero(mask), np.nonzero(mask), strict=True):
        assert_same(found, expected)


@pytest.mark.host
def test_nonzero_needs_no_new_plan_for_another_count():
    known = []
    for count in (40, 1, 105, 77):
        mask = np.arange(105).reshape(3, 5, 7) * 11 % 105 < count
        for found, expected in zip(prim.nonzero(mask), np.nonzero(mask), strict=True):
            assert found.numpy().tolist() == expected.tolist()
        known.append(len(plans))
    assert known[1:] == known[:1] * 3


@pytest.mark.host
def test_nan_is_not_zero_and_negative_zero_is():
    x = np.array([[np.nan, -0.0], [0, 2]], np.float32)
    assert [part.numpy().tolist() for part in prim.nonzero(on_device(x, "reversed_axes"))] == [[0, 1], [0, 1]]


@pytest.mark.host
@pytest.mark.parametrize("axis", [None, 0, -1])
def test_compress_takes_a_condition_that_may_be_short(rng, axis):
    x, condition = normal(rng, 6, 5), np.array([True, False, True, True])
    assert_same(prim.compress(condition, x, axis), np.compress(condition, x, axis))


@pytest.mark.host
def test_compress_refuses_a_condition_that_holds_past_the_end():
    with pytest.raises(IndexError, match="compress: index 2 is out of range"):
        prim.compress([False, False, True], [1.0, 2.0]).numpy()


@pytest.mark.host
def test_bincount_counts_or_sums_weights(rng):
    x, weights = rng.integers(0, 9, 30), rng.integers(-4, 5, 30).astype(np.float32)
    assert_same(prim.bincount(x, minlength=12), np.bincount(x, minlength=12))
    assert_same(prim.bincount(x, weights), np.bincount(x, weights).astype(np.float32))
    assert_same(prim.bincount([], minlength=2), np.zeros(2, np.int64))


@pytest.mark.host
def test_integer_weights_are_summed_exactly(runtime):
    assert_same(prim.bincount([0, 0], [16777216, 1]), np.bincount([0, 0], [16777216, 1]))
    with use(twin(runtime, float64=False)):
        assert_same(prim.bincount([0, 0], [16777216, 1]), np.array([16777217]))


@pytest.mark.host
def test_millions_of_weights_in_one_bin_beside_a_far_one():
    x, weights = np.append(np.zeros(2**21, int), 2**21), np.full(2**21 + 1, 0.1, np.float32)
    np.testing.assert_allclose(prim.bincount(x, weights).numpy(), np.bincount(x, weights), rtol=1e-6)


@pytest.mark.host
def test_a_search_loses_no_digits():
    a = np.arange(2**24, 2**24 + 4)
    for v in (2**24 + 1.5, [2**24 + 1.5], np.float32(2**24 + 2), 1e60):
        assert_same(prim.searchsorted(a, v, "right"), np.searchsorted(a, v, "right"))


@pytest.mark.parametrize("side", ["left", pytest.param("right", marks=pytest.mark.host)])
@pytest.mark.parametrize("length", [0, 1, 2, 37])
def test_searchsorted_with_ties_and_nans(rng, side, length):
    pool = np.array([-np.inf, -1, -0.0, 0, 1, 2, np.inf, np.nan], np.float32)
    a, v = np.sort(rng.choice(pool, length)), rng.choice(pool, (5, 9))
    assert_same(prim.searchsorted(a, v, side), np.searchsorted(a, v, side))


@pytest.mark.host
def test_searchsorted_takes_a_sorter_and_scalars_of_any_size():
    a = np.array([5, -3, 100], np.int8)
    assert prim.searchsorted(a, 1000, sorter=[1, 0, 2]).item() == 3
    assert prim.searchsorted(np.array([0.1, 0.2], supported(np.dtype(float))), 0.1, "right").item() == 1


@pytest.mark.host
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: prim.nonzero(1), ShapeError, "nonzero: x has no axes"),
        (lambda: prim.compress([[True]], [1]), ShapeError, "compress: condition must have one axis"),
        (lambda: prim.bincount([1, -2]), ValueError, "bincount: x must not be negative, but holds -2"),
        (lambda: prim.bincount([1.0]), DTypeError, "bincount: x must be integers"),
        (lambda: prim.bincount([1], [1.0, 2.0]), ShapeError, "bincount: weights have shape"),
        (lambda: prim.bincount([1], minlength=-1), OptionError, "bincount: minlength"),
        (lambda: prim.searchsorted(zeros((2, 2)), 1), ShapeError, "searchsorted: .* one axis"),
        (lambda: prim.searchsorted([1], 1, "middle"), OptionError, "searchsorted: side"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.host
@pytest.mark.float64
def test_python_floats_are_looked_up_in_the_precision_of_the_sequence():
    assert_same(prim.searchsorted(np.array([0.1, 0.2]), [0.1, 0.2]), np.array([0, 1]))


@pytest.mark.host
def test_a_count_may_be_of_a_subclass_of_int():
    two = enum.IntEnum("Count", "one two").two
    assert prim.bincount([0], minlength=two).numpy().tolist() == [1, 0]
    assert prim.topk([1, 3, 2], two).values.numpy().tolist() == [3, 2]
    assert prim.pad([1], two).numpy().tolist() == [0, 0, 1, 0, 0]
