"""The kernels that apply a list of updates to an array. Each element of the array has one writer at a time."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ruda.core._dtypes import DType, int32
from ruda.kernels._skeletons import axes
from ruda.kernels._skeletons.axes import Axes, Divisor, Index
from ruda.kernels.dsl import Pointer, Value, constant, global_id, group_id, kernel, local_array, minimum, where

Combine = Callable[[Value, Value], Value]

# A run of equal keys is combined in pieces this long, then the pieces are, and so on.
PIECE = 32
_CPU_BLOCK = 512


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
    unit: Value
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


@kernel(distinct_buffers=True)
def update_cpu(updates: Updates, share: Value, owners: Divisor, shift: Value, lanes: int, is_ragged: bool) -> None:
    """The groups that read one share of the updates each own some of the keys. `lanes` is 0 for rows of one."""
    if updates.spoiled[0]:
        return
    part, owner = owners.divmod(group_id())
    own, stop = local_array(int32, _CPU_BLOCK), minimum((part + 1) * share, updates.count)
    for first in range(part * share, stop, _CPU_BLOCK):
        keys, count = updates.keys + first, 0
        # Listing them first takes no branch, which would be mispredicted and keep cache misses from overlapping.
        for i in range(minimum(stop - first, _CPU_BLOCK).astype(int32)):
            own[count] = i
            count += ((keys[i] >> shift) & (owners.size - 1) == owner).astype(int32)
        for j in range(count):
            key, row = keys[own[j]], updates.rows.offset(first + own[j])
            if not lanes:
                updates.apply(key, 0, updates.load(row, 0, 1))
            else:
                whole = updates.width - updates.width % lanes
                for column in range(0, whole, lanes):
                    updates.apply(key, column, updates.load(row, column, lanes))
                if is_ragged:
                    for column in range(whole, updates.width):
                        updates.apply(key, column, updates.load(row, column, 1))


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

    def load(j: Value) -> Value:
        row = j if origin is None else j - origin.segment.divmod(j)[1] + origin.order[j]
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
        total = updates.op(total, load(j))
    if continues:
        later[1].store(i // PIECE * updates.width + column, total)
    else:
        updates.apply(key, column, total)
