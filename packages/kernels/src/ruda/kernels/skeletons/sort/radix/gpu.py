"""A pass on a GPU, without atomics: each item counts the digits of its own elements."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ruda.core import Metadata
from ruda.core.dtypes import DType, int32, uint16, uint32
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels.dsl import (
    Pointer,
    Value,
    barrier,
    constant,
    device,
    group_size,
    kernel,
    local_array,
    local_id,
    unrolled,
    where,
)
from ruda.kernels.dsl.intrinsics import as_value, compiler_unrolled
from ruda.kernels.dsl.teams import group_prefix_sum, team_scan
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.axes import Index
from ruda.kernels.skeletons.scan import addition
from ruda.kernels.skeletons.sort.radix.passes import Pass, Positions, Tiling

_DIGIT_BITS = 6
_LOCAL_BYTES = 2**16


def tiling(runtime: Runtime, x: Metadata, counter: DType, has_positions: bool) -> Tiling:
    group = axes.gpu_group(runtime, 128)
    rows = min(1 << (_DIGIT_BITS - 1), group)
    room = (min(runtime.limits.local_bytes, _LOCAL_BYTES) - 2**11) // group - 4 * (rows + 1)
    element = x.dtype.itemsize + uint16.itemsize + has_positions * counter.itemsize
    # An odd share keeps the items in different banks as each reads its own.
    each = min(axes.power_of_two_below(room // element + 1), 32) - 1
    return Tiling(rows.bit_length(), each * group, group, {"rows": rows, "each": each})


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
        slot, shift = self._locate(digit, item)
        return ((self.words[slot] >> shift) & 0xFFFF).astype(int32)

    def count(self, digit: Value) -> Value:
        """Add one to this item's count, and give what it was."""
        slot, shift = self._locate(digit, local_id())
        word = self.words[slot]
        self.words[slot] = word + (1 << shift)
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


@device
def _for_each(length: Value, each: int, body: Callable[[Index], None]) -> None:
    """Neighbouring items take neighbouring slots. A full chunk needs no test, so its accesses can overlap."""
    if length == each * group_size():
        for e in compiler_unrolled(each):
            body(e * group_size() + local_id())
    else:
        for i in range(local_id(), length, group_size()):
            body(i)


def _copy(length: Value, each: int, target: Pointer, source: Pointer) -> None:
    _for_each(length, each, lambda i: target.store(i, source[i]))


@kernel(distinct_buffers=True)
def count_digits_gpu(step: Pass, rows: int, each: int) -> None:
    chunk, counters, item, team = step.locate(), _Counters.cleared(rows), local_id(), group_size() // rows

    def tally(i: Index) -> None:
        counters.count(step.digit(chunk.x[i]))

    _for_each(chunk.length, each, tally)
    barrier()
    total = constant(0, uint32)
    for i in compiler_unrolled(rows):
        total += counters.words[item * rows + (i + item) % rows]
    ((_, (total,)),) = team_scan([(total,)], addition(uint32).op, (constant(0, uint32),), team)
    if item % team == 0:
        chunk.counts[item // team * step.chunks.size] = total & 0xFFFF
        chunk.counts[(item // team + rows) * step.chunks.size] = total >> 16


@kernel(distinct_buffers=True)
def move_by_digit_gpu(step: Pass, values: Pointer, positions: Positions | None, rows: int, each: int) -> None:
    """The chunk is first put in order in local memory, so that neighbouring items write neighbouring elements."""
    chunk, counters, item, tile = step.locate(), _Counters.cleared(rows), local_id(), each * group_size()
    staged, sources = local_array(step.x.dtype, tile), local_array(uint16, tile)
    shifts, carried = local_array(step.counts.dtype, 2 * rows), local_array(step.counts.dtype, tile)
    _copy(chunk.length, each, staged, chunk.x)
    if positions is not None and not positions.is_first:
        _copy(chunk.length, each, carried, positions.held + (chunk.row + chunk.first))
    for digit in range(item, 2 * rows, group_size()):
        shifts[digit] = chunk.counts[digit * step.chunks.size]
    barrier()

    # What lies past the end gets the highest digit, and so stays last.
    own = [item * each + e for e in unrolled(each)]
    digits = [step.digit(staged[i]) | where(i < chunk.length, 0, 2 * rows - 1) for i in own]
    ranks = [counters.count(digit) for digit in digits]
    counters.scan()
    ranks = [rank + counters.read(digit, item) for rank, digit in zip(ranks, digits, strict=True)]
    for rank, i in zip(ranks, own, strict=True):
        sources[rank] = i
    for digit in range(item, 2 * rows, group_size()):
        shifts[digit] -= counters.read(digit, 0)
    barrier()

    def emit(rank: Index, indices: Pointer | None, moves_values: Value | bool) -> None:
        source = sources[rank].astype(int32)
        bits = staged[source]
        slot = shifts[step.digit(bits)] + rank
        if positions is not None and indices is not None:
            (indices + chunk.row)[slot] = where(positions.is_first, chunk.first + source, carried[source])
        if moves_values:
            (values + chunk.row)[slot] = bits

    if positions is None:
        _for_each(chunk.length, each, lambda rank: emit(rank, None, True))
    elif positions.is_last:
        _for_each(chunk.length, each, lambda rank: emit(rank, positions.indices, positions.moves_values))
    else:
        _for_each(chunk.length, each, lambda rank: emit(rank, positions.moved, True))
