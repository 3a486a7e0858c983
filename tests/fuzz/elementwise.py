"""Cases for the operators that work on one position at a time."""

import functools

import numpy as np
import torch
from torch.nn import functional as F

from ruda import prim
from ruda.core import complex64, complex128, float32, float64
from tests.fuzz.trial import (
    BOOL,
    COMPLEX,
    DOUBLES,
    EVERY,
    FLOATS,
    INTEGERS,
    REAL,
    agree,
    agree_as_needed,
    covers,
    is_float,
    wide,
)
from tests.support.arrays import assert_same, exact
from tests.support.references import philox_words

NUMBERS = (*FLOATS, *FLOATS, *INTEGERS)
# The operators, the types that they take, and whether a result is of the promoted type, a float or a bool.
KINDS = [
    ("add multiply", EVERY, "same"),
    ("subtract power pow negative positive square sign conj conjugate abs absolute rint", NUMBERS + COMPLEX, "same"),
    ("floor_divide remainder mod fmod floor ceil trunc", NUMBERS, "same"),
    ("minimum maximum fmin fmax", REAL, "same"),
    ("bitwise_and bitwise_or bitwise_xor invert bitwise_invert bitwise_not", INTEGERS + BOOL, "same"),
    ("left_shift right_shift bitwise_left_shift bitwise_right_shift gcd lcm", INTEGERS, "same"),
    ("divide true_divide reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p angle", EVERY, "float"),
    ("sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh arctanh", EVERY, "float"),
    ("asin acos atan asinh acosh atanh", EVERY, "float"),
    ("cbrt hypot copysign logaddexp logaddexp2 heaviside erf erfc arctan2 atan2", REAL, "float"),
    ("equal not_equal isnan isinf isfinite logical_and logical_or logical_xor logical_not", EVERY, "bool"),
    ("less less_equal greater greater_equal signbit", REAL, "bool"),
]
KIND = {name: (dtypes, result) for names, dtypes, result in KINDS for name in names.split()}
_PARTS = (0.0, -0.0, 1, -2.5, np.inf, -np.inf, np.nan)
COMPLEX_SPECIALS = [complex(real, imag) for real in _PARTS for imag in _PARTS]


def _power(a, b):
    if a.dtype.kind != "i":
        return a**b
    return np.where(b >= 0, a ** np.maximum(b, 0), np.where(abs(a) == 1, a ** (b & 1), 0))


REFERENCES = {
    "erf": lambda x: torch.erf(exact(x)).numpy(),
    "erfc": lambda x: torch.erfc(exact(x)).numpy(),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "rint": np.round,
    "bitwise_not": np.invert,
    "power": _power,
    "pow": _power,
}


def _for_torch(x):
    return torch.empty((1,) * x.ndim, dtype=getattr(torch, x.dtype.name)) if isinstance(x, np.ndarray) else x


def promoted(*operands):
    """By PyTorch's rule, for up to two operands."""
    name = str(torch.result_type(_for_torch(operands[0]), _for_torch(operands[-1]))).removeprefix("torch.")
    return np.dtype(name)


def _elements(trial, shape, dtype):
    return trial.array(shape, dtype, COMPLEX_SPECIALS) if dtype in COMPLEX else trial.extremes(shape, dtype)


def _scalar(trial, dtype):
    """One that `dtype` holds exactly, and that no narrower type does if it is double."""
    if dtype in (float64, complex128) and trial.chance(0.7):
        return trial.choice([float, np.float64])(trial.choice(DOUBLES))
    return trial.choice([0, 1, 2, 3, 7] + [0.5, -1.5, 2.0] * is_float(dtype))


def _second(trial, first, dtypes):
    """A scalar or an array that goes with `first`, and whose values the promoted type holds exactly."""
    if trial.chance(0.25):
        return _scalar(trial, first.dtype)
    shape, dtype = trial.broadcastable(first.shape), trial.choice(dtypes)
    # PyTorch does not promote its wider unsigned types.
    is_apart = any(each.kind == "u" and each.itemsize > 1 for each in (dtype, first.dtype))
    if trial.has_specials or is_apart or not shape or trial.chance(0.6):
        dtype = first.dtype
    return _elements(trial, shape, dtype)


def _check_each(trial, args, expected, dtype, floor=0.0, **options):
    """Each element is held to its own size, or to `floor`. Some trials pass `out`."""
    expected = np.asarray(expected)
    if trial.chance(0.25):
        options["out"] = trial.output(expected.shape, dtype)
    result = trial.call(*args, **options)
    assert result is options.get("out", result)
    scale = np.maximum(abs(expected), floor) if expected.dtype.kind in "fc" else None
    agree(result, expected, dtype, scale)


@covers("prim", " ".join(KIND))
def functions(trial, name):
    (dtypes, kind), reference = KIND[name], REFERENCES.get(name) or getattr(np, name)
    operands = [_elements(trial, trial.shape(), trial.choice(dtypes))]
    if getattr(reference, "nin", 1 + (reference is _power)) == 2:
        operands.append(_second(trial, operands[0], dtypes))
        operands = operands[:: trial.choice([1, -1])]
    dtype = promoted(*operands)
    if kind == "float" and not (is_float(dtype) or dtype in COMPLEX):
        dtype = float32
    expected = reference(*(wide(np.asarray(x).astype(dtype)) for x in operands))
    if kind == "bool":
        dtype = np.dtype(bool)
    elif name in ("abs", "absolute", "angle") and dtype in COMPLEX:
        dtype = np.finfo(dtype).dtype
    if dtype in COMPLEX and not np.isfinite(wide(np.asarray(expected).astype(dtype))).all():
        # Beside an infinity or a NaN, each part is held to the size of the parts that are finite.
        result, expected = trial.call(*operands), np.asarray(expected)
        scale = 10 * abs(np.nan_to_num(expected, nan=0, posinf=0, neginf=0))
        for part in ("real", "imag"):
            agree(getattr(result, part), getattr(expected, part), np.finfo(dtype).dtype, scale)
        return
    # A complex power is exp(b * log(a)), whose error grows with the size of that product.
    floor = 10 * abs(expected) if dtype in COMPLEX and reference is _power else float(name.startswith("logaddexp"))
    _check_each(trial, operands, expected, dtype, floor)


@covers("prim", "where")
def where(trial, name):
    a = trial.extremes(trial.shape(), trial.choice(EVERY))
    b, condition = _second(trial, a, EVERY), trial.array(trial.broadcastable(a.shape), trial.choice(BOOL * 9 + REAL))
    dtype = promoted(a, b)
    _check_each(trial, (condition, a, b), np.where(wide(condition), wide(a), wide(np.asarray(b).astype(dtype))), dtype)


@covers("prim", "clip")
def clip(trial, name):
    x = trial.extremes(trial.shape(), trial.choice(NUMBERS))
    number = trial.choice(DOUBLES) if x.dtype == float64 else 1
    bounds = [trial.choice([trial.extremes(trial.broadcastable(x.shape), x.dtype), number]) for _ in range(2)]
    if trial.chance():
        bounds[trial.integer(0, 1)] = None
    expected = np.clip(wide(x), *(wide(b) if isinstance(b, np.ndarray) else b for b in bounds))
    _check_each(trial, (x, *bounds), expected, x.dtype)


@covers("prim", "round")
def rounding(trial, name):
    x, decimals = trial.array(trial.shape(), trial.choice(NUMBERS), [0.5, 15, 25]), trial.integer(-1, 2)
    # Whether a scaled number is a tie depends on the type that it is computed in.
    expected = np.round(x.astype(float32) if is_float(x.dtype) and x.dtype != float64 else x, decimals)
    _check_each(trial, (x, decimals), wide(expected), x.dtype)


@covers("prim", "bitwise_count")
def count_bits(trial, name):
    x = trial.extremes(trial.shape(), trial.choice(INTEGERS))
    _check_each(trial, (x,), np.bitwise_count(x), np.dtype(np.uint8))


@covers("prim", "sinc")
def sinc(trial, name):
    x = trial.array(trial.shape(), trial.choice(FLOATS), [0.0, 1, np.inf, np.nan])
    _check_each(trial, (x,), np.sinc(wide(x)), x.dtype, 1.0)


@covers("prim", "nextafter frexp ldexp")
def representation(trial, name):
    x = trial.extremes(trial.shape(), trial.choice(FLOATS))
    if name == "frexp":
        for result, expected in zip(trial.call(x), np.frexp(x), strict=True):
            assert_same(result, np.asarray(expected))
        return
    other = trial.extremes(trial.broadcastable(x.shape), x.dtype if name == "nextafter" else np.dtype(np.int16))
    expected = np.nextafter(x, other) if name == "nextafter" else np.ldexp(wide(x), other).astype(x.dtype)
    np.testing.assert_array_equal(wide(trial.call(x, other).numpy()), wide(np.asarray(expected)))


@covers("prim", "complex")
def from_parts(trial, name):
    real = trial.array(trial.shape(), trial.choice(FLOATS))
    imag = trial.array(trial.broadcastable(real.shape), real.dtype)
    _check_each(trial, (real, imag), wide(real) + 1j * wide(imag), complex128 if real.dtype == float64 else complex64)


@covers("prim", "elementwise")
def formulas(trial, name):
    def formula(a, b, scale, library=prim):
        return library.where(a > b, a * scale, library.tanh(b)), abs(a) + abs(b) * library.where(a > 0, 0.1, 1 / 3)

    a = trial.floats(trial.shape(), trial.choice(FLOATS))
    b = trial.floats(trial.broadcastable(a.shape), a.dtype)
    scale = trial.choice(DOUBLES) if a.dtype == float64 else 0.75
    results = trial.call(a, b, scale, operator=trial.call(formula))
    for result, expected in zip(results, formula(wide(a), wide(b), scale, np), strict=True):
        agree(result, expected, a.dtype, abs(expected))


ACTIVATIONS = {
    "relu": [{}],
    "silu": [{}],
    "sigmoid": [{}],
    "tanh": [{}],
    "elu": [{}, {"alpha": 0.3}],
    "leaky_relu": [{}, {"negative_slope": -2.3}],
    "gelu": [{}, {"approximate": "tanh"}],
}


@covers("prim", " ".join(f"{name} {name}_backward" for name in ACTIVATIONS).replace(" tanh ", " "))
def activations(trial, name):
    forward = name.removesuffix("_backward")
    options = trial.choice(ACTIVATIONS[forward])
    x = trial.array(
        trial.shape(), trial.choice(FLOATS), [0.0, 9, -9, 100, -100, 6e4, -6e4, *[np.nan] * (name == forward)]
    )
    expected, grad, (x_grad,) = trial.differentiate(functools.partial(getattr(F, forward), **options), x)
    args, expected = ((x,), expected) if name == forward else ((x, grad), x_grad)
    _check_each(trial, args, expected, x.dtype, 1.0, **options)


@covers("prim", "prelu prelu_backward")
def prelu(trial, name):
    x = trial.floats(trial.shape(), trial.choice(FLOATS))
    alpha = trial.array((x.shape[1] if x.ndim > 1 and x.shape[1] and trial.chance(0.7) else 1,), trial.choice(FLOATS))
    slopes = wide(alpha).reshape((-1, *[1] * (x.ndim - 2)) if x.ndim > 1 else ())
    if name == "prelu":
        expected = np.where(wide(x) < 0, wide(x) * slopes, wide(x))
        return agree(trial.call(x, alpha), expected, x.dtype, abs(expected))
    grad, needs = trial.array(x.shape, x.dtype), trial.needs(2)
    axes = tuple(axis for axis in range(x.ndim) if axis != 1 or alpha.size == 1)
    terms = np.where(wide(x) < 0, wide(x) * wide(grad), 0)
    expected = np.where(wide(x) < 0, wide(grad) * slopes, wide(grad)), np.reshape(terms.sum(axes), alpha.shape)
    found = trial.call(x, alpha, grad, needs=needs)
    agree_as_needed(found, expected, (x.dtype, alpha.dtype), needs, trial.sum_of(x.size / alpha.size))


@covers("prim", "random_uniform random_normal")
def random(trial, name):
    shape, seed, offset = trial.shape(budget=600), trial.integer(0, 2**62), trial.integer(0, 2**40)
    if name == "random_uniform":
        expected = (philox_words(seed, offset, int(np.prod(shape))) >> 8) / 2**24
        return assert_same(trial.call(shape, seed=seed, offset=offset), expected.astype(float32).reshape(shape))
    skipped, dtype = trial.integer(0, 40), trial.choice(FLOATS)
    whole = prim.random_normal(skipped + int(np.prod(shape)), dtype, seed=seed, offset=offset).numpy()
    agree(trial.call(shape, dtype, seed=seed, offset=offset + skipped), whole[skipped:].reshape(shape), dtype)
