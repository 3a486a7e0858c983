"""Sorting rows that fit local memory, and keeping the smallest few of each part of a longer row."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ruda.core import Metadata
from ruda.core.dtypes import FLOATS, SIGNED, DType, int32
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels.dsl import (
    Pointer,
    Value,
    bitcast,
    constant,
    group_id,
    group_size,
    kernel,
    local_array,
    local_id,
    minimum,
    reduce_lanes,
    unrolled,
    where,
)
from ruda.kernels.dsl.arguments import fixed, index, pointer, size
from ruda.kernels.dsl.intrinsics import as_value, compiler_unrolled
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.axes import Divisor, Index, ceil_div
from ruda.kernels.skeletons.sort.network import HELD, Tile, sort_rows
from ruda.kernels.skeletons.sort.order import Order, Sort, key_type, restore_ties
from ruda.kernels.skeletons.streams import as_bits

_LONGEST = 2**12
_MOST_SIFTED = 32
_GPU_TILE = 2**11
_CPU_LEAST_ELEMENTS = 2**12


class _Part(NamedTuple):
    """A part of a row: where its row starts, where it starts in that row, its length, and its results' offset."""

    row: Value
    first: Value
    length: Value
    target: Value


@dataclass(frozen=True)
class _SortProblem:
    """With `origins`, the index of an element is the one that is stored for it there, not its position in its row."""

    order: Order
    x: Pointer
    origins: Pointer | None
    values: Pointer | None
    indices: Pointer | None
    stride: Value
    length: Value
    part: Value
    parts: Divisor
    units: Value
    kept: Divisor
    row_bits: Value
    kept_bits: Value
    has_positions: bool

    def tile(self, entries: int, lanes: int) -> Tile:
        dtype = SIGNED[self.order.flip.dtype.itemsize]
        types = (dtype, dtype if lanes > 1 else int32)[: 1 + self.has_positions]
        return Tile(tuple(local_array(each, entries * lanes) for each in types), lanes)

    def locate(self, unit: Index) -> _Part:
        row, number = self.parts.divmod(unit)
        first = number * self.part
        length = minimum(self.part, self.length - first).astype(int32)
        return _Part(row * self.stride, first, length, unit * self.kept.size)

    def key(self, bits: Value) -> Value:
        """Signed, since not every CPU compares vectors of unsigned integers."""
        key = self.order.key(bits)
        return bitcast(key ^ (1 << (8 * key.dtype.itemsize - 1)), SIGNED[key.dtype.itemsize])

    def bits(self, key: Value) -> Value:
        return self.order.bits(bitcast(key, self.order.flip.dtype) ^ (1 << (8 * key.dtype.itemsize - 1)))

    def largest(self) -> Value:
        dtype = SIGNED[self.order.flip.dtype.itemsize]
        return constant(np.iinfo(dtype).max, dtype)

    def put(self, tile: Tile, slot: Index, key: Value, position: Index) -> None:
        tile.write(tile.address(slot), (key, as_value(position))[: len(tile.planes)])

    def emit(self, tile: Tile, address: Index, part: _Part, rank: Index) -> None:
        target = part.target + rank
        if not self.has_positions:
            assert self.values is not None
            self.values[target] = self.bits(tile.planes[0][address])
            return
        position = part.first + tile.planes[1][address]
        if self.values is not None:
            self.values[target] = self.x[part.row + position]
        if self.indices is not None:
            self.indices[target] = position if self.origins is None else self.origins[part.row + position]


@kernel(distinct_buffers=True)
def sort_short_cpu(problem: _SortProblem, share: Value, entries: int, lanes: int) -> None:
    """Each lane has a part. Those past the last part repeat it."""
    tile, x, last = problem.tile(entries, lanes), problem.x, problem.units - 1
    for unit in range(group_id() * share, minimum((group_id() + 1) * share, problem.units), lanes):
        parts = [problem.locate(minimum(unit + lane, last)) for lane in unrolled(lanes)]
        whole, is_lossy = parts[0].length, constant(False, bool, lanes)
        for part in parts:
            whole = minimum(whole, part.length - part.length % lanes)
        for i in range(0, whole, lanes):
            rows = axes.transpose([x.load(p.row + p.first + i, lanes).astype(problem.order.flip.dtype) for p in parts])
            for j in unrolled(lanes):
                problem.put(tile, i + j, problem.key(rows[j]), i + j)
                is_lossy |= problem.order.is_lossy(rows[j])
        for i in range(whole, 1 << problem.row_bits):
            problem.put(tile, i, problem.largest(), i)
        any_lossy = reduce_lanes(is_lossy, lambda a, b: a | b)
        count = minimum(problem.units - unit, lanes)
        for lane in range(count):
            own = problem.locate(unit + lane)
            for i in range(whole, own.length):
                bits = x[own.row + own.first + i]
                tile.planes[0][i * lanes + lane] = problem.key(bits)
                any_lossy |= problem.order.is_lossy(bits)

        sort_rows(tile, problem.part.astype(int32), problem.row_bits, problem.kept_bits)

        if problem.values is not None and not problem.has_positions:
            for i in range(0, whole, lanes):
                rows = axes.transpose([problem.bits(tile.read(tile.address(i + j))[0]) for j in unrolled(lanes)])
                # Backwards, so that the last part's own lane writes after those that repeat it.
                for j in unrolled(lanes - 1, -1, -1):
                    problem.values.store(parts[j].target + i, rows[j])
        for lane in range(count):
            own = problem.locate(unit + lane)
            for i in range(0 if problem.has_positions else whole, minimum(own.length, problem.kept.size)):
                problem.emit(tile, i * lanes + lane, own, i)
            if problem.values is not None and not problem.has_positions and any_lossy:
                restore_ties(problem.order, x + own.row, problem.values + own.target, own.length, lanes, has_bits=False)


@kernel(distinct_buffers=True)
def sift_cpu(problem: _SortProblem, lanes: int) -> None:
    """Keeps a sorted list of the best so far. Most vectors of a long part have nothing that beats its last entry."""
    part, kept, tile = problem.locate(group_id()), problem.kept.size.astype(int32), problem.tile(_MOST_SIFTED, 1)
    x, (keys, positions) = problem.x + (part.row + part.first), tile.planes
    for first in range(0, part.length, lanes):
        if first >= kept and first + lanes <= part.length:
            axes.read_ahead(x, first, 1, lanes)
            if not reduce_lanes(problem.key(x.load(first, lanes)) < keys[kept - 1], lambda a, b: a | b):
                continue
        for i in range(first, minimum(first + lanes, part.length)):
            key, slot = problem.key(x[i]), minimum(i, kept - 1)
            if i < kept or key < keys[slot]:
                while slot > 0 and key < keys[slot - 1]:
                    keys[slot], positions[slot] = keys[slot - 1], positions[slot - 1]
                    slot -= 1
                keys[slot], positions[slot] = key, i
    for rank in range(minimum(kept, part.length)):
        problem.emit(tile, rank, part, rank)


@kernel(distinct_buffers=True)
def sort_short_gpu(problem: _SortProblem, entries: int) -> None:
    """A tile holds as many parts as fit, each padded to a power of two."""
    tile, held = problem.tile(entries, 1), entries >> problem.row_bits
    first = group_id() * held
    for step in compiler_unrolled(entries // group_size()):
        slot = step * group_size() + local_id()
        unit, i = first + (slot >> problem.row_bits), slot & ((1 << problem.row_bits) - 1)
        part = problem.locate(minimum(unit, problem.units - 1))
        key = problem.key(problem.x[part.row + part.first + minimum(i, part.length - 1)])
        problem.put(tile, slot, where(i < part.length, key, problem.largest()), i)
    used = ((minimum(held, problem.units - first) - 1) << problem.row_bits) + problem.part
    sort_rows(tile, used.astype(int32), problem.row_bits, problem.kept_bits)
    for result in range(local_id(), minimum(held, problem.units - first) * problem.kept.size, group_size()):
        row, rank = problem.kept.divmod(result)
        part = problem.locate(first + row)
        if rank < part.length:
            problem.emit(tile, tile.address((row << problem.row_bits) + rank), part, rank)


def longest(runtime: Runtime, dtype: DType) -> int:
    """The longest row, or part of one, that fits."""
    key_bytes = key_type(dtype).itemsize
    if runtime.schedule == "cpu":
        room = runtime.limits.local_bytes // (2 * axes.cpu_lanes(runtime, key_type(dtype)) * key_bytes)
    else:
        room = axes.gpu_local_bytes(runtime) // (key_bytes + 4)
    return min(axes.power_of_two_below(room), _LONGEST)


def sifted_part(runtime: Runtime, x: Metadata, kept: int) -> int | None:
    """The length of a part, if so few are kept of so many that a CPU should not sort at all."""
    if runtime.schedule != "cpu" or kept > _MOST_SIFTED or x.shape[1] <= longest(runtime, x.dtype):
        return None
    return min(axes.cpu_share(runtime, x.size, 2**15), 2**28)


def emit_short(plan: Builder, sort: Sort, part: int, kept: int, origins: Ref | None = None) -> None:
    """The `kept` first results of each `part` of each row, side by side.

    A last part shorter than `kept` leaves some results unwritten.
    A part is no longer than `longest` gives, unless `sifted_part` allows it.
    """
    runtime, (x, values, indices, descending) = plan.runtime, sort
    (rows, length), is_cpu = x.shape, runtime.schedule == "cpu"
    row_bits, kept_bits = (max(n - 1, HELD - 1).bit_length() for n in (part, kept))
    units = rows * ceil_div(length, part)
    has_positions = indices is not None or kept < length or (x.dtype in FLOATS and not is_cpu)
    problem = _SortProblem(
        order=Order.of(x.dtype, descending),
        x=pointer(as_bits(x)),
        origins=None if origins is None else pointer(origins),
        values=None if values is None else pointer(as_bits(values)),
        indices=None if indices is None else pointer(indices),
        stride=index(x.strides[0]),
        length=size(length),
        part=size(part),
        parts=Divisor.of(ceil_div(length, part)),
        units=size(units),
        kept=Divisor.of(kept),
        row_bits=fixed(row_bits, int32),
        kept_bits=fixed(kept_bits, int32),
        has_positions=has_positions,
    )
    entries, work, lanes = longest(runtime, x.dtype), 1000.0 * x.size, axes.cpu_lanes(runtime, key_type(x.dtype))
    if part > entries:
        plan.launch(sift_cpu, units, 1, work, problem=problem, lanes=2 * min(lanes, 8))
    elif is_cpu:
        share = axes.round_up(axes.cpu_share(runtime, units, _CPU_LEAST_ELEMENTS // part), lanes)
        groups = ceil_div(units, share)
        plan.launch(sort_short_cpu, groups, 1, work, problem=problem, share=size(share), entries=entries, lanes=lanes)
    else:
        entries = min(entries, max(_GPU_TILE, 1 << row_bits))
        groups, group = ceil_div(units, entries >> row_bits), axes.gpu_group(runtime, entries // HELD)
        plan.launch(sort_short_gpu, groups, group, work, problem=problem, entries=entries)
