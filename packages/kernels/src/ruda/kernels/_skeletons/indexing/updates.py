"""The kernels that apply a list of updates to an array. Each element of the array has one writer at a time."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from ruda.core._dtypes import DType, int32
from ruda.kernels._skeletons import axes
from ruda.kernels._skeletons.axes import Axes, Divisor, Index
from ruda.kernels.dsl import (
    Pointer,
    Value,
    constant,
    device,
    global_id,
    group_id,
    kernel,
    local_array,
    minimum,
    unrolled,
    where,
)
from ruda.kernels.dsl._values import as_value

Combine = Callable[[Value, Value], Value]

# A run of equal keys is combined in pieces this long, then the pieces are, and so on.
PIECE = 32
_CPU_BLOCK = 2048
_CPU_BATCH = 4
_CPU_AHEAD = 32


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
    origin: Value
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

    def place(self, key: Value) -> Value:
        return self.origin + key * self.unit

    def apply(self, key: Value, column: Index, value: Value) -> None:
        at, lanes = self.place(key) + column * self.target_step, value.lanes
        if self.op is not None:
            value = self.op(axes.load_lanes(self.target, at, self.target_step, lanes, self.aligned), value)
        axes.store_lanes(self.target, at, self.target_step, value, lanes, self.aligned)


@device
def _apply_row(updates: Updates, i: Index, later: Index, lanes: int, is_ragged: bool) -> None:
    """Apply update `i`, and ask for the memory of a `later` one."""
    key, row, next_place = updates.keys[i], updates.rows.offset(i), updates.place(updates.keys[later])
    whole, next_row = updates.width - updates.width % lanes, updates.rows.offset(later)
    for column in range(0, whole, lanes):
        updates.target.prefetch(next_place + column * updates.target_step)
        updates.source.prefetch(next_row + column * updates.source_step)
        updates.apply(key, column, updates.load(row, column, lanes))
    if is_ragged:
        for column in range(whole, updates.width):
            updates.apply(key, column, updates.load(row, column, 1))


@device
def _apply_listed(
    updates: Updates, listed: Callable[[Index], Index], start: Index, stop: Index, lanes: int, is_ragged: bool
) -> None:
    """`lanes` is 0 for rows of one element."""
    if lanes:
        for j in range(start, stop):
            _apply_row(updates, listed(j), listed(minimum(j + 2, stop - 1)), lanes, is_ragged)
        return
    # Batches load first and store last, which keeps the loads from waiting on stores whose addresses are not known.
    whole = stop - minimum(_CPU_AHEAD + (stop - start) % _CPU_BATCH, stop - start)
    for j in range(start, whole, _CPU_BATCH):
        batch = [listed(j + e) for e in unrolled(_CPU_BATCH)]
        found = [(updates.keys[i], updates.load(updates.rows.offset(i), 0, 1)) for i in batch]
        for e in unrolled(_CPU_BATCH):
            updates.target.prefetch(updates.place(updates.keys[listed(j + _CPU_AHEAD + e)]))
        for key, value in found:
            updates.apply(key, 0, value)
    for j in range(whole, stop):
        updates.apply(updates.keys[listed(j)], 0, updates.load(updates.rows.offset(listed(j)), 0, 1))


@kernel(distinct_buffers=True)
def update_cpu(
    updates: Updates, share: Value, owners: Divisor, shift: Value, apart: Value, lanes: int, is_ragged: bool
) -> None:
    """The groups that read one share of the updates each own some of the keys. Shares' targets lie `apart`."""
    if updates.spoiled[0]:
        return
    part, owner = owners.divmod(group_id())
    updates = replace(updates, target=updates.target + part * apart)
    start, stop, own = part * share, minimum((part + 1) * share, updates.count), local_array(share.dtype, _CPU_BLOCK)
    if owners.size == 1:
        _apply_listed(updates, lambda j: j, start, stop, lanes, is_ragged)
        return
    for first in range(start, stop, _CPU_BLOCK):
        count = 0
        # Listing them first takes no branch, which would be mispredicted and keep cache misses from overlapping.
        for i in range(first, minimum(first + _CPU_BLOCK, stop)):
            own[count] = i
            count += ((updates.keys[i] >> shift) & (owners.size - 1) == owner).astype(int32)
        _apply_listed(updates, lambda j: own[j], 0, count, lanes, is_ragged)


@kernel(distinct_buffers=True)
def update_in_turn_gpu(updates: Updates, packs: Divisor, lines: Divisor, depth: Value, lanes: int) -> None:
    """The updates have the shape `[any, depth, lines]`, and only those that differ along `depth` alone can collide."""
    rest, pack = packs.divmod(global_id())
    plane, line = lines.divmod(rest)
    if rest * depth < updates.count and not updates.spoiled[0]:
        for turn in range(depth):
            i = (plane * depth + turn) * lines.size + line
            updates.apply(updates.keys[i], pack * lanes, updates.load(updates.rows.offset(i), pack * lanes, lanes))


@dataclass(frozen=True)
class Sorted:
    """The keys were sorted in segments. Update `i` now has the row of the one that was `order[i]` in its segment."""

    order: Pointer
    segment: Divisor


@kernel(distinct_buffers=True)
def update_sorted_gpu(
    updates: Updates, origin: Sorted | None, later: tuple[Pointer, Pointer] | None, packs: Divisor, lanes: int
) -> None:
    """Equal keys are neighbours. Only the piece that starts a run is applied.

    Any other is left, as a key and a row in `later`, for another launch. A negative key stands for no update.
    """
    (i, pack), keys = packs.divmod(global_id()), updates.keys
    if i >= updates.count or updates.spoiled[0]:
        return
    key, column = keys[i], pack * lanes

    def load(j: Index) -> Value:
        j = as_value(j)
        row = j if origin is None else j - origin.segment.divmod(j)[1] + origin.order[j].astype(j.dtype)
        return updates.load(updates.rows.offset(row), column, lanes)

    if updates.op is None or later is None:
        if i + 1 == updates.count or keys[i + 1] != key:
            updates.apply(key, column, load(i))
        return
    continues = i > 0 and keys[i - 1] == key
    if i % PIECE == 0 and pack == 0:
        later[0][i // PIECE] = where(continues, key, -1)
    if key < 0 or (continues and i % PIECE != 0):
        return
    end, total = i + 1, load(i)
    while end < updates.count and end % PIECE != 0 and keys[end] == key:
        end += 1
    for j in range(i + 1, end):
        total = updates.op(total, load(j)).astype(updates.dtype)  # Bools add up to an int.
    if continues:
        later[1].store(i // PIECE * updates.width + column, total)
    else:
        updates.apply(key, column, total)
