"""On a CPU, a hash table of running totals, for the updates that would lose precision in a scatter's target.

An entry is compensated, and at least float32. A full table is written back and emptied, and is large enough for
that to be rare.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from ruda.core.dtypes import DType, int32, uint16, uint64
from ruda.core.metadata import dense
from ruda.kernels.dsl import Pointer, Value, constant, device
from ruda.kernels.dsl.arguments import fixed, pointer, size
from ruda.kernels.plan import Builder
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.axes import Index
from ruda.kernels.skeletons.summation import NEUTRAL_ZERO, compensated_add

if TYPE_CHECKING:
    from ruda.kernels.skeletons.indexing.updates import Updates

_GOLDEN_RATIO = 0x9E3779B97F4A7C15
_EMPTY = -1


@dataclass(frozen=True)
class Accumulators:
    """A slot holds the number of an entry. An entry is a key, a row of `totals` and, for a sum, a row of `lost`.

    The updates that go directly to an element cost it at most about `limit` roundings. With no `limit`, none do.
    """

    hits: Pointer
    slots: Pointer
    keys: Pointer
    totals: Pointer
    lost: Pointer | None
    limit: Value | None
    counter_bits: Value
    slot_count: Value
    capacity: Value

    def is_lossy(self, dropped: Value, term: Value) -> Value:
        """Whether what an addition has `dropped` from its term is more than the limit. Counting would be slower."""
        assert self.limit is not None
        return abs(dropped) > abs(term) * (self.limit.astype(term.dtype) * float(np.finfo(term.dtype).eps))

    @device
    def wants_row(self, key: Value) -> Value | bool:
        """After `limit` direct updates. Keys may share a counter, which only sends them here sooner."""
        if self.limit is None:
            return True
        counter = (key + (key >> self.counter_bits)) & ((1 << self.counter_bits) - 1)
        is_frequent = self.hits[counter] >= self.limit
        self.hits[counter] += (~is_frequent).astype(uint16)
        return is_frequent

    @device
    def claim(self, group: Value, width: Value) -> Accumulators:
        """The tables of one work-group, emptied."""
        first = group * self.capacity
        own = replace(
            self,
            hits=self.hits + (group << self.counter_bits),
            slots=self.slots + group * self.slot_count,
            keys=self.keys + first,
            totals=self.totals + first * width,
            lost=None if self.lost is None else self.lost + first * width,
        )
        for counter in range(1 << self.counter_bits):
            own.hits[counter] = 0
        own.empty_slots()
        return own

    @device
    def empty_slots(self) -> None:
        for slot in range(self.slot_count):
            self.slots[slot] = _EMPTY

    @device
    def slot_of(self, key: Value) -> Value:
        """The slot that holds `key`, or else an empty one for it."""
        mask = self.slot_count - 1
        slot = ((key.astype(uint64) * _GOLDEN_RATIO) >> 32).astype(mask.dtype) & mask
        while self.slots[slot] != _EMPTY and self.keys[self.slots[slot]] != key:
            slot = (slot + 1) & mask
        return slot

    @device
    def write_back(self, updates: Updates, filled: Value, lanes: int) -> None:
        for entry in range(filled):
            key, row = self.keys[entry], entry * updates.width

            def store(column: Index, lanes: int) -> None:
                # A sum's entry starts from zero, since other updates of its key may still go directly.
                finish = updates.write if self.lost is None else updates.apply
                finish(key, column, self.totals.load(row + column, lanes))

            along_row(updates.width, lanes, store)

    @device
    def take(self, updates: Updates, i: Value, given: Value | None, filled: Value, lanes: int) -> Value:
        """Combine update `i`, or a term `given` in its place, with its entry, and return the new number of entries."""
        key, source = updates.keys[i], updates.rows.offset(i)
        slot = self.slot_of(key)

        def start(column: Index, lanes: int) -> None:
            at = filled * updates.width + column
            if self.lost is None:
                self.totals.store(at, updates.read(key, column, lanes))
            else:
                for rows in (self.totals, self.lost):
                    rows.store(at, constant(NEUTRAL_ZERO, updates.dtype, lanes))

        if self.slots[slot] == _EMPTY:
            self.slots[slot], self.keys[filled] = filled, key
            along_row(updates.width, lanes, start)
            filled += 1
        row = self.slots[slot] * updates.width

        def combine(column: Index, lanes: int) -> None:
            assert updates.op is not None
            at, term = row + column, updates.load(source, column, lanes) if given is None else given
            if self.lost is None:
                self.totals.store(at, updates.op(self.totals.load(at, lanes), term))
            else:
                total, lost = compensated_add(self.totals.load(at, lanes), self.lost.load(at, lanes), term)
                self.totals.store(at, total)
                self.lost.store(at, lost)

        along_row(updates.width, lanes, combine)
        return filled


@device
def along_row(width: Value, lanes: int, visit: Callable[[Index, int], None]) -> None:
    """Call `visit` with each column and its lanes: whole vectors, then elements. `lanes` is 0 for one element."""
    if not lanes:
        visit(0, 1)
        return
    whole = width - width % lanes
    for column in range(0, whole, lanes):
        visit(column, lanes)
    for column in range(whole, width):
        visit(column, 1)


@dataclass(frozen=True)
class Sizing:
    """Each of `groups` takes about `share` updates, which are rows of `width`. A `limit` of 0 stands for none."""

    groups: int
    share: int
    width: int
    limit: int
    capacity: int

    def tables(self, plan: Builder, key: DType, total: DType, is_sum: bool) -> Accumulators:
        """The kernel's argument, in scratch memory."""
        # Counters fill to a quarter on average, so that updates which are spread evenly all go directly.
        counter_bits = (4 * self.share // self.limit).bit_length() if self.limit and self.width > 1 else 0
        slot_count = axes.power_of_two_below(4 * self.capacity - 1)

        def table(length: int, dtype: DType) -> Pointer:
            return pointer(plan.empty(dense((self.groups, length), dtype)))

        return Accumulators(
            hits=table(1 << counter_bits, uint16),
            slots=table(slot_count, key),
            keys=table(self.capacity, key),
            totals=table(self.capacity * self.width, total),
            lost=table(self.capacity * self.width, total) if is_sum else None,
            limit=fixed(self.limit, int32) if self.limit else None,
            counter_bits=size(counter_bits),
            slot_count=size(slot_count),
            capacity=size(self.capacity),
        )
