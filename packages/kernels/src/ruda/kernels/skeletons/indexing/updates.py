"""The kernels that apply a list of updates to an array. Each element of the array has one writer at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from ruda.core.dtypes import DType, int32, int64
from ruda.kernels.dsl import (
    Pointer,
    Value,
    constant,
    device,
    global_id,
    group_id,
    kernel,
    local_array,
    maximum,
    minimum,
    unrolled,
    vector,
    where,
)
from ruda.kernels.dsl.arguments import fixed
from ruda.kernels.dsl.intrinsics import as_value, first_true
from ruda.kernels.dsl.teams import Element
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.axes import Axes, Divisor, Index
from ruda.kernels.skeletons.indexing.accumulators import Accumulators, along_row
from ruda.kernels.skeletons.scan import Encoding
from ruda.kernels.skeletons.streams import LINE_BYTES
from ruda.kernels.skeletons.summation import NEUTRAL_ZERO, compensated_add

Combine = Callable[[Value, Value], Value]

# A run of equal keys is combined in pieces this long, then the pieces are, and so on.
PIECE = 32
_CPU_BATCH = 4
_CPU_AHEAD, _CPU_STREAM_AHEAD = 32, 512
_CPU_CHECKED = 8


@dataclass(frozen=True)
class Updates:
    """Update `i` is a row of `source`, for the row of `target` at `origin + keys[i] * unit`.

    Without an `op` it replaces that row. Nothing is written if the flag `spoiled` is set.
    """

    op: Combine | None
    dtype: DType
    spoiled: Pointer
    keys: Pointer
    count: Value
    width: Value
    target: Pointer
    origin: Index
    unit: Index
    target_step: Index
    source: Pointer
    rows: Axes
    source_step: Index
    aligned: bool

    def load(self, row: Index, column: Index, lanes: int) -> Value:
        """`row` is an offset."""
        found = axes.load_lanes(self.source, row + column * self.source_step, self.source_step, lanes, self.aligned)
        return constant(found, self.dtype, lanes)

    def offset(self, key: Value) -> Value:
        return self.origin + key * self.unit

    def read(self, key: Value, column: Index, lanes: int) -> Value:
        at = self.offset(key) + column * self.target_step
        return constant(axes.load_lanes(self.target, at, self.target_step, lanes, self.aligned), self.dtype, lanes)

    def write(self, key: Value, column: Index, value: Value) -> None:
        at = self.offset(key) + column * self.target_step
        axes.store_lanes(self.target, at, self.target_step, value, value.lanes, self.aligned)

    def apply(self, key: Value, column: Index, value: Value) -> None:
        self.write(key, column, value if self.op is None else self.op(self.read(key, column, value.lanes), value))


@device
def _apply_row(updates: Updates, i: Index, later: Index, lanes: int, is_ragged: bool) -> None:
    """Apply update `i`, and ask for the memory of a `later` one."""
    key, row, next_target = updates.keys[i], updates.rows.offset(i), updates.offset(updates.keys[later])
    whole, next_row = updates.width - updates.width % lanes, updates.rows.offset(later)
    for column in range(0, whole, lanes):
        updates.target.prefetch(next_target + column * updates.target_step)
        updates.source.prefetch(next_row + column * updates.source_step)
        updates.apply(key, column, updates.load(row, column, lanes))
    if is_ragged:
        for column in range(whole, updates.width):
            updates.apply(key, column, updates.load(row, column, 1))


@dataclass(frozen=True)
class Sweep:
    """Asks for the target in order, one segment before its updates. A negative `pace` stands for asking by key."""

    span: Value
    pace: Value

    @staticmethod
    def of(segments: int, updates: int, span: int, itemsize: int, is_cached: bool) -> Sweep:
        """Each segment has so many `updates`, within `span` elements of the target. The pace has 16 fraction bits."""
        if segments == 1:
            span = 0
        is_dense = is_cached and span * itemsize * _CPU_BATCH <= updates * LINE_BYTES
        return Sweep(fixed(span, int64), fixed((span << 16) // updates if is_dense else -1, int64))

    def offset(self, update: Index) -> Value:
        return self.span + (update * self.pace >> 16)


@dataclass(frozen=True)
class _Applier:
    """Applies updates on a CPU. `lanes` is 0 for rows of one element.

    With a `table`, it lists in `deferred` the updates that belong there. A sum applies every single element at once,
    notes what the target `held`, and defers only the part of a term that rounding dropped, which it puts in `terms`.
    """

    updates: Updates
    sweep: Sweep
    table: Accumulators | None
    deferred: Pointer
    held: Pointer
    terms: Pointer
    lanes: int
    is_ragged: bool

    @property
    def _defers_all(self) -> bool:
        return self.table is not None and self.table.limit is None

    def _elements(self, position: Index, batch: list[tuple[Index, Value, Value]]) -> None:
        """Each has its number, its key and its term."""
        held = []
        for e, (i, key, term) in enumerate(batch):
            if self._defers_all:
                self.deferred[position + e] = i
            else:
                held.append(self.updates.read(key, 0, 1))
                self.updates.apply(key, 0, term)
        if self.table is not None:
            self.terms.store(position, vector([term for _, _, term in batch]))
            if held:
                self.held.store(position, vector(held))

    @device
    def _defer_dropped(self, table: Accumulators, listed: Callable[[Index], Index], start: Index, stop: Index) -> Value:
        """Checking whole vectors afterwards is much faster than checking each element as it is applied."""
        count = constant(0, self.deferred.dtype)
        for noted in (self.held, self.terms):
            noted.store(stop - start, constant(0, noted.dtype, _CPU_CHECKED))
        for j in range(start, stop, _CPU_CHECKED):
            held, terms = (noted.load(j - start, _CPU_CHECKED) for noted in (self.held, self.terms))
            dropped = terms - ((held + terms) - held)
            is_lossy = table.is_lossy(dropped, terms) & (abs(dropped) < math.inf)
            lane = first_true([is_lossy])
            while lane < _CPU_CHECKED:
                self.held.store(j - start, dropped)
                self.deferred[count], self.terms[count] = listed(j + lane), self.held[j - start + lane]
                count, lane = count + 1, first_true([is_lossy & (axes.lane_numbers(_CPU_CHECKED) > lane)])
        return count

    @device
    def run(self, listed: Callable[[Index], Index], start: Index, stop: Index) -> Value:
        """It gives the number of deferred updates. Their list may overwrite the one that `listed` reads."""
        updates, count = self.updates, constant(0, self.deferred.dtype)
        if self.lanes:
            for j in range(start, stop):
                if self.table is not None and self.table.wants_row(updates.keys[listed(j)]):
                    self.deferred[count] = listed(j)
                    count += 1
                else:
                    _apply_row(updates, listed(j), listed(minimum(j + 2, stop - 1)), self.lanes, self.is_ragged)
            return count
        # Batches load first and store last, which keeps loads from waiting on stores whose addresses are not known.
        whole = stop - minimum(_CPU_AHEAD + (stop - start) % _CPU_BATCH, stop - start)
        for j in range(start, whole, _CPU_BATCH):
            batch = [listed(j + e) for e in unrolled(_CPU_BATCH)]
            found = [(i, updates.keys[i], updates.load(updates.rows.offset(i), 0, 1)) for i in batch]
            updates.keys.prefetch(batch[0] + _CPU_STREAM_AHEAD)
            updates.source.prefetch(updates.rows.offset(batch[0]) + _CPU_STREAM_AHEAD)
            if self.sweep.pace < 0:
                for e in unrolled(_CPU_BATCH):
                    updates.target.prefetch(updates.offset(updates.keys[listed(j + _CPU_AHEAD + e)]))
            else:
                updates.target.prefetch(self.sweep.offset(batch[0]))
            self._elements(j - start, found)
        for j in range(whole, stop):
            last = listed(j)
            self._elements(j - start, [(last, updates.keys[last], updates.load(updates.rows.offset(last), 0, 1))])
        if self.table is None:
            return count
        return count + stop - start if self._defers_all else self._defer_dropped(self.table, listed, start, stop)


@dataclass(frozen=True)
class Shares:
    """The `owners` groups that read one share of `length` updates each own some of the keys.

    The targets of two shares lie `apart`.
    """

    length: Value
    owners: Divisor
    shift: Value
    apart: Value

    def owner_of(self, key: Value) -> Value:
        return (key >> self.shift) & (self.owners.size - 1)


@dataclass(frozen=True)
class Window:
    """The updates of each share fall in the next `length` of the target's `size` halves, which it holds as float32."""

    length: Value
    size: Value
    capacity: int
    lanes: int

    def copy(self, part: Value, into: Pointer, origin: Pointer) -> None:
        count = minimum(self.length, self.size - part * self.length)
        along_row(count, self.lanes, lambda at, lanes: into.store(at, origin.load(at, lanes)))


@kernel(distinct_buffers=True)
def update_cpu(
    updates: Updates,
    shares: Shares,
    sweep: Sweep,
    window: Window | None,
    tables: Accumulators | None,
    block: int,
    lanes: int,
    is_ragged: bool,
) -> None:
    """With `tables`, the updates that would lose precision in the target are combined there."""
    if updates.spoiled[0]:
        return
    part, owner = shares.owners.divmod(group_id())
    updates = replace(updates, target=updates.target + (updates.origin + part * shares.apart), origin=0)
    if window is not None:
        halves, wide = updates.target + part * window.length, local_array(updates.dtype, window.capacity)
        window.copy(part, wide, halves)
        updates = replace(updates, target=wide, origin=-part * window.length)
    start, stop = part * shares.length, minimum((part + 1) * shares.length, updates.count)
    own, filled = local_array(stop.dtype, block + 1), constant(0, stop.dtype)
    table = None if tables is None else tables.claim(group_id(), updates.width)
    held, terms = (local_array(updates.dtype, 1 if lanes or table is None else block + _CPU_CHECKED) for _ in range(2))
    applier = _Applier(updates, sweep, table, own, held, terms, lanes, is_ragged)
    for first in range(start, stop, block):
        last = minimum(first + block, stop)
        if shares.owners.size == 1:
            deferred = applier.run(lambda j: j, first, last)
        else:
            count = 0
            # Listing them takes no branch, which would be mispredicted and keep cache misses from overlapping.
            for i in range(first, last):
                own[count] = i
                count += (shares.owner_of(updates.keys[i]) == owner).astype(int32)
            deferred = applier.run(lambda j: own[j], 0, count)
        if table is not None:
            for j in range(deferred):
                if filled == table.capacity:
                    table.write_back(updates, filled, lanes)
                    table.empty_slots()
                    filled = constant(0, stop.dtype)
                filled = table.take(updates, own[j], None if lanes else terms[j], filled, lanes)
    if table is not None:
        table.write_back(updates, filled, lanes)
    if window is not None:
        window.copy(part, halves, wide)


@kernel(distinct_buffers=True)
def update_in_turn_gpu(updates: Updates, packs: Divisor, lines: Divisor, turns: Value, lanes: int) -> None:
    """The updates have the shape `[any, turns, lines]`, and only those that differ along `turns` alone can collide."""
    rest, pack = packs.divmod(global_id())
    plane, line = lines.divmod(rest)
    if rest * turns < updates.count and not updates.spoiled[0]:
        for turn in range(turns):
            i = (plane * turns + turn) * lines.size + line
            updates.apply(updates.keys[i], pack * lanes, updates.load(updates.rows.offset(i), pack * lanes, lanes))


@dataclass(frozen=True)
class Sorted:
    """The keys were sorted in segments. Update `i` now has the row of the one that was `order[i]` in its segment."""

    order: Pointer
    segment: Divisor


@dataclass(frozen=True)
class Scaling:
    """Products are held as significands and exponents, since a piece of a run may overflow where the whole does not.

    The exponents lie like the rows: those `given` by an earlier launch, and those `left` for a later one.
    """

    encoding: Encoding
    in_pairs: bool
    given: Pointer | None
    left: Pointer

    def _members(self, row: Value) -> Element:
        return (row[0], row[1]) if self.in_pairs else (row,)

    def row(self, members: Element) -> Value:
        return vector(members) if self.in_pairs else members[0]

    def state(self, row: Value, offset: Index) -> Element:
        if self.given is None:
            return self.encoding.encode(self._members(row))
        return *self._members(row), self.given.load(offset, 1 if self.in_pairs else row.lanes)


@dataclass(frozen=True)
class Runs:
    """Equal keys are neighbours, and make a run. It is combined with compensation if it `is_sum`.

    With `later`, a run that outlasts the piece after the one where it starts is left for another launch: each of
    its pieces leaves a key and a row there, and the first two leave one together. A negative key stands for no
    update. In that launch the rows `hold_target`: the first of a run includes what the target held.
    """

    origin: Sorted | None
    later: tuple[Pointer, Pointer] | None
    is_sum: bool
    scaling: Scaling | None

    @property
    def hold_target(self) -> bool:
        return self.origin is None


@kernel(distinct_buffers=True)
def update_sorted_gpu(updates: Updates, runs: Runs, packs: Divisor, lanes: int) -> None:
    """Each element of the target is written once, so a half type is rounded once."""
    (i, pack), keys, origin, later = packs.divmod(global_id()), updates.keys, runs.origin, runs.later
    if i >= updates.count or updates.spoiled[0]:
        return
    key, column = keys[i], pack * lanes

    def load(j: Index) -> Value:
        j = as_value(j)
        row = j if origin is None else j - origin.segment.divmod(j)[1] + origin.order[j].astype(j.dtype)
        return updates.load(updates.rows.offset(row), column, lanes)

    def has_key(j: Value) -> Value:
        return (j >= 0) & (j < updates.count) & (keys[minimum(maximum(j, 0), updates.count - 1)] == key)

    if updates.op is None:
        if ~has_key(i + 1):
            updates.apply(key, column, load(i))
        return
    assert later is not None
    starts_run, is_left = ~has_key(i - 1), (i % PIECE == 0) & has_key(i - PIECE - 1)
    if i % PIECE == 0 and pack == 0:
        later[0][i // PIECE] = where(is_left | (~starts_run & has_key(i + PIECE)), key, -1)
    stop = minimum(i - i % PIECE + where(starts_run, 2 * PIECE, PIECE), updates.count)
    if key < 0 or not (starts_run or is_left):
        return
    end, total, lost = i + 1, load(i), constant(NEUTRAL_ZERO, updates.dtype, lanes)
    while end < stop and keys[end] == key:
        end += 1
    first = i + 1
    if not runs.hold_target and starts_run:
        first, total = i, updates.read(key, column, lanes)
    is_unfinished, left_at = is_left or has_key(end), (end - 1) // PIECE * updates.width + column
    if runs.scaling is not None:
        scaling, encoding = runs.scaling, runs.scaling.encoding
        state = scaling.state(total, i * updates.width + column)
        for j in range(first, end):
            state = encoding.normalized(encoding(state, scaling.state(load(j), j * updates.width + column)))
        total = scaling.row(state[:-1] if is_unfinished else encoding.decode(state))
        if is_unfinished:
            scaling.left.store(left_at, state[-1])
    else:
        for j in range(first, end):
            if runs.is_sum:
                total, lost = compensated_add(total, lost, load(j))
            else:
                total = updates.op(total, load(j)).astype(updates.dtype)  # Bools add up to an int.
    if is_unfinished:
        later[1].store(left_at, total)
    else:
        updates.write(key, column, total)
