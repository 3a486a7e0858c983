"""Running sums, products and extremes, and scans with a user's own operator."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from operator import mul
from typing import Any

from ruda.core import DTypeError
from ruda.core.arguments import as_axis
from ruda.core.dtypes import COMPLEX_PART, DType, as_dtype, bool_, category, compute_type, float64, int64, uint64
from ruda.core.metadata import subscript
from ruda.kernels import Runtime, Tensor, TensorLike, operator
from ruda.kernels.dsl import maximum, minimum
from ruda.kernels.dsl.complex import cast, from_members, member_types, members
from ruda.kernels.dsl.intrinsics import wrapping
from ruda.kernels.dsl.teams import Element
from ruda.kernels.elementwise import FLOAT, check_category
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.map import copied, reshaped
from ruda.kernels.skeletons.scan import Monoid, PlainProducts, PlainSums, addition, emit_scan
from ruda.kernels.skeletons.streams import as_parts, in_every_lane
from ruda.kernels.skeletons.summation import NEUTRAL_ZERO
from ruda.prim._encodings import GuardedSum, LogSumExp, ScaledProduct, widens_cheaply
from ruda.prim._monoids import checked_operator
from ruda.prim._reductions.reducers import farthest

Operator = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class _OnParts:
    op: Operator
    dtype: DType

    def __call__(self, a: Element, b: Element) -> Element:
        result = cast(self.op(from_members(a), from_members(b)), self.dtype)
        return members(in_every_lane(result, max(a[0].lanes, b[0].lanes)))


def _monoid(op: Operator, identity: Any, dtype: DType) -> Monoid:
    if dtype in COMPLEX_PART:
        return Monoid(_OnParts(op, dtype), (identity.real, identity.imag), COMPLEX_PART[dtype])
    return Monoid(_OnParts(op, dtype), (identity,), dtype)


def _float_sum(runtime: Runtime, dtype: DType, count: int) -> Monoid:
    if widens_cheaply(runtime, dtype):
        return addition(float64)._replace(is_sum=False, shortcut=PlainSums)
    return Monoid(GuardedSum.of(dtype, count), (NEUTRAL_ZERO,) * 2, dtype, is_sum=True, parts=1, shortcut=PlainSums)


def _named_monoid(runtime: Runtime, name: str, dtype: DType, count: int) -> Monoid:
    types = member_types(dtype)
    if name == "logcumsumexp":
        return Monoid(LogSumExp(dtype), (-math.inf, -1), float64 if widens_cheaply(runtime, dtype) else dtype, parts=1)
    if name == "cumsum" and category(dtype) >= 2:
        return _float_sum(runtime, types[0], count)
    if name == "cumprod" and category(dtype) >= 2:
        shortcut = None if dtype in COMPLEX_PART else PlainProducts
        return Monoid(ScaledProduct(), (1, *[0] * len(types)), types[0], parts=len(types), shortcut=shortcut)
    if name == "cumprod":
        return _monoid(wrapping(mul), 1, dtype)
    if name == "cumsum" and dtype != bool_:
        return addition(dtype)
    if dtype in COMPLEX_PART:
        raise DTypeError(f"{name}: x is {dtype}, and complex numbers have no order; pass its real part or its abs")
    return _monoid(minimum if name == "cummin" else maximum, farthest(dtype, name != "cummin"), dtype)


def _parts(x: Ref) -> list[Ref]:
    return [subscript(as_parts(x), (..., part)) for part in (0, 1)] if x.dtype in COMPLEX_PART else [x]


@operator
def _accumulate(plan: Builder, x: Ref, kind: str, axis: Any, dtype: Any) -> Ref:
    """`kind` is the name of the public function."""
    if kind == "logcumsumexp":
        check_category(plan.name, x.dtype, FLOAT)
    if axis is None or not x.ndim:
        x, axis = reshaped(plan, x, (x.size,)), 0 if axis is None else axis
    widens = kind in ("cumsum", "cumprod") and category(x.dtype) < 2 and x.dtype != uint64
    wanted = as_dtype(dtype, plan.name) if dtype is not None else int64 if widens else x.dtype
    if x.dtype in COMPLEX_PART and wanted not in COMPLEX_PART:
        raise DTypeError(
            f"{plan.name}: x is {x.dtype}, and dtype={wanted} would lose its imaginary part; take .real first"
        )
    monoid = _named_monoid(plan.runtime, kind, compute_type(wanted), x.size)
    along, out = as_axis(axis, x.ndim, plan.name), plan.empty_like(x, wanted)
    if wanted in COMPLEX_PART and x.dtype != wanted:
        x = copied(plan, x, wanted)
    if kind == "cumsum":
        for source, target in zip(_parts(x), _parts(out), strict=True):
            emit_scan(plan, monoid, source, target, along)
    else:
        emit_scan(plan, monoid, _parts(x), _parts(out), along)
    return out


def cumsum(x: TensorLike, axis: int | None = None, *, dtype: Any = None) -> Tensor:
    """The running sum along `axis`, or of the flattened tensor. Bools and integers are summed as int64 by default.

    The total is compensated, and a result overflows only if its own value does. Neighbouring sums of weights may be out
    of order by a rounding, except in float32 within one core's chunk on a CPU.

    >>> cumsum([[1, 2, 3], [4, 5, 6]], axis=1).numpy().tolist()
    [[1, 3, 6], [4, 9, 15]]
    """
    return _accumulate.named("cumsum")(x, "cumsum", axis, dtype)


def cumprod(x: TensorLike, axis: int | None = None, *, dtype: Any = None) -> Tensor:
    """The running product along `axis`, or of the flattened tensor, with the types of `cumsum`."""
    return _accumulate.named("cumprod")(x, "cumprod", axis, dtype)


def cummin(x: TensorLike, axis: int | None = None) -> Tensor:
    """The smallest element so far along `axis`, or in the flattened tensor. From a NaN on, it is NaN."""
    return _accumulate.named("cummin")(x, "cummin", axis, None)


def cummax(x: TensorLike, axis: int | None = None) -> Tensor:
    """The largest element so far along `axis`, or in the flattened tensor. From a NaN on, it is NaN."""
    return _accumulate.named("cummax")(x, "cummax", axis, None)


def logcumsumexp(x: TensorLike, axis: int | None = None) -> Tensor:
    """`log(cumsum(exp(x)))` of real floats along `axis`, or of the flattened tensor, without overflow.

    >>> logcumsumexp([0.0, 1000.0, 0.0]).numpy().tolist()
    [0.0, 1000.0, 1000.0]
    """
    return _accumulate.named("logcumsumexp")(x, "logcumsumexp", axis, None)


@operator
def _scan(plan: Builder, x: Ref, op: Operator, identity: Any, axis: Any, exclusive: bool, reverse: bool) -> Ref:
    monoid = _monoid(*checked_operator(plan.name, op, identity, x.dtype), compute_type(x.dtype))
    along, out = as_axis(axis, x.ndim, plan.name), plan.empty_like(x)
    emit_scan(plan, monoid, _parts(x), _parts(out), along, exclusive=bool(exclusive), reverse=bool(reverse))
    return out


def scan(
    x: TensorLike, op: Operator, identity: Any, axis: int = -1, *, exclusive: bool = False, reverse: bool = False
) -> Tensor:
    """The running combination along `axis` by the formula `op`, which must be associative but need not commute.

    `op(a, b)` gets what the scan met first as `a`, and `identity` must leave either operand as it is. An
    `exclusive` scan leaves each element out of its own result, so it starts with `identity`. With `reverse`, the
    result is that of flipping `x`, scanning it and flipping back. The result has the shape and dtype of `x`.

    >>> from ruda.kernels.dsl import where
    >>> scan([3, 0, 0, 7, 0], lambda a, b: where(b != 0, b, a), 0).numpy().tolist()
    [3, 3, 3, 7, 7]
    """
    return _scan(x, op, identity, axis, exclusive, reverse)
