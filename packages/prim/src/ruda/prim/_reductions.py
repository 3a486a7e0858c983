"""Reductions over any set of axes."""

import builtins
import copy
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ruda.core import DTypeError, Metadata, OptionError, ShapeError
from ruda.core.arguments import as_axis
from ruda.core.dtypes import COMPLEX_PART, DType, as_dtype, bool_, category, compute_type, float32, int32, int64, uint64
from ruda.core.metadata import dense, memory_order, select_axes
from ruda.kernels import Runtime, Tensor, TensorLike, dsl, tensors
from ruda.kernels.dsl import Formula
from ruda.kernels.elementwise import ORDERED, check_category
from ruda.kernels.skeletons.fold import Reducer, plan_fold
from ruda.kernels.skeletons.steps import picking
from ruda.kernels.skeletons.streams import Position
from ruda.prim import _reducers
from ruda.prim._monoids import checked_operator
from ruda.prim._plans import PLANS, Plan, hashable

Axes: TypeAlias = int | Sequence[int] | None

# A user's operator that computes the same as one of these may take its operands in any order.
_COMMUTATIVE = {
    operator.add: (0, 1, 2, 3), operator.mul: (0, 1, 2, 3), dsl.minimum: ORDERED, dsl.maximum: ORDERED,
    operator.and_: (0, 1), operator.or_: (0, 1), operator.xor: (0, 1),
}  # fmt: skip


class Reduction:
    """`x` and the axes that an operator reduces."""

    def __init__(self, runtime: Runtime, name: str, x: Metadata, axis: Any, keepdims: bool) -> None:
        self.runtime, self.name, self.x, self._keepdims = runtime, name, x, keepdims
        given = range(x.ndim) if axis is None else axis if isinstance(axis, tuple) else (axis,)
        # As in NumPy and PyTorch, a 0-d tensor may be reduced along axis 0 or -1.
        self.axes = sorted(as_axis(each, x.ndim, name) for each in given if x.ndim or each not in (0, -1))
        if len(set(self.axes)) < len(self.axes):
            raise ShapeError(f"{name}: axis {axis} names an axis twice")
        self.count = math.prod(x.shape[each] for each in self.axes)

    def keeping_axes(self) -> "Reduction":
        other = copy.copy(self)
        other._keepdims = True
        return other

    def needs_elements(self) -> None:
        if not self.count:
            raise ShapeError(f"{self.name}: x has shape {self.x.shape}, so there is no element to choose")

    def result_type(self, dtype: DType | None, default: DType) -> DType:
        if dtype is not None and self.x.dtype in COMPLEX_PART and dtype not in COMPLEX_PART:
            raise DTypeError(f"{self.name}: dtype {dtype} would lose the imaginary part of x; take x.real first")
        return default if dtype is None else dtype

    def inexact_type(self, dtype: DType | None) -> DType:
        if dtype is not None and category(dtype) < 2:
            raise DTypeError(f"{self.name}: dtype must be a float or complex type, got {dtype}")
        return self.result_type(dtype, self.x.dtype if category(self.x.dtype) >= 2 else float32)

    def plan(self, reducer: Reducer, dtype: DType, *others: Metadata | Position) -> Plan:
        """`others` are further inputs, which the plan takes after `x`."""
        x, runtime = self.x, self.runtime
        runtime._require(dtype, self.name)
        kept = [axis for axis in range(x.ndim) if axis not in self.axes]
        shape = [1 if axis in self.axes else size for axis, size in enumerate(x.shape)]
        whole = dense(shape, dtype, memory_order(x))
        out = select_axes(whole, kept)
        runtime._check_size(self.name, out)
        step = plan_fold(runtime, reducer, [x, *others], out, self.axes)
        return Plan(runtime, whole if self._keepdims else out, step)

    def plan_with(self, reducer: Reducer, dtype: DType, other: Metadata | Position) -> Plan:
        """For a second input that is a position or a view of `x`, and so needs no operand."""
        plan = self.plan(reducer, dtype, other)
        return plan._replace(launch=picking(plan.launch, 0, 0, 1))


def _accumulate(op: Callable[[Any, Any], Any], identity: int, problem: Reduction, dtype: DType | None) -> Plan:
    own = problem.x.dtype
    dtype = problem.result_type(dtype, own if category(own) >= 2 or own == uint64 else int64)
    return problem.plan(_reducers.accumulating(op, identity, dtype, problem.count), dtype)


def _mean(problem: Reduction, dtype: DType | None) -> Plan:
    dtype = problem.inexact_type(dtype)
    return problem.plan(_reducers.averaging(dtype, problem.count), dtype)


def _variance(takes_root: bool, problem: Reduction, dtype: DType | None, ddof: float) -> Plan:
    x = problem.x
    if dtype is not None and x.dtype in COMPLEX_PART and category(dtype) == 2:
        dtype = np.result_type(compute_type(dtype), np.complex64)
    dtype = problem.inexact_type(dtype)
    first = x._replace(strides=tuple(0 if axis in problem.axes else step for axis, step in enumerate(x.strides)))
    divisor = builtins.max(problem.count - ddof, 0) * (problem.count > 0)
    reducer = _reducers.varying(problem.runtime, dtype, problem.count, divisor, takes_root)
    return problem.plan_with(reducer, COMPLEX_PART.get(dtype, dtype), first)


def _extreme(largest: bool, problem: Reduction) -> Plan:
    check_category(problem.name, problem.x.dtype, ORDERED)
    problem.needs_elements()
    return problem.plan(_reducers.extreme(problem.x.dtype, largest), problem.x.dtype)


def _truth(every: bool, problem: Reduction) -> Plan:
    return problem.plan(_reducers.extreme(bool_, not every), bool_)


def _locate(largest: bool, problem: Reduction) -> Plan:
    check_category(problem.name, problem.x.dtype, ORDERED)
    problem.needs_elements()
    x = problem.x
    steps = dict(zip(problem.axes, dense([x.shape[axis] for axis in problem.axes], int64).strides, strict=True))
    position = Position(tuple(steps.get(axis, 0) for axis in range(x.ndim)), int32 if problem.count < 2**31 else int64)
    return problem.plan_with(_reducers.locating(x.dtype, position.dtype, largest), int64, position)


def _custom(problem: Reduction, op: Formula, identity: Any, _spelling: str) -> Plan:
    dtype = compute_type(problem.x.dtype)
    known = (each for each, takes in _COMMUTATIVE.items() if category(dtype) in takes)
    forms = (form for each in known for form in (each, lambda a, b, each=each: each(b, a)))
    commutes = builtins.any(op == Formula(form, [dtype, dtype]) for form in forms)
    return problem.plan(_reducers.custom(op, identity, dtype, commutes), problem.x.dtype)


_PLANNERS: dict[str, Callable[..., Plan]] = {
    "sum": functools.partial(_accumulate, operator.add, 0),
    "prod": functools.partial(_accumulate, operator.mul, 1),
    "mean": _mean,
    "var": functools.partial(_variance, False),
    "std": functools.partial(_variance, True),
    "min": functools.partial(_extreme, False),
    "max": functools.partial(_extreme, True),
    "any": functools.partial(_truth, False),
    "all": functools.partial(_truth, True),
    "argmin": functools.partial(_locate, False),
    "argmax": functools.partial(_locate, True),
    "reduce": _custom,
}


@functools.lru_cache(maxsize=PLANS)
def _plan(runtime: Runtime, name: str, x: Metadata, axis: Any, keepdims: bool, *options: Any) -> Plan:
    return _PLANNERS[name](Reduction(runtime, name, x, axis, keepdims), *options)


def _run(name: str, x: TensorLike, axis: Axes, keepdims: bool, *options: Any) -> Tensor:
    (x,) = tensors(name, x=x)
    return _plan(x._runtime, name, x._layout, hashable(axis), bool(keepdims), *options)(x)


def _dtype(name: str, dtype: Any) -> DType | None:
    return None if dtype is None else as_dtype(dtype, name)


def _ddof(name: str, ddof: Any) -> float:
    if not isinstance(ddof, int | float | np.integer | np.floating) or not math.isfinite(ddof):
        raise OptionError(f"{name}: ddof must be a finite real number, got {ddof!r}")
    return float(ddof)


def sum(x: TensorLike, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """The sum over `axis`: an int, a tuple of them, or None for all axes. `keepdims` leaves those with size 1.

    Bools and integers give int64, except that uint64 stays. With `dtype`, the elements are cast to it first.

    >>> sum([[1.0, 2.0], [3.0, 4.0]], 0).numpy()
    array([4., 6.], dtype=float32)
    """
    return _run("sum", x, axis, keepdims, _dtype("sum", dtype))


def prod(x: TensorLike, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """The product over `axis`, with the options and types of `sum`."""
    return _run("prod", x, axis, keepdims, _dtype("prod", dtype))


def mean(x: TensorLike, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """The mean over `axis`, or NaN of no elements. Bools and integers give float32."""
    return _run("mean", x, axis, keepdims, _dtype("mean", dtype))


def var(x: TensorLike, axis: Axes = None, *, dtype: Any = None, ddof: float = 0, keepdims: bool = False) -> Tensor:
    """The sum of squared distances from the mean over `axis`, divided by their number less `ddof`. It is real."""
    return _run("var", x, axis, keepdims, _dtype("var", dtype), _ddof("var", ddof))


def std(x: TensorLike, axis: Axes = None, *, dtype: Any = None, ddof: float = 0, keepdims: bool = False) -> Tensor:
    """The square root of `var`."""
    return _run("std", x, axis, keepdims, _dtype("std", dtype), _ddof("std", ddof))


def min(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The smallest element over `axis`, or NaN if there is one."""
    return _run("min", x, axis, keepdims)


def max(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The largest element over `axis`, or NaN if there is one."""
    return _run("max", x, axis, keepdims)


def any(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether some element over `axis` is not 0."""
    return _run("any", x, axis, keepdims)


def all(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether no element over `axis` is 0."""
    return _run("all", x, axis, keepdims)


def argmin(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """As `argmax`, for the smallest element."""
    return _run("argmin", x, axis, keepdims)


def argmax(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The int64 position of the first NaN, else of the first largest element. Several axes count in row-major order.

    >>> argmax([1, 5, 5]).item()
    1
    """
    return _run("argmax", x, axis, keepdims)


def reduce(
    x: TensorLike, op: Callable[[Any, Any], Any], identity: Any, axis: Axes = None, *, keepdims: bool = False
) -> Tensor:
    """The elements over `axis` combined in row-major order by `op`, a formula of two values of the type of `x`.

    `op` must be associative but need not commute. `identity` must leave the other operand as it is, on either side.

    >>> reduce([12, 10, 9], lambda a, b: a ^ b, 0).item()
    15
    """
    (x,) = tensors("reduce", x=x)
    formula, start = checked_operator("reduce", op, identity, x.dtype)
    return _run("reduce", x, axis, keepdims, formula, start, repr(start))
