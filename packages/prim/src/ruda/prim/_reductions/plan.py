"""The axes and the result of a reduction, and the fold that each operator is."""

import math
from collections.abc import Callable
from operator import add, and_, mul, or_, xor
from typing import Any

import numpy as np

from ruda.core import DTypeError, OptionError, ShapeError
from ruda.core.arguments import as_axis
from ruda.core.dtypes import COMPLEX_PART, DType, as_dtype, bool_, category, compute_type, float32, int32, int64, uint64
from ruda.core.metadata import dense, memory_order, select_axes
from ruda.kernels import dsl, operator
from ruda.kernels.dsl import Formula
from ruda.kernels.elementwise import ANY, ORDERED, check_category
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons import Position, Reducer, emit_fold
from ruda.prim._monoids import checked_operator
from ruda.prim._reductions import reducers

# A user's operator that computes the same as one of these may take its operands in any order.
_COMMUTATIVE: dict[Callable[..., Any], tuple[int, ...]] = {
    add: ANY,
    mul: ANY,
    dsl.minimum: ORDERED,
    dsl.maximum: ORDERED,
    and_: (0, 1),
    or_: (0, 1),
    xor: (0, 1),
}


class Reduction:
    """`x` and the axes that an operator reduces."""

    def __init__(self, plan: Builder, x: Ref, axis: Any, keepdims: bool) -> None:
        self._plan, self._name, self._x, self._keepdims = plan, plan.name, x, keepdims
        given = range(x.ndim) if axis is None else axis if isinstance(axis, tuple) else (axis,)
        # As in NumPy and PyTorch, a 0-d tensor may be reduced along axis 0 or -1.
        checked = (each for each in given if x.ndim or type(each) is not int or each not in (0, -1))
        self.axes = sorted(as_axis(each, x.ndim, plan.name) for each in checked)
        if len(set(self.axes)) < len(self.axes):
            raise ShapeError(f"{plan.name}: axis {axis} names an axis twice")
        self.count = math.prod(x.shape[each] for each in self.axes)

    def needs_elements(self) -> None:
        if not self.count:
            raise ShapeError(f"{self._name}: x has shape {self._x.shape}, so there is no element to choose")

    def result_type(self, dtype: Any, default: DType) -> DType:
        """`dtype` is the caller's option, or None."""
        wanted = default if dtype is None else as_dtype(dtype, self._name)
        if self._x.dtype in COMPLEX_PART and wanted not in COMPLEX_PART:
            raise DTypeError(f"{self._name}: dtype {wanted} would lose the imaginary part of x; take x.real first")
        return wanted

    def inexact_type(self, dtype: Any) -> DType:
        if dtype is not None and category(wanted := as_dtype(dtype, self._name)) < 2:
            raise DTypeError(f"{self._name}: dtype must be a float or complex type, got {wanted}")
        return self.result_type(dtype, self._x.dtype if category(self._x.dtype) >= 2 else float32)

    def emit(self, reducer: Reducer, dtype: DType, *others: Ref | Position) -> Ref:
        """The result of folding `x` and any `others`."""
        x = self._x
        shape = [1 if axis in self.axes else size for axis, size in enumerate(x.shape)]
        whole = self._plan.empty(dense(shape, dtype, memory_order(x)))
        out = select_axes(whole, [axis for axis in range(x.ndim) if axis not in self.axes])
        emit_fold(self._plan, reducer, [x, *others], out, self.axes)
        return whole if self._keepdims else out


@operator
def total(plan: Builder, x: Ref, axis: Any, keepdims: bool, dtype: Any, multiplies: bool) -> Ref:
    reduction = Reduction(plan, x, axis, keepdims)
    wanted = reduction.result_type(dtype, x.dtype if category(x.dtype) >= 2 or x.dtype == uint64 else int64)
    op, identity = (mul, 1) if multiplies else (add, 0)
    return reduction.emit(reducers.accumulating(op, identity, wanted, reduction.count), wanted)


@operator
def mean(plan: Builder, x: Ref, axis: Any, keepdims: bool, dtype: Any) -> Ref:
    reduction = Reduction(plan, x, axis, keepdims)
    wanted = reduction.inexact_type(dtype)
    return reduction.emit(reducers.averaging(wanted, reduction.count), wanted)


@operator
def variance(plan: Builder, x: Ref, axis: Any, keepdims: bool, dtype: Any, ddof: Any, takes_root: bool) -> Ref:
    if not isinstance(ddof, int | float) or not math.isfinite(ddof):
        raise OptionError(f"{plan.name}: ddof must be a finite real number, got {ddof!r}")
    reduction = Reduction(plan, x, axis, keepdims)
    if dtype is not None and x.dtype in COMPLEX_PART and category(part := as_dtype(dtype, plan.name)) == 2:
        dtype = np.result_type(compute_type(part), np.complex64)
    wanted, count = reduction.inexact_type(dtype), reduction.count
    first = x._replace(strides=tuple(0 if each in reduction.axes else step for each, step in enumerate(x.strides)))
    reducer = reducers.varying(plan.runtime, wanted, count, max(count - float(ddof), 0) * (count > 0), takes_root)
    return reduction.emit(reducer, COMPLEX_PART.get(wanted, wanted), first)


def _choice(plan: Builder, x: Ref, axis: Any, keepdims: bool) -> Reduction:
    reduction = Reduction(plan, x, axis, keepdims)
    check_category(plan.name, x.dtype, ORDERED)
    reduction.needs_elements()
    return reduction


@operator
def extreme(plan: Builder, x: Ref, axis: Any, keepdims: bool, largest: bool) -> Ref:
    return _choice(plan, x, axis, keepdims).emit(reducers.extreme(x.dtype, largest), x.dtype)


@operator
def truth(plan: Builder, x: Ref, axis: Any, keepdims: bool, every: bool) -> Ref:
    return Reduction(plan, x, axis, keepdims).emit(reducers.extreme(bool_, not every), bool_)


@operator
def locate(plan: Builder, x: Ref, axis: Any, keepdims: bool, largest: bool) -> Ref:
    reduction = _choice(plan, x, axis, keepdims)
    steps = dict(zip(reduction.axes, dense([x.shape[each] for each in reduction.axes], int64).strides, strict=True))
    counter = int32 if reduction.count < 2**31 else int64
    position = Position(tuple(steps.get(each, 0) for each in range(x.ndim)), counter)
    return reduction.emit(reducers.locating(x.dtype, counter, largest), int64, position)


@operator
def reduce(plan: Builder, x: Ref, axis: Any, keepdims: bool, op: Any, identity: Any) -> Ref:
    (formula, start), dtype = checked_operator(plan.name, op, identity, x.dtype), compute_type(x.dtype)
    known = (each for each, takes in _COMMUTATIVE.items() if category(dtype) in takes)
    forms = (form for each in known for form in (each, lambda a, b, each=each: each(b, a)))
    commutes = any(formula == Formula(form, [dtype, dtype]) for form in forms)
    return Reduction(plan, x, axis, keepdims).emit(reducers.custom(formula, start, dtype, commutes), x.dtype)
