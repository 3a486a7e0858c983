"""Running sums, products and extremes, and scans with a user's own operator."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ruda.core import DTypeError, Metadata
from ruda.core.arguments import as_axis
from ruda.core.dtypes import COMPLEX_PART, DType, as_dtype, bool_, category, compute_type, float64, int64
from ruda.core.metadata import dense, memory_order, subscript
from ruda.kernels import Runtime, Tensor, TensorLike, tensors
from ruda.kernels.dsl import Formula, maximum, minimum
from ruda.kernels.dsl.complex import cast, from_members, member_types, members
from ruda.kernels.dsl.intrinsics import wrapping
from ruda.kernels.dsl.teams import Element
from ruda.kernels.elementwise import check_category
from ruda.kernels.skeletons.scan import Monoid, PlainProducts, PlainSums, addition, plan_scan
from ruda.kernels.skeletons.steps import in_order, picking
from ruda.kernels.skeletons.streams import as_parts, in_every_lane
from ruda.kernels.skeletons.summation import NEUTRAL_ZERO
from ruda.prim._encodings import GuardedSum, LogSumExp, ScaledProduct, widens_cheaply
from ruda.prim._monoids import checked_operator
from ruda.prim._plans import PLANS, Plan, hashable
from ruda.prim._reducers import farthest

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
        return _monoid(wrapping(operator.mul), 1, dtype)
    if name == "cumsum" and dtype != bool_:
        return addition(dtype)
    if dtype in COMPLEX_PART:
        raise DTypeError(f"{name}: x is {dtype}, and complex numbers have no order; pass its real part or its abs")
    return _monoid(minimum if name == "cummin" else maximum, farthest(dtype, name != "cummin"), dtype)


def _plan(runtime: Runtime, name: str, monoid: Monoid, x: Metadata, axis: int, dtype: DType, **options: bool) -> Plan:
    along, out = as_axis(axis, x.ndim, name), dense(x.shape, dtype, memory_order(x))
    runtime._require(dtype, name)
    runtime._check_size(name, out)
    if dtype not in COMPLEX_PART:
        return Plan(runtime, out, plan_scan(runtime, monoid, x, out, along, **options))
    source, target = (subscript(as_parts(each), (..., 1)) for each in (x, out))
    step = plan_scan(runtime, monoid, source, target, along, **options)
    if name == "cumsum":
        step = in_order(picking(step, 0, 2), picking(step, 1, 3))
    return Plan(runtime, out, lambda arrays: step([part for array in arrays for part in (array.real, array.imag)]))


@functools.lru_cache(maxsize=PLANS)
def _plan_named(runtime: Runtime, name: str, x: Metadata, axis: int, dtype: DType) -> Plan:
    return _plan(runtime, name, _named_monoid(runtime, name, compute_type(dtype), x.size), x, axis, dtype)


def _accumulate(name: str, x: TensorLike, axis: int | None, dtype: Any = None) -> Tensor:
    (x,) = tensors(name, x=x)
    if axis is None or not x.ndim:
        x, axis = x.reshape(-1), 0 if axis is None else axis
    own = x._layout.dtype
    if dtype is not None:
        wanted = as_dtype(dtype, name)
    else:
        wanted = int64 if name in ("cumsum", "cumprod") and category(own) < 2 and own != np.uint64 else own
    if own in COMPLEX_PART and wanted not in COMPLEX_PART:
        raise DTypeError(f"{name}: x is {own}, and dtype={wanted} would lose its imaginary part; take .real first")
    if wanted in COMPLEX_PART and own != wanted:
        x._runtime._require(wanted, name)
        x = x.astype(wanted)
    return _plan_named(x._runtime, name, x._layout, hashable(axis), wanted)(x)


def cumsum(x: TensorLike, axis: int | None = None, *, dtype: Any = None) -> Tensor:
    """The running sum along `axis`, or of the flattened tensor. Bools and integers are summed as int64 by default.

    >>> cumsum([[1, 2, 3], [4, 5, 6]], axis=1).numpy().tolist()
    [[1, 3, 6], [4, 9, 15]]
    """
    return _accumulate("cumsum", x, axis, dtype)


def cumprod(x: TensorLike, axis: int | None = None, *, dtype: Any = None) -> Tensor:
    """The running product along `axis`, or of the flattened tensor, with the types of `cumsum`."""
    return _accumulate("cumprod", x, axis, dtype)


def cummin(x: TensorLike, axis: int | None = None) -> Tensor:
    """The smallest element so far along `axis`, or in the flattened tensor. From a NaN on, it is NaN."""
    return _accumulate("cummin", x, axis)


def cummax(x: TensorLike, axis: int | None = None) -> Tensor:
    """The largest element so far along `axis`, or in the flattened tensor. From a NaN on, it is NaN."""
    return _accumulate("cummax", x, axis)


def logcumsumexp(x: Tensor, axis: int) -> Tensor:
    """The logarithm of the running sum of the exponentials of real floats, for the PyTorch device."""
    check_category("logcumsumexp", x.dtype, (2,))
    return _accumulate("logcumsumexp", x, axis)


@functools.lru_cache(maxsize=PLANS)
def _plan_own(
    runtime: Runtime, x: Metadata, op: Formula, identity: Any, _spelling: str, axis: int, exclusive: bool, reverse: bool
) -> Plan:
    """`_spelling` is that of `identity`. It keeps 0.0 and -0.0 apart in the cache."""
    monoid = _monoid(op, identity, compute_type(x.dtype))
    return _plan(runtime, "scan", monoid, x, axis, x.dtype, exclusive=exclusive, reverse=reverse)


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
    (x,) = tensors("scan", x=x)
    formula, start = checked_operator("scan", op, identity, x.dtype)
    options = hashable(axis), bool(exclusive), bool(reverse)
    return _plan_own(x._runtime, x._layout, formula, start, repr(start), *options)(x)
