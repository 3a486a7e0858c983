"""Sorting long rows a digit at a time, from the lowest.

A pass counts each digit in each chunk of a row, scans the counts into the place where each chunk's share of a digit
goes, and moves the elements there in order.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ruda.core import Metadata
from ruda.core._dtypes import DType, bool_, int32, int64, uint16, uint32
from ruda.core._metadata import dense
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels._skeletons import axes
from ruda.kernels._skeletons.axes import Divisor, Index, ceil_div, round_up
from ruda.kernels._skeletons.scan import addition, plan_scan
from ruda.kernels._skeletons.sort.order import Order, as_bits, key_type
from ruda.kernels._skeletons.steps import Step, in_order, picking, with_scratch
from ruda.kernels.dsl import (
    Pointer,
    Value,
    barrier,
    constant,
    device,
    group_id,
    group_size,
    kernel,
    local_array,
    local_id,
    minimum,
    unrolled,
    where,
)
from ruda.kernels.dsl._arguments import array, fixed, index, size
from ruda.kernels.dsl._control import compiler_unrolled
from ruda.kernels.dsl._teams import group_prefix_sum, team_scan
from ruda.kernels.dsl._values import as_value

_CPU_DIGIT_BITS = 11
_CPU_BLOCK = 256
_CPU_LEAST_CHUNK = 2**15
_CPU_LONGEST_CHUNK = 2**28
_GPU_DIGIT_BITS = 6
_GPU_LOCAL_BYTES = 2**16


class _Chunk(NamedTuple):
    """Where a chunk's elements and its first count lie, where its row goes, and its place and length there."""

    x: Pointer
    counts: Pointer
    row: Value
    first: Value
    length: Value


@dataclass(frozen=True)
class _Pass:
    """`counts` has the shape `[rows, digits, chunks]`."""

    order: Order
    x: Pointer
    counts: Pointer
    stride: Value
    length: Value
    chunk: Value
    chunks: Divisor
    shift: Value
    digits: Value

    def digit(self, bits: Value) -> Value:
        return (self.order.key(bits) >> self.shift).astype(int32) & (self.digits - 1)

    def locate(self) -> _Chunk:
        row, place = self.chunks.divmod(group_id())
        first, counts = place * self.chunk, self.counts + (row * self.digits * self.chunks.size + place)
        length = minimum(self.chunk, self.length - first).astype(int32)
        return _Chunk(self.x + (row * self.stride + first), counts, row * self.length, first, length)


@dataclass(frozen=True)
class _Positions:
    """Where each element first stood. The first pass reads none, and the last writes `indices` instead of `moved`."""

    held: Pointer
    moved: Pointer
    indices: Pointer
    is_first: Value
    is_last: Value
    moves_values: Value


@device
def _find_digits(step: _Pass, x: Pointer, count: Value, digits: Pointer, lanes: int) -> None:
    whole = count - count % lanes
    for i in range(0, whole, lanes):
        digits.store(i, step.digit(x.load(i, lanes)))
    for i in range(whole, count):
        digits[i] = step.digit(x[i])


@kernel(distinct_buffers=True)
def count_digits_cpu(step: _Pass, most: int, lanes: int) -> None:
    chunk, counts, digits = step.locate(), local_array(int32, most), local_array(int32, _CPU_BLOCK)
    for digit in range(step.digits):
        counts[digit] = 0
    for first in range(0, chunk.length, _CPU_BLOCK):
        count = minimum(chunk.length - first, _CPU_BLOCK)
        _find_digits(step, chunk.x + first, count, digits, lanes)
        for i in range(count):
            counts[digits[i]] += 1
    for digit in range(step.digits):
        chunk.counts[digit * step.chunks.size] = counts[digit]


@kernel(distinct_buffers=True)
def move_by_digit_cpu(step: _Pass, values: Pointer, positions: _Positions | None, most: int, lanes: int) -> None:
    chunk, places, digits = step.locate(), local_array(step.counts.dtype, most), local_array(int32, _CPU_BLOCK)
    for each in range(step.digits):
        places[each] = chunk.counts[each * step.chunks.size]
    for first in range(0, chunk.length, _CPU_BLOCK):
        count, x, start = minimum(chunk.length - first, _CPU_BLOCK), chunk.x + first, chunk.first + first
        _find_digits(step, x, count, digits, lanes)
        for i in range(count):
            digit = digits[i]
            place = places[digit]
            places[digit] = place + 1
            if positions is None or positions.moves_values:
                (values + chunk.row)[place] = x[i]
            if positions is not None:
                position = start + i if positions.is_first else positions.held[chunk.row + start + i]
                if positions.is_last:
                    (positions.indices + chunk.row)[place] = position
                else:
                    (positions.moved + chunk.row)[place] = position


@dataclass(frozen=True)
class _Counters:
    """A 16-bit count for each digit and item, so that no two items ever write the same word.

    A word holds the count of a digit below `rows` and, above it, that of the digit `rows` higher.
    """

    words: Pointer
    rows: int

    @staticmethod
    @device
    def cleared(rows: int) -> _Counters:
        # A spare row makes each item's share of a scan odd, which keeps the items in different banks.
        words = local_array(uint32, (rows + 1) * group_size())
        for row in compiler_unrolled(rows + 1):
            words[row * group_size() + local_id()] = 0
        return _Counters(words, rows)

    def _locate(self, digit: Index, item: Index) -> tuple[Value, Value]:
        digit = as_value(digit)
        return digit % self.rows * group_size() + item, (digit // self.rows * 16).astype(uint32)

    def read(self, digit: Index, item: Index) -> Value:
        place, shift = self._locate(digit, item)
        return ((self.words[place] >> shift) & 0xFFFF).astype(int32)

    def count(self, digit: Value) -> Value:
        """Add one to this item's count, and give what it was."""
        place, shift = self._locate(digit, local_id())
        word = self.words[place]
        self.words[place] = word + (1 << shift)
        return ((word >> shift) & 0xFFFF).astype(int32)

    @device
    def scan(self) -> None:
        """Replace each count with the sum of those of lower digits, and of earlier items for the same digit."""
        barrier()
        own, total = self.words + local_id() * (self.rows + 1), constant(0, uint32)
        for i in compiler_unrolled(self.rows + 1):
            total += own[i]
        before, total = group_prefix_sum(total)
        before += total << 16
        for i in compiler_unrolled(self.rows + 1):
            own[i], before = before, before + own[i]
        barrier()


@kernel(distinct_buffers=True)
def count_digits_gpu(step: _Pass, rows: int, each: int) -> None:
    chunk, counters, item, team = step.locate(), _Counters.cleared(rows), local_id(), group_size() // rows
    places = [e * group_size() + item for e in unrolled(each)]
    loaded = [chunk.x[minimum(i, chunk.length - 1)] for i in places]
    for i, bits in zip(places, loaded, strict=True):
        if i < chunk.length:
            counters.count(step.digit(bits))
    barrier()
    total = constant(0, uint32)
    for i in compiler_unrolled(rows):
        total += counters.words[item * rows + (i + item) % rows]
    ((_, (total,)),) = team_scan([(total,)], addition(uint32).op, (constant(0, uint32),), team)
    if item % team == 0:
        chunk.counts[item // team * step.chunks.size] = total & 0xFFFF
        chunk.counts[(item // team + rows) * step.chunks.size] = total >> 16


@kernel(distinct_buffers=True)
def move_by_digit_gpu(step: _Pass, values: Pointer, positions: _Positions | None, rows: int, each: int) -> None:
    """The chunk is first put in order in local memory, so that neighbouring items write neighbouring elements."""
    chunk, counters, item, tile = step.locate(), _Counters.cleared(rows), local_id(), each * group_size()
    staged, sources = local_array(step.x.dtype, tile), local_array(uint16, tile)
    shifts, carried = local_array(step.counts.dtype, 2 * rows), local_array(step.counts.dtype, tile)
    for e in compiler_unrolled(each):
        i = e * group_size() + item
        staged[i] = chunk.x[minimum(i, chunk.length - 1)]
    if positions is not None and not positions.is_first:
        for e in compiler_unrolled(each):
            i = e * group_size() + item
            carried[i] = positions.held[chunk.row + chunk.first + minimum(i, chunk.length - 1)]
    for digit in range(item, 2 * rows, group_size()):
        shifts[digit] = chunk.counts[digit * step.chunks.size]
    barrier()

    own = [item * each + e for e in unrolled(each)]
    digits = [where(i < chunk.length, step.digit(staged[i]), 2 * rows - 1) for i in own]
    ranks = [counters.count(digit) for digit in digits]
    counters.scan()
    ranks = [rank + counters.read(digit, item) for rank, digit in zip(ranks, digits, strict=True)]
    for rank, i in zip(ranks, own, strict=True):
        sources[rank] = i
    for digit in range(item, 2 * rows, group_size()):
        shifts[digit] -= counters.read(digit, 0)
    barrier()

    for e in compiler_unrolled(each):
        rank = e * group_size() + item
        source = sources[rank].astype(int32)
        bits = staged[source]
        place, is_real = chunk.row + shifts[step.digit(bits)] + rank, rank < chunk.length
        if is_real & (True if positions is None else positions.moves_values):
            values[place] = bits
        if positions is not None:
            position = chunk.first + source if positions.is_first else carried[source]
            if is_real & positions.is_last:
                positions.indices[place] = position
            if is_real & ~positions.is_last:
                positions.moved[place] = position


class _Shape(NamedTuple):
    """What a schedule decides. `constants` are the compile-time arguments of its kernels."""

    digit_bits: int
    chunk: int
    group: int
    constants: dict[str, int]


def _cpu_shape(runtime: Runtime, x: Metadata, bits: int) -> _Shape:
    length = x.shape[1]
    chunk = round_up(min(axes.cpu_share(runtime, x.size, _CPU_LEAST_CHUNK), _CPU_LONGEST_CHUNK), 16)
    chunk = ceil_div(length, ceil_div(length, chunk))
    widest = min(_CPU_DIGIT_BITS, (runtime.limits.local_bytes // 16).bit_length() - 1)
    passes = ceil_div(bits, min(widest, max(chunk.bit_length() - 5, 8)))
    lanes = axes.cpu_lanes(runtime, key_type(x.dtype))
    return _Shape(ceil_div(bits, passes), chunk, 1, {"most": 1 << widest, "lanes": lanes})


def _gpu_shape(runtime: Runtime, x: Metadata, counter: DType, has_positions: bool) -> _Shape:
    group = axes.gpu_group(runtime, 128)
    rows = min(1 << (_GPU_DIGIT_BITS - 1), group)
    room = (min(runtime.limits.local_bytes, _GPU_LOCAL_BYTES) - 2**11) // group - 4 * (rows + 1)
    element = x.dtype.itemsize + uint16.itemsize + has_positions * counter.itemsize
    # An odd share keeps the items in different banks as each reads its own.
    each = min(axes.power_of_two_below(room // element + 1), 32) - 1
    return _Shape(rows.bit_length(), each * group, group, {"rows": rows, "each": each})


def plan_radix(
    runtime: Runtime, x: Metadata, descending: bool, values: Metadata | None, indices: Metadata | None, bits: int
) -> Step:
    """Sort each row by the lowest `bits` of its keys. The step takes `[x, values, indices]`."""
    (rows, length), is_cpu, work = x.shape, runtime.schedule == "cpu", 200.0 * x.size
    counter = int32 if length < 2**31 else int64
    shape = _cpu_shape(runtime, x, bits) if is_cpu else _gpu_shape(runtime, x, counter, indices is not None)
    count, move = (count_digits_cpu, move_by_digit_cpu) if is_cpu else (count_digits_gpu, move_by_digit_gpu)
    passes, chunks = ceil_div(bits, shape.digit_bits), ceil_div(length, shape.chunk)
    keys, held = as_bits(dense(x.shape, x.dtype)), dense(x.shape, counter)
    counts = dense((rows, chunks << shape.digit_bits), counter)
    scratch: list[Metadata] = []

    def new(layout: Metadata, is_used: bool = True) -> int:
        scratch.append(layout if is_used else dense((1,), layout.dtype))
        return 2 + len(scratch)

    # Passes alternate between two arrays, so that the last one ends in the first.
    counted, starts = new(counts), new(counts)
    key_places = new(keys, passes > 2) if values is None else 1, new(keys, passes > 1)
    held_places = () if indices is None else (new(held, passes > 2), new(held, passes > 1))
    scan = picking(plan_scan(runtime, addition(counter), counts, counts, 1, exclusive=True), counted, starts)
    steps: list[Step] = []
    for number in range(passes):
        side, is_last = (passes - 1 - number) % 2, number == passes - 1
        source, layout = (key_places[1 - side], keys) if number else (0, as_bits(x))
        counting, moving = (
            _Pass(
                Order.of(x.dtype, descending), array(source, layout), array(place, counts), index(layout.strides[0]),
                size(length), size(shape.chunk), Divisor.of(chunks),
                fixed(number * shape.digit_bits, key_type(x.dtype)), fixed(1 << shape.digit_bits, int32),
            )
            for place in (counted, starts)
        )  # fmt: skip
        positions = None
        if indices is not None:
            flags = (fixed(flag, bool_) for flag in (not number, is_last, values is not None or not is_last))
            moved = array(held_places[1 - side], held), array(held_places[side], held)
            positions = _Positions(*moved, array(2, indices), *flags)
        grid = runtime, rows * chunks, shape.group, work
        target = array(key_places[side], keys)
        steps += [
            count._bind(*grid, step=counting, **shape.constants),
            scan,
            move._bind(*grid, step=moving, values=target, positions=positions, **shape.constants),
        ]
    return with_scratch(runtime, in_order(*steps), *scratch)
