"""The states that the reductions keep, and how those merge."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ruda.core.dtypes import COMPLEX_PART, UNSIGNED, DType, bool_, compute_type, float64
from ruda.kernels import Runtime
from ruda.kernels.dsl import Value, constant, isnan, maximum, minimum, sqrt, where
from ruda.kernels.dsl.arguments import fixed
from ruda.kernels.dsl.complex import Number, from_members, member_types, members
from ruda.kernels.skeletons.fold import Moments, Monoid, Reducer, State, pairwise
from ruda.kernels.skeletons.scaling import larger, reciprocal_of, unit_of
from ruda.kernels.skeletons.scan import Encoding
from ruda.prim._encodings import GuardedSum, ScaledProduct, widens_cheaply


def _parts(number: Any, dtype: DType) -> tuple[Any, ...]:
    return (number.real, number.imag) if dtype in COMPLEX_PART else (number,)


@dataclass(frozen=True)
class _Wrapping(Monoid):
    """Signed overflow is undefined in C, so the state is unsigned. `signed` is what the elements are cast to."""

    signed: DType

    def enter(self, *elements: Number) -> State:
        return members(elements[0].astype(self.signed).astype(self.dtype))


@dataclass(frozen=True)
class _Encoded(Reducer):
    """Elements are cast to `dtype`, and combined in the form of an `encoding`."""

    encoding: Encoding
    dtype: DType

    def enter(self, *elements: Number) -> State:
        return self.encoding.encode(members(elements[0].astype(self.dtype)))

    def merge(self, states: Sequence[State], in_order: bool) -> State:
        return self.encoding.normalized(pairwise(states, self.encoding))

    def finish(self, state: State) -> Number:
        return from_members(self.encoding.decode(state))


def _all_finite(parts: Sequence[Value]) -> Value:
    return functools.reduce(operator.and_, (abs(part) < math.inf for part in parts))


@dataclass(frozen=True)
class _Sum(_Encoded):
    encoding: GuardedSum

    def shortcut(self) -> Reducer:
        return Monoid(member_types(self.dtype), _parts(0, self.dtype), operator.add, self.dtype)

    def from_shortcut(self, state: State) -> tuple[State, Value]:
        return self.encoding.encode(state), _all_finite(state)


@dataclass(frozen=True)
class _RawProduct(_Encoded):
    """A product whose factors enter as they are, and the size of the smallest of them."""

    def enter(self, *elements: Number) -> tuple[Any, ...]:
        parts = members(elements[0].astype(self.dtype))
        return *parts, 0, functools.reduce(larger, map(abs, parts))

    def merge(self, states: Sequence[State], in_order: bool) -> State:
        (least,) = pairwise([state[-1:] for state in states], lambda a, b: (where(a[0] < b[0], a[0], b[0]),))
        return *super().merge([state[:-1] for state in states], in_order), least


@dataclass(frozen=True)
class _Product(_Encoded):
    def shortcut(self) -> Reducer:
        return _RawProduct((*self.types, self.types[0]), (*self.identity, 1), self.encoding, self.dtype)

    def from_shortcut(self, state: State) -> tuple[State, Value]:
        # A CPU merges four factors at a time. An overflow shows in the product, and beside a zero no underflow matters.
        least, safe = state[-1], 2.0 ** (np.finfo(self.types[0]).minexp // 5)
        return state[:-1], _all_finite(state[:-2]) & ((least > safe) | (least == 0))


def accumulating(op: Callable[[Any, Any], Any], identity: int, dtype: DType, count: int) -> Reducer:
    """Sums or products of `count` elements in `dtype`. Those of bools are `or` and `and`."""
    types = member_types(dtype)
    if dtype.kind == "i":
        unsigned = UNSIGNED[dtype.itemsize]
        return _Wrapping((unsigned,), (identity,), op, unsigned, dtype)
    if dtype == bool_:
        return Monoid(types, (identity,), operator.and_ if identity else operator.or_, dtype)
    if dtype.kind == "u":
        return Monoid(types, (identity,), op, dtype)
    if op is operator.mul:
        return _Product((*types, types[0]), (*_parts(1, dtype), 0), ScaledProduct(), compute_type(dtype))
    return _Sum(types * 2, _parts(0, dtype) * 2, GuardedSum.of(types[0], count), compute_type(dtype))


def farthest(dtype: DType, largest: bool) -> Any:
    """The value that never beats an element."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if largest else np.iinfo(dtype).max
    return not largest if dtype == bool_ else -math.inf if largest else math.inf


def _smaller_float(a: Value, b: Value) -> Value:
    return where(isnan(a), math.nan, where(a < b, a, b))


def _larger_float(a: Value, b: Value) -> Value:
    """As `maximum`, but for the bits of a NaN. In this form a compiler can use the instruction that passes on `b`."""
    return where(isnan(a), math.nan, where(a > b, a, b))


def extreme(dtype: DType, largest: bool) -> Reducer:
    dtype = compute_type(dtype)
    ops = {"b": (operator.and_, operator.or_), "f": (_smaller_float, _larger_float)}.get(dtype.kind, (minimum, maximum))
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
class _Mean(_Sum):
    count: Value

    def finish(self, state: State) -> Number:
        return from_members(self.encoding.divided(state, self.count))


def averaging(dtype: DType, count: int) -> Reducer:
    types = member_types(dtype)
    encoding = GuardedSum.of(types[0], count)
    return _Mean(types * 2, _parts(0, dtype) * 2, encoding, compute_type(dtype), fixed(count, types[0]))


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


def rescaled(states: Sequence[State], degrees: Sequence[int]) -> tuple[list[State], Value]:
    """States whose last member is the unit of the others, in the largest of those units and without it; and that unit.

    `degrees` has the power of the unit that each other member is measured in.
    """
    unit = functools.reduce(larger, (state[-1] for state in states))
    ratios = [state[-1] * reciprocal_of(unit) for state in states]
    return [
        tuple(member * ratio**degree for member, degree in zip(state[:-1], degrees, strict=True))
        for state, ratio in zip(states, ratios, strict=True)
    ], unit


def in_units_of_one(state: State, squares: Value) -> tuple[State, Value]:
    """`state` with 1 as its unit, and whether it and its sum of `squares` lie far enough from the ends of the range."""
    most = 2.0 ** (np.finfo(squares.dtype).maxexp // 4)
    is_moderate = functools.reduce(operator.and_, (abs(member) < most for member in state), squares > 1 / most)
    return (*state, constant(1, squares.dtype, squares.lanes)), is_moderate


@dataclass(frozen=True)
class _ScaledVariance(Moments):
    """The moments of numbers that are measured in a unit near the largest of them; and that unit."""

    divisor: Value
    takes_root: bool

    def enter(self, *elements: Any) -> tuple[Any, ...]:
        x, first = (element.astype(self.dtype) for element in elements)
        unit = unit_of(*members(x), *members(first))
        return *super().enter(x * reciprocal_of(unit), first * reciprocal_of(unit)), unit

    def merge(self, states: Sequence[State], in_order: bool) -> State:
        alike, unit = rescaled(states, degrees=(0, 2, *[1] * len(member_types(self.dtype))))
        return *super().merge(alike, in_order), unit

    def shortcut(self) -> Reducer:
        return Moments(self.types[:-1], self.identity[:-1], self.dtype)

    def from_shortcut(self, state: State) -> tuple[State, Value]:
        return in_units_of_one(state, state[1])

    def finish(self, state: State) -> Value:
        variance, unit = state[1] / self.divisor, state[-1]
        return sqrt(variance) * unit if self.takes_root else variance * unit * unit


@dataclass(frozen=True)
class _WideVariance(Reducer):
    """Float64 sums of the squared distances from the first element, and of the distances.

    That element is within the data, so taking one from the other loses at most the digits of `count`.
    """

    dtype: DType
    count: Value
    divisor: Value
    takes_root: bool

    def enter(self, *elements: Any) -> State:
        x, first = (members(element.astype(self.dtype)) for element in elements)
        distances = [a.astype(float64) - b.astype(float64) for a, b in zip(x, first, strict=True)]
        return sum_of_squares(distances), *distances

    def merge(self, states: Sequence[State], in_order: bool) -> State:
        return pairwise(states, lambda a, b: tuple(map(operator.add, a, b)))

    def finish(self, state: State) -> Value:
        variance = maximum(state[0] - sum_of_squares(state[1:]) / self.count, 0) / self.divisor
        return sqrt(variance) if self.takes_root else variance


def sum_of_squares(parts: Sequence[Value]) -> Value:
    return functools.reduce(operator.add, (part * part for part in parts))


def varying(runtime: Runtime, dtype: DType, count: int, divisor: float, takes_root: bool) -> Reducer:
    types = member_types(dtype)
    if widens_cheaply(runtime, types[0]):
        size, numbers = len(types) + 1, (fixed(count, float64), fixed(divisor, float64))
        return _WideVariance((float64,) * size, (0,) * size, compute_type(dtype), *numbers, takes_root)
    types = (*types, *[types[0]] * 3)
    return _ScaledVariance(types, (0,) * len(types), compute_type(dtype), fixed(divisor, types[0]), takes_root)
