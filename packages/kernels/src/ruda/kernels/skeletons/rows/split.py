"""Rows that are too few to fill the device, each shared among several work-groups.

Work-groups cannot wait for each other, so the program is launched once for each of its folds, and once more. Launch `n`
takes its earlier folds from partial results, computes its part of fold `n`, and skips the rest. Only the last writes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ruda.core.dtypes import compute_type
from ruda.core.metadata import dense
from ruda.kernels.dsl import Pointer, RegisterTile, Value, device, unrolled, where
from ruda.kernels.dsl.arguments import pointer, size
from ruda.kernels.plan import Builder
from ruda.kernels.skeletons.axes import Divisor, Index, ceil_div, round_up
from ruda.kernels.skeletons.fold import State
from ruda.kernels.skeletons.rows.problem import Operands
from ruda.kernels.skeletons.rows.row import Folding, Row

# A fold of more terms than this, or one beyond those that were announced, is done whole by every work-group.
_MOST_TERMS = 4


def cut(length: int, wanted: int, unit: int) -> tuple[int, int]:
    """At most `wanted` parts, and the span of each but the last: a multiple of `unit`. None is shorter than a unit."""
    span = round_up(ceil_div(max(length, 1), max(wanted, 1)), unit)
    return max((length - unit) // span + 1, 1), span


@dataclass(frozen=True)
class Split:
    """A row has `parts`, and all but the last take `span` positions. `partials` is `[fold, term, part, row]`."""

    parts: Divisor
    span: Value
    rows: Value
    partials: Pointer
    folds: Value
    launch: Value

    @staticmethod
    def launches(plan: Builder, operands: Operands, parts: int, span: int, folds: int) -> Sequence[Split | None]:
        if parts == 1:
            return [None]
        shape = max(folds, 1), _MOST_TERMS, parts, operands.rows
        partials = pointer(plan.empty(dense(shape, compute_type(operands.lead.dtype))))
        sizes = Divisor.of(parts), size(span), size(operands.rows)
        return [Split(*sizes, partials, size(folds), size(launch)) for launch in range(folds + 1)]

    def part(self, number: Index, row: Index, length: Value) -> Part:
        start = self.span * number
        stop = where(self.parts.size - 1 == number, length, start + self.span)
        return Part(self, number, row, start, stop, length, RegisterTile(1, 1, length.dtype))


class Part(NamedTuple):
    """The positions from `start` up to `stop` of a row of `length`. It counts the `shared` folds so far."""

    split: Split
    number: Index
    row: Index
    start: Value
    stop: Value
    length: Value
    shared: RegisterTile

    @property
    def writes(self) -> Value:
        return self.split.launch == self.split.folds

    @property
    def written(self) -> tuple[Value, Value]:
        """The range that this launch rewrites."""
        return self.start, where(self.writes, self.stop, 0)

    @property
    def speaks(self) -> Value:
        return self.writes & (self.number == 0)

    @property
    def is_informed(self) -> Value:
        """Whether the results of the folds so far are the true ones."""
        return self.shared[0, 0] <= self.split.launch

    def _slot(self, fold: Value, term: int, part: Index) -> Pointer:
        split = self.split
        return split.partials + (((fold * _MOST_TERMS + term) * split.parts.size + part) * split.rows + self.row)

    @device
    def fold(
        self,
        row: Row,
        folding: Folding,
        over: Callable[[Value, Value], State],
        all_reduce: Callable[[State], State] = tuple,
        member: Index = 0,
        team: int = 1,
        is_active: Value | bool = True,
    ) -> State:
        """`over(start, stop)` folds this `member`'s positions in a range, and `all_reduce` joins the `team`'s."""
        split, number = self.split, self.shared[0, 0]
        is_shared = (number < split.folds) & (folding.count <= _MOST_TERMS)
        is_due = is_shared & (number == split.launch)
        whole = where(~is_shared & self.is_informed, self.length, 0)
        state = over(where(is_due, self.start, 0), where(is_due, self.stop, whole))
        for part in range(member, where(is_shared & (number < split.launch), split.parts.size, 0), team):
            partial = [self._slot(number, term, part).load(0, row.abreast) for term in unrolled(folding.count)]
            state = folding.merge(state, tuple(partial))
        state = all_reduce(state)
        if is_due & is_active & (member == 0):
            for term, value in enumerate(state):
                self._slot(number, term, self.number).store(0, value)
        self.shared[0, 0] += is_shared.astype(number.dtype)
        return state
