"""Complex numbers on the device, as pairs of real values."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

import numpy as np

from ruda.core import KernelError
from ruda.core.dtypes import COMPLEX_PART, DType, as_dtype, bool_, complex64, complex128, compute_type, float64
from ruda.kernels.dsl._values import Value, as_value, call, common_type, convert, select

_CONSTANTS = (complex, np.complexfloating)


def is_complex(number: object) -> bool:
    return isinstance(number, (Complex, *_CONSTANTS))


def parts(number: Any) -> tuple[Any, Any]:
    """The real and imaginary parts. Those of a Python number stay Python numbers, which take any type."""
    return (number.real, number.imag) if is_complex(number) else (number, 0.0)


def _add(a: Any, b: Any) -> Complex:
    (p, q), (r, s) = parts(a), parts(b)
    return Complex.of(p + r, q + s)


def _subtract(a: Any, b: Any) -> Complex:
    (p, q), (r, s) = parts(a), parts(b)
    return Complex.of(p - r, q - s)


def _multiply(a: Any, b: Any) -> Complex:
    (p, q), (r, s) = parts(a), parts(b)
    if not is_complex(b):
        return Complex.of(p * r, q * r)
    return Complex.of(p * r - q * s, p * s + q * r) if is_complex(a) else Complex.of(p * r, p * s)


def larger_part(real: Value, imag: Value) -> Value:
    return select(abs(real) > abs(imag), abs(real), abs(imag))


def range_factor(real: Value, imag: Value) -> Value:
    """An even power of two that brings a number away from the ends of its type's range, and 1 for any other.

    The sum of the parts then neither overflows nor loses digits as a denormal.
    """
    limits, size = np.finfo(real.dtype), larger_part(real, imag)
    tiny = select(size < float(limits.tiny / limits.eps), convert(4.0 ** (limits.nmant + 1), size._node.type), 1)
    return select(size > float(limits.max) / 4, 0.25, tiny)


def _divide(a: Any, b: Any) -> Complex:
    """Smith's method, which squares nothing, on operands that are scaled so that its sums stay in range."""
    (p, q), (r, s) = parts(a), parts(b)
    if not is_complex(b):
        return Complex.of(p / r, q / r)
    type = common_type(p, q, r, s, 0.0)
    p, q, r, s = (convert(part, type) for part in (p, q, r, s))
    above, below = range_factor(p, q), range_factor(r, s)
    p, q, r, s = p * above, q * above, r * below, s * below
    wide = abs(r) >= abs(s)
    large, small = select(wide, r, s), select(wide, s, r)
    ratio, is_zero = small / large, (r == 0) & (s == 0)
    size = select(is_zero, 0, large + small * ratio)
    real = select(is_zero, p, select(wide, p + q * ratio, p * ratio + q))
    imag = select(is_zero, q, select(wide, q - p * ratio, q * ratio - p))
    return Complex(real / size * (below / above), imag / size * (below / above))


def _power(base: Any, exponent: Any) -> Complex:
    if not isinstance(exponent, int) or not -64 <= exponent <= 64:
        raise KernelError("** on complex values needs a constant int from -64 to 64; otherwise call prim.power")
    if exponent < 0:
        return _divide(1, _power(base, -exponent))
    if exponent <= 1:
        return base if exponent else Complex.of(convert(1, base.real._node.type), 0)
    root = _power(base, exponent // 2)
    return root * root * base if exponent % 2 else root * root


def _equal(a: Any, b: Any) -> Value:
    (p, q), (r, s) = parts(a), parts(b)
    return as_value(p == r) & as_value(q == s)


OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "add": _add,
    "sub": _subtract,
    "mul": _multiply,
    "truediv": _divide,
    "pow": _power,
    "eq": _equal,
    "ne": lambda a, b: ~_equal(a, b),
}


def _both_ways(name: str) -> tuple[Callable[[Complex, Any], Complex], Callable[[Complex, Any], Complex]]:
    op = OPERATORS[name]
    return op, lambda self, other: op(other, self)


@dataclass(frozen=True, eq=False)
class Complex:
    """A complex scalar or vector that the device computes. Its parts have one float type."""

    real: Value
    imag: Value

    __array_ufunc__ = None

    @staticmethod
    def of(real: Any, imag: Any) -> Complex:
        type = common_type(real, imag, 0.0)
        return Complex(convert(real, type), convert(imag, type))

    @property
    def dtype(self) -> DType:
        return complex128 if self.real.dtype == float64 else complex64

    @property
    def lanes(self) -> int:
        return self.real.lanes

    def astype(self, dtype: Any) -> Number:
        return cast(self, as_dtype(dtype, "kernel"))

    def conj(self) -> Complex:
        return Complex(self.real, -self.imag)

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("sub")
    __mul__, __rmul__ = _both_ways("mul")
    __truediv__, __rtruediv__ = _both_ways("truediv")
    __pow__, __rpow__ = _both_ways("pow")

    def __eq__(self, other: Any) -> Value:  # type: ignore[override]
        return _equal(self, other)

    def __ne__(self, other: Any) -> Value:  # type: ignore[override]
        return ~_equal(self, other)

    def __pos__(self) -> Complex:
        return self

    def __neg__(self) -> Complex:
        return Complex(-self.real, -self.imag)

    def __abs__(self) -> Value:
        return _Modulus(self)

    def __bool__(self) -> NoReturn:
        self.real.__bool__()

    def refuse(self) -> str:
        return "this needs a real value, not a complex one; take its .real, or use the function of ruda.prim"


Number: TypeAlias = Value | Complex


class _Modulus(Value):
    """`abs(z)`, which remembers `z`."""

    __slots__ = ("of",)

    def __init__(self, z: Complex) -> None:
        super().__init__(call("hypot", z.real, z.imag)._node)
        self.of = z


def squared(x: Value) -> Value:
    """`x * x` for a float. That of `abs(z)` takes no root, even if the two are operators that a graph has fused."""
    if not isinstance(x, _Modulus):
        return x * x
    real, imag = abs(x.of.real), abs(x.of.imag)
    return select((real == math.inf) | (imag == math.inf), math.inf, real * real + imag * imag)


def is_finite(x: Value) -> Value:
    return abs(x) < math.inf


def exp_limit(x: Value) -> float:
    """A whole number whose exponential the type of `x` just holds."""
    return 700.0 if x.dtype == float64 else 80.0


def times_exp(x: Value, *factors: Value, scale: float = 1.0) -> list[Value]:
    """`scale * exp(x)` times each factor, which may be finite although `exp(x)` is not. Zeros stay zeros."""
    limit = exp_limit(x)
    steps = [select(x > n * limit, convert(math.exp(limit), x._node.type), 1) for n in (1, 2)]
    rest = scale * call("exp", select(x > 2 * limit, x - 2 * limit, select(x > limit, x - limit, x)))
    return [select(factor == 0, factor, factor * steps[0] * rest * steps[1]) for factor in factors]


def exponential(z: Complex) -> Complex:
    """With C's results for infinities and NaNs."""
    real, imag = times_exp(z.real, call("cos", z.imag), call("sin", z.imag))
    has_no_angle = (abs(z.real) == math.inf) & ~is_finite(z.imag)
    vanishes = has_no_angle & (z.real < 0)
    return Complex(
        select(vanishes, 0, select(has_no_angle, math.inf, real)), select(vanishes, call("copysign", 0, z.imag), imag)
    )


def logarithm(z: Complex) -> Complex:
    x, y, factor = abs(z.real), abs(z.imag), range_factor(z.real, z.imag)
    large, small, size = select(x > y, x, y), select(x > y, y, x), abs(z * factor)
    # Near the unit circle, the rounded size would leave few digits of its logarithm.
    near_one = 0.5 * call("log1p", (large - 1) * (large + 1) + small * small)
    elsewhere = call("log", size) - call("log", factor)
    return Complex(select((size > 0.7) & (size < 1.5), near_one, elsewhere), call("atan2", z.imag, z.real))


def as_number(operand: Any) -> Number:
    return Complex.of(*parts(operand)) if is_complex(operand) else as_value(operand)


def cast(number: Any, dtype: DType) -> Number:
    """A value or a Python number as `dtype`, which may be complex."""
    if dtype in COMPLEX_PART:
        return Complex.of(*(cast(part, COMPLEX_PART[dtype]) for part in parts(number)))
    if is_complex(number) and dtype == bool_:
        return as_number(number) != 0
    type = common_type(number)
    return convert(number, type._replace(dtype=dtype, weak=False))


def members(number: Number) -> tuple[Value, ...]:
    """The real values that `number` is made of."""
    return (number.real, number.imag) if isinstance(number, Complex) else (number,)


def member_types(dtype: DType) -> tuple[DType, ...]:
    """The types of the members of a number that is stored as `dtype`."""
    return (COMPLEX_PART[dtype],) * 2 if dtype in COMPLEX_PART else (compute_type(dtype),)


def from_members(values: Any) -> Number:
    first, *rest = values
    return Complex(first, *rest) if rest else first
