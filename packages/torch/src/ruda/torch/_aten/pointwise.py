"""Arithmetic, comparisons and mathematical functions."""

from collections.abc import Callable
from typing import Any

from ruda import prim
from ruda.core import DTypeError, OptionError
from ruda.core._dtypes import FLOATS, bool_, category, result_type
from ruda.kernels import Tensor
from ruda.kernels._tensor.elementwise import apply
from ruda.kernels._tensor.signatures import ANY, FLOAT, NUMBERS, Operation
from ruda.kernels.dsl import Value, where
from ruda.torch._aten.memory import as_element
from ruda.torch._dispatch import native

_SAME_NAME = """
    abs acos acosh angle asin asinh atan atan2 atanh bitwise_not ceil complex cos cosh erf erfc exp exp2 expm1 floor
    floor_divide fmax fmin hypot isnan log log10 log1p log2 logaddexp logical_and logical_not logical_or logical_xor
    maximum minimum reciprocal rsqrt signbit sin sinh sqrt tan tanh trunc
"""
_BOTH_FORMS = {
    "mul": "multiply", "div": "divide", "eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal",
    "gt": "greater", "ge": "greater_equal", "fmod": "fmod", "remainder": "remainder", "copysign": "copysign",
    "bitwise_and": "bitwise_and", "bitwise_or": "bitwise_or", "bitwise_xor": "bitwise_xor",
    "__lshift__": "left_shift", "__rshift__": "right_shift",
}  # fmt: skip
_RENAMED = {
    "neg": "negative", "round": "rint", "_conj_physical": "conj", "pow.Tensor_Tensor pow.Tensor_Scalar": "power",
    "pow.Scalar": "power", "where.self": "where", "bitwise_left_shift.Tensor": "left_shift",
    "bitwise_right_shift.Tensor": "right_shift", "clamp clamp.Tensor": "clip", "round.decimals": "round",
    "clamp_min clamp_min.Tensor": "maximum", "clamp_max clamp_max.Tensor": "minimum",
}  # fmt: skip

_RENAMED |= {name: name for name in _SAME_NAME.split()}
_RENAMED |= {f"{theirs}.Tensor {theirs}.Scalar": ours for theirs, ours in _BOTH_FORMS.items()}
for _theirs, _ours in _RENAMED.items():
    native(_theirs, "pointwise")(getattr(prim, _ours))


def fused(name: str, formula: Callable[..., Any], takes: tuple[int, ...] = FLOAT, **options: Any) -> Callable[..., Any]:
    """One kernel, in the promoted type of the operands."""
    operation = Operation(name, formula, takes, **options)
    return lambda *operands, out=None: apply(operation, operands, out)


def formula(names: str, function: Callable[..., Any], takes: tuple[int, ...] = FLOAT, **options: Any) -> None:
    native(names, "pointwise")(fused(names.split()[0], function, takes, **options))


_add_scaled = fused("add", lambda a, b, alpha: prim.add(a, prim.multiply(b, alpha)), ANY)


@native("add.Tensor add.Scalar", "pointwise")
def add(a: Any, b: Any, alpha: Any, out: Tensor | None = None) -> Any:
    if alpha == 1:
        return prim.add(a, b, out=out)
    if type(alpha) is float and type(a) is Tensor and a.dtype in FLOATS:
        return _add_scaled(a, b, alpha, out=out)
    dtype = result_type(a, b)
    if category(result_type(alpha)) > max(category(dtype), 1):
        raise DTypeError(f"alpha is {alpha}, but the operands are {dtype}")
    return _add_scaled(a, b, bool(alpha) if dtype == bool_ else alpha, out=out)


@native("sub.Tensor sub.Scalar", "pointwise")
def sub(a: Any, b: Any, alpha: Any, out: Tensor | None = None) -> Any:
    return prim.subtract(a, b, out=out) if alpha == 1 else add(a, b, -alpha, out)


def _truncated_quotient(a: Value, b: Value) -> Any:
    return prim.trunc(a / b) if a.dtype.kind == "f" else prim.floor_divide(a - prim.fmod(a, b), b)


_DIVISIONS = {None: prim.divide, "floor": prim.floor_divide, "trunc": fused("div", _truncated_quotient, (1, 2))}


@native("div.Tensor_mode div.Scalar_mode", "pointwise")
def div(a: Any, b: Any, mode: str | None, out: Tensor | None = None) -> Any:
    if mode not in _DIVISIONS:
        raise OptionError(f"rounding_mode must be None, 'trunc' or 'floor', got {mode!r}")
    return _DIVISIONS[mode](a, b, out=out)


@native("masked_fill.Scalar masked_fill.Tensor")
def masked_fill(x: Tensor, mask: Tensor, value: Any, out: Tensor | None = None) -> Tensor:
    if mask.dtype != bool_:
        raise DTypeError(f"the mask must be bool, got {mask.dtype}")
    return prim.where(mask, as_element(value, x.dtype), x, out=out)


@native("masked_fill_.Scalar masked_fill_.Tensor")
def masked_fill_in_place(x: Tensor, mask: Tensor, value: Any) -> None:
    masked_fill(x, mask, value, x)


def _lerp(a: Any, b: Any, weight: Any) -> Any:
    return prim.where(abs(weight) < 0.5, a + weight * (b - a), b - (b - a) * (1 - weight))


def _sign(x: Value) -> Value:
    return x if x.dtype == bool_ else where(x > 0, 1, 0) - where(x < 0, 1, 0)


formula("sign sgn", _sign, (0, 1, 2), on_complex=prim.sign)
formula("lerp.Scalar lerp.Tensor", _lerp, (2, 3))
formula("addcmul", lambda x, a, b, value: x + value * a * b, NUMBERS)
formula("addcdiv", lambda x, a, b, value: x + value * a / b, (2, 3))
formula("polar", lambda size, angle: prim.complex(size * prim.cos(angle), size * prim.sin(angle)), gives="complex")
