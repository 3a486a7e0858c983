"""A pass on a CPU: vectors find the digits of a block of elements, and tight scalar loops count and move them."""

import operator
from collections.abc import Callable

from ruda.core import Metadata
from ruda.core.dtypes import int32, uint64
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels.dsl import Pointer, Value, constant, device, kernel, local_array, minimum, reduce_lanes, unrolled
from ruda.kernels.dsl.intrinsics import as_value
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.axes import Index, ceil_div
from ruda.kernels.skeletons.sort.order import key_type
from ruda.kernels.skeletons.sort.radix.passes import Chunk, Pass, Positions, Tiling
from ruda.kernels.skeletons.streams import LINE_BYTES

# With more, the lines being written no longer stay in the first cache, and fewer passes do not make up for that.
_DIGIT_BITS = 8
_BLOCK = 256
_BATCH = 8
_LEAST_CHUNK = 2**15
_LONGEST_CHUNK = 2**28


def tiling(runtime: Runtime, x: Metadata) -> Tiling:
    length, most = x.shape[1], min(axes.cpu_share(runtime, x.size, _LEAST_CHUNK), _LONGEST_CHUNK)
    return Tiling(
        _DIGIT_BITS, ceil_div(length, ceil_div(length, most)), 1, {"lanes": axes.cpu_lanes(runtime, key_type(x.dtype))}
    )


@device
def _find_digits(step: Pass, x: Pointer, count: Value, digits: Pointer, lanes: int) -> Value:
    """Whether they are all the same, as the high digits of small or sorted numbers are."""
    whole, first, spread = count - count % lanes, step.digit(x[0]), constant(0, int32, lanes)
    for i in range(0, whole, lanes):
        axes.read_ahead(x, i, 1, lanes)
        found = step.digit(x.load(i, lanes))
        digits.store(i, found)
        spread |= found ^ first
    for i in range(whole, count):
        digits[i] = step.digit(x[i])
    return (reduce_lanes(spread, operator.or_) == 0) & (whole == count)


@device
def _in_batches(count: Value, apply: Callable[[list[Index]], None]) -> None:
    whole = count - count % _BATCH
    for i in range(0, whole, _BATCH):
        apply([i + j for j in unrolled(_BATCH)])
    for i in range(whole, count):
        apply([i])


@kernel(distinct_buffers=True)
def count_digits_cpu(step: Pass, lanes: int) -> None:
    chunk, counts, digits = step.locate(), local_array(int32, step.digits), local_array(int32, _BLOCK)

    def tally(batch: list[Index]) -> None:
        for digit in [digits[i] for i in batch]:
            counts[digit] += 1

    for digit in range(step.digits):
        counts[digit] = 0
    for first in range(0, chunk.length, _BLOCK):
        count = minimum(chunk.length - first, _BLOCK)
        if _find_digits(step, chunk.x + first, count, digits, lanes):
            counts[digits[0]] += count
        else:
            _in_batches(count, tally)
    for digit in range(step.digits):
        chunk.counts[digit * step.chunks.size] = counts[digit]


# Writes, for each element `i` of a chunk's block, something to that element's slot in an array.
Put = Callable[[Pointer, Callable[[Index], Index]], None]


@device
def _distribute(step: Pass, lanes: int, move: Callable[[Chunk, Put], None]) -> None:
    chunk, free, digits = step.locate(), local_array(step.counts.dtype, step.digits), local_array(int32, _BLOCK)
    slots = local_array(step.counts.dtype, _BLOCK)

    def allot(batch: list[Index]) -> None:
        for i, digit in [(i, digits[i]) for i in batch]:
            slot = free[digit]
            slots[i], free[digit] = slot, slot + 1

    def put(target: Pointer, element: Callable[[Index], Index], first: Index, count: Value) -> None:
        def store(batch: list[Index]) -> None:
            for slot, value in [(slots[i], element(first + i)) for i in batch]:
                target[slot] = value
                (target + LINE_BYTES // target.dtype.itemsize).prefetch(slot)

        _in_batches(count, store)

    for each in range(step.digits):
        free[each] = chunk.counts[each * step.chunks.size]
    for first in range(0, chunk.length, _BLOCK):
        count = minimum(chunk.length - first, _BLOCK)
        if _find_digits(step, chunk.x + first, count, digits, lanes):
            start = free[digits[0]]
            for i in range(0, count, lanes):
                slots.store(i, start + i + axes.lane_numbers(lanes))
            free[digits[0]] = start + count
        else:
            _in_batches(count, allot)
        move(chunk, lambda target, element: put(target + chunk.row, element, first, count))


@kernel(distinct_buffers=True)
def move_by_digit_cpu(step: Pass, values: Pointer, positions: Positions | None, lanes: int) -> None:
    def move(chunk: Chunk, put: Put) -> None:
        if positions is None or positions.moves_values:
            put(values, lambda i: chunk.x[i])
        if positions is not None:

            def position(i: Index) -> Index:
                return chunk.first + i if positions.is_first else positions.held[chunk.row + chunk.first + i]

            if positions.is_last:
                put(positions.indices, position)
            else:
                put(positions.moved, position)

    _distribute(step, lanes, move)


@kernel(distinct_buffers=True)
def pack_by_digit_cpu(step: Pass, packed: Pointer, lanes: int) -> None:
    """A first pass that puts each position above its key, so that later passes have one thing to move."""

    def move(chunk: Chunk, put: Put) -> None:
        put(packed, lambda i: as_value(chunk.first + i).astype(uint64) << 32 | chunk.x[i].astype(uint64))

    _distribute(step, lanes, move)


@kernel(distinct_buffers=True)
def unpack_by_digit_cpu(step: Pass, values: Pointer | None, indices: Pointer, lanes: int) -> None:
    def move(chunk: Chunk, put: Put) -> None:
        if values is not None:
            put(values, lambda i: chunk.x[i])
        put(indices, lambda i: chunk.x[i] >> 32)

    _distribute(step, lanes, move)
