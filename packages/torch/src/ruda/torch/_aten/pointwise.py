"""Arithmetic, comparisons and mathematical functions."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ruda import prim
from ruda.core import DTypeError, NumberOverflowError, OptionError, ShapeError
from ruda.core.dtypes import FLOATS, HALVES, DType, bool_, category, compute_type, result_type
from ruda.kernels import Tensor, require
from ruda.kernels.dsl import Value, where
from ruda.kernels.elementwise import ANY, FLOAT, NUMBERS, Operation, apply
from ruda.kernels.storage import shares_memory
from ruda.torch._aten.memory import as_element
from ruda.torch._aten.scalars import check_convertible
from ruda.torch._dispatch import native, pointwise
from ruda.torch._layouts import ELEMENTWISE, Rule, Shape, densified, elementwise_order, like
from ruda.torch._replay import LARGEST_HALF

_COMPARISONS = ("equal", "not_equal", "less", "greater")
_SAME_NAME = """
    abs acos acosh angle asin asinh atan atan2 atanh bitwise_not ceil cos cosh erf erfc exp exp2 expm1 floor
    fmax fmin hypot isnan log log10 log1p log2 logaddexp logical_and logical_not logical_or logical_xor
    maximum minimum reciprocal rsqrt signbit sin sinh sqrt tan tanh trunc
"""
_BOTH_FORMS = {
    "mul": "multiply",
    "div": "divide",
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "__lshift__": "left_shift",
    "__rshift__": "right_shift",
} | {name: name for name in ("copysign", "bitwise_and", "bitwise_or", "bitwise_xor")}
_RENAMED = {
    "neg": "negative",
    "round": "rint",
    "_conj_physical": "conj",
    "pow.Tensor_Tensor pow.Scalar": "power",
    "where.self": "where",
    "bitwise_left_shift.Tensor": "left_shift",
    "bitwise_right_shift.Tensor": "right_shift",
    "clamp.Tensor": "clip",
    "round.decimals": "round",
    "clamp_min.Tensor": "maximum",
    "clamp_max.Tensor": "minimum",
}
_RENAMED |= {name: name for name in _SAME_NAME.split()}
_RENAMED |= {f"{theirs}.Tensor {theirs}.Scalar": ours for theirs, ours in _BOTH_FORMS.items()}


def _wrapping_around(function: Callable[..., Any]) -> Callable[..., Any]:
    """ruda refuses a scalar operand that does not fit. In PyTorch it wraps around, or becomes an infinity."""

    def run(*operands: Any, **options: Any) -> Any:
        try:
            return function(*operands, **options)
        except NumberOverflowError as error:
            if not any(x is error.number for x in operands):
                raise
            with np.errstate(over="ignore"):
                cast = np.asarray(error.number).astype(error.dtype).item()
            return run(*[cast if x is error.number else x for x in operands], **options)

    return run


def _is_narrow(x: Any) -> bool:
    return type(x) is Tensor and x.dtype.kind in "iu" and x.dtype.itemsize < 8


def _narrowing(compare: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """ruda compares integers as they are. PyTorch first wraps a scalar or a 0-d tensor into the other's type."""

    def run(a: Any, b: Any, out: Tensor | None = None) -> Tensor:
        if (_is_narrow(a) or _is_narrow(b)) and category(dtype := result_type(a, b)) == 1:
            a, b = (as_element(x, dtype) if type(x) is Tensor and not x.ndim else x for x in (a, b))
            b = np.asarray(b).astype(dtype).item() if type(b) is int else b
        return compare(a, b, out=out)

    return run


def _logical_order(shape: Shape, arguments: Sequence[Any]) -> Sequence[int]:
    """Unless both are bool, each operand is first compared with zero, at the full shape."""
    return (ELEMENTWISE if result_type(*arguments) == bool_ else like(0))(shape, arguments)


def _quotient_order(shape: Shape, arguments: Sequence[Any]) -> Sequence[int]:
    """A quotient of floats that is rounded down follows its divisor."""
    a, b, mode = (*arguments, "floor")[:3]
    return (like(1) if mode == "floor" and category(result_type(a, b)) > 1 else ELEMENTWISE)(shape, arguments)


def _floating_order(shape: Shape, arguments: Sequence[Any]) -> Sequence[int]:
    """Of a function that gives floats. Integers are cast, which makes them dense, even if all have one type."""
    layouts = [x.layout for x in arguments if isinstance(x, Tensor) and x.ndim]
    if len(layouts) < 2 or any(category(x.dtype) > 1 for x in layouts):
        return ELEMENTWISE(shape, arguments)
    return elementwise_order(shape, *map(densified, layouts))


# Most of these meta kernels are compositions, in which one step settles the layout.
_LAYOUTS = {"copysign": like(1), "logaddexp": like(0), "where": like(casts=False)}
_LAYOUTS |= dict.fromkeys(("atan2", "divide"), _floating_order)
_LAYOUTS |= {f"logical_{name}": _logical_order for name in ("and", "or", "xor")}

for _theirs, _ours in _RENAMED.items():
    _function = _narrowing(getattr(prim, _ours)) if _ours.startswith(_COMPARISONS) else getattr(prim, _ours)
    pointwise(_theirs, _LAYOUTS.get(_ours, ELEMENTWISE))(_wrapping_around(_function))


def fused(name: str, formula: Callable[..., Any], takes: tuple[int, ...] = FLOAT, **options: Any) -> Callable[..., Any]:
    """One kernel, in the promoted type of the operands."""
    operation = Operation(name, formula, takes, **options)
    return lambda *operands, out=None: apply(operation, operands, out)


def formula(
    names: str,
    function: Callable[..., Any],
    takes: tuple[int, ...] = FLOAT,
    *,
    layout: Rule = ELEMENTWISE,
    **options: Any,
) -> None:
    pointwise(names, layout)(_wrapping_around(fused(names.split()[0], function, takes, **options)))


def with_factors(names: str, function: Callable[..., Any], tensors: int) -> None:
    """The numbers after the tensors take the type that those are computed in, instead of promoting it."""

    def run(*operands: Any, out: Tensor | None = None) -> Any:
        given, numbers = operands[:tensors], operands[tensors:]
        is_float = type(given[0]) is Tensor and given[0].dtype in FLOATS
        if not (is_float and all(type(n) is not complex and abs(n) <= LARGEST_HALF for n in numbers)):
            numbers = tuple(as_element(n, compute_type(result_type(*given))) for n in numbers)
        return function(*given, *numbers, out=out)

    pointwise(names, like(casts=False))(run)


def _clamping(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @_wrapping_around
    def run(x: Tensor, *bounds: Any, out: Tensor | None = None) -> Tensor:
        given = [bound for bound in bounds if bound is not None]
        dtype = x.dtype if x.dtype in FLOATS else result_type(x, *given)
        for bound in given:
            check_convertible(bound, dtype)
        return function(x, *bounds, out=out)

    return run


pointwise("clamp")(_clamping(prim.clip))
pointwise("clamp_min")(_clamping(prim.maximum))
pointwise("clamp_max")(_clamping(prim.minimum))


@pointwise("pow.Tensor_Scalar")
@_wrapping_around
def power(x: Tensor, exponent: Any, out: Tensor | None = None) -> Tensor:
    if category(x.dtype) < 2 and type(exponent) is int:
        if exponent < 0:
            raise RuntimeError("Integers to negative integer powers are not allowed.")
        check_convertible(exponent, x.dtype)
    elif x.dtype in HALVES and type(exponent) is not complex:
        check_convertible(exponent, x.dtype)
    return prim.power(x, exponent, out=out)


_add_scaled = fused("add", lambda a, b, alpha: prim.add(a, prim.multiply(b, alpha)), ANY)


@pointwise("add.Tensor add.Scalar")
@_wrapping_around
def add(a: Any, b: Any, alpha: Any, out: Tensor | None = None) -> Any:
    if alpha == 1:
        return prim.add(a, b, out=out)
    if type(alpha) is float and type(a) is Tensor and a.dtype in FLOATS and abs(alpha) <= LARGEST_HALF:
        return _add_scaled(a, b, alpha, out=out)
    dtype = result_type(a, b)
    if category(result_type(alpha)) > max(category(dtype), 1):
        raise DTypeError(f"alpha is {alpha}, but the operands are {dtype}")
    return _add_scaled(a, b, as_element(alpha, dtype), out=out)


@pointwise("sub.Tensor sub.Scalar")
@_wrapping_around
def sub(a: Any, b: Any, alpha: Any, out: Tensor | None = None) -> Any:
    return prim.subtract(a, b, out=out) if alpha == 1 else add(a, b, -alpha, out)


def _truncated_quotient(a: Value, b: Value) -> Any:
    return prim.trunc(a / b) if a.dtype.kind == "f" else prim.floor_divide(a - prim.fmod(a, b), b)


def _is_nonzero(x: Any) -> Any:
    return x != 0


def _refusing_zero(divide: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """In ruda an integer divided by zero gives zero, and in PyTorch an error."""

    @_wrapping_around
    def run(a: Any, b: Any, out: Tensor | None = None) -> Tensor:
        dtype = result_type(a, b)
        if category(dtype) != 1 or any(isinstance(x, Tensor) and not x.size for x in (a, b)):
            return divide(a, b, out=out)
        if not isinstance(b, Tensor):
            if b % 2 ** (8 * dtype.itemsize) == 0:
                raise RuntimeError("ZeroDivisionError")
            return divide(a, b, out=out)
        b = b.copy() if out is not None and shares_memory(out, b) else b
        result = divide(a, b, out=out)
        require(_is_nonzero, b if b.ndim else as_element(b, dtype), message="ZeroDivisionError", spoils=[result])
        return result

    return run


_floor_divide = pointwise("floor_divide", _quotient_order)(_refusing_zero(prim.floor_divide))
pointwise("fmod.Tensor fmod.Scalar")(_refusing_zero(prim.fmod))
pointwise("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor")(_refusing_zero(prim.remainder))
_DIVISIONS: dict[str | None, Callable[..., Tensor]] = {
    None: prim.divide,
    "floor": _floor_divide,
    "trunc": _refusing_zero(fused("div", _truncated_quotient, (1, 2))),
}


@native("_assert_async _assert_async.msg")
def assert_async(x: Tensor, message: str = "") -> None:
    if x.size != 1:
        raise RuntimeError(
            f"Boolean value of Tensor with {'more than one value' if x.size else 'no values'} is ambiguous"
        )
    require(_is_nonzero, x, message=message or "Expected Tensor with single nonzero value, but got zero")


@pointwise("div.Tensor_mode div.Scalar_mode", _quotient_order)
@_wrapping_around
def div(a: Any, b: Any, mode: str | None, out: Tensor | None = None) -> Any:
    if mode not in _DIVISIONS:
        raise OptionError(f"rounding_mode must be None, 'trunc' or 'floor', got {mode!r}")
    return _DIVISIONS[mode](a, b, out=out)


def _parts_order(shape: Shape, arguments: Sequence[Any]) -> Sequence[int]:
    """Each part is first cast to the complex type."""
    return elementwise_order(shape, *(densified(x.layout) for x in arguments))


@native("complex", _parts_order)
def from_parts(real: Tensor, imag: Tensor) -> Tensor:
    if real.dtype not in FLOATS or imag.dtype != real.dtype:
        raise DTypeError(f"the parts must have one floating-point dtype, got {real.dtype} and {imag.dtype}")
    return prim.complex(real, imag)


def _survives(value: Value, element: Value) -> Any:
    if element.dtype.kind == "f":
        return prim.isfinite(element) | ~prim.isfinite(value)
    return (element.astype(value.dtype) == prim.trunc(value)) | ((value < 0) & (element.dtype.kind == "u"))


def fill_value(value: Any, dtype: DType) -> Any:
    """As `as_element`, but a 0-d tensor that does not fit is an error too, at the next read."""
    element = as_element(value, dtype)
    if isinstance(value, Tensor):
        if value.ndim:
            raise ShapeError(f"the value must have no dimensions, got shape {value.shape}")
        if element is not value and {category(value.dtype), category(dtype)} <= {1, 2}:
            message = f"value cannot be converted to type {dtype} without overflow"
            require(_survives, value, element, message=message, spoils=[element])
    return element


@native("masked_fill.Scalar masked_fill.Tensor")
def masked_fill(x: Tensor, mask: Tensor, value: Any, out: Tensor | None = None) -> Tensor:
    if mask.dtype != bool_:
        raise DTypeError(f"the mask must be bool, got {mask.dtype}")
    return prim.where(mask, fill_value(value, x.dtype), x, out=out)


@native("masked_fill_.Scalar masked_fill_.Tensor")
def masked_fill_in_place(x: Tensor, mask: Tensor, value: Any) -> None:
    masked_fill(x, mask, value, x)


def lerp(a: Any, b: Any, weight: Any) -> Any:
    return prim.where(abs(weight) < 0.5, a + weight * (b - a), b - (b - a) * (1 - weight))


def _sign(x: Value) -> Value:
    return x if x.dtype == bool_ else where(x > 0, 1, 0) - where(x < 0, 1, 0)


formula("sign sgn", _sign, (0, 1, 2), on_complex=prim.sign)
formula("lerp.Tensor", lerp, (2, 3), layout=like(casts=False))
with_factors("lerp.Scalar", fused("lerp", lerp, (2, 3)), 2)
with_factors("addcmul", fused("addcmul", lambda x, a, b, value: x + value * a * b, NUMBERS), 3)
with_factors("addcdiv", fused("addcdiv", lambda x, a, b, value: x + value * a / b, (2, 3)), 3)
formula(
    "polar",
    lambda size, angle: prim.complex(size * prim.cos(angle), size * prim.sin(angle)),
    layout=_parts_order,
    gives="complex",
)
