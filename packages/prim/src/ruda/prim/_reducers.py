"""The states that the reductions keep, and how those merge."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ruda.core._dtypes import COMPLEX_PART, UNSIGNED, DType, bool_, compute_type
from ruda.kernels._skeletons.fold import Moments, Monoid, Reducer, State, pairwise
from ruda.kernels.dsl import Value, isnan, maximum, minimum, sqrt, where
from ruda.kernels.dsl._arguments import fixed
from ruda.kernels.dsl._complex import Number, from_members, member_types, members


def _parts(number: Any, dtype: DType) -> tuple[Any, ...]:
    return (number.real, number.imag) if dtype in COMPLEX_PART else (number,)


@dataclass(frozen=True)
class _Wrapping(Monoid):
    """Signed overflow is undefined in C, so the state is unsigned. `signed` is what the elements are cast to."""

    signed: DType

    def enter(self, *elements: Number) -> State:
        return members(elements[0].astype(self.signed).astype(self.dtype))


def accumulating(op: Callable[[Any, Any], Any], identity: int, dtype: DType) -> Reducer:
    """Sums or products in `dtype`. Those of bools are `or` and `and`."""
    if dtype.kind == "i":
        unsigned = UNSIGNED[dtype.itemsize]
        return _Wrapping((unsigned,), (identity,), op, unsigned, dtype)
    if dtype == bool_:
        op = operator.and_ if identity else operator.or_
    return Monoid(member_types(dtype), _parts(identity, dtype), op, compute_type(dtype))


def farthest(dtype: DType, largest: bool) -> Any:
    """The value that never beats an element."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if largest else np.iinfo(dtype).max
    return not largest if dtype == bool_ else -math.inf if largest else math.inf


def extreme(dtype: DType, largest: bool) -> Reducer:
    dtype = compute_type(dtype)
    ops = (operator.and_, operator.or_) if dtype == bool_ else (minimum, maximum)
    return Monoid((dtype,), (farthest(dtype, largest),), ops[largest], dtype)


@dataclass(frozen=True)
class _Custom(Monoid):
    is_commutative: bool

    @property
    def commutes(self) -> bool:
        return self.is_commutative


def custom(op: Callable[[Any, Any], Any], identity: Any, dtype: DType, commutes: bool) -> Reducer:
    types = member_types(dtype)
    return _Custom(types, tuple(map(fixed, _parts(identity, dtype), types)), op, compute_type(dtype), commutes)


@dataclass(frozen=True)
class _Mean(Monoid):
    count: Value

    def finish(self, state: State) -> Number:
        return from_members(state) / self.count


def averaging(dtype: DType, count: int) -> Reducer:
    types = member_types(dtype)
    return _Mean(types, _parts(0, dtype), operator.add, compute_type(dtype), fixed(count, types[0]))


@dataclass(frozen=True)
class _Locating(Reducer):
    """The best value and its position. The identity's position, 0, stands only if every element ties with it."""

    largest: bool

    def enter(self, *elements: Any) -> State:
        return elements[0].astype(self.types[0]), elements[1]

    def merge(self, states: Sequence[State], in_order: bool) -> State:
        return pairwise(states, functools.partial(self._better, in_order))

    def _better(self, in_order: bool, first: State, second: State) -> State:
        (a, i), (b, j) = first, second
        beats = ~(b <= a if self.largest else b >= a)
        if a.dtype.kind == "f":
            beats = beats & (a == a)
        if not in_order:
            beats = beats | (((a == b) | (isnan(a) & isnan(b))) & (j < i))
        return where(beats, b, a), where(beats, j, i)

    def finish(self, state: State) -> Value:
        return state[1]


def locating(dtype: DType, position: DType, largest: bool) -> Reducer:
    dtype = UNSIGNED[1] if dtype == bool_ else compute_type(dtype)
    return _Locating((dtype, position), (farthest(dtype, largest), 0), largest)


@dataclass(frozen=True)
class _Variance(Moments):
    divisor: Value
    takes_root: bool

    def finish(self, state: State) -> Value:
        variance = state[1] / self.divisor
        return sqrt(variance) if self.takes_root else variance


def varying(dtype: DType, divisor: float, takes_root: bool) -> Reducer:
    types = member_types(dtype)
    types = (types[0], types[0], *types)
    return _Variance(types, (0,) * len(types), compute_type(dtype), fixed(divisor, types[0]), takes_root)
