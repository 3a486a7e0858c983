import functools
import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra import numpy as arrays

import ruda.kernels as rk
from ruda import prim
from ruda.core import DTypeError, OptionError, ShapeError, bfloat16, complex64, float16, float32, float64
from ruda.kernels import asarray
from tests.support.arrays import assert_close, assert_same, is_channels_last, layouts, normal, on_device, seeds
from tests.support.runtimes import Planner, twin

host, large = pytest.mark.host, pytest.mark.large


def assert_sums(tensor, x, axis, tolerance=1e-5):
    """A sum's error is measured against the sum of the sizes."""
    x = x.astype(np.result_type(float64, x.dtype if x.dtype.kind == "c" else float64))
    assert tensor.shape == x.sum(axis).shape
    assert (abs(tensor.numpy().astype(x.dtype) - x.sum(axis)) <= tolerance * abs(x).sum(axis)).all()


@pytest.mark.parametrize(
    ("shape", "axis", "layout"),
    [
        ((4099,), None, "contiguous"),
        ((4099,), None, "offset"),
        ((37, 40), 1, "contiguous"),
        ((5, 333), 1, "offset"),
        ((133, 3), 1, "contiguous"),
        ((600, 12), 0, "offset"),
        ((5, 6, 33), (0, 2), "sliced"),
        pytest.param((300_001,), None, "contiguous", marks=large),
        pytest.param((5, 70_000), 1, "contiguous", marks=large),
        pytest.param((1100, 4100), 0, "contiguous", marks=large),
        pytest.param((30_001, 7), 0, "contiguous", marks=large),
        pytest.param((50_001, 3), 0, "contiguous", marks=large),
    ],
)
def test_sums_in_each_shape_of_problem(shape, axis, layout, rng):
    x = normal(rng, *shape)
    assert_sums(prim.sum(on_device(x, layout), axis), x, axis)


@large
@given(arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=18), layouts, seeds)
def test_any_axes_of_any_view(shape, layout, rng):
    x, axis = rng.integers(-99, 99, shape, np.int32), tuple(a for a in range(len(shape)) if rng.random() < 0.6)
    assert_same(prim.sum(on_device(x, layout), axis, keepdims=True), x.sum(axis, keepdims=True))


@host
@pytest.mark.parametrize(("shape", "axis"), [((2**26,), None), ((2**22, 16), 0)])
def test_sums_stay_accurate_at_2_to_the_26_terms(shape, axis):
    np.testing.assert_allclose(prim.sum(rk.full(shape, 0.1), axis).numpy(), shape[0] * 0.1, rtol=3e-6)


@pytest.mark.parametrize(("dtype", "axis"), [(float16, 1), (bfloat16, 0), (complex64, 1)], ids=str)
def test_halves_and_complex_numbers(dtype, axis, rng):
    x = normal(rng, 48, 144).view(dtype) if dtype == complex64 else 1 + normal(rng, 48, 72, dtype=dtype)
    result = prim.sum(x, axis)
    assert result.dtype == x.dtype
    assert_sums(result, x, axis, 4e-3 if x.itemsize == 2 else 1e-6)


@host
def test_result_types():
    small = np.full(300, 200, np.uint8)
    assert_same(prim.sum(small), np.int64(60_000))
    assert_same(prim.sum(small, dtype=np.int8), small.sum(dtype=np.int8))
    assert_same(prim.sum(small > 0), np.int64(300))
    assert_same(prim.sum(np.full(300, 1.75, float32), dtype=int), np.int64(300))
    assert_same(prim.sum(np.full(300, 1000, float16), dtype=float32), float32.type(300_000))
    assert_same(prim.mean(np.full(300, 1000, float16)), float16.type(1000))
    assert_same(prim.mean(small), float32.type(200))
    assert_same(prim.prod(np.arange(1, 31)), np.arange(1, 31).prod())
    assert_same(prim.prod(np.full(30, 1j, complex64)), complex64.type(-1))
    assert is_channels_last(prim.sum(on_device(np.ones((2, 3, 4, 5), float32), "channels_last"), 2, keepdims=True))


@pytest.mark.parametrize(("shape", "axis"), [((3, 700), 1), pytest.param((9000, 12), 0, marks=large)])
def test_variance_survives_a_large_mean(shape, axis, rng):
    x = 50_000 + normal(rng, *shape)
    assert_close(prim.var(x, axis, ddof=1), x.astype(float64).var(axis, ddof=1))


@pytest.mark.parametrize("has_float64", [pytest.param(True, marks=[host, pytest.mark.float64]), False])
def test_variance_of_huge_and_tiny_numbers(runtime, has_float64, rng):
    x = (rng.uniform(-1, 1, (5, 70)) * np.c_[[3.4e38, 3e30, 1e19, 1e-25, 1e-37]]).astype(float32)
    with rk.use(twin(runtime, float64=has_float64)):
        np.testing.assert_allclose(prim.std(x, 1).numpy(), x.astype(float64).std(1), rtol=1e-5)
        np.testing.assert_allclose(prim.var(x[2:3], 1).numpy(), x[2:3].astype(float64).var(1), rtol=1e-5)


@host
@pytest.mark.float64
def test_spreads_of_huge_doubles_and_complex_numbers():
    assert prim.std(np.array([3e200, -3e200])).item() == 3e200
    assert prim.std(np.array([3e30j, -3e30j], complex64)).item() == float32.type(3e30)


@host
@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.float64
def test_extreme_doubles_among_ordinary_ones(axis, rng):
    x = 1 + rng.uniform(-0.01, 0.01, (700, 90))
    x[400:404, 8], x[600, 8:40:8] = [1e-200, 1e-200, 1e200, 1e200], [1e200, 1e-200, 1e-200, 1e200]
    np.testing.assert_allclose(prim.prod(x, axis).numpy(), np.exp(np.log(x).sum(axis)), rtol=1e-9)
    unit = x.max(axis, keepdims=True)
    np.testing.assert_allclose(prim.std(x, axis).numpy(), (x / unit).std(axis) * unit.squeeze(axis), rtol=1e-11)


def test_partial_sums_may_overflow_where_the_whole_does_not():
    x = np.tile(np.array([2.0**127, -(2.0**127)], float32), 100)[:-1]
    assert prim.sum(x).item() == 2.0**127
    assert prim.mean(abs(x)).item() == 2.0**127


def test_partial_products_may_overflow_where_the_whole_does_not():
    x = np.tile(np.array([[2.0**127, 2.0**-140, 2.0**13, -1]], float32), (3, 51))
    x[1], x[2, 9] = [0] + [1e30] * 203, np.inf
    assert prim.prod(x, 1).numpy().tolist() == [-1, 0, -np.inf]


@host
def test_complex_and_degenerate_variances(rng):
    z = normal(rng, 90).view(complex64)
    assert_close(prim.std(z), z.astype(complex).std())
    assert np.isnan(prim.var(np.ones(1, float32), ddof=1).item())
    assert prim.var([1.0, 2], ddof=5).item() == np.inf


@pytest.mark.parametrize(
    ("name", "shape", "axis", "layout"),
    [
        ("argmax", (6, 300), 1, "contiguous"),
        ("argmin", (70, 12), 0, "contiguous"),
        ("max", (6, 300), 1, "contiguous"),
        pytest.param("argmax", (300, 400), None, "reversed_axes", marks=large),
        pytest.param("min", (70, 12), 0, "flipped", marks=host),
    ],
)
def test_extremes_give_the_first_nan_or_the_first_of_a_tie(name, shape, axis, layout, rng):
    x = rng.integers(-4, 5, shape).astype(float32)
    for spoiled in (x, np.where(rng.random(shape) < 0.01, np.nan, x), np.full(shape, np.inf), np.full(shape, -np.inf)):
        assert_same(
            getattr(prim, name)(on_device(spoiled.astype(float32), layout), axis),
            getattr(np, name)(spoiled.astype(float32), axis),
        )


@host
def test_the_starting_value_may_tie_with_the_data():
    assert [prim.argmax(x).item() for x in ([-np.inf], [2, np.nan, 9, np.nan], [1.0, 5, 5])] == [0, 1, 1]
    assert prim.argmin(np.full(50, 127, np.int8)).item() == 0
    assert prim.max(np.full(50, 2**64 - 1, np.uint64)).item() == 2**64 - 1


def test_any_and_all():
    flags = np.zeros((3, 150), bool)
    flags[1], flags[2, 149] = True, True
    assert_same(prim.any(flags, 1), [False, True, True])
    assert_same(prim.all(flags, 1), [False, True, False])


@host
def test_no_elements_give_the_identity():
    x = rk.empty((0, 3))
    for name, expected in {"sum": 0, "prod": 1, "mean": np.nan, "var": np.nan, "any": False, "all": True}.items():
        np.testing.assert_array_equal(getattr(prim, name)(x, 0).numpy(), [expected] * 3, name)
    assert prim.max(x, 1).shape == (0,)


def compose(f, g):
    """Affine maps modulo 2 ** 16, with the factor in the high half. They associate but do not commute."""
    return ((f >> 16) * (g >> 16) << 16) | ((f & 0xFFFF) * (g >> 16) + (g & 0xFFFF)) & 0xFFFF


@pytest.mark.parametrize(
    ("shape", "axis", "layout"),
    [
        ((4301,), None, "contiguous"),
        ((150, 12), 0, "contiguous"),
        pytest.param((3, 9, 20), (0, 2), "reversed_axes", marks=large),
    ],
)
def test_a_users_operator_need_not_commute(shape, axis, layout, rng):
    x = rng.integers(0, 2**32, shape, np.uint32) | 1 << 16
    axes = np.atleast_1d(0 if axis is None else axis)
    terms = np.moveaxis(x, axes, range(len(axes))).reshape(np.prod([shape[a] for a in axes]), -1)
    expected = functools.reduce(compose, terms)
    assert_same(prim.reduce(on_device(x, layout), compose, 1 << 16, axis).reshape(-1), expected)


@host
def test_identities_are_arguments(runtime):
    x = np.array([[12, 10, 9] * 11], np.int32)
    assert_same(prim.reduce(x, operator.and_, -1, 1, keepdims=True), np.array([[8]], np.int32))
    before = len(runtime._handles)
    assert prim.reduce(x, lambda a, b: a & b, 15, 1).item() == 8
    assert len(runtime._handles) == before
    assert prim.reduce([-7, -9], prim.maximum, -np.inf).item() == -7
    assert prim.reduce([0.0, 1.0], prim.logaddexp, -np.inf).item() == pytest.approx(np.logaddexp(0, 1))


@host
@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda x: prim.sum(x, 2), IndexError, "sum: axis 2 is out of range"),
        (lambda x: prim.sum(x, (0, -2)), ShapeError, r"sum: axis \(0, -2\) names an axis twice"),
        (lambda x: prim.sum(x, 1.0), ShapeError, "sum: axis must be an integer"),
        (lambda x: prim.argmax(x[:0], 0), ShapeError, "argmax: .* no element to choose"),
        (lambda x: prim.max([1j]), DTypeError, "max: needs bool, integer or float operands"),
        (lambda x: prim.sum([1j], dtype=float32), DTypeError, "sum: dtype float32 would lose the imaginary part"),
        (lambda x: prim.mean(x, dtype=int), DTypeError, "mean: dtype must be a float or complex type"),
        (lambda x: prim.var(x, ddof="1"), OptionError, "var: ddof must be a finite real number"),
        (lambda x: prim.reduce(x, "add", 0), OptionError, "reduce: op must be a function"),
        (lambda x: prim.reduce([1], prim.maximum, 0.5), DTypeError, "reduce: identity 0.5 does not fit int64"),
        (lambda x: prim.reduce([1], operator.truediv, 1), DTypeError, "reduce: op gives float32 but x is int64"),
    ],
)
def test_bad_input_is_named(action, error, message):
    with pytest.raises(error, match=message):
        action(rk.zeros((2, 3)))


@pytest.mark.slow
def test_more_than_2_to_the_32_elements():
    x = rk.zeros(2**32 + 3, np.uint8)
    x[-2] = 5
    x += 1
    assert prim.sum(x).item() == 2**32 + 8
    assert prim.argmax(x).item() == 2**32 + 1
    assert prim.max(x[3:].reshape(-1, 256), 0).numpy()[-3:].tolist() == [1, 6, 1]


@pytest.mark.host
def test_an_axis_just_past_32_bits_can_be_planned():
    x = asarray(np.ones((2, 1), np.float32), runtime=Planner("cpu")).expand(2, 2**32 + 1)
    assert prim.sum(x).shape == ()


@large
def test_many_short_rows_give_their_first_least_element(rng):
    x = rng.integers(0, 9, (8000, 17)).astype(np.float32)
    x[::5, 11] = np.nan
    assert_same(prim.argmin(x, 1), x.argmin(1))
