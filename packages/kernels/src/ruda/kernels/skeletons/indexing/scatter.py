"""Writing to the elements of a selection, in the same order every time and without atomics.

A first kernel checks the indices and turns them into keys. On a CPU, each core then owns some of the keys. On a GPU,
an item takes a line of updates that may collide, if there are many short ones; otherwise the keys are sorted.
Long sums of floats are compensated, and a half type is rounded once.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from ruda.core import Metadata
from ruda.core.dtypes import HALVES, UNSIGNED, compute_type, float64, int32, int64
from ruda.core.metadata import dense, select_axes
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels.dsl.arguments import array, fixed, index, size
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.axes import Axes, Divisor, Index, ceil_div
from ruda.kernels.skeletons.indexing import updates as kernels
from ruda.kernels.skeletons.indexing.accumulators import Sizing
from ruda.kernels.skeletons.indexing.gather import FLAG, plan_check, plan_offsets
from ruda.kernels.skeletons.indexing.selection import Selection
from ruda.kernels.skeletons.indexing.updates import PIECE, Combine, Runs, Scaling, Shares, Sorted, Updates
from ruda.kernels.skeletons.map import Scalar, plan_map, unchanged
from ruda.kernels.skeletons.scan import Encoding
from ruda.kernels.skeletons.slicing import scratch_allowance
from ruda.kernels.skeletons.sort import plan_sort
from ruda.kernels.skeletons.steps import Step, in_order, picking, shifted, with_scratch

_CPU_LEAST_ELEMENTS = 2**14
# Every owner reads all the keys, so more of them would stop paying.
_CPU_MOST_OWNERS = 16
_CPU_OWNED_BYTES = 2**12
_CPU_BLOCK = 2**11
_CPU_CACHED_BYTES = 2**19
_GPU_SHORT_DEPTH = 32
_GPU_LONG_DEPTH = 2**12
_GPU_LINES_PER_UNIT = 2**8
_KEY_BYTES = {"cpu": 5, "gpu": 32}
# How many terms a plain sum may have and stay well within 1e-5, or in float64 1e-12, of the sum of their sizes.
_LONGEST_CHAIN, _LONGEST_DOUBLE_CHAIN = 2**6, 2**12

# What rounds as the updates of an element are combined. A sum needs compensation. A product is taken in order, or
# else in this encoding, whose last member is an exponent: a part of it may overflow where the whole does not.
Rounding: TypeAlias = Literal["sum"] | Encoding | None

# The places of the arrays that the kernels take.
_TARGET, _SOURCE, _FLAG, _KEYS = range(4)


@dataclass(frozen=True)
class _Roles:
    """The axes of a selection. Updates can collide only if they differ in nothing but the `colliding` ones.

    `width` makes one evenly spaced row in both arrays, with the same indices all along it.
    """

    leading: list[int]
    colliding: list[int]
    trailing: list[int]
    width: list[int]

    @staticmethod
    def of(selection: Selection, source: Metadata, in_pairs: bool) -> _Roles:
        shape, strides, chosen = selection.shape, selection.strides, selection.selectors
        long = [axis for axis, length in enumerate(shape) if length > 1]
        free = sorted((axis for axis in long if strides[axis]), key=lambda axis: -abs(strides[axis]))
        nearest = min((abs(each.stride) for each in chosen if each.size > 1), default=math.inf)
        width: list[int] = []
        for axis in reversed(free):
            is_plain = abs(strides[axis]) < nearest and not any(each.indices.strides[axis] for each in chosen)
            merges = not width or all(s[axis] == s[width[0]] * shape[width[0]] for s in (strides, source.strides))
            if not (is_plain and merges) or (in_pairs and width):
                break
            width.insert(0, axis)
        rest = [axis for axis in free if axis not in width]
        leading = [axis for axis in rest if abs(strides[axis]) > nearest]
        return _Roles(leading, [axis for axis in long if not strides[axis]], rest[len(leading) :], width)


@dataclass(frozen=True)
class _Scatter:
    runtime: Runtime
    selection: Selection
    source: Metadata
    op: Combine | None
    roles: _Roles
    in_pairs: bool
    copies: int
    rounding: Rounding

    def _count(self, chosen: Sequence[int]) -> int:
        return math.prod(self.selection.shape[axis] for axis in chosen)

    @property
    def width(self) -> int:
        return self._count(self.roles.width)

    @property
    def _chain(self) -> float:
        """How many updates of one element may be stored one by one."""
        dtype = self.selection.array.dtype
        if self.rounding is not None and dtype in HALVES:
            return 1
        if self.rounding != "sum":
            return math.inf
        return _LONGEST_DOUBLE_CHAIN if dtype == float64 else _LONGEST_CHAIN

    def _column_step(self, strides: Sequence[int]) -> Index:
        return axes.stride_of(strides[self.roles.width[-1]]) if self.roles.width else 1

    def _gpu_lanes(self) -> tuple[int, bool]:
        if self.in_pairs or not self.roles.width:
            return 1 + self.in_pairs, False
        selection, source, inner = self.selection, self.source, self.roles.width[-1]
        others = [axis for axis, length in enumerate(selection.shape) if length > 1 and axis not in self.roles.width]
        steps = [selection.array.offset, source.offset, *(each.stride for each in selection.selectors)]
        steps += [strides[axis] for strides in (selection.strides, source.strides) for axis in others]
        if selection.strides[inner] != 1 or source.strides[inner] not in (0, 1):
            return 1, False
        widest = max(selection.array.dtype.itemsize, source.dtype.itemsize, 4)
        lanes = math.gcd(axes.GPU_ACCESS_BYTES // widest, self.width, *steps)
        return lanes, lanes > 1

    def plan(self, allowed: int) -> Step:
        """In slices, one after another, if the keys would take more than the `allowed` bytes."""
        roles, shape = self.roles, self.selection.shape
        needed = self.source.size // self.width * _KEY_BYTES[self.runtime.schedule]
        # Slices that update the same halves would each round them.
        free = roles.leading + roles.trailing + (roles.colliding if self._chain > 1 else [])
        if needed <= allowed or not free:
            return self._plan_whole()
        axis, steps = free[0], []
        length = max(shape[axis] * allowed // needed, 1)
        for start in range(0, shape[axis], length):
            selection = self.selection.sliced(axis, start, min(start + length, shape[axis]))
            source = self.source._replace(
                shape=selection.shape, offset=self.source.offset + start * self.source.strides[axis]
            )
            left = _Roles(
                *([each for each in role if selection.shape[each] > 1] for role in dataclasses.astuple(roles))
            )
            moved = self.selection.strides, source.strides, *(each.indices.strides for each in selection.selectors)
            step = dataclasses.replace(self, selection=selection, source=source, roles=left).plan(allowed)
            steps.append(shifted(step, {place: start * strides[axis] for place, strides in enumerate(moved)}))
        return in_order(*steps)

    def _plan_whole(self) -> Step:
        runtime, selection, roles = self.runtime, self.selection, self.roles
        is_cpu, depth = runtime.schedule == "cpu", self._count(roles.colliding)
        lanes, aligned = (1, False) if is_cpu else self._gpu_lanes()
        nearby = self._count(roles.trailing) * self.width // lanes
        is_full = (
            nearby >= 32 and nearby * self._count(roles.leading) >= _GPU_LINES_PER_UNIT * runtime.limits.compute_units
        )
        sorts = not is_cpu and depth > min(_GPU_LONG_DEPTH if is_full else _GPU_SHORT_DEPTH, self._chain)
        order = roles.leading + (roles.trailing + roles.colliding if sorts else roles.colliding + roles.trailing)

        # Keys count in the largest unit that they can, from the lowest element, so that a sort has the fewest bits.
        spans = [(selection.shape[axis], selection.strides[axis]) for axis in order]
        spans += [(each.size, each.stride) for each in selection.selectors]
        unit = math.gcd(*(stride for length, stride in spans if length > 1)) or 1
        lowest = sum(min(max(length - 1, 0) * stride, 0) for length, stride in spans)
        highest = sum(max(length - 1, 0) * abs(stride) for length, stride in spans) // unit
        keys = dense([selection.shape[axis] for axis in order], int32 if highest < 2**31 else int64)
        selectors = tuple(
            each._replace(indices=select_axes(each.indices, order), stride=each.stride // unit)
            for each in selection.selectors
        )
        reduced = Selection(selection.array, keys.shape, tuple(selection.strides[a] // unit for a in order), selectors)
        find_keys = plan_offsets(runtime, reduced, keys, -lowest // unit)
        rows = select_axes(self.source, order)
        updates = Updates(
            self.op, compute_type(selection.array.dtype), array(_FLAG, FLAG), array(_KEYS, keys), size(keys.size),
            size(self.width), array(_TARGET, selection.array), index(lowest), 1 if is_cpu and unit == 1 else size(unit),
            self._column_step(selection.strides), array(_SOURCE, self.source),
            (Axes.of if is_cpu else Axes.coarse)(rows.shape, rows.strides), self._column_step(self.source.strides),
            aligned,
        )  # fmt: skip
        if is_cpu:
            apply = self._on_cpu(updates, keys.size, unit)
        elif sorts:
            apply = self._by_sorting(updates, dense((keys.size // depth, depth), keys.dtype), highest, lanes)
        else:
            apply = self._gpu_launch(
                kernels.update_in_turn_gpu, keys.size // depth, lanes,
                updates=updates, lines=Divisor.of(self._count(roles.trailing)), depth=size(depth),
            )  # fmt: skip
        clear = plan_map(runtime, unchanged, FLAG._replace(dtype=UNSIGNED[1]), [Scalar(UNSIGNED[1])])

        def run(arrays: Sequence[Any]) -> None:
            target, source, *indices, flag, found = arrays
            clear((flag,), (None, 0))
            find_keys((flag, found, *indices))
            apply((target, source, flag, found))

        return with_scratch(runtime, run, FLAG, keys)

    def _on_cpu(self, updates: Updates, count: int, unit: int) -> Step:
        runtime, segments, target = self.runtime, self._count(self.roles.leading), self.selection.array
        cores, segment = runtime.limits.compute_units, count // segments
        share = segment * axes.cpu_share(runtime, segments, _CPU_LEAST_ELEMENTS // (segment * self.width))
        owners, needs_tables = 1, self._count(self.roles.colliding) > self._chain
        # A half's entry must last to the end, so every owner would need room for all the keys.
        keeps_all = needs_tables and target.dtype in HALVES
        # Choosing an owner's updates takes as long as applying one, unless that is a row or misses the cache.
        is_slow = self.width > 4 or target.size * target.dtype.itemsize // segments > _CPU_CACHED_BYTES
        if self.copies > 1:
            share = ceil_div(count, self.copies)
        elif is_slow and not keeps_all and share * self.width >= 4 * _CPU_LEAST_ELEMENTS:
            owners = axes.power_of_two_below(min(cores // ceil_div(count, share), _CPU_MOST_OWNERS))
        shift = max(_CPU_OWNED_BYTES // (unit * target.dtype.itemsize), 1).bit_length() - 1
        lanes = 2 if self.in_pairs else axes.cpu_lanes(runtime, target.dtype, self.source.dtype)
        groups, share, tables = ceil_div(count, share) * owners, min(share, count), None
        scratch: list[Metadata] = []
        if needs_tables:
            limit = 0 if keeps_all else int(self._chain)
            # Unless it keeps all, a table is emptied about `limit` times in a segment at most.
            capacity = 1 + (share if keeps_all else segment // (limit * owners))
            sizing = Sizing(groups, share // owners, self.width, limit, capacity)
            tables, scratch = sizing.tables(_KEYS + 1, updates.keys.dtype, updates.dtype, self.rounding == "sum")
        shares = Shares(size(share), Divisor.of(owners), fixed(shift, int32), size(target.size * (self.copies > 1)))
        launch = kernels.update_cpu._bind(
            runtime, groups, 1, 200.0 * count * self.width,
            updates=updates, shares=shares, tables=tables, lanes=lanes if self.width > 1 else 0,
            is_ragged=not self.in_pairs, block=min(_CPU_BLOCK, runtime.limits.local_bytes // 32),
        )  # fmt: skip
        return with_scratch(runtime, launch, *scratch) if scratch else launch

    def _gpu_launch(self, kernel: Any, rows: int, lanes: int, **arguments: Any) -> Step:
        packs, group = self.width // lanes, axes.gpu_group(self.runtime, 128)
        launch: Step = kernel._bind(
            self.runtime, ceil_div(rows * packs, group), group, 200.0 * self.source.size,
            packs=Divisor.of(packs), lanes=lanes, **arguments,
        )  # fmt: skip
        return launch

    def _by_sorting(self, updates: Updates, keys: Metadata, highest: int, lanes: int) -> Step:
        order = dense(keys.shape, int64)
        scratch, count = [keys, order], keys.size
        steps = [picking(plan_sort(self.runtime, keys, keys, order, bits=max(highest.bit_length(), 1)), _KEYS, 4, 5)]
        updates = dataclasses.replace(updates, keys=array(4, keys))
        origin: Sorted | None = Sorted(array(5, order), Divisor.of(keys.shape[1]))
        scaling: Scaling | None = None
        while True:
            pieces, place = ceil_div(count, PIECE), 4 + len(scratch)
            left = dense((pieces,), keys.dtype), dense((pieces, self.width), updates.dtype)
            later = None if self.op is None else (array(place, left[0]), array(place + 1, left[1]))
            scratch += [] if later is None else left
            if isinstance(self.rounding, Encoding):
                given = None if scaling is None else scaling.left
                scaling = Scaling(self.rounding, self.in_pairs, given, array(place + 2, left[1]))
                scratch.append(left[1])
            runs = Runs(origin, later, self.rounding == "sum", scaling)
            steps.append(self._gpu_launch(kernels.update_sorted_gpu, count, lanes, updates=updates, runs=runs))
            if later is None or pieces <= 2:
                return with_scratch(self.runtime, in_order(*steps), *scratch)
            count, origin = pieces, None
            updates = dataclasses.replace(
                updates, keys=later[0], count=size(count), source=later[1], source_step=1,
                rows=Axes.coarse((count,), (self.width,)),
            )  # fmt: skip


def plan_scatter(
    runtime: Runtime, selection: Selection, source: Metadata, op: Combine | None, *,
    rounding: Rounding = None, distinct: bool = False, in_pairs: bool = False, copies: int = 1,
) -> Step:  # fmt: skip
    """Each selected element becomes `op(itself, source)`, or else the last of its sources in row-major order.

    The step takes `[array, source, *indices]`, and writes nothing if any index is out of range. `source` has the
    selection's shape and, without an `op`, the array's type. `distinct` promises that no element is selected twice.
    With `in_pairs`, `op` takes the last axis, of two, as one vector. On a CPU, the array may be the first of some
    dense `copies` that follow each other, among which the updates are then shared out.
    """
    if not source.size:
        return plan_check(runtime, selection, result=0)
    if op is None:
        bits = UNSIGNED[source.dtype.itemsize]
        selection, source = selection._replace(array=selection.array._replace(dtype=bits)), source._replace(dtype=bits)
    roles = _Roles.of(selection, source, in_pairs)
    if distinct:
        roles = _Roles(roles.leading + roles.colliding, [], roles.trailing, roles.width)
    # The array does not count, since it may be a working copy.
    allowed = scratch_allowance(source, *(each.indices for each in selection.selectors))
    return _Scatter(runtime, selection, source, op, roles, in_pairs, copies, rounding).plan(allowed)
