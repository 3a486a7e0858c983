"""What each elementwise function computes. Many share a kernel here, by way of `elementwise`, to save compiles."""

import itertools

import ml_dtypes
import numpy as np
import pytest
import torch

from ruda import prim
from ruda.core import DTypeError, OptionError, bfloat16, complex64, complex128, float16, float32, float64
from ruda.kernels import asarray
from tests.support.arrays import assert_close, assert_same, normal
from tests.support.single_precision import supported

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

OWN_ON_A_CPU = ["exp", "expm1", "log", "log1p", "log2", "sin", "cos", "tan", "tanh", "erf"]
ON_COMPLEX = "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan sinh cosh tanh".split()  # noqa: SIM905
ON_COMPLEX += "arcsin arccos arctan arcsinh arccosh arctanh sign square reciprocal abs angle".split()  # noqa: SIM905
EXACT = "negative positive abs sign floor ceil trunc rint round isnan isinf isfinite signbit logical_not conj".split()  # noqa: SIM905
OF_TWO = "copysign fmod remainder minimum maximum fmin fmax logical_and logical_or logical_xor".split()  # noqa: SIM905
SPECIAL = [-np.inf, -1e30, -7.5, -2, -1, -0.5, -0.0, 0, 1e-40, 0.5, 1, 2.5, 3, 1e30, np.inf, np.nan]
REFERENCES = {
    "erf": lambda x: torch.erf(torch.from_numpy(x)).numpy(),
    "erfc": lambda x: torch.erfc(torch.from_numpy(x)).numpy(),
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


def together(names, *operands):
    results = prim.elementwise(lambda *values: tuple(getattr(prim, name)(*values) for name in names))(*operands)
    wide = [x.astype({"f": float64, "c": complex128}.get(x.dtype.kind, x.dtype)) for x in operands]
    for name, result in zip(names, results, strict=True):
        yield name, result.numpy(), (REFERENCES.get(name) or getattr(np, name))(*wide)


def every_pair(values, dtype):
    return np.array(list(itertools.product(values, values)), dtype).T.copy()


def assert_within_ulps(name, got, expected, ulps):
    rounded = expected.astype(got.dtype)
    regular = np.isfinite(rounded) & (expected != 0)
    np.testing.assert_array_equal(got[~regular], rounded[~regular], name)
    assert (np.signbit(got) == np.signbit(rounded))[~np.isnan(rounded)].all(), name
    assert (abs(got - expected)[regular] / np.spacing(abs(rounded[regular]))).max() <= ulps, name


@pytest.mark.host
def test_a_cpus_own_functions_are_within_a_few_ulps(rng):
    any_float = rng.integers(0, 2**32, 2**17, dtype=np.uint32).view(float32)
    near_zeros = np.arange(1, 2600) * (np.pi / 2)
    x = np.concatenate([any_float, normal(rng, 2**16), 50 * normal(rng, 2**16), near_zeros, SPECIAL]).astype(float32)
    for name, got, expected in together(OWN_ON_A_CPU, x):
        assert_within_ulps(name, got, expected, 5 if name == "tan" else 3)


@pytest.mark.host
@pytest.mark.skipif(np.finfo(np.longdouble).nmant < 63, reason="it needs a type that is more precise than float64")
def test_a_cpus_own_functions_of_doubles_are_within_two_ulps_and_tan_four(rng):
    any_double = rng.integers(0, 2**64, 2**15, dtype=np.uint64).view(float64)
    near_zeros = rng.integers(0, 2 ** rng.integers(1, 31, 2**14)) * (np.pi / 2)
    spread = rng.standard_normal(2**17) * 10 ** rng.uniform(-1, 2.7, 2**17)
    x = np.concatenate([any_double, near_zeros, spread, 1 + 1e-3 * spread, SPECIAL, [5e-324, 709.78, 709.79, -745.1]])
    names = ["exp", "expm1", "tanh", "log", "log1p", "log2", "log10", "sin", "cos", "tan"]
    for name, got, _ in together(names, x):
        assert_within_ulps(name, got, getattr(np, name)(x.astype(np.longdouble)), 4 if name == "tan" else 2)

    base = np.exp(rng.uniform(-1, 1, 2**17) * 10 ** rng.uniform(-3, 2.85, 2**17))
    pairs = [base, rng.uniform(-746, 710, 2**17) / np.log(base)], any_double.reshape(2, -1), spread.reshape(2, -1)
    whole = np.reshape(np.meshgrid(np.arange(-16.0, 17), np.arange(13.0)), (2, -1))
    a, b = np.concatenate([*pairs, every_pair([*SPECIAL, 5e-324, 1e308], float64), whole], axis=1)
    # A signalling NaN would lose its special cases.
    a, b = a + np.copysign(0, a), b + np.copysign(0, b)
    for name, got, _ in together(["hypot", "power"], a, b):
        assert_within_ulps(name, got, getattr(np, name)(a.astype(np.longdouble), b), 2)
    np.testing.assert_array_equal(got[-whole.shape[1] :], whole[0].astype(int) ** whole[1].astype(int))


@pytest.mark.large
@pytest.mark.parametrize("dtype", [float32, pytest.param(float64, marks=pytest.mark.host)], ids=str)
def test_real_functions_are_numpys(dtype, rng):
    x = np.concatenate([SPECIAL, 3 * rng.standard_normal(301)]).astype(dtype)
    for name, got, expected in together([*ON_COMPLEX, "cbrt", "erf", "erfc"], x):
        assert got.dtype == dtype
        assert_within_ulps(name, got, expected, 16 if name == "erfc" else 5)


@pytest.mark.large
def test_functions_of_two_floats_are_numpys(rng):
    a, b = np.concatenate([every_pair(SPECIAL, float32), 4 * normal(rng, 2, 99)], axis=1)
    for name, got, expected in together([*OF_TWO, "power", "hypot", "arctan2", "logaddexp"], a, b):
        np.testing.assert_allclose(
            got, expected.astype(got.dtype), 0 if name in OF_TWO[:2] else 1e-6, 2e-7, err_msg=name
        )


@pytest.mark.host
def test_powers_are_accurate_and_whole_ones_exact(rng):
    base = np.exp(rng.uniform(-1, 1, 2**16) * 10.0 ** rng.uniform(-3, 1.9, 2**16)).astype(float32)
    exponent = (rng.uniform(-104, 90, 2**16) / np.log(base)).clip(-1e9, 1e9).astype(float32)
    a, b = np.concatenate([[base, exponent], every_pair(SPECIAL, float32)], axis=1)
    assert_within_ulps("power", prim.power(a, b).numpy(), a.astype(float64) ** b, 5)
    a, b = np.meshgrid(np.arange(-16.0, 17, dtype=float32), np.arange(7, dtype=float32))
    assert_same(prim.power(a, b), (a.astype(float64) ** b).astype(float32))


@pytest.mark.large
def test_scalar_exponents_share_a_kernel(runtime, rng):
    x = asarray(abs(normal(rng, 37)) + 0.1)
    (x**1.25).numpy()
    before = len(runtime._handles)
    for exponent in (2, 3, 0.5, -0.5, -1, -2, 0, 1, 2.5):
        assert_close(x**exponent, x.numpy().astype(float64) ** exponent)
    assert len(runtime._handles) == before


@pytest.mark.parametrize("dtype", ["float32", *(pytest.param(t, marks=pytest.mark.host) for t in ("int8", "uint32"))])
def test_exact_functions_are_numpys(dtype):
    x = np.array(SPECIAL if dtype == "float32" else [-128, -3, 0, 1, 127]).astype(dtype)
    for name, got, expected in together(EXACT, x):
        assert got.dtype == (bool if expected.dtype == bool else dtype), name
        np.testing.assert_array_equal(got, expected.astype(got.dtype), name)


@pytest.mark.parametrize("dtype", [float16, *(pytest.param(t, marks=pytest.mark.host) for t in (bfloat16, float32))])
def test_neighbours_and_exponents_are_exact(dtype):
    limits = ml_dtypes.finfo(dtype)
    ends = [limits.smallest_subnormal, limits.tiny, -limits.tiny, limits.max, -limits.max]
    a, b = every_pair([*SPECIAL, *ends], dtype)
    np.testing.assert_array_equal(prim.nextafter(a, b).numpy().astype(float), np.nextafter(a, b).astype(float))
    for got, expected in zip(prim.frexp(a), np.frexp(a.astype(float)), strict=True):
        np.testing.assert_array_equal(got.numpy().astype(float), expected)
    a, power = np.meshgrid(
        a[:: len(SPECIAL) + len(ends)], [-(2**40), -280, -150, -149, -25, -1, 0, 16, 128, 276, 2**40]
    )
    expected = np.ldexp(a.astype(float), power.clip(-999, 999).astype("int32")).astype(dtype)
    np.testing.assert_array_equal(prim.ldexp(a, power).numpy().astype(float), expected.astype(float))


def test_divisors_and_bits_are_numpys():
    a, b = every_pair([-(2**63), -84, -1, 0, 18, 1836311903, 2971215073, 2**63 - 1], "int64")
    gcd, lcm, bits = prim.elementwise(lambda a, b: (prim.gcd(a, b), prim.lcm(a, b), prim.bitwise_count(a)))(a, b)
    assert_same(gcd, np.gcd(a, b))
    assert_same(lcm, np.lcm(a, b))
    assert_same(bits, np.bitwise_count(a))


@pytest.mark.host
def test_functions_of_two_integers_are_numpys():
    for name, got, expected in together(OF_TWO[1:], *every_pair([-(2**31), -7, -1, 0, 3, 2**31 - 1], "int32")):
        np.testing.assert_array_equal(got, expected, name, strict=True)


@pytest.mark.host
def test_complex_functions_are_numpys_on_both_sides_of_their_cuts(rng):
    parts = every_pair([-30, -2.5, -0.5, -1e-4, -0.0, 0, 1e-4, 0.5, 2.5, 30], float32)
    z = np.concatenate([parts, 2 * normal(rng, 2, 200)], axis=1).T.copy().view(complex64).ravel()
    z = z[z != 0]
    for name, got, expected in together([*ON_COMPLEX, "conj", "rint", "isnan", "isfinite", "logical_not"], z):
        assert got.dtype.kind == expected.dtype.kind
        np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-8, err_msg=name)


@pytest.mark.parametrize("dtype", [complex64, pytest.param(complex128, marks=pytest.mark.host)], ids=str)
def test_complex_arithmetic_is_numpys(dtype, rng):
    a, b = normal(rng, 2, 5, 74, dtype=np.finfo(dtype).dtype).view(dtype)
    a[0, :3], b[0, :3] = [1e30 + 1e30j, 1e-30j, 2j], [2e30 - 1e30j, 1e-30, 2j]
    a[1, 0] = b[1, 0] = 1
    for name, got, expected in together(["add", "subtract", "divide", "equal", "not_equal"], a, b):
        np.testing.assert_allclose(got, expected, rtol=10 * np.finfo(dtype).eps, err_msg=name)


@pytest.mark.host
def test_complex_numbers_differ_if_either_part_does():
    a, b = (np.tile(np.array(each, complex64), 9) for each in ([1j, 1j, 2 + 1j, np.nan], [1j, 2j, 1j, np.nan]))
    assert_same(prim.not_equal(a, b), a != b)
    assert_same(prim.not_equal(a[1], b[1]), np.array(True))


def test_complex_tensors_have_operators(rng):
    z, x = normal(rng, 3, 14).view(complex64), normal(rng, 7)
    tensor = asarray(z)
    tensor[:, ::2] *= 2 - 1j
    z[:, ::2] *= 2 - 1j
    np.testing.assert_allclose((tensor * x).numpy(), z * x, rtol=1e-5)
    assert_same(prim.complex(x, z.imag), (x + 1j * z.imag).astype(complex64))
    assert_same(asarray(x.astype(supported(float64))) * 1j, x.astype(supported(float64)) * 1j)
    exponents = np.array([2, -1, 0, 0.5, 1 + 1j, 7, 3], complex64)
    np.testing.assert_allclose((tensor**exponents).numpy(), z.astype(complex128) ** exponents, rtol=1e-5)
    assert_same(asarray([1j, 0, 0, 0, 0, 0, 0]) ** exponents, np.array([-1, np.nan, 1, 0, 0, 0, 0], complex64))


@pytest.mark.host
def test_clip_where_and_round():
    x = np.array([-2.5, -0.126, 0.125, 1.5, 1e38, np.nan], float32)
    assert_same(prim.clip(x, -1, x[::-1]), np.clip(x, -1, x[::-1]))
    assert_same(prim.clip(x, max=1), np.minimum(x, 1))
    assert_same(prim.clip(np.array([0, 200], np.uint8), -5, 300), np.array([0, 200], np.uint8))
    assert_same(prim.clip(np.uint8([0, 200]), np.uint8([5, 5]), 256), np.uint8([5, 200]))
    assert_same(prim.where(x[:, None], [1, 2], 0.5), np.where(x[:, None], [1, 2], 0.5).astype(float32))
    assert_same(prim.round(x, 2), np.array([-2.5, -0.13, 0.12, 1.5, 1e38, np.nan], float32))
    whole = np.array([-25, -15, 14, 15, 25, 26])
    assert_same(prim.round(whole, -1), np.round(whole, -1))


@pytest.mark.host
def test_rounding_and_powers_at_the_ends_of_the_range():
    x = np.array([np.finfo(float32).max, 1.5], float32)
    assert_same(prim.round(x, -2), float32.type([x[0], 0]))
    assert_same(prim.round(x, 45), x)
    assert_same(prim.power([-1.0], [1e-45]), float32.type([np.nan]))


@pytest.mark.host
def test_result_types_are_pytorchs():
    whole, half = asarray([4], np.int16), asarray([4], bfloat16)
    assert_same(prim.sqrt(whole), np.array([2], float32))
    assert_same(prim.sqrt(half), np.array([2], bfloat16))
    assert_same(prim.complex(asarray([4], float16), 1), np.array([4 + 1j], complex64))
    assert_same(prim.maximum(1, 2.5), float32.type(2.5))


@pytest.mark.host
@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: prim.less([1j], 0), DTypeError, "less: needs bool, integer or float operands, got complex64"),
        (lambda: prim.erf([1j]), DTypeError, "erf: needs float operands, got complex64"),
        (lambda: prim.exp([1j], out=asarray([0.0])), DTypeError, "exp: the result is complex64, which cannot be"),
        (lambda: prim.exp([1.0], out=np.ones(1)), DTypeError, "exp: out must be a tensor"),
        (lambda: prim.exp(asarray([1.0]), out=0), DTypeError, "exp: out must be a tensor"),
        (lambda: prim.add([1.0], 10**400), DTypeError, "add: an integer scalar is too large"),
        (lambda: prim.round([1.0], 0.5), OptionError, "round: decimals must be an integer"),
    ],
)
def test_bad_input_is_named(action, error, message):
    with pytest.raises(error, match=message):
        action()
