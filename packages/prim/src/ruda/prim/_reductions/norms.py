"""Vector norms and `logsumexp`. Each reads `x` as it is, and rounds a half type once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from operator import add
from typing import Any

from ruda.core import OptionError
from ruda.core.dtypes import COMPLEX_PART, DType, as_dtype, category, compute_type, float64
from ruda.core.metadata import expand
from ruda.kernels import Tensor, TensorLike, operator
from ruda.kernels.dsl import Value, maximum, minimum, sqrt, where
from ruda.kernels.dsl.arguments import fixed
from ruda.kernels.dsl.complex import Number, from_members, member_types, members
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.fold import Monoid, Reducer, State, pairwise
from ruda.kernels.skeletons.scaling import larger, reciprocal_of, unit_of
from ruda.prim._elementwise import mathematics
from ruda.prim._encodings import widens_cheaply
from ruda.prim._reductions.api import Axes
from ruda.prim._reductions.plan import Reduction
from ruda.prim._reductions.reducers import in_units_of_one, rescaled, sum_of_squares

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
        return _PlainEuclidean(self.types[:1], (0,), add, self.types[0])

    def from_shortcut(self, state: State) -> tuple[State, Value]:
        return in_units_of_one(state, state[0])

    def finish(self, state: State) -> Value:
        return sqrt(state[0]) * state[1]


@dataclass(frozen=True)
class _Relative(Reducer):
    """A sum of terms that are taken relative to an extreme, which is the second input; and that extreme."""

    def merge(self, states: Sequence[State], in_order: bool) -> State:
        return pairwise(states, lambda a, b: (*map(add, a[:-1], b[:-1]), larger(a[-1], b[-1])))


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
        return *members(mathematics.exp(from_members([real - shift, *imag]))), shift  # type: ignore[arg-type]

    def finish(self, state: State) -> Any:
        return mathematics.log(from_members(state[:-1])) + state[-1]


def _emit_extreme(plan: Builder, x: Ref, axis: Any, extreme: Reducer) -> Ref:
    """The second input of a `_Relative`, with the shape of `x`."""
    return expand(Reduction(plan, x, axis, True).emit(extreme, extreme.types[0]), x.shape)


@operator
def _vector_norm(plan: Builder, x: Ref, axis: Any, order: Any, wanted: Any, keepdims: bool) -> Ref:
    if not isinstance(order, int | float) or isinstance(order, bool):
        raise OptionError(f"{plan.name}: ord must be a real number, got {order!r}")
    reduction = Reduction(plan, x, axis, keepdims)
    if wanted is None or category(result := as_dtype(wanted, plan.name)) != 2:
        result = reduction.inexact_type(wanted)
    result = COMPLEX_PART.get(result, result)
    dtype = compute_type(result)
    if order < 0 or order == math.inf:
        reduction.needs_elements()
    extreme = _OfSizes((dtype,), (0 if order > 0 else math.inf,), maximum if order > 0 else minimum, dtype)
    if math.isinf(order):
        return reduction.emit(extreme, result)
    if order in (0, 1):
        return reduction.emit((_OfSizes if order else _OfNonzeros)((dtype,), (0,), add, dtype), result)
    if order == 2 and widens_cheaply(plan.runtime, dtype):
        return reduction.emit(_PlainEuclidean((float64,), (0,), add, float64), result)
    if order == 2:
        return reduction.emit(_ScaledEuclidean((dtype, dtype), (0, 0)), result)
    exponent = int(order) if order in _MULTIPLIED_ORDERS else fixed(order, dtype)
    powers = _Powers((dtype, dtype), (0, 0), exponent, fixed(1 / order, dtype))
    return reduction.emit(powers, result, _emit_extreme(plan, x, axis, extreme))


def vector_norm(
    x: TensorLike, axis: Axes = None, *, ord: float = 2, dtype: Any = None, keepdims: bool = False
) -> Tensor:
    """`sum(abs(x) ** ord) ** (1 / ord)` over `axis`. It is real, and no power overflows unless the norm does.

    An infinite `ord` gives the largest or the smallest size, and 0 counts the elements that are not zero. Bools and
    integers give float32.

    >>> vector_norm([[3.0, 4.0], [0.0, 2.0]], 1).numpy()
    array([5., 2.], dtype=float32)
    """
    return _vector_norm(x, axis, ord, dtype, keepdims)


@operator
def _logsumexp(plan: Builder, x: Ref, axis: Any, dtype: Any, keepdims: bool) -> Ref:
    reduction = Reduction(plan, x, axis, keepdims)
    result = reduction.inexact_type(dtype)
    types = member_types(result)
    largest = _emit_extreme(plan, x, axis, _OfRealParts(types[:1], (-math.inf,), maximum, types[0]))
    return reduction.emit(_Exponentials((*types, types[0]), (*[0] * len(types), -math.inf)), result, largest)


def logsumexp(x: TensorLike, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))` over `axis`, without overflow. Bools and integers give float32.

    >>> logsumexp([1000.0, -1000.0]).item()
    1000.0
    """
    return _logsumexp(x, axis, dtype, keepdims)
