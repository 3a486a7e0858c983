"""The formulas that NumPy has and `ruda.prim` has not, or has with PyTorch's meaning."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ruda import prim
from ruda.core.dtypes import DType, float16, uint64
from ruda.kernels.dsl import Value, isnan, sqrt, where
from ruda.kernels.dsl.complex import Complex, exponential, is_finite, squared
from ruda.kernels.dsl.intrinsics import call
from ruda.kernels.elementwise import ANY, FLOAT, NUMBERS, OPERATIONS, Described, Operation, Signature

_multiply = OPERATIONS["mul"].formula


def _has_nan(z: Complex) -> Value:
    return isnan(z.real) | isnan(z.imag)


def _in_order(op: Callable[[Any, Any], Any], a: Complex, b: Complex) -> Any:
    """By the real parts, and then by the imaginary ones."""
    return where(a.real == b.real, op(a.imag, b.imag), op(a.real, b.real) & ~isnan(a.imag) & ~isnan(b.imag))


def _compare(op: Callable[[Any, Any], Any], a: Value, b: Value) -> Any:
    """Only int64 and uint64 arrive as two types, since no third holds both."""
    if a.dtype == b.dtype:
        return op(a, b)
    is_negative, then = (a < 0, op(-1, 0)) if a.dtype.kind == "i" else (b < 0, op(0, -1))
    return where(is_negative, then, op(a.astype(uint64), b.astype(uint64)))


def comparison(name: str) -> Operation:
    op = getattr(operator, name)
    on_complex = op if name in ("eq", "ne") else partial(_in_order, op)
    return replace(OPERATIONS[name], formula=partial(_compare, op), on_complex=on_complex)


def _complex_extreme(op: Callable[[Any, Any], Any], skips_nan: bool, a: Complex, b: Complex) -> Complex:
    return where(_has_nan(b if skips_nan else a) | _in_order(op, a, b), a, b)


def extreme(operation: Operation) -> Operation:
    """`maximum` and its kin, for complex numbers too."""
    op = operator.ge if "max" in operation.name else operator.le
    return replace(operation, on_complex=partial(_complex_extreme, op, operation.name.startswith("f")))


def _divide_by_real(z: Complex, divisor: Complex) -> Complex:
    """What Smith's method comes to, with its signs of zero and its NaNs beside an infinity."""
    r = divisor.real
    zero, is_zero = call("copysign", 0, r), r == 0
    real, imag = where(is_zero, z.real, z.real + z.imag * zero), where(is_zero, z.imag, z.imag - z.real * zero)
    return Complex(real, imag) / where(is_zero, 0, r)


@dataclass(frozen=True, eq=False)
class _Division(Operation):
    def formula_for(self, dtype: DType, operands: Described) -> Callable[..., Any]:
        return _divide_by_real if dtype.kind == "c" and operands[1].dtype.kind != "c" else self.formula


DIVIDE = _Division("divide", operator.truediv, ANY, floats=True)


def _square(x: Any) -> Any:
    return squared(x) if x.dtype.kind == "f" else _multiply(x, x)


def _reciprocal(x: Any) -> Any:
    """That of an integer is truncated, and 0 at zero."""
    if x.dtype.kind == "f":
        return 1 / x
    return where(x <= 1 if x.dtype.kind == "u" else (x >= -1) & (x <= 1), x, 0)


SQUARE = replace(prim.square.operation, formula=_square)
RECIPROCAL = replace(prim.reciprocal.operation, formula=_reciprocal)


def _root(x: Value) -> Value:
    """`pow(x, 0.5)`, which unlike the square root is positive at -0.0 and at minus infinity."""
    return sqrt(where(x == -math.inf, math.inf, x + 0.0))


def _fixed_power(formula: Callable[[Any], Any], on_complex: Callable[[Any], Any] | None = None) -> Operation:
    general = OPERATIONS["pow"].on_complex
    return Operation(
        "power", lambda x, _: formula(x), NUMBERS, on_complex=(lambda z, _: on_complex(z)) if on_complex else general
    )


def _cube(x: Any) -> Any:
    return _multiply(x, _square(x))


# The exponents that have a kernel of their own, which is much smaller than that of any power.
FIXED_POWERS = {
    2: _fixed_power(_square, _square),
    3: _fixed_power(_cube, _cube),
    4: _fixed_power(lambda x: _square(_square(x)), lambda z: _square(_square(z))),
    -1: _fixed_power(lambda x: 1 / x, prim.reciprocal.operation.on_complex),
    -2: _fixed_power(lambda x: _square(1 / x)),
    0.5: _fixed_power(sqrt, prim.sqrt.operation.on_complex),
    -0.5: _fixed_power(lambda x: 1 / _root(x)),
    1.5: _fixed_power(lambda x: abs(x) * _root(x)),
    -1.5: _fixed_power(lambda x: 1 / (abs(x) * _root(x))),
}


def _expm1(z: Complex) -> Complex:
    """At zero, an infinity or a NaN, the standard has `exp(z) - 1`. NumPy's has other zeros and more NaNs."""
    is_regular = is_finite(z.real) & is_finite(z.imag) & (z != 0)
    grown = exponential(z)
    return where(is_regular, _EXPM1(z), Complex(grown.real - 1, grown.imag))


def _tanh(z: Complex) -> Complex:
    """At infinity the standard's zero has the sign of the imaginary part, and C's that of the sine of twice that."""
    result = _TANH(z)
    return Complex(result.real, where(abs(z.real) == math.inf, call("copysign", 0, z.imag), result.imag))


_EXPM1: Any = prim.expm1.operation.on_complex
_TANH: Any = prim.tanh.operation.on_complex
EXPM1, TANH = replace(prim.expm1.operation, on_complex=_expm1), replace(prim.tanh.operation, on_complex=_tanh)


def _modf(x: Value) -> tuple[Value, Value]:
    whole = call("trunc", x)
    return call("copysign", where(abs(x) == math.inf, 0, x - whole), x), whole


@dataclass(frozen=True, eq=False)
class _Pair(Operation):
    def signature(self, operands: Described) -> Signature:
        one = super().signature(operands)
        return one._replace(outputs=one.outputs * 2, is_tuple=True)


MODF = _Pair("modf", _modf, FLOAT, floats=True)
DIVMOD = _Pair("divmod", lambda a, b: (OPERATIONS["floordiv"].formula(a, b), OPERATIONS["mod"].formula(a, b)))


def _spacing(nextafter: Callable[[Value, Value], Value], only_upward: bool, x: Value) -> Value:
    outward = where((x < 0) & (not only_upward), -math.inf, math.inf).astype(x.dtype)
    return where(abs(x) == math.inf, math.nan, nextafter(x, outward) - x)


@dataclass(frozen=True, eq=False)
class _Spacing(Operation):
    def formula_for(self, dtype: DType, operands: Described) -> Callable[..., Any]:
        return partial(_spacing, prim.nextafter.operation.formula_for(dtype, operands), dtype == float16)


SPACING = _Spacing("spacing", _spacing, FLOAT, floats=True)
RADIANS = Operation("radians", lambda x: x * (math.pi / 180), FLOAT, floats=True)
DEGREES = Operation("degrees", lambda x: x * (180 / math.pi), FLOAT, floats=True)
