"""Vector norms and `logsumexp`, for the PyTorch device. Each reads `x` as it is, and rounds a half type once."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ruda.core import Metadata
from ruda.core.dtypes import COMPLEX_PART, DType, compute_type, float64
from ruda.core.metadata import expand
from ruda.kernels import Runtime, Tensor
from ruda.kernels.dsl import Value, maximum, minimum, sqrt, where
from ruda.kernels.dsl.arguments import fixed
from ruda.kernels.dsl.complex import Number, from_members, member_types, members
from ruda.kernels.skeletons.fold import Monoid, Reducer, State, pairwise
from ruda.prim import _mathematics
from ruda.prim._encodings import larger, reciprocal_of, unit_of, widens_cheaply
from ruda.prim._plans import PLANS, Plan, hashable
from ruda.prim._reducers import in_units_of_one, rescaled, sum_of_squares
from ruda.prim._reductions import Axes, Reduction

# Like the orders 0, 1 and 2, these have kernels of their own: multiplying is many times faster than a general power.
_MULTIPLIED_ORDERS = 3, 4


def _parts(element: Number, dtype: DType) -> list[Value]:
    return [part.astype(dtype) for part in members(element)]


@dataclass(frozen=True)
class _OfSizes(Monoid):
    def enter(self, *elements: Number) -> State:
        return (abs(from_members(_parts(elements[0], self.dtype))),)


@dataclass(frozen=True)
class _OfRealParts(Monoid):
    def enter(self, *elements: Number) -> State:
        return (_parts(elements[0], self.dtype)[0],)


@dataclass(frozen=True)
class _OfNonzeros(Monoid):
    def enter(self, *elements: Number) -> State:
        return ((elements[0] != 0).astype(self.dtype),)


@dataclass(frozen=True)
class _PlainEuclidean(Monoid):
    def enter(self, *elements: Number) -> State:
        return (sum_of_squares(_parts(elements[0], self.dtype)),)

    def finish(self, state: State) -> Value:
        return sqrt(state[0])


@dataclass(frozen=True)
class _ScaledEuclidean(Reducer):
    """A sum of squares, of numbers that are measured in a unit near the largest of them; and that unit."""

    def enter(self, *elements: Number) -> State:
        parts = _parts(elements[0], self.types[0])
        unit = unit_of(*parts)
        return sum_of_squares([part * reciprocal_of(unit) for part in parts]), unit

    def merge(self, states: Sequence[State], in_order: bool) -> State:
        alike, unit = rescaled(states, degrees=(2,))
        return *pairwise(alike, lambda a, b: (a[0] + b[0],)), unit

    def shortcut(self) -> Reducer:
        return _PlainEuclidean(self.types[:1], (0,), operator.add, self.types[0])

    def from_shortcut(self, state: State) -> tuple[State, Value]:
        return in_units_of_one(state, state[0])

    def finish(self, state: State) -> Value:
        return sqrt(state[0]) * state[1]


@dataclass(frozen=True)
class _Relative(Reducer):
    """A sum of terms that are taken relative to an extreme, which is the second input; and that extreme."""

    def merge(self, states: Sequence[State], in_order: bool) -> State:
        return pairwise(states, lambda a, b: (*map(operator.add, a[:-1], b[:-1]), larger(a[-1], b[-1])))


@dataclass(frozen=True)
class _Powers(_Relative):
    order: Value | int
    root: Value

    def enter(self, *elements: Any) -> State:
        x, extreme = elements
        # Powers up to the first stay in range as they are, and a quotient that underflows could still matter to them.
        unit = where((extreme > 0) & (extreme < math.inf) & ((self.order > 1) | (self.order < -1)), extreme, 1)
        return (abs(from_members(_parts(x, self.types[0]))) / unit) ** self.order, unit

    def finish(self, state: State) -> Value:
        return state[0] ** self.root * state[1]


@dataclass(frozen=True)
class _Exponentials(_Relative):
    def enter(self, *elements: Any) -> State:
        (real, *imag), shift = _parts(elements[0], self.types[0]), where(abs(elements[1]) < math.inf, elements[1], 0)
        return *members(_mathematics.exp(from_members([real - shift, *imag]))), shift  # type: ignore[arg-type]

    def finish(self, state: State) -> Any:
        return _mathematics.log(from_members(state[:-1])) + state[-1]


def _after_extreme(problem: Reduction, extreme: Reducer, relative: Reducer, dtype: DType) -> Plan:
    find = problem.keeping_axes().plan(extreme, extreme.types[0])
    fold = problem.plan(relative, dtype, expand(find.layout, problem.x.shape))
    return fold._replace(launch=lambda arrays: fold.launch((arrays[0], find(arrays[0]), arrays[1])))


@functools.lru_cache(maxsize=PLANS)
def _plan_norm(runtime: Runtime, x: Metadata, axis: Any, keepdims: bool, order: float, result: DType) -> Plan:
    problem, dtype = Reduction(runtime, "vector_norm", x, axis, keepdims), compute_type(result)
    if order < 0 or order == math.inf:
        problem.needs_elements()
    extreme = _OfSizes((dtype,), (0 if order > 0 else math.inf,), maximum if order > 0 else minimum, dtype)
    if math.isinf(order):
        return problem.plan(extreme, result)
    if order in (0, 1):
        return problem.plan((_OfSizes if order else _OfNonzeros)((dtype,), (0,), operator.add, dtype), result)
    if order == 2 and widens_cheaply(runtime, dtype):
        return problem.plan(_PlainEuclidean((float64,), (0,), operator.add, float64), result)
    if order == 2:
        return problem.plan(_ScaledEuclidean((dtype, dtype), (0, 0)), result)
    exponent = int(order) if order in _MULTIPLIED_ORDERS else fixed(order, dtype)
    powers = _Powers((dtype, dtype), (0, 0), exponent, fixed(1 / order, dtype))
    return _after_extreme(problem, extreme, powers, result)


@functools.lru_cache(maxsize=PLANS)
def _plan_logsumexp(runtime: Runtime, x: Metadata, axis: Any, keepdims: bool, result: DType) -> Plan:
    types = member_types(result)
    extreme = _OfRealParts(types[:1], (-math.inf,), maximum, types[0])
    exponentials = _Exponentials((*types, types[0]), (*[0] * len(types), -math.inf))
    return _after_extreme(Reduction(runtime, "logsumexp", x, axis, keepdims), extreme, exponentials, result)


def vector_norm(x: Tensor, order: float, axis: Axes, keepdims: bool, dtype: DType) -> Tensor:
    """The norm of that `order` over `axis`, as the real form of `dtype`. No power overflows unless the norm does."""
    return _plan_norm(x._runtime, x._layout, hashable(axis), keepdims, order, COMPLEX_PART.get(dtype, dtype))(x)


def logsumexp(x: Tensor, axis: Axes, keepdims: bool, dtype: DType) -> Tensor:
    """The logarithm of the sum of the exponentials over `axis`, as `dtype`."""
    return _plan_logsumexp(x._runtime, x._layout, hashable(axis), keepdims, dtype)(x)
