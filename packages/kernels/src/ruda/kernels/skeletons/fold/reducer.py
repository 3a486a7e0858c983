"""What a fold computes, apart from the order in which a schedule visits the elements."""

from __future__ import annotations

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias, TypeVar

from ruda.core.dtypes import UNSIGNED, DType, bool_, compute_type
from ruda.kernels.dsl import Value, where
from ruda.kernels.dsl.complex import Number, as_number, from_members, member_types, members

# All that is known of some of a result's elements.
State: TypeAlias = tuple[Value, ...]
T = TypeVar("T")


@dataclass(frozen=True)
class Reducer(ABC):
    """`types` are those of a state's members, and `identity` is the state of no elements.

    A field that is a `Value` is an argument of the kernel, and any other is compiled in.
    """

    types: tuple[DType, ...]
    identity: tuple[Any, ...]

    @property
    def commutes(self) -> bool:
        """Otherwise, the reduced axes are visited in row-major order."""
        return True

    @abstractmethod
    def enter(self, *elements: Any) -> State:
        """The state of one position, from each input's element there."""

    @abstractmethod
    def merge(self, states: Sequence[State], in_order: bool) -> State:
        """One state for several. `in_order` promises that each covers later positions than the one before."""

    def finish(self, state: State) -> Any:
        return from_members(state)

    def shortcut(self) -> Reducer | None:
        """A faster reducer for ordinary elements. A CPU tries it first, and starts a part again if that went wrong."""
        return None

    def from_shortcut(self, state: State) -> tuple[State, Value]:
        """The state that one of the `shortcut` stands for, and whether it is right."""
        raise NotImplementedError

    def beside(self, *elements: Any) -> Any:
        """An elementwise result that is written in the same pass, if the fold is given an array for it."""
        raise NotImplementedError


def pairwise(states: Sequence[T], combine: Callable[[T, T], T]) -> T:
    """A balanced tree of neighbours, which keeps both rounding errors and chains of latency short."""
    half = len(states) // 2
    return combine(pairwise(states[:half], combine), pairwise(states[half:], combine)) if half else states[0]


@dataclass(frozen=True)
class Monoid(Reducer):
    """An associative `op` on elements that are first cast to `dtype`, which may be complex."""

    op: Callable[[Any, Any], Any]
    dtype: DType

    def enter(self, *elements: Number) -> State:
        return members(elements[0].astype(self.dtype))

    def merge(self, states: Sequence[State], in_order: bool) -> State:
        return pairwise(states, functools.partial(_apply, self.op, self.dtype))


@dataclass(frozen=True)
class Dot(Monoid):
    """The sum of the products of two inputs. Integers wrap around, and bools give whether any pair is true."""

    @classmethod
    def of(cls, dtype: DType) -> Self:
        wide = UNSIGNED[max(dtype.itemsize, 4)] if dtype.kind in "biu" else compute_type(dtype)
        types = member_types(wide)
        return cls(types, (0,) * len(types), operator.or_ if dtype == bool_ else operator.add, wide)

    def enter(self, *elements: Number) -> State:
        return members(elements[0].astype(self.dtype) * elements[1].astype(self.dtype))


def _apply(op: Callable[[Any, Any], Any], dtype: DType, a: State, b: State) -> State:
    return members(as_number(op(from_members(a), from_members(b))).astype(dtype))


@dataclass(frozen=True)
class Moments(Reducer):
    """A count, the squared deviations' sum and the mean, merged as Chan, Golub and LeVeque do.

    The inputs are the elements and the first of them. Subtracting that keeps a large mean from costing digits.
    """

    dtype: DType

    def enter(self, *elements: Any) -> tuple[Any, ...]:
        x, first = (element.astype(self.dtype) for element in elements)
        return 1, 0, *members(x - first)

    def merge(self, states: Sequence[State], in_order: bool) -> State:
        counts, squares, *means = zip(*states, strict=True)
        count = _total(counts)
        scale = 1 / where(count > 0, count, 1)
        centres = [_total([n * m for n, m in zip(counts, part, strict=True)]) * scale for part in means]
        spreads = [
            n * (m - centre) ** 2
            for part, centre in zip(means, centres, strict=True)
            for n, m in zip(counts, part, strict=True)
        ]
        return count, _total(squares) + _total(spreads), *centres

    def finish(self, state: State) -> Any:
        """The squared deviations' sum, and how far the mean lies from the first element."""
        return state[1], from_members(state[2:])


def _total(terms: Sequence[Value]) -> Value:
    return pairwise([(term,) for term in terms], lambda a, b: (a[0] + b[0],))[0]
