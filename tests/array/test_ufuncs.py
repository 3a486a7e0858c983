"""The ufuncs and the other functions of each element, against NumPy's."""

import copy
import dataclasses
import inspect
import itertools
import operator
import pickle
import sys

import ml_dtypes
import numpy as np
import pytest

import ruda.array as xp
from ruda import kernels, prim
from ruda.array._promotion import promotion
from ruda.array._ufunc import Ufunc
from ruda.core import DTypeError, NumberOverflowError, OptionError, ShapeError
from ruda.core.dtypes import scalar_type
from ruda.core.metadata import dense
from ruda.kernels import jit
from ruda.kernels.plan import Scalar
from tests.support.numpy_twin import assert_agrees, assert_like_numpy

pytestmark = pytest.mark.host

UFUNCS = sorted({getattr(np, name).__name__ for name in dir(xp) if isinstance(getattr(xp, name), Ufunc)})
DTYPES = [
    *map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"]),
    np.dtype(ml_dtypes.bfloat16),
]
SPECIAL = np.array([0.0, -0.0, 1, -1, 0.5, -2.5, 3, 5e-324, 1e308, np.inf, -np.inf, np.nan])
PARTS = (0.0, -0.0, 1.5, -2, np.inf, np.nan)
COMPLEX = np.array([complex(real, imag) for real in PARTS for imag in PARTS])
X = np.array([0.25, -1.5, 2, 3.5, 7])


def every_pair(a, b=None):
    return [x.ravel() for x in np.meshgrid(a, a if b is None else b)]


def assert_exact(got, expected, rtol=1e-15):
    """Element by element, with the signs of zeros."""
    assert (type(got), got.dtype, got.shape) == (xp.Array, expected.dtype, expected.shape)
    got = got.numpy()
    if expected.dtype.kind in "biu":
        return np.testing.assert_array_equal(got, expected)
    for part, wanted in zip(*((x.real, x.imag) if x.dtype.kind == "c" else (x,) for x in (got, expected)), strict=True):
        part, wanted = part.astype(float), wanted.astype(float)
        np.testing.assert_allclose(part, wanted, rtol=rtol)
        np.testing.assert_array_equal(np.signbit(part)[wanted == 0], np.signbit(wanted)[wanted == 0])


def assert_each_like_numpy(function, *operands, rtol=1e-15):
    """`function` gives a list. It is jitted, so that its results share a few kernels."""
    with np.errstate(all="ignore"):
        expected = function(np, *operands)
    results = jit(lambda *given: function(xp, *given))(*map(xp.asarray, operands))
    for number, (got, wanted) in enumerate(zip(results, expected, strict=True)):
        print("result", number)
        assert_exact(got, wanted, rtol)


def planned_types(ufunc, operands):
    described = [dense((1,), x.dtype) if isinstance(x, np.ndarray) else Scalar(scalar_type(x)) for x in operands]
    classes = tuple(xp.Array if isinstance(x, np.ndarray) else type(x) for x in operands)
    return promotion(ufunc, classes).signature(described).outputs


@pytest.mark.parametrize("name", UFUNCS)
def test_result_types_are_numpys(name):
    like, arrays = getattr(np, name), [np.ones(1, dtype) for dtype in DTYPES]
    numbers = [True, 1, 1.0, 1j, *(dtype.type(1) for dtype in DTYPES)]
    pairs = [*itertools.product(arrays, arrays + numbers), *itertools.product(numbers, arrays)]
    for operands in pairs if like.nin == 2 else zip(arrays):
        try:
            with np.errstate(all="ignore"):
                results = like(*operands)
        except TypeError:
            with pytest.raises(DTypeError, match=f"{name}: cannot take"):
                planned_types(getattr(xp, name), operands)
        else:
            expected = tuple(x.dtype for x in (results if like.nout > 1 else [results]))
            assert planned_types(getattr(xp, name), operands) == expected, operands


def test_ufuncs_describe_themselves_and_pickle():
    for name in UFUNCS:
        ufunc, like = getattr(xp, name), getattr(np, name)
        assert (ufunc.__name__, ufunc.nin, ufunc.nout, ufunc.identity) == (name, like.nin, like.nout, like.identity)
        assert pickle.loads(pickle.dumps(ufunc)) is copy.deepcopy(ufunc) is ufunc
    assert xp.abs is xp.absolute
    assert "sine" in xp.sin.__doc__
    assert str(inspect.signature(xp.add)).startswith("(x1, x2, /, out=None, *, where=True, casting='same_kind'")


def test_special_floats():
    def of_two(m, a, b):
        return [*m.divmod(a, b), m.fmod(a, b), m.nextafter(a, b), m.heaviside(a, b), m.isclose(a, b, equal_nan=True)]

    def of_one(m, a):
        return [*m.modf(a), *m.frexp(a), m.spacing(a), m.deg2rad(a), m.nan_to_num(a), m.isposinf(a), m.isneginf(a)]

    assert_each_like_numpy(of_two, *every_pair(SPECIAL))
    assert_each_like_numpy(of_one, SPECIAL)


def test_usual_exponents():
    def powers(m, x):
        return [x**exponent for exponent in (2, 3, 4.0, -1, -2, 0.5, -0.5, 1.5, -1.5)]

    assert_each_like_numpy(powers, np.array([0.0, -0.0, 1, -1, 0.3, -2.5, 1e70, np.inf, -np.inf, np.nan]))
    assert_each_like_numpy(lambda m, z: [z**2, z**3, z**-1, z**0.5, abs(z) ** 2], X + 1j * X[::-1], rtol=1e-14)


def test_usual_exponents_leave_out_the_general_power(runtime):
    def source_of(function, x):
        before = set(runtime._programs)
        function(xp.asarray(x)).numpy()
        (kernel,) = set(runtime._programs) - before
        return runtime._printer(kernel).render()

    z = np.ones(3, np.complex64)
    assert "atan2" not in source_of(lambda z: z**2, z)
    assert not {"hypot", "sqrt"} & set(source_of(jit(lambda z: abs(z) ** 2), z).replace("_", "(").split("("))


def test_a_real_operand_beside_a_complex_one_keeps_numpys_zeros_and_nans():
    z, r = every_pair(COMPLEX, np.array(PARTS))
    assert_each_like_numpy(lambda m, z, r: [z * r, z / r, r - z, 1j * r * z], z, r)


def test_complex_numbers_are_ordered_by_real_part_first():
    def ordered(m, a, b):
        return [a < b, a >= b, m.maximum(a, b), m.fmin(a, b), m.isreal(a), m.angle(b, deg=True)]

    assert_each_like_numpy(ordered, *every_pair(COMPLEX[COMPLEX.real != 0]))


def test_complex_infinities_are_the_standards():
    inf, nan = np.inf, np.nan
    z = xp.asarray([complex(inf, 0), complex(-inf, nan), complex(nan, 0), complex(inf, 2), 1e-9j, complex(-0.0, 0)])
    got = jit(lambda z: (xp.expm1(z), xp.tanh(z)))(z)
    assert_exact(got[0], np.array([inf, -1, nan, complex(-inf, inf), np.expm1(1e-9j), 0]))
    assert_exact(got[1], np.array([1, -1, nan, 1, np.tanh(1e-9j), complex(-0.0, 0)]))


def test_integers():
    def functions(m, a, b):
        return [m.gcd(a, b), m.lcm(a, b), m.bitwise_count(a), m.reciprocal(a | 1), m.square(a), a**3, m.rint(a)]

    assert_each_like_numpy(functions, *every_pair(np.array([-128, -12, -1, 0, 1, 18, 127], np.int8)))
    assert_each_like_numpy(lambda m, a: [m.square(a), m.floor(a), a + a, m.round(a)], np.array([True, False]))


def test_integers_compare_exactly():
    def compared(m, signed, unsigned):
        return [signed < unsigned, unsigned <= signed, signed == unsigned]

    ends = np.array([-(2**63), -1, 0, 2**63 - 2, 2**63 - 1]), np.array([0, 2**63 - 1, 2**63, 2**64 - 1], np.uint64)
    assert_each_like_numpy(compared, *every_pair(*ends))
    for x, number in itertools.product([np.array([0, 255], np.uint8), ends[1]], [-1, 255, 256, 2**64 - 1, 2**70]):
        assert_exact(xp.asarray(x) < number, x < number)


def test_numbers_that_do_not_fit():
    x = np.array([0, 1, -2], np.float32)
    with np.errstate(all="ignore"):
        assert_exact(xp.asarray(x) * 1e300, x * 1e300)
        assert_exact(xp.asarray(x.astype("f2")) * 0.1, x.astype("f2") * 0.1, rtol=0)
    with pytest.raises(NumberOverflowError, match="300 does not fit uint8"):
        xp.asarray([1], dtype=xp.uint8) + 300
    with pytest.raises(ValueError, match="negative exponent -1"):
        xp.asarray([1, 2]) ** -1
    assert_like_numpy(lambda m, n: m.power(n, -1, dtype=float), [1, 2])


def test_numbers_lists_and_host_arrays_are_operands():
    x = X.astype(np.float32)
    for other in (2.5, np.float64(0.1), np.array(0.1), X.tolist(), X):
        assert_agrees(xp.asarray(x) * other, x * other)
    for other in (np.float64(0.1), X):
        assert_agrees(other * xp.asarray(x), other * x)
    assert_agrees([xp.sqrt(2.0), xp.add(1, np.int8(2)), xp.less(1, 2)], [np.sqrt(2.0), np.int8(3), np.True_])
    assert type(kernels.asarray(x) * xp.asarray(x)) is type(xp.multiply(kernels.asarray(x), 2.5)) is xp.Array


@pytest.mark.parametrize("number", [float, np.float64])
def test_functions_of_numbers_need_one_recording(number):
    @jit
    def step(u, dt):
        return u * xp.exp(-dt) + xp.sqrt(2.0) * xp.where(u > dt, dt, 0.0)

    step(u := xp.asarray(X), number(0.1))
    for dt in (0.2, 3.0):
        got, called = calls_of(lambda dt=dt: step(u, number(dt)))
        assert "step" not in called
        assert_agrees(got, X * np.exp(-dt) + np.sqrt(2.0) * np.where(dt < X, dt, 0.0))


def calls_of(function):
    called = []
    sys.setprofile(lambda frame, event, _: called.append(frame.f_code.co_name) if event == "call" else None)
    try:
        return function(), called
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize(
    "function", [lambda m, a: a * a, lambda m, a: 2.0 * a, lambda m, a: a * np.float64(2), lambda m, a: m.negative(a)]
)
def test_a_warm_call_costs_what_a_tensors_does(function, runtime):
    def count(m, a):
        function(m, a).numpy()
        return len(calls_of(lambda: function(m, a))[1])

    assert count(xp, xp.asarray(X)) <= count(prim, kernels.asarray(X)) + 2


def test_updates_in_place_cast_within_a_kind():
    assert_like_numpy(lambda m, a, b: operator.iadd(a, b), X.astype(np.float32), X)
    for dtype, other in [("i8", 0.5), ("u1", xp.asarray([1], dtype="i1")), ("f8", 1j), ("?", 1)]:
        with pytest.raises(TypeError, match="casting='same_kind' cannot store"):
            operator.iadd(xp.asarray([1], dtype=dtype), other)


def test_foreign_operands():
    class Quantity:
        def __rmul__(self, other):
            return "reflected"

    a = xp.asarray(X)
    assert a * Quantity() == "reflected"
    assert_agrees([operator.eq(a, None), a != "text"], [operator.eq(X, None), X != "text"])
    for op in (operator.add, operator.lt, operator.iadd):
        with pytest.raises(TypeError, match="support"):
            op(a, None)


def test_out_where_dtype_and_casting():
    def keywords(m, x, out, whole):
        assert m.add(x, x, out) is out
        assert m.add(x, out, out=(out,), where=x > 1) is out
        m.multiply(x, 1.5, out=whole, casting="unsafe")
        fraction, _ = m.modf(x, None, x)
        return fraction, m.add(whole, 1, dtype="f4")

    assert_like_numpy(keywords, X, X, X.astype(np.int32))
    mask = np.array([[True], [False]])
    assert_agrees(xp.add(xp.asarray(X), X, where=mask)[0], 2 * X)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: xp.add(a), TypeError, "takes 2 to 3 positional"),
        (lambda a: xp.add(a, a, a, out=a), TypeError, "both by position"),
        (lambda a: xp.add(a, a, axis=0), TypeError, "unexpected keyword argument 'axis'"),
        (lambda a: xp.add(a, a, order="F"), OptionError, "order can only be 'K'"),
        (lambda a: xp.add(a, a, out=X.copy()), DTypeError, "out must be an Array"),
        (lambda a: xp.add(a, a, out=a[:2]), ShapeError, "add"),
        (lambda a: xp.add(a, a, where=a), DTypeError, "where must be of bools"),
        (lambda a: xp.add(a, 1.0, dtype="i4"), DTypeError, "dtype=int32"),
        (lambda a: xp.add(a, np.float32(1), casting="equiv"), DTypeError, "casting='equiv'"),
        (lambda a: xp.add(a, a, casting="any"), OptionError, "casting must be one of"),
        (lambda a: xp.add(a, 1j, out=a, casting="unsafe"), DTypeError, "imaginary part"),
        (lambda a: xp.subtract.reduce(a), DTypeError, "subtract.reduce is not supported"),
        (lambda a: xp.sin.outer(a, a), ValueError, "two operands"),
        (lambda a: xp.where(a, a), ValueError, "both x and y"),
        (lambda a: xp.select([a], [a]), TypeError, "of bools"),
    ],
)
def test_bad_calls(call, error, message):
    with pytest.raises(error, match=message):
        call(xp.asarray(X))


def test_methods():
    def methods(m, x, n):
        m.add.at(x, ([0, 0], [1, 1]), 2)
        m.maximum.at(x, ([1, 1], [0, 0]), [9, 8])
        reduced = m.add.reduce(x), m.logaddexp.reduce(x, 1), m.bitwise_and.reduce(n, where=n > 3, initial=6)
        return *reduced, m.maximum.accumulate(x, 1), m.subtract.outer(x[0], x[1])

    assert_like_numpy(methods, [X, X[::-1]], [7, 12, 3])


def test_functions_that_are_no_ufuncs():
    def functions(m, x):
        chosen = m.select([x < 0, x < 3], [x, 2], 0.5), m.where(x > 1, 1, 0.5), m.clip(x, 0, 3), m.clip(x, max=1)
        return [*chosen, m.sinc(x), m.polyval([2, 0, -1.5], x), m.around(x / 3, 2), m.fix(x), m.logaddexp2(x, 1)]

    assert_each_like_numpy(functions, X, rtol=1e-14)
    assert_like_numpy(lambda m, n: m.clip(n, -1, 200), np.array([0, 255], np.uint8))


def test_whole_arrays_are_compared():
    def compared(m, a, b):
        equal = m.array_equal(a, b), m.array_equal(a, b, equal_nan=True), m.array_equal(a, b[:1])
        return *equal, m.allclose(a, b), m.allclose(a, b, equal_nan=True), m.array_equiv(a, [1, 2, 3])

    assert_like_numpy(compared, [1.0, np.nan], [1.0, np.nan])


def test_without_float64_only_a_double_by_name_is_an_error(runtime, monkeypatch):
    monkeypatch.setattr(runtime, "limits", dataclasses.replace(runtime.limits, float64=False))
    # No other test has this shape, whose plans stay in the cache.
    n = np.arange(1, 14, dtype=np.int32).reshape(13, 1, 1)
    a = xp.asarray(n)
    got = jit(lambda a: [a / 2, xp.sqrt(a) * np.float64(0.1), a * 1j])(a)
    assert_agrees(got, [(n / 2).astype("f4"), (np.sqrt(n) * 0.1).astype("f4"), (n * 1j).astype("c8")])
    with pytest.raises(DTypeError, match="has no float64"):
        xp.sqrt(a, dtype=xp.float64)


def test_ufuncs_work_in_formulas():
    formula = prim.elementwise(lambda x: xp.where(x > 1, xp.power(x, 2), xp.clip(xp.exp(x), 0.5, None)))
    assert_agrees(formula(xp.asarray(X)), np.where(X > 1, X**2, np.exp(X).clip(0.5)))
