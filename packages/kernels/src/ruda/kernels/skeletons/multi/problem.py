"""The rows of one launch, as a work-group finds and works on its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ruda.core.dtypes import DType
from ruda.kernels.dsl import (
    Pointer,
    Value,
    constant,
    device,
    group_id,
    group_reduce,
    group_size,
    kernel,
    local_id,
    minimum,
    reduce_lanes,
    unrolled,
)
from ruda.kernels.skeletons.axes import Index

_RUN = 64


@dataclass(frozen=True)
class Totals:
    """Each of so many `terms` of an element is combined over its row, as a `dtype`, in a fixed order.

    `combine` is associative and commutative, and leaves a term as it is beside 0. The result is `finish(*totals)`, as
    an `out`.
    """

    terms: int
    combine: Callable[[Value, Value], Value]
    finish: Callable[..., Value]
    dtype: DType
    out: DType

    def zeros(self, lanes: int) -> list[Value]:
        return [constant(0, self.dtype, lanes)] * self.terms

    def merged(self, totals: Sequence[Value], terms: Sequence[Value]) -> list[Value]:
        return [self.combine(total, term.astype(self.dtype)) for total, term in zip(totals, terms, strict=True)]


@dataclass(frozen=True)
class Slot:
    """The rows lie end to end, each from the start of a chunk. This one's elements stop at `end`."""

    members: tuple[Pointer | Value, ...]
    end: Value


@device
def _search(slots: Sequence[Slot], position: Value, before: Index) -> tuple[Slot, Index]:
    """The slot that has `position`, and the end of the one before. Only its own arguments are read."""
    if len(slots) == 1:
        return slots[0], before
    half = len(slots) // 2
    if position < slots[half - 1].end:
        return _search(slots[:half], position, before)
    return _search(slots[half:], position, slots[half - 1].end)


@dataclass(frozen=True)
class MultiProblem:
    """A slot's members are first the `outputs`. A `uniform` one has a single value for its row.

    Each of `sources` says whether an operand of the formula is `shared` or a member, and which.
    """

    formula: Callable[..., Any]
    slots: tuple[Slot, ...]
    uniform: tuple[bool, ...]
    shared: tuple[Pointer | Value, ...]
    sources: tuple[tuple[bool, int], ...]
    outputs: int
    chunk: int
    totals: Totals | None
    partials: Pointer | None

    def own_chunk(self) -> Chunk:
        position = group_id() * self.chunk
        slot, before = _search(self.slots, position, 0)
        first = position - ((before + self.chunk - 1) & -self.chunk)
        pairs = zip(slot.members, self.uniform, strict=True)
        members = [_value(x) if is_uniform else x + first for x, is_uniform in pairs]
        return Chunk(self, members, [*map(_value, self.shared)], minimum(slot.end - position, self.chunk))


def _value(x: Pointer | Value) -> Value:
    """It is read before any store, so that a compiler can move what depends only on it out of the loop."""
    return x[0] if isinstance(x, Pointer) else x


@dataclass(frozen=True)
class Chunk:
    """A work-group's `count` elements of one row. Of `members`, the arrays point to the first of those."""

    problem: MultiProblem
    members: Sequence[Any]
    shared: Sequence[Value]
    count: Value

    def zeros(self, lanes: int) -> list[Value]:
        return self.problem.totals.zeros(lanes) if self.problem.totals else []

    def load(self, index: Index, lanes: int, aligned: bool = False) -> list[Value]:
        """The formula's operands."""
        sources = [(self.shared if is_shared else self.members)[at] for is_shared, at in self.problem.sources]
        return [x.load(index, lanes, aligned=aligned) if isinstance(x, Pointer) else x for x in sources]

    def apply(
        self, operands: Sequence[Value], totals: list[Value], store: Callable[[Pointer, Value], None], lanes: int
    ) -> list[Value]:
        """Store the formula's outputs, and give `totals` with its terms."""
        problem, results = self.problem, self.problem.formula(*operands)
        results = [constant(x, x.dtype, lanes) for x in (results if isinstance(results, tuple) else (results,))]
        for out, value in zip(self.members[: problem.outputs], results, strict=False):
            store(out, value)
        return problem.totals.merged(totals, results[problem.outputs :]) if problem.totals else []

    @device
    def store_totals(self, of_vectors: Sequence[Value], of_singles: Sequence[Value]) -> None:
        totals, partials = self.problem.totals, self.problem.partials
        if totals is not None and partials is not None:
            for term in unrolled(totals.terms):
                own = totals.combine(reduce_lanes(of_vectors[term], totals.combine), of_singles[term])
                total = group_reduce(own, totals.combine)
                if local_id() == 0:
                    partials[group_id() * totals.terms + term] = total


@kernel
def finish_totals(totals: Totals, partials: Pointer, spans: Pointer, out: Pointer) -> None:
    """A work-group for each row. Runs of chunks are combined first, so that a long row loses few digits."""
    start, stop, own = spans[2 * group_id()], spans[2 * group_id() + 1], totals.zeros(1)
    for first in range(start + local_id(), stop, _RUN * group_size()):
        run = totals.zeros(1)
        for chunk in range(first, minimum(first + _RUN * group_size(), stop), group_size()):
            run = totals.merged(run, [partials[chunk * totals.terms + term] for term in unrolled(totals.terms)])
        own = totals.merged(own, run)
    result = totals.finish(*[group_reduce(each, totals.combine) for each in own])
    if local_id() == 0:
        out[group_id()] = result
