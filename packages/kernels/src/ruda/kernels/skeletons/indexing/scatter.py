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
from typing import Any, Literal, NamedTuple

from ruda.core import Metadata
from ruda.core.dtypes import HALVES, bool_, compute_type, float32, float64, int32, int64
from ruda.core.metadata import dense, is_dense, memory_order, narrow, select_axes
from ruda.kernels.dsl import Kernel
from ruda.kernels.dsl.arguments import fixed, index, pointer, size
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.axes import Axes, Divisor, Index, ceil_div
from ruda.kernels.skeletons.indexing import buckets, one_slice
from ruda.kernels.skeletons.indexing import updates as kernels
from ruda.kernels.skeletons.indexing.accumulators import Sizing
from ruda.kernels.skeletons.indexing.gather import emit_check, emit_offsets
from ruda.kernels.skeletons.indexing.selection import Selection
from ruda.kernels.skeletons.indexing.updates import (
    PIECE,
    Combine,
    Runs,
    Scaling,
    Shares,
    Sorted,
    Sweep,
    Updates,
    Window,
)
from ruda.kernels.skeletons.map import emit_fill
from ruda.kernels.skeletons.scan import Encoding
from ruda.kernels.skeletons.slicing import scratch_allowance
from ruda.kernels.skeletons.sort import emit_sort
from ruda.kernels.skeletons.streams import as_bits

_CPU_LEAST_ELEMENTS = 2**14
# Every owner reads all the keys, so more of them would stop paying.
_CPU_MOST_OWNERS = 16
_CPU_OWNED_BYTES = 2**12
_CPU_BLOCK = 2**11
_CPU_CACHED_BYTES = 2**19
_CPU_WINDOW_BYTES = 2**18
# With fewer updates than one for this many halves, a table of totals takes less time and memory than widening them.
_SPARSE = 8
_GPU_SHORT_TURNS = 32
_GPU_LONG_TURNS = 2**12
_GPU_LINES_PER_UNIT = 2**8
_KEY_BYTES = {"cpu": 5, "gpu": 32}
# How many terms a plain sum may have and stay well within 1e-5, or in float64 1e-12, of the sum of their sizes.
_LONGEST_CHAIN, _LONGEST_DOUBLE_CHAIN = 2**6, 2**12


class Reduction(NamedTuple):
    """How the updates of an element are combined: by `op`, or else the last one replaces it.

    `rounding` is for floats. A "sum" needs compensation. A product is taken in order, or else in this encoding, whose
    last member is an exponent: a part of it may overflow where the whole does not. With `in_pairs`, `op` takes the last
    axis, of two, as one vector.
    """

    op: Combine | None
    rounding: Literal["sum"] | Encoding | None = None
    in_pairs: bool = False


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
    plan: Builder
    selection: Selection
    source: Ref
    reduction: Reduction
    roles: _Roles
    copies: int

    def _count(self, chosen: Sequence[int]) -> int:
        return math.prod(self.selection.shape[axis] for axis in chosen)

    @property
    def width(self) -> int:
        return self._count(self.roles.width)

    @property
    def _rounds_halves(self) -> bool:
        return self.reduction.rounding is not None and self.selection.array.dtype in HALVES

    def _key_range(self) -> tuple[int, int, int]:
        """The unit in which keys count, the offset of the lowest element, and the highest key.

        The unit is as large as can be, so that a sort has the fewest bits.
        """
        selection, roles = self.selection, self.roles
        spans = [(selection.shape[axis], selection.strides[axis]) for axis in roles.leading + roles.trailing]
        spans += [(each.size, each.stride) for each in selection.selectors]
        unit = math.gcd(*(stride for length, stride in spans if length > 1)) or 1
        lowest = sum(min(max(length - 1, 0) * stride, 0) for length, stride in spans)
        return unit, lowest, sum(max(length - 1, 0) * abs(stride) for length, stride in spans) // unit

    @property
    def has_buckets(self) -> bool:
        """Whether a CPU groups rows of halves by their key. The counts must be few beside the updates."""
        runtime, size = self.plan.runtime, self.source.size
        if runtime.schedule != "cpu" or not self._rounds_halves or self.width < axes.cpu_lanes(runtime, float32):
            return False
        return self._count(self.roles.colliding) > 1 and 4 * self._key_range()[2] <= size and size // self.width < 2**30

    @property
    def window(self) -> int:
        """How many halves a CPU's work-group can widen in local memory, if whole segments of them fit there; else 0."""
        runtime, target, leading = self.plan.runtime, self.selection.array, self.roles.leading
        if runtime.schedule != "cpu" or not self._rounds_halves or not leading or not self.roles.colliding:
            return 0
        span, room = self.selection.strides[leading[-1]], min(runtime.limits.local_bytes // 2, _CPU_WINDOW_BYTES) // 4
        is_whole = is_dense(target, memory_order(target)) and span * self._count(leading) == target.size
        return room if is_whole and span <= room and target.size <= _SPARSE * self.source.size else 0

    @property
    def _chain(self) -> float:
        """How many updates of one element may be stored one by one."""
        dtype = self.selection.array.dtype
        if self._rounds_halves and not self.window:
            return 1
        if self.reduction.rounding != "sum":
            return math.inf
        return _LONGEST_DOUBLE_CHAIN if dtype == float64 else _LONGEST_CHAIN

    def _column_step(self, strides: Sequence[int]) -> Index:
        return axes.stride_of(strides[self.roles.width[-1]]) if self.roles.width else 1

    def _gpu_lanes(self) -> tuple[int, bool]:
        if self.reduction.in_pairs or not self.roles.width:
            return 1 + self.reduction.in_pairs, False
        selection, source, inner = self.selection, self.source, self.roles.width[-1]
        others = [axis for axis, length in enumerate(selection.shape) if length > 1 and axis not in self.roles.width]
        steps = [selection.array.offset, source.offset, *(each.stride for each in selection.selectors)]
        steps += [strides[axis] for strides in (selection.strides, source.strides) for axis in others]
        if selection.strides[inner] != 1 or source.strides[inner] not in (0, 1):
            return 1, False
        widest = max(selection.array.dtype.itemsize, source.dtype.itemsize, 4)
        lanes = math.gcd(axes.GPU_ACCESS_BYTES // widest, self.width, *steps)
        return lanes, lanes > 1

    def emit(self, allowed: int) -> None:
        """In slices, one after another, if the keys would take more than the `allowed` bytes."""
        roles, shape = self.roles, self.selection.shape
        needed = self.source.size // self.width * _KEY_BYTES[self.plan.runtime.schedule]
        # Slices that update the same halves would each round them.
        free = roles.leading + roles.trailing + (roles.colliding if self._chain > 1 else [])
        if needed <= allowed or not free:
            self._emit_whole()
            return
        axis = free[0]
        length = max(shape[axis] * allowed // needed, 1)
        for start in range(0, shape[axis], length):
            span = range(start, min(start + length, shape[axis]))
            selection, source = self.selection.narrowed(axis, span), narrow(self.source, [axis], [span])
            left = _Roles(*([each for each in role if source.shape[each] > 1] for role in dataclasses.astuple(roles)))
            dataclasses.replace(self, selection=selection, source=source, roles=left).emit(allowed)

    def _emit_whole(self) -> None:
        plan, runtime, selection, roles = self.plan, self.plan.runtime, self.selection, self.roles
        is_cpu, turns = runtime.schedule == "cpu", self._count(roles.colliding)
        lanes, aligned = (1, False) if is_cpu else self._gpu_lanes()
        nearby = self._count(roles.trailing) * self.width // lanes
        is_full = (
            nearby >= 32 and nearby * self._count(roles.leading) >= _GPU_LINES_PER_UNIT * runtime.limits.compute_units
        )
        sorts = not is_cpu and turns > min(_GPU_LONG_TURNS if is_full else _GPU_SHORT_TURNS, self._chain)
        order = roles.leading + (roles.trailing + roles.colliding if sorts else roles.colliding + roles.trailing)

        unit, lowest, highest = self._key_range()
        keys = plan.empty(dense([selection.shape[axis] for axis in order], int32 if highest < 2**31 else int64))
        selectors = tuple(
            each._replace(indices=select_axes(each.indices, order), stride=each.stride // unit)
            for each in selection.selectors
        )
        reduced = Selection(selection.array, keys.shape, tuple(selection.strides[a] // unit for a in order), selectors)
        flag, rows = plan.empty(dense((1,), bool_)), select_axes(self.source, order)
        emit_fill(plan, flag, False)
        emit_offsets(plan, reduced, keys, flag=flag, origin=-lowest // unit)
        updates = Updates(
            op=self.reduction.op,
            dtype=compute_type(selection.array.dtype),
            spoiled=pointer(flag),
            keys=pointer(keys),
            count=size(keys.size),
            width=size(self.width),
            target=pointer(selection.array),
            origin=index(lowest),
            unit=1 if is_cpu and unit == 1 else size(unit),
            target_step=self._column_step(selection.strides),
            source=pointer(self.source),
            rows=(Axes.of if is_cpu else Axes.coarse)(rows.shape, rows.strides),
            source_step=self._column_step(self.source.strides),
            aligned=aligned,
        )
        if self.has_buckets:
            buckets.emit(plan, updates, keys.size, self.width, highest + 1, self.reduction.rounding == "sum")
        elif is_cpu:
            self._emit_cpu(updates, keys.size, unit)
        elif sorts:
            self._emit_sorted(updates, keys.view(dense((keys.size // turns, turns), keys.dtype)), highest, lanes)
        else:
            lines = Divisor.of(self._count(roles.trailing))
            arguments = dict(updates=updates, lines=lines, turns=size(turns))
            self._launch_gpu(kernels.update_in_turn_gpu, keys.size // turns, lanes, **arguments)

    def _emit_cpu(self, updates: Updates, count: int, unit: int) -> None:
        runtime, segments, target = self.plan.runtime, self._count(self.roles.leading), self.selection.array
        cores, segment = runtime.limits.compute_units, count // segments
        share = segment * axes.cpu_share(runtime, segments, _CPU_LEAST_ELEMENTS // (segment * self.width))
        owners, needs_tables = 1, self._count(self.roles.colliding) > self._chain
        # A half's entry must last to the end, so every owner would need room for all the keys.
        keeps_all, span = needs_tables and target.dtype in HALVES and not self.window, target.size // segments
        # Choosing an owner's updates takes as long as applying one, unless that is a row or misses the cache.
        is_cached = span * target.dtype.itemsize <= _CPU_CACHED_BYTES
        is_slow = self.width > 4 or not is_cached
        window = None
        if self.window:
            share = min(share, self.window // span * segment)
            window = Window(
                size(share // segment * span), size(target.size), self.window, axes.cpu_lanes(runtime, float32)
            )
        elif self.copies > 1:
            share = ceil_div(count, self.copies)
        elif is_slow and not keeps_all and share * self.width >= 4 * _CPU_LEAST_ELEMENTS:
            owners = axes.power_of_two_below(min(cores // ceil_div(count, share), _CPU_MOST_OWNERS))
        shift = max(_CPU_OWNED_BYTES // (unit * target.dtype.itemsize), 1).bit_length() - 1
        lanes = 2 if self.reduction.in_pairs else axes.cpu_lanes(runtime, target.dtype, self.source.dtype)
        groups, share, tables = ceil_div(count, share) * owners, min(share, count), None
        if needs_tables:
            limit = 0 if keeps_all else int(self._chain)
            # Unless it keeps all, a table is emptied about `limit` times in a segment at most.
            capacity = 1 + (share if keeps_all else segment // (limit * owners))
            sizing = Sizing(groups, share // owners, self.width, limit, capacity)
            tables = sizing.tables(self.plan, updates.keys.dtype, updates.dtype, self.reduction.rounding == "sum")
        shares = Shares(size(share), Divisor.of(owners), fixed(shift, int32), size(target.size * (self.copies > 1)))
        self.plan.launch(
            kernels.update_cpu,
            groups,
            1,
            200.0 * count * self.width,
            updates=updates,
            shares=shares,
            sweep=Sweep.of(segments, segment, span, target.dtype.itemsize, is_cached),
            window=window,
            tables=tables,
            lanes=lanes if self.width > 1 else 0,
            is_ragged=not self.reduction.in_pairs,
            block=min(_CPU_BLOCK, runtime.limits.local_bytes // 32),
        )

    def _launch_gpu(self, kernel: Kernel, rows: int, lanes: int, **arguments: Any) -> None:
        packs, group = self.width // lanes, axes.gpu_group(self.plan.runtime, 128)
        grid = ceil_div(rows * packs, group), group, 200.0 * self.source.size
        self.plan.launch(kernel, *grid, packs=Divisor.of(packs), lanes=lanes, **arguments)

    def _emit_sorted(self, updates: Updates, keys: Ref, highest: int, lanes: int) -> None:
        plan, (op, rounding, in_pairs), count = self.plan, self.reduction, keys.size
        in_order, order = (plan.empty(dense(keys.shape, dtype)) for dtype in (keys.dtype, int64))
        emit_sort(plan, keys, in_order, order, bits=max(highest.bit_length(), 1))
        updates = dataclasses.replace(updates, keys=pointer(in_order))
        origin: Sorted | None = Sorted(pointer(order), Divisor.of(keys.shape[1]))
        scaling: Scaling | None = None
        while True:
            pieces = ceil_div(count, PIECE)
            left = dense((pieces,), keys.dtype), dense((pieces, self.width), updates.dtype)
            later = None if op is None else (pointer(plan.empty(left[0])), pointer(plan.empty(left[1])))
            if isinstance(rounding, Encoding):
                given = None if scaling is None else scaling.left
                scaling = Scaling(rounding, in_pairs, given, pointer(plan.empty(left[1])))
            runs = Runs(origin, later, rounding == "sum", scaling)
            self._launch_gpu(kernels.update_sorted_gpu, count, lanes, updates=updates, runs=runs)
            if later is None or pieces <= 2:
                return
            count, origin, rows = pieces, None, Axes.coarse((pieces,), (self.width,))
            updates = dataclasses.replace(
                updates, keys=later[0], count=size(count), source=later[1], source_step=1, rows=rows
            )


def wants_wider_copy(plan: Builder, selection: Selection, source: Ref, reduction: Reduction) -> bool:
    """Whether sums or products of halves are faster in a float32 copy of the array than in the array itself."""
    scatter = _Scatter(plan, selection, source, reduction, _Roles.of(selection, source, reduction.in_pairs), 1)
    return selection.array.size <= _SPARSE * source.size and not (scatter.has_buckets or scatter.window)


def emit_scatter(
    plan: Builder, selection: Selection, source: Ref, reduction: Reduction, *, distinct: bool = False, copies: int = 1
) -> None:
    """Combine each selected element with its sources, in row-major order. A bad index keeps any from being written.

    `source` has the selection's shape and, without an `op`, the array's type. `distinct` promises that no element is
    selected twice. On a CPU, the array may be the first of some dense `copies` that follow each other, among which the
    updates are then shared out.
    """
    if not source.size:
        emit_check(plan, selection, selection.array)
        return
    if reduction.op is None:
        selection, source = selection._replace(array=as_bits(selection.array)), as_bits(source)
        if one_slice.takes(selection):
            one_slice.emit(plan, selection.checked(plan), source)
            return
    roles = _Roles.of(selection, source, reduction.in_pairs)
    if distinct:
        roles = _Roles(roles.leading + roles.colliding, [], roles.trailing, roles.width)
    # The array does not count, since it may be a working copy.
    allowed = scratch_allowance(source, *(each.indices for each in selection.selectors))
    _Scatter(plan, selection.checked(plan), source, reduction, roles, copies).emit(allowed)
