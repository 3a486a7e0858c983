"""A pass on a GPU. A work-group takes a chunk a tile at a time, and `counts` has the shape `[rows, chunks, digits]`.

Each tile is first sorted by its digit in local memory, so that neighbouring items write neighbouring elements.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ruda.core import Metadata
from ruda.core.dtypes import int32, uint32, uint64
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels.dsl import (
    Pointer,
    Value,
    atomic_add,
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
from ruda.kernels.dsl.arguments import pointer, size
from ruda.kernels.dsl.intrinsics import compiler_unrolled
from ruda.kernels.dsl.teams import group_prefix_sum
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.axes import Index, ceil_div
from ruda.kernels.skeletons.sort.radix.passes import Pass, Positions, Tiling

_DIGIT_BITS = 8
_DIGITS = 1 << _DIGIT_BITS
# An item's share of a tile. An odd one keeps the items in different banks as each reads its own.
_EACH = 11
# A tile is sorted as words that have an element's digit above its index, by so many bits in each round.
_INDEX_BITS, _ROUND_BITS = 16, 4
_COUNTER_ROWS = 1 << (_ROUND_BITS - 1)
# Items count in several histograms, since those that increment one word take turns.
_HISTOGRAMS = 8
_LOADS = 8
_GROUPS_PER_UNIT = 16
# Each work-group adds up the counts of so few chunks itself, which saves a launch.
_FEW_CHUNKS = 64


def tiling(runtime: Runtime, x: Metadata) -> Tiling:
    group = axes.gpu_group(runtime, min(_DIGITS, axes.power_of_two_below(runtime.limits.local_bytes // 128)))
    (rows, length), tile = x.shape, _EACH * group
    chunks = ceil_div(_GROUPS_PER_UNIT * runtime.limits.compute_units, rows)
    return Tiling(_DIGIT_BITS, min(ceil_div(length, chunks * tile), 2**30 // tile) * tile, group, {})


@kernel(distinct_buffers=True)
def count_digits_gpu(step: Pass) -> None:
    chunk, item, histograms = step.locate(), local_id(), local_array(uint32, _DIGITS * _HISTOGRAMS)
    for i in range(item, _DIGITS * _HISTOGRAMS, group_size()):
        histograms[i] = 0
    barrier()
    for first in range(item, chunk.length, _LOADS * group_size()):
        indices = [first + i * group_size() for i in unrolled(_LOADS)]
        for i, bits in [(i, chunk.x[minimum(i, chunk.length - 1)]) for i in indices]:
            if i < chunk.length:
                atomic_add(histograms, step.digit(bits) * _HISTOGRAMS + item % _HISTOGRAMS, 1)
    barrier()
    for digit in range(item, _DIGITS, group_size()):
        counts = histograms.load(digit * _HISTOGRAMS, _HISTOGRAMS, aligned=True)
        step.counts[group_id() * _DIGITS + digit] = sum([counts[i] for i in unrolled(_HISTOGRAMS)])


@kernel(distinct_buffers=True)
def sum_counts_gpu(counts: Pointer, chunks: Value, each: Value) -> None:
    """A work-group replaces the counts of one digit in one row with their running sums."""
    row, digit = divmod(group_id(), _DIGITS)
    own, first = counts + (row * chunks * _DIGITS + digit), local_id() * each
    total, stop = constant(0, counts.dtype), minimum(first + each, chunks)
    for i in range(first, stop):
        total += own[i * _DIGITS]
    total, _ = group_prefix_sum(total)
    for i in range(first, stop):
        total += own[i * _DIGITS]
        own[i * _DIGITS] = total


def emit_sums(plan: Builder, counts: Ref, group: int) -> None:
    """Leave `counts` as `move_by_digit_gpu` wants them."""
    rows, chunks = counts.shape[0], counts.shape[1] // _DIGITS
    if chunks > _FEW_CHUNKS:
        sizes = {"chunks": size(chunks), "each": size(ceil_div(chunks, group))}
        plan.launch(sum_counts_gpu, rows * _DIGITS, group, 10.0 * counts.size, counts=pointer(counts), **sizes)


@device
def _first_slots(step: Pass, own_digits: Value, each: int) -> Pointer:
    """For each digit, where in the row this chunk's first element with it goes. An item writes `each` of them."""
    (row, number), chunks = step.chunks.divmod(group_id()), step.chunks.size
    slots, lower = local_array(step.counts.dtype, _DIGITS), constant(0, step.counts.dtype)
    for digit in range(own_digits, own_digits + each):
        counts = step.counts + (row * chunks * _DIGITS + digit)
        before = total = constant(0, counts.dtype)
        if chunks > _FEW_CHUNKS:
            before, total = counts[(number - 1) * _DIGITS] if number > 0 else before, counts[(chunks - 1) * _DIGITS]
        else:
            for other in range(chunks):
                before = where(other == number, total, before)
                total += counts[other * _DIGITS]
        slots[digit] = lower + before
        lower += total
    lower, _ = group_prefix_sum(lower)
    for digit in range(own_digits, own_digits + each):
        slots[digit] += lower
    return slots


@dataclass(frozen=True)
class _Tile:
    """A word of local memory for each element, which serves in turn for sorting, for counting and for reordering.

    The methods begin with a barrier, so that each may overwrite what the one before has read.
    """

    words: Pointer

    @staticmethod
    def indices() -> list[Value]:
        """This item's elements. Neighbouring items have neighbouring ones."""
        return [e * group_size() + local_id() for e in range(_EACH)]

    def write(self, indices: Sequence[Value], values: Sequence[Value]) -> None:
        barrier()
        for i, value in zip(indices, values, strict=True):
            self.words[i] = value
        barrier()

    @device
    def _ranks(self, digits: list[Value]) -> list[Value]:
        """Where a stable sort puts these digits of `_ROUND_BITS`, which follow those of the item before.

        Each item has its own 16-bit count for each digit. The lower half of the digits share words with the upper.
        """
        words, item = self.words, local_id()
        counters = [(d % _COUNTER_ROWS * group_size() + item, (d // _COUNTER_ROWS * 16).astype(uint32)) for d in digits]
        barrier()
        # A spare row makes each item's share of the scan odd, which keeps the items in different banks.
        for row in compiler_unrolled(_COUNTER_ROWS + 1):
            words[row * group_size() + item] = 0
        earlier = []
        for slot, shift in counters:
            earlier.append(words[slot])
            words[slot] = earlier[-1] + (1 << shift)
        barrier()
        share, total = words + item * (_COUNTER_ROWS + 1), constant(0, uint32)
        for i in compiler_unrolled(_COUNTER_ROWS + 1):
            total += share[i]
        before, total = group_prefix_sum(total)
        before += total << 16
        for i in compiler_unrolled(_COUNTER_ROWS + 1):
            share[i], before = before, before + share[i]
        barrier()
        return [(words[slot] + own) >> shift & 0xFFFF for own, (slot, shift) in zip(earlier, counters, strict=True)]

    @device
    def sort(self, digits: list[Value]) -> None:
        """Leave the words in rising order."""
        indices = self.indices()
        self.write(indices, [digit << _INDEX_BITS | i for digit, i in zip(digits, indices, strict=True)])
        for shift in range(_INDEX_BITS, _INDEX_BITS + _DIGIT_BITS, _ROUND_BITS):
            own = [self.words[local_id() * _EACH + e].astype(int32) for e in unrolled(_EACH)]
            self.write(self._ranks([(word >> shift & (2 * _COUNTER_ROWS - 1)).astype(uint32) for word in own]), own)

    @device
    def count_below(self, digit: Index) -> Value:
        """After `sort`: how many elements have a lower digit."""
        count, length = constant(0, int32), _EACH * group_size()
        for level in range(length.bit_length() - 1, -1, -1):
            more = minimum(count + (1 << level), length)
            count = where(self.words[more - 1].astype(int32) >> _INDEX_BITS < digit, more, count)
        return count

    def reordered(self, values: Sequence[Value], sources: Sequence[Value]) -> list[Value]:
        """The elements at `sources`, of a tile whose items hold `values`."""
        if values[0].dtype.itemsize == 8:
            low, high = (self.reordered([(x >> n).astype(uint32) for x in values], sources) for n in (0, 32))
            return [a.astype(uint64) | b.astype(uint64) << 32 for a, b in zip(low, high, strict=True)]
        self.write(self.indices(), values)
        return [self.words[source] for source in sources]


@device
def _scatter(target: Pointer, slots: list[Value], values: list[Value], length: Value) -> None:
    for rank, slot, value in list(zip(_Tile.indices(), slots, values, strict=True)):
        if rank < length:
            target[slot] = value


@kernel(distinct_buffers=True)
def move_by_digit_gpu(step: Pass, values: Pointer, positions: Positions | None) -> None:
    chunk, tile, each = step.locate(), _Tile(local_array(uint32, _EACH * group_size())), _DIGITS // group_size()
    own_digits, shifts = local_id() * each, local_array(step.counts.dtype, _DIGITS)
    next_slots = _first_slots(step, own_digits, each)
    for start in range(0, chunk.length, _EACH * group_size()):
        length, first = chunk.length - start, chunk.first + start
        clamped = [minimum(i, length - 1) for i in tile.indices()]
        keys = [(chunk.x + start)[i] for i in clamped]
        # What lies past the end gets the highest digit, and so stays last.
        padding = [where(i < length, 0, _DIGITS - 1) for i in tile.indices()]
        tile.sort([step.digit(key) | ones for key, ones in zip(keys, padding, strict=True)])
        for digit in range(own_digits, own_digits + each):
            shifts[digit] = next_slots[digit] - tile.count_below(digit)
            next_slots[digit] = shifts[digit] + tile.count_below(digit + 1)
        barrier()
        words = [tile.words[rank] for rank in tile.indices()]
        slots = [shifts[word >> _INDEX_BITS] + rank for word, rank in zip(words, tile.indices(), strict=True)]
        sources = [word & ((1 << _INDEX_BITS) - 1) for word in words]
        keys = tile.reordered(keys, sources)
        _scatter(values + chunk.row, slots, keys, length if positions is None or positions.moves_values else 0)
        if positions is not None:
            held = [(first + i).astype(step.counts.dtype) for i in clamped]
            if not positions.is_first:
                held = [(positions.held + (chunk.row + first))[i] for i in clamped]
            held = tile.reordered(held, sources)
            if positions.is_last:
                _scatter(positions.indices + chunk.row, slots, held, length)
            else:
                _scatter(positions.moved + chunk.row, slots, held, length)
