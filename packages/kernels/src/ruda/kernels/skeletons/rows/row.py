"""What a row program sees. It runs unchanged whether lanes and work-items share a row, or each has its own."""

from __future__ import annotations

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from ruda.core.dtypes import int32
from ruda.kernels.dsl import Value, constant, device, group_reduce, reduce_lanes, where
from ruda.kernels.dsl.intrinsics import as_value
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.axes import Index
from ruda.kernels.skeletons.fold import State, pairwise
from ruda.kernels.skeletons.prologue import Prologue
from ruda.kernels.skeletons.rows.problem import RowProblem, parts_of
from ruda.kernels.skeletons.scaling import larger


@dataclass(frozen=True)
class Elements:
    """The operands at one position in a row, as attributes that have their names. One that is absent is None."""

    _row: Row
    _within: tuple[Index, ...]
    _lanes: int

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        prologue = dict(self._row.problem.prologues).get(name, Prologue())
        return prologue([self._load(part) for part in parts_of(name, prologue)])

    def _load(self, name: str) -> Value | None:
        row, x = self._row, self._row.problem.find(name)
        if x is None:
            return None
        return axes.load_lanes(x.data, x.offset(row.coordinates, self._within), x.step, self._lanes, row.is_aligned)

    @property
    def position(self) -> Value:
        """The position in a row of one axis."""
        (first,) = self._within
        return first + axes.lane_numbers(self._lanes) if self._row.problem.along else as_value(first)


Term: TypeAlias = Callable[[Elements], Value]
Terms: TypeAlias = Callable[[Elements], State]
Formula: TypeAlias = Callable[[Elements], Mapping[str, Value]]


@dataclass(frozen=True)
class Folding:
    """Combines the `count` terms at each position with `op`, which is associative and commutative."""

    op: Callable[[Value, Value], Value]
    identity: float
    terms: Terms
    count: int

    def nothing(self, row: Row) -> State:
        return (constant(self.identity, row.problem.dtype, row.lanes),) * self.count

    def masked(self, valid: Value, state: State) -> State:
        return tuple(where(valid, member, self.identity) for member in state)

    def merge(self, *states: State) -> State:
        return pairwise(states, lambda a, b: tuple(map(self.op, a, b)))

    def collapse(self, row: Row, state: State) -> State:
        return tuple(reduce_lanes(member, self.op) for member in state) if row.problem.along else state


@dataclass(frozen=True)
class Row(ABC):
    """What it gives is a scalar for one row, or has a lane for each of several."""

    problem: RowProblem
    coordinates: Sequence[Index]
    lanes: int
    is_aligned: bool

    @property
    def length(self) -> Value:
        return self.problem.length.astype(self.problem.dtype)

    @property
    def own(self) -> Elements:
        """The operands that have one element for each row."""
        return Elements(self, (), self.abreast)

    @property
    def abreast(self) -> int:
        return 1 if self.problem.along else self.lanes

    @property
    def speaks(self) -> Value | bool:
        """True in one of the work-items that share the row."""
        return True

    @property
    def seldom(self) -> Row:
        """The same row, for a pass that is seldom made."""
        return self

    def has(self, name: str) -> bool:
        return self.problem.find(name) is not None

    def sums(self, count: int, terms: Terms) -> State:
        return self.fold(Folding(operator.add, 0, terms, count))

    def sum(self, term: Term) -> Value:
        return self.sums(1, lambda at: (term(at),))[0]

    def largest(self, term: Term) -> Value:
        """A NaN may or may not be passed over."""
        return self.fold(Folding(larger, -math.inf, lambda at: (term(at),), 1))[0]

    def anywhere(self, condition: Value) -> Value:
        """Whether it holds for any of the rows that are worked on together. Only such a test may decide on a fold."""
        return group_reduce(condition.astype(int32), operator.or_) != 0

    def sum_and_keep(self, term: Term) -> tuple[Value, Term]:
        """The sum of a costly term, and a cheaper way to the same term."""
        return self.sum(term), term

    @device
    def write(self, **values: Value) -> None:
        """Give the row's own element of each of these operands its value, unless the operand is absent."""
        if self.speaks:
            for name, value in values.items():
                out, lanes = self.problem.find(name), self.abreast
                if out is not None:
                    axes.store_lanes(out.data, out.offset(self.coordinates), out.step, value, lanes, self.aligns_own)

    @property
    def aligns_own(self) -> bool:
        return self.is_aligned and not self.problem.along

    @abstractmethod
    def fold(self, folding: Folding) -> State: ...

    @abstractmethod
    def rewrite(self, formula: Formula) -> None:
        """At each position, give the operands that `formula` names their values, unless they are absent."""
