import math
import operator

import numpy as np
import pytest

from ruda.core import bfloat16, float16, float32, float64, int8, int16, int32, int64, uint8, uint32
from ruda.kernels import asarray, dsl, empty
from ruda.kernels.dsl import global_id, kernel
from ruda.kernels.skeletons.axes import Divisor, transpose
from tests.support.arrays import assert_same


@kernel
def lanewise(functions, a, b, out, lanes, size):
    at = global_id() * lanes
    for place, function in enumerate(functions):
        out.store(place * size + at, function(a.load(at, lanes), b.load(at, lanes)))


def run(functions, a, b, lanes, group=1):
    out = empty((len(functions), len(a)), a.dtype)
    lanewise.launch(functions, asarray(a), asarray(b), out, lanes, len(a), grid=len(a) // lanes // group, group=group)
    return out


ARITHMETIC = (
    operator.add,
    operator.sub,
    operator.mul,
    operator.floordiv,
    operator.mod,
    operator.lt,
    operator.eq,
    operator.ge,
    lambda a, b: a // 4,
    lambda a, b: a % 8,
    lambda a, b: a // 3,
    lambda a, b: 7 % b,
    lambda a, b: abs(a) ** 2,
    lambda a, b: (a > 0) & ~(b > 2) | (a == b),
)


@pytest.mark.parametrize(
    ("dtype", "lanes", "group"),
    [
        (int32, 1, 4),
        (int32, 16, 1),
        (int8, 1, 1),
        (int8, 16, 2),
        (int16, 4, 2),
        (int64, 8, 2),
        (int64, 16, 1),
        (uint8, 8, 1),
        (uint32, 2, 2),
        (float32, 1, 1),
        (float32, 16, 2),
        (float64, 8, 1),
    ],
)
def test_operators_mean_what_they_do_in_python(dtype, lanes, group, rng):
    a = rng.integers(0 if dtype.kind == "u" else -11, 12, 64).astype(dtype)
    b = rng.choice([1, 2, 3, 5] if dtype.kind == "u" else [-5, -3, -1, 1, 2, 7], 64).astype(dtype)
    expected = np.array([function(a, b) for function in ARITHMETIC]).astype(dtype)
    assert_same(run(ARITHMETIC, a, b, lanes, group), expected)


@pytest.mark.parametrize(("dtype", "lanes"), [(float32, 1), (float32, 16), (float64, 4)])
def test_math_functions(dtype, lanes, rng):
    names = ["exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "tanh", "erf", "erfc", "floor", "ceil"]
    x = rng.uniform(0.1, 3, 16).astype(dtype)
    functions = [lambda a, _, name=name: getattr(dsl, name)(a) for name in (*names, "rsqrt")]
    expected = [[getattr(math, name)(v) for v in x.tolist()] for name in names] + [x.astype(float64) ** -0.5]
    np.testing.assert_allclose(run(functions, x, x, lanes).numpy(), expected, rtol=20 * np.finfo(dtype).eps)


@pytest.mark.parametrize("group", [1, 2])
def test_a_huge_angle_does_not_disturb_the_other_lanes(group):
    x = np.array([3e-3, 1e30, 1e-5, 5000, 1e8, -2e-4, 1.5, 1e5], float32)
    expected = [np.sin(x.astype(float64)), np.cos(x.astype(float64))]
    functions = (lambda a, _: dsl.sin(a), lambda a, _: dsl.cos(a))
    np.testing.assert_allclose(run(functions, x, x, 4, group).numpy(), expected, rtol=1e-6)


@pytest.mark.parametrize("lanes", [1, 4])
def test_minimum_and_maximum_pass_nan_on(lanes):
    a, b = np.array([[1, np.nan, 3, -np.inf], [2, 5, np.nan, 0]], float32)
    assert_same(run((dsl.minimum, dsl.maximum), a, b, lanes), [np.minimum(a, b), np.maximum(a, b)])


@pytest.mark.parametrize("dtype", [int64, float32, float64])
def test_extreme_constants_are_exact(dtype):
    limits = np.iinfo(dtype) if dtype == int64 else np.finfo(dtype)
    numbers = [limits.min, limits.max] + ([] if dtype == int64 else [math.inf, -math.inf, math.nan, 0.1, 1e-30, 1e16])
    functions = [lambda *_, number=number: dsl.constant(number, dtype) for number in numbers]
    assert_same(run(functions, np.zeros(1, dtype), np.zeros(1, dtype), 1), np.array(numbers, dtype)[:, None])


@pytest.mark.parametrize("dtype", [float16, bfloat16])
@pytest.mark.parametrize(("lanes", "group"), [(1, 1), (16, 1), (8, 2)])
def test_halves_round_to_nearest_even_and_widen_exactly(dtype, lanes, group, rng):
    halves = rng.integers(0, 2**16, 96).astype(np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        ties = (halves.astype(float64) + (halves.view(np.uint16) + 1).view(dtype).astype(float64)) / 2
        payload = np.array([0x7F800001, 0xFFFFFFFF], np.uint32).view(float32)
        special = [0.0, -0.0, np.inf, -np.inf, 65519.9, 65520, 3.4e38, 6e-8, 2e-8]
        x = np.concatenate([ties.astype(float32), payload, np.array(special, float32), rng.random(21, float32)])
        expected = x.astype(dtype)
    narrow, wide, shape = empty(128, dtype), empty(128), {"grid": 128 // lanes // group, "group": group}
    for source, target in ((asarray(x), narrow), (narrow, wide)):
        lanewise.launch([lambda a, _: a], source, source, target, lanes, 128, **shape)
    assert_same(narrow, expected)
    assert_same(wide, expected.astype(float32))


@pytest.mark.parametrize("lanes", [1, 2, 4, 8, 16])
def test_a_square_of_vectors_is_transposed(lanes):
    @kernel
    def transposed(x, out, lanes):
        for i, row in enumerate(transpose([x.load(i * lanes, lanes) for i in range(lanes)])):
            out.store(i * lanes, row)

    x, out = np.arange(lanes * lanes, dtype=float32).reshape(lanes, lanes), empty((lanes, lanes))
    transposed.launch(asarray(x), out, lanes, grid=1, group=1)
    assert_same(out, x.T)


def test_division_by_multiplication_is_exact_for_every_32_bit_index(rng):
    @kernel
    def divide(x, divisor, out):
        out[global_id()] = divisor.divmod(x[global_id()])[0]

    for divisor in (1, 2, 3, 7, 49, 641, 2**16 + 1, 2**29, 2**30 - 1):
        top = (2**31 - 1) // divisor * divisor
        x, out = (
            np.array([0, divisor - 1, divisor, top - 1, top, 2**31 - 1, *rng.integers(0, 2**31, 10)]),
            empty(16, int32),
        )
        divide.launch(asarray(x, int32), Divisor.of(divisor), out, grid=1, group=16)
        assert_same(out, (x // divisor).astype(int32))
