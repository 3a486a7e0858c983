"""Arithmetic, rounding, and the parts of complex numbers."""

import builtins
import math
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np

from ruda.core import NumberOverflowError, OptionError
from ruda.core.dtypes import SCALARS, DType, category, compute_type, result_type, scalar_type
from ruda.core.numbers import ends_of
from ruda.kernels import Tensor, TensorLike, dsl, tensors
from ruda.kernels.dsl import Value, isnan, where
from ruda.kernels.dsl.complex import Complex, Number, from_members, members
from ruda.kernels.dsl.intrinsics import binary as infix
from ruda.kernels.dsl.intrinsics import call
from ruda.kernels.elementwise import ANY, FLOAT, NUMBERS, OPERATIONS, REAL, Operation, apply, harmless
from ruda.prim._elementwise import complex_functions
from ruda.prim._elementwise.functions import Unary, binary, unary

add = binary(OPERATIONS["add"], "`a + b`. Integers wrap around, and bools add as `or`.")
subtract = binary(OPERATIONS["sub"], "`a - b`.")
multiply = binary(OPERATIONS["mul"], "`a * b`.")
divide = binary(OPERATIONS["truediv"], "`a / b`. Integers give float32.")
floor_divide = binary(OPERATIONS["floordiv"], "`a // b`, which rounds down. An integer divided by 0 gives 0.")
remainder = binary(OPERATIONS["mod"], "`a % b`, which has the sign of `b`. For integers it is 0 where `b` is.")
power = binary(OPERATIONS["pow"], "`a ** b`. A negative power of an integer is truncated.")
negative = unary(OPERATIONS["neg"], "`-x`.")
abs = unary(OPERATIONS["abs"], "The absolute value, which for a complex number is real.")


def _fmod(a: Value, b: Value) -> Value:
    return dsl.fmod(a, b) if a.dtype.kind == "f" else infix("rem", a, harmless(b))


def _sign(x: Value) -> Value:
    return where(x > 0, 1, where(x < 0, -1, where(x == 0, 0, x))) if x.dtype.kind in "if" else x != 0


def _ignoring_nan(pick: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    return where(isnan(a), b, where(isnan(b), a, pick(a, b)))


fmod = binary(Operation("fmod", _fmod, REAL), "The remainder of a division that truncates, with the sign of `a`.")
positive = unary(Operation("positive", lambda x: x, NUMBERS), "`+x`, a copy.")
square = unary(Operation("square", lambda x: OPERATIONS["mul"].formula(x, x), ANY), "`x * x`.")
reciprocal = unary(
    Operation("reciprocal", lambda x: 1 / x, floats=True, on_complex=complex_functions.reciprocal),
    "`1 / x`. Integers give float32.",
)
sign = unary(
    Operation("sign", _sign, on_complex=complex_functions.sign), "-1, 0, 1 or NaN; for complex `x`, `x / abs(x)` or 0."
)
copysign = binary(Operation("copysign", partial(call, "copysign"), FLOAT, floats=True), "`a` with the sign of `b`.")
heaviside = binary(
    Operation("heaviside", lambda a, b: where(a == 0, b, where(isnan(a), a, (a > 0).astype(a.dtype))), floats=True),
    "0 where `a` is negative, `b` where it is zero, and 1 where it is positive. Integers give float32.",
)


def _selecting(name: str, formula: Callable[..., Value]) -> Operation:
    return Operation(name, formula, selects=True)


minimum = binary(_selecting("minimum", dsl.minimum), "The smaller of `a` and `b`, or NaN if either is.")
maximum = binary(_selecting("maximum", dsl.maximum), "The larger of `a` and `b`, or NaN if either is.")
fmin = binary(_selecting("fmin", partial(_ignoring_nan, dsl.minimum)), "The smaller of `a` and `b`, ignoring a NaN.")
fmax = binary(_selecting("fmax", partial(_ignoring_nan, dsl.maximum)), "The larger of `a` and `b`, ignoring a NaN.")

_CLIPS = {
    (True, True): _selecting("clip", lambda x, low, high: dsl.minimum(dsl.maximum(x, low), high)),
    (True, False): _selecting("clip", dsl.maximum),
    (False, True): _selecting("clip", dsl.minimum),
    (False, False): _selecting("clip", lambda x: x),
}


def _within_range(bound: Any, side: int, dtype: DType) -> Any:
    """A scalar bound that lies beyond its own `side` of the type's range clips nothing."""
    if not isinstance(bound, SCALARS) or category(dtype) < max(category(scalar_type(bound)), 1):
        return bound
    end = ends_of(dtype)[side > 0]
    if side * (bound.item() if isinstance(bound, np.generic) else bound) <= side * end:
        return bound
    return end if category(dtype) == 1 else side * math.inf


def clip(
    x: TensorLike, min: TensorLike | None = None, max: TensorLike | None = None, *, out: TensorLike | None = None
) -> Tensor:
    """`minimum(maximum(x, min), max)`. The bounds broadcast, and either may be None.

    >>> clip([-3, 0, 7], -1, 5).numpy()
    array([-1,  0,  5])
    """
    operation = _CLIPS[min is not None, max is not None]
    bounds = {side: bound for side, bound in ((-1, min), (1, max)) if bound is not None}
    if isinstance(x, Value):
        dtype = result_type(*(each.dtype if isinstance(each, Value) else each for each in (x, *bounds.values())))
    else:
        try:
            return cast(Tensor, apply(operation, (x, *bounds.values()), out))
        except NumberOverflowError as error:
            dtype = error.dtype
    return cast(Tensor, apply(operation, (x, *(_within_range(bounds[side], side, dtype) for side in bounds)), out))


def _to_whole(name: str, x: Number) -> Number:
    return from_members([call(name, part) if part.dtype.kind == "f" else part for part in members(x)])


def _rounding(name: str, doc: str) -> Unary:
    return unary(Operation(name, partial(_to_whole, name)), f"{doc} Integers keep their type.")


floor = _rounding("floor", "The largest whole number that is not above `x`.")
ceil = _rounding("ceil", "The smallest whole number that is not below `x`.")
trunc = _rounding("trunc", "The whole number next to `x`, toward zero.")
rint = unary(Operation("rint", partial(_to_whole, "rint"), ANY), "The nearest whole number, with ties to even.")


def _round_scaled(x: Number, up: Number, down: Number) -> Number:
    def rounded(part: Value, up: Value, down: Value) -> Value:
        whole = call("rint", part * up / down)
        # With this many units, `part` is as near to a multiple as its type allows.
        is_small = builtins.abs(whole) < 2 / float(np.finfo(part.dtype).eps)
        return where(is_small, where(whole == 0, whole, whole * down / up), part)

    return from_members([rounded(part, members(up)[0], members(down)[0]) for part in members(x)])


def _round_integer(x: Value, unit: Value) -> Value:
    units, rest = divmod(x, unit)
    goes_up = (rest > unit - rest) | ((rest == unit - rest) & (units & 1 != 0))
    return OPERATIONS["mul"].formula(units + goes_up.astype(x.dtype), unit)  # type: ignore[no-any-return]


_ROUND = Operation("round", partial(_to_whole, "rint"), ANY)
_ROUND_SCALED = Operation("round", _round_scaled, ANY)
_ROUND_INTEGER = Operation("round", _round_integer, (1,))
_ROUND_TO_ZERO = Operation("round", lambda x: 0, (1,))


def round(x: TensorLike, decimals: int = 0, *, out: TensorLike | None = None) -> Tensor:
    """`x` rounded to a multiple of `10 ** -decimals`, with ties to even. It keeps its type.

    >>> round([0.5, 1.5, 2.5]).numpy()
    array([0., 2., 2.], dtype=float32)
    """
    if not isinstance(decimals, int | np.integer) or isinstance(decimals, bool):
        raise OptionError(f"round: decimals must be an integer, got {decimals!r}")
    if not isinstance(x, Value | Complex):
        x, out = tensors("round", x=x, out=out)
    unit = 10 ** min(builtins.abs(int(decimals)), 308)
    call_with: tuple[Operation, tuple[Any, ...]] = _ROUND, (x,)
    if category(x.dtype) >= 2 and decimals:
        scale = float(unit) if unit <= ends_of(compute_type(x.dtype))[1] else math.inf
        call_with = _ROUND_SCALED, (x, scale, 1.0) if decimals > 0 else (x, 1.0, scale)
    elif category(x.dtype) == 1 and decimals < 0:
        call_with = (_ROUND_INTEGER, (x, unit)) if unit <= np.iinfo(x.dtype).max else (_ROUND_TO_ZERO, (x,))
    result: Tensor = apply(*call_with, out)
    return result


conj = unary(Operation("conj", lambda x: x, on_complex=Complex.conj), "The complex conjugate.")
angle = unary(
    Operation(
        "angle",
        lambda x: call("atan2", 0, x),
        floats=True,
        gives="real",
        on_complex=lambda z: call("atan2", z.imag, z.real),
    ),
    "The argument of a complex number, from -pi to pi.",
)
_COMPLEX = Operation("complex", Complex.of, FLOAT, floats=True, gives="complex")


def complex(real: TensorLike, imag: TensorLike, *, out: TensorLike | None = None) -> Tensor:
    """`real + 1j * imag`: complex128 from float64, and complex64 from every other type. The parts broadcast."""
    result: Tensor = apply(_COMPLEX, (real, imag), out)
    return result


# NumPy's other names for them.
absolute = abs
conjugate = conj
true_divide = divide
pow = power
mod = remainder
