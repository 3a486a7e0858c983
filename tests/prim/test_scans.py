import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ruda import prim
from ruda.core import DTypeError, KernelError, OptionError, ShapeError, bfloat16
from ruda.kernels import asarray, full, use, zeros
from ruda.kernels.dsl import maximum, where
from tests.support.arrays import assert_close, assert_same, layouts, normal, on_device, seeds
from tests.support.runtimes import twin
from tests.support.single_precision import supported


def small(rng, *shape):
    """Floats whose sums are exact in any order."""
    return rng.integers(-4, 5, shape).astype(np.float32)


def compose(f, g):
    """Of maps `v -> a * v + b` on 16 bits, packed as `a << 16 | b`. It does not commute."""
    return ((f >> 16) * (g >> 16)) << 16 | ((f & 0xFFFF) * (g >> 16) + g) & 0xFFFF


def composed(maps, exclusive):
    """Along the first axis, one at a time."""
    found = [np.full(maps.shape[1:], 1 << 16, np.uint32)]
    for each in maps:
        found.append(compose(found[-1], each))
    return np.array(found[:-1] if exclusive else found[1:])


@pytest.mark.parametrize(("shape", "axis"), [((3, 1), 1), ((5, 37), 1), ((3, 700), -1), ((21, 35), 0), ((2, 9, 20), 1)])
def test_cumsum_along_short_and_long_lines(rng, shape, axis):
    x = small(rng, *shape)
    assert_same(prim.cumsum(x, axis), np.cumsum(x, axis))


@pytest.mark.large
@pytest.mark.parametrize(("shape", "axis"), [((300_001,), 0), ((20_001, 17), 0), ((4, 2100), 0)])
def test_few_lines_are_cut_into_chunks_and_many_into_strips(rng, shape, axis):
    x = small(rng, *shape)
    assert_same(prim.cumsum(x, axis), np.cumsum(x, axis))


@pytest.mark.host
@given(st.lists(st.integers(0, 40), min_size=1, max_size=3), st.data(), layouts, seeds)
def test_cumsum_of_any_view(shape, data, layout, rng):
    x, axis = small(rng, *shape), data.draw(st.sampled_from([None, *range(-len(shape), 0)]))
    assert_same(prim.cumsum(on_device(x, layout), axis), np.cumsum(x, axis))


@pytest.mark.parametrize(
    ("shape", "axis", "exclusive", "reverse"),
    [
        ((2, 203), 1, False, False),
        ((2, 200), 1, True, True),
        ((23, 18), 0, True, True),
        pytest.param((3001, 2), 0, False, True, marks=pytest.mark.large),
    ],
)
def test_an_operator_that_does_not_commute(rng, shape, axis, exclusive, reverse):
    maps = rng.integers(0, 2**32, shape, np.uint32) | 1 << 16
    walked = np.moveaxis(maps, axis, 0)[:: -1 if reverse else 1]
    expected = np.moveaxis(composed(walked, exclusive)[:: -1 if reverse else 1], 0, axis)
    assert_same(prim.scan(maps, compose, 1 << 16, axis, exclusive=exclusive, reverse=reverse), expected)


@pytest.mark.gpu_schedule
@pytest.mark.parametrize(("length", "launches"), [(8001, 1), (600_001, 2)])
def test_a_gpu_scans_one_long_line_in_order_in_at_most_two_launches(runtime, rng, length, launches):
    x = np.where(rng.random(length) < 30 / length, rng.integers(1, 99, length), 0).astype(np.int32)
    latest = np.maximum.accumulate(np.where(x != 0, np.arange(x.size), 0))
    with use(twin(runtime, compute_units=132)) as gpu:
        assert_same(prim.scan(x, lambda a, b: where(b != 0, b, a), 0), x[latest])
        assert gpu.stats().launches == launches


@pytest.mark.oclgrind
def test_a_scan_in_chunks_is_free_of_races(rng):
    x = rng.integers(-9, 9, 4500)
    assert_same(prim.cumsum(x), np.cumsum(x))


@pytest.mark.host
def test_chunks_of_one_long_line_keep_their_order(rng):
    x = np.where(rng.random(600_001) < 1e-5, rng.integers(1, 99, 600_001), 0).astype(np.int32)
    latest = np.maximum.accumulate(np.where(x != 0, np.arange(x.size), 0))
    assert_same(prim.scan(x, lambda a, b: where(b != 0, b, a), 0), x[latest])


@pytest.mark.host
@pytest.mark.parametrize("columns", [1, 16])
def test_running_sums_stay_accurate_for_millions_of_terms(columns):
    count = 2**26 // columns
    found = prim.cumsum(full((count, columns), 0.1), 0)[2**10 - 1 :: 2**10, -1].numpy()
    np.testing.assert_allclose(found, np.float64(np.float32(0.1)) * np.arange(2**10, count + 1, 2**10), rtol=1e-6)


@pytest.mark.host
def test_sums_carry_infinities_and_the_sign_of_zero():
    x = np.ones((2, 100), np.float32)
    x[0, 3], x[0, 70], x[1] = np.inf, -np.inf, -0.0
    with np.errstate(invalid="ignore"):
        expected = np.cumsum(x, 1)
    found = prim.cumsum(x, 1)
    assert_same(found, expected)
    assert np.signbit(found.numpy()[1]).all()


@pytest.mark.large
def test_halves_are_rounded_once(rng):
    x = normal(rng, 2, 1000, dtype=bfloat16) + bfloat16.type(1)
    assert_close(prim.cumsum(x, 1), np.cumsum(x.astype(np.float64), 1), bfloat16)


@pytest.mark.parametrize("length", [300, pytest.param(10_000, marks=pytest.mark.large)])
def test_partial_products_may_overflow_where_the_running_one_does_not(length):
    x = np.array([[0] + [1e30] * (length - 1), [2.0**-140, 2.0**127, 2.0**127, 2.0**-114] * (length // 4)], np.float32)
    assert_same(prim.cumprod(x, 1), np.cumprod(x, 1))


@pytest.mark.parametrize("has_float64", [pytest.param(True, marks=[pytest.mark.host, pytest.mark.float64]), False])
def test_partial_sums_may_overflow_where_the_running_one_does_not(runtime, has_float64):
    x = np.tile(np.array([-1, 0, 1, 1, 0, 0, -1, 0], np.float32) * 2**127, 30)
    with use(twin(runtime, float64=has_float64)):
        assert_same(prim.cumsum(x), np.cumsum(x))


@pytest.mark.host
@pytest.mark.parametrize(("shape", "axis"), [((600_000,), 0), ((5000, 40), 0)])
def test_on_a_cpu_sums_of_weights_never_fall_and_stay_level_across_zeros(runtime, rng, shape, axis):
    x = rng.random(shape, np.float32) * (rng.random(shape) < 0.3)
    with use(twin(runtime, "cpu")):
        steps = np.diff(prim.cumsum(x, axis).numpy(), axis=axis)
    assert steps.min() == 0
    assert not steps[x[1:] == 0].any()


@pytest.mark.host
@pytest.mark.parametrize(("dtype", "exponent"), [(np.float32, 127), (np.float64, 1023)])
def test_a_long_line_recovers_from_a_stretch_of_extreme_numbers(dtype, exponent):
    terms, factors = np.zeros(600_000, dtype), np.ones(600_000, dtype)
    terms[[5, 300_001, 300_002, 300_003, 500_000]] = np.array([-1, 1, 1, -1, 1]) * 2.0**exponent
    factors[[5, 300_001, 300_002, 500_000]] = 2.0 ** np.array([exponent, -exponent, -exponent + 1, 3])
    assert_same(prim.cumsum(terms), np.cumsum(terms))
    assert_same(prim.cumprod(factors), np.cumprod(factors))


def test_complex_products(rng):
    x = rng.choice(np.array([1, -1, 1j, -1j], np.complex64), (2, 75))
    assert_same(prim.cumprod(x, 1), np.cumprod(x, 1))


@pytest.mark.host
def test_types_and_extremes(rng):
    integers = rng.integers(-100, 100, 50).astype(np.int8)
    assert_same(prim.cumsum(integers), np.cumsum(integers, dtype=np.int64))
    assert_same(prim.cumsum(integers > 0), np.cumsum(integers > 0, dtype=np.int64))
    assert_same(prim.cumprod(integers | 1, dtype=np.int8), np.cumprod(integers | 1, dtype=np.int8))
    assert_same(prim.cummin(integers), np.minimum.accumulate(integers))
    floats = normal(rng, 50, dtype=supported(np.dtype(float)))
    floats[30] = np.nan
    assert_same(prim.cummax(floats), np.maximum.accumulate(floats))
    pairs = (small(rng, 50) + 1j * small(rng, 50)).astype(np.complex64)
    assert_same(prim.cumsum(pairs), np.cumsum(pairs))
    assert_same(prim.scan(pairs, lambda a, b: a + b, 0, exclusive=True), np.cumsum(pairs) - pairs)


@pytest.mark.slow
def test_a_line_of_more_than_2_to_the_32_elements():
    x = zeros(2**32 + 1, np.uint8)
    x[0] = x[-1] = 1
    found = prim.cumsum(x, dtype=np.uint8)
    assert (prim.min(found[:-1]).item(), prim.max(found[:-1]).item(), found[-1].item()) == (1, 1, 2)


def test_empty_and_0d_tensors():
    assert prim.cumsum(zeros((3, 0)), 1).shape == (3, 0)
    assert_same(prim.cumsum(asarray(2.5)), np.array([2.5], np.float32))


@pytest.mark.host
def test_another_identity_or_length_compiles_nothing(runtime):
    prim.scan(zeros(100), maximum, -np.inf, exclusive=True)
    before = runtime.stats().compiles
    assert prim.scan(zeros(333), lambda a, b: maximum(a, b), -7, exclusive=True)[0].item() == -7
    assert runtime.stats().compiles == before


@pytest.mark.host
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: prim.cumsum([1, 2], 1), ShapeError, "cumsum: axis 1 is out of range"),
        (lambda: prim.cummax([1j]), DTypeError, "cummax: x is complex64"),
        (lambda: prim.cumsum([1j], dtype=np.float32), DTypeError, "cumsum: .* imaginary part"),
        (lambda: prim.scan([1], maximum, 0.5), DTypeError, "scan: identity 0.5 does not fit int64"),
        (lambda: prim.scan([1], maximum, None), OptionError, "scan: identity must be a number"),
        (lambda: prim.scan([1], "add", 0), OptionError, "scan: op must be a function"),
        (lambda: prim.scan([1], max, 0), KernelError, "no truth value"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
