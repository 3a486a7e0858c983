"""Running sums, products and extremes, and scans with a user's own operator."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ruda.core import DTypeError, Metadata, OptionError
from ruda.core._dtypes import COMPLEX_PART, SCALARS, DType, as_dtype, bool_, category, compute_type, int64
from ruda.core._metadata import dense, memory_order
from ruda.core._shapes import as_axis
from ruda.kernels import Runtime, Tensor
from ruda.kernels._skeletons.scan import Monoid, addition, plan_scan
from ruda.kernels._skeletons.steps import Step, in_order, picking
from ruda.kernels._tensor.creation import TensorLike, tensors
from ruda.kernels.dsl import Value, constant, maximum, minimum
from ruda.kernels.dsl._formula import Formula
from ruda.kernels.dsl._teams import Element
from ruda.prim._plans import PLANS, Plan, hashable

Operator = Callable[[Value, Value], Value]


@dataclass(frozen=True)
class _OnOnePart:
    op: Operator

    def __call__(self, a: Element, b: Element) -> Element:
        return (constant(self.op(a[0], b[0]), a[0].dtype, max(a[0].lanes, b[0].lanes)),)


def _multiply(a: Value, b: Value) -> Value:
    return a * b


def _complex_product(a: Element, b: Element) -> Element:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


def _extremes(dtype: DType) -> tuple[Any, Any]:
    if dtype.kind in "iu":
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return (False, True) if dtype == bool_ else (-np.inf, np.inf)


def _monoid(name: str, dtype: DType) -> Monoid:
    if dtype in COMPLEX_PART:
        if name == "cumprod":
            return Monoid(_complex_product, (1, 0), COMPLEX_PART[dtype])
        if name == "cumsum":
            return addition(COMPLEX_PART[dtype])
        raise DTypeError(f"{name}: x is {dtype}, and complex numbers have no order; pass its real part or its abs")
    dtype = compute_type(dtype)
    if name == "cumprod":
        return Monoid(_OnOnePart(_multiply), (1,), dtype)
    if name == "cumsum" and dtype != bool_:
        return addition(dtype)
    lowest, highest = _extremes(dtype)
    op, identity = (minimum, highest) if name == "cummin" else (maximum, lowest)
    return Monoid(_OnOnePart(op), (identity,), dtype)


def _on_parts(runtime: Runtime, monoid: Monoid, x: Metadata, out: Metadata, axis: int) -> Step:
    x, out = (
        Metadata(each.shape, tuple(2 * s for s in each.strides), 2 * each.offset + 1, monoid.dtype) for each in (x, out)
    )
    step = plan_scan(runtime, monoid, x, out, axis)
    if len(monoid.identity) == 1:
        step = in_order(picking(step, 0, 2), picking(step, 1, 3))
    return lambda arrays: step([part for array in arrays for part in (array.real, array.imag)])


@functools.lru_cache(maxsize=PLANS)
def _plan_named(runtime: Runtime, name: str, x: Metadata, axis: int, dtype: DType) -> Plan:
    along, monoid = as_axis(axis, x.ndim, name), _monoid(name, dtype)
    runtime.require(dtype, name)
    out = dense(x.shape, dtype, memory_order(x))
    runtime._check_size(out, name)
    return Plan(runtime, out, (_on_parts if dtype in COMPLEX_PART else plan_scan)(runtime, monoid, x, out, along))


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
        x._runtime.require(wanted, name)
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


def _identity(number: Any, dtype: DType) -> bytes:
    """As bytes, which tell the zeros apart and make NaN equal itself."""
    if np.iscomplexobj(number) or not issubclass(type(number), SCALARS):
        raise OptionError(f"scan: identity must be a real number, got {number!r:.80}")
    if dtype.kind != "f":
        lowest, highest = _extremes(dtype)
        number = lowest if number == -np.inf else highest if number == np.inf else number
        if not (lowest <= number <= highest and number == int(number)):
            raise DTypeError(f"scan: identity {number} does not fit {dtype}, the type of x")
    with np.errstate(over="ignore"):
        return np.array(number, dtype).tobytes()


@functools.lru_cache(maxsize=PLANS)
def _plan_own(
    runtime: Runtime, x: Metadata, op: Formula, identity: bytes, axis: int, exclusive: bool, reverse: bool
) -> Plan:
    along, dtype, out = as_axis(axis, x.ndim, "scan"), compute_type(x.dtype), dense(x.shape, x.dtype, memory_order(x))
    runtime._check_size(out, "scan")
    monoid = Monoid(_OnOnePart(op), (np.frombuffer(identity, dtype).item(),), dtype)
    return Plan(runtime, out, plan_scan(runtime, monoid, x, out, along, exclusive=exclusive, reverse=reverse))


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
    if x.dtype in COMPLEX_PART:
        raise DTypeError(f"scan: x is {x.dtype}, and a formula takes real values; scan its real and imag parts")
    if not callable(op):
        raise OptionError(f"scan: op must be a function of two device values, got {op!r:.80}")
    dtype = compute_type(x.dtype)
    formula, start = Formula(op, (dtype, dtype)), _identity(identity, dtype)
    return _plan_own(x._runtime, x._layout, formula, start, hashable(axis), bool(exclusive), bool(reverse))(x)
