"""Sorting values alone on a CPU, by merging runs a few vectors at a time.

A rising run is followed by a falling one, so a merge takes from both ends of the pair, and needs no bounds: where one
run ends, the larger elements of the other follow. A run that must fall is sorted as the complements of its keys, which
are turned back as it is written. So run `i` of any level is sorted as complements if `i` has an odd number of ones.

Chunks of a row are sorted in local memory, from the runs that a network leaves in its lanes. Each further level is a
launch, which cuts every merge into pieces as long as a chunk.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ruda.core import Metadata
from ruda.core.dtypes import FLOATS, SIGNED, DType, bool_, int32
from ruda.core.metadata import dense
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels.dsl import (
    Pointer,
    Value,
    constant,
    device,
    group_id,
    kernel,
    local_array,
    maximum,
    minimum,
    shuffle,
    unrolled,
    where,
)
from ruda.kernels.dsl.arguments import fixed, index, pointer, size
from ruda.kernels.dsl.intrinsics import first_true, wrapping
from ruda.kernels.plan import Builder
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.axes import Divisor, Index, ceil_div, round_up
from ruda.kernels.skeletons.sort.network import HELD, Tile, sort_rows
from ruda.kernels.skeletons.sort.order import Order, Sort, restore_ties

# The vectors that one step of a merge gives.
_STEP = 4
# Two chunks of this size stay in a core's second cache.
_CHUNK_BYTES = 2**18
_LEAST_CHUNK = 2**13
_LONGEST_LEAF = _SHORTEST_ROW = 2**7


@dataclass(frozen=True)
class _Keys:
    """Signed integers in the order of the elements. Unlike `Order`'s, they keep every bit, so they split some ties.

    `magnitude` has the bits that a negative float reverses, and `shift` wraps the negative NaNs around to the top.
    """

    magnitude: Value
    shift: Value
    flip: Value

    @staticmethod
    def of(dtype: DType, descending: bool) -> _Keys:
        signed = np.iinfo(SIGNED[dtype.itemsize])
        magnitude, shift = 0, signed.min * (dtype.kind == "u")
        if dtype in FLOATS:
            magnitude, shift = signed.max, 2 ** np.finfo(dtype).nmant - 1
        return _Keys(*(fixed(number, signed.dtype) for number in (magnitude, shift, -descending)))

    def _mirrored(self, bits: Value) -> Value:
        return bits ^ ((bits >> (8 * bits.dtype.itemsize - 1)) & self.magnitude)

    def key(self, bits: Value) -> Value:
        return wrapping(operator.sub)(self._mirrored(bits), self.shift) ^ self.flip

    def bits(self, key: Value) -> Value:
        return self._mirrored(wrapping(operator.add)(key ^ self.flip, self.shift))


@dataclass(frozen=True)
class _Chunks:
    """Each row of `length` has `per_row` chunks of `chunk` elements, of which the last may be shorter."""

    length: Value
    chunk: Value
    per_row: Divisor


def _if_odd(number: Value, dtype: DType) -> Value:
    """All ones for an odd number, which complement what they are xored with."""
    return -(number & 1).astype(dtype)


def _if_complemented(run: Value, dtype: DType) -> Value:
    for bits in (16, 8, 4, 2, 1):
        run ^= run >> bits
    return _if_odd(run, dtype)


def _sorted_pair(a: Value, b: Value) -> list[Value]:
    """Sort the lanes of two bitonic vectors. Each stage gathers the elements to compare into opposite lanes."""
    lanes = a.lanes
    held = list(range(2 * lanes))
    for distance in (lanes >> bit for bit in range(1, lanes.bit_length())):
        low = [lane ^ (distance | lanes) if lane & distance else lane for lane in range(lanes)]
        high = [lane | distance for lane in low]
        p, q, held = shuffle(a, b, low), shuffle(a, b, high), [held[lane] for lane in low + high]
        a, b = minimum(p, q), maximum(p, q)
    return [shuffle(a, b, [held.index(first + lane) for lane in range(lanes)]) for first in (0, lanes)]


def _sorted_bitonic(vectors: list[Value]) -> list[Value]:
    half = len(vectors) // 2
    low, high = (list(map(pick, vectors[:half], vectors[half:])) for pick in (minimum, maximum))
    return _sorted_pair(*low, *high) if half == 1 else _sorted_bitonic(low) + _sorted_bitonic(high)


@device
def _merge_steps(left: Pointer, gap: Value, steps: Value, lanes: int, put: Callable[[Index, Value], None]) -> Pointer:
    """Give `put` the smallest keys of those that rise and fall from `left`, in order, and return the first one left.

    The last step's worth of the keys starts `gap` after the first. Among ties a key of the left may be no larger than
    its partner after one that was, so only those before the first larger one count as taken.
    """
    step = _STEP * lanes
    for done in range(0, steps * step, step):
        right = left + (gap - done)
        pairs = [(left.load(i * lanes, lanes), right.load(i * lanes, lanes)) for i in unrolled(_STEP)]
        left += first_true([a > b for a, b in pairs])
        for i, keys in enumerate(_sorted_bitonic([minimum(a, b) for a, b in pairs])):
            put(done + i * lanes, keys)
    return left


@dataclass(frozen=True)
class _Leaves:
    """The first runs have `length` keys, which the network pads to `2**bits`."""

    length: Value
    bits: Value
    lanes: int

    @device
    def sort(self, x: Pointer, count: Value, keys: _Keys, tile: Tile, runs: Pointer) -> Value:
        """Make runs of `count` elements, padded with the largest key, and return how many keys that makes."""
        lanes, dtype, (held,) = self.lanes, runs.dtype, tile.planes
        largest, block, number = constant(np.iinfo(dtype).max, dtype, lanes), self.length * lanes, constant(0, int32)
        for first in range(0, count, block):
            signs = _if_complemented(number + axes.lane_numbers(lanes), dtype)
            given = minimum(count - first, block)
            whole = given - given % lanes
            for i in range(0, whole, lanes):
                (x + first).prefetch(i + block)
                held.store(i, keys.key(x.load(first + i, lanes)) ^ signs)
            for i in range(whole, block, lanes):
                held.store(i, largest ^ signs)
            for i in range(whole, given):
                held[i] ^= largest[0] ^ keys.key(x[first + i])
            for i in range(block, lanes << self.bits, lanes):
                held.store(i, largest)
            sort_rows(tile, self.length, self.bits, self.bits)
            for i in range(0, self.length, lanes):
                columns = axes.transpose([held.load((i + j) * lanes, lanes) for j in unrolled(lanes)])
                for j in unrolled(lanes):
                    runs.store(first + j * self.length + i, ~columns[j] if j % 2 else columns[j])
            number += lanes
        return number * self.length


@kernel(distinct_buffers=True)
def sort_chunks_cpu(
    x: Pointer,
    stride: Value,
    out: Pointer,
    chunks: _Chunks,
    units: Value,
    share: Value,
    keys: _Keys,
    ties: Order,
    leaves: _Leaves,
    capacity: int,
) -> None:
    """A whole row is written as elements, and a chunk of one as a run of keys."""
    lanes, dtype, is_row = leaves.lanes, out.dtype, chunks.per_row.size == 1
    # The halves do not start in the same set of a cache.
    apart = capacity + 2 * _STEP * lanes
    memory = local_array(dtype, apart + capacity)
    for unit in range(group_id() * share, minimum((group_id() + 1) * share, units)):
        row, number = chunks.per_row.divmod(unit)
        count = minimum(chunks.length - number * chunks.chunk, chunks.chunk).astype(int32)
        given, results = x + (row * stride + number * chunks.chunk), out + (row * chunks.length + number * chunks.chunk)
        source, target, run = memory, memory + apart, leaves.length
        own = _Keys(keys.magnitude, keys.shift, keys.flip ^ _if_complemented(number, dtype))
        padded = leaves.sort(given, count, own, Tile((target,), lanes), source)
        while run < padded:
            run, sign = 2 * run, constant(0, dtype)
            for first in range(0, padded, run):
                merged, into = minimum(run, padded - first), target + first

                def put(at: Index, found: Value) -> None:
                    into.store(at, found ^ sign)

                _merge_steps(source + first, merged - _STEP * lanes, merged // (_STEP * lanes), lanes, put)
                sign = ~sign
            source, target = target, source
        written = _as_written(keys, is_row, number)
        for i in range(0, count - count % lanes, lanes):
            results.store(i, written.bits(source.load(i, lanes)))
        for i in range(count - count % lanes, count):
            results[i] = written.bits(source[i])
        if is_row and ties.negative != 0:
            restore_ties(ties, given, results, count, lanes, has_bits=True)


def _as_written(keys: _Keys, is_last: Value, run: Value) -> _Keys:
    """Its `bits` gives elements at the last level. Before that it gives keys, complemented for an odd run."""
    flip = where(is_last, keys.flip, _if_odd(run, keys.flip.dtype))
    return _Keys(where(is_last, keys.magnitude, 0), where(is_last, keys.shift, 0), flip)


@kernel(distinct_buffers=True)
def merge_chunks_cpu(
    runs: Pointer, out: Pointer, chunks: _Chunks, level: Value, is_last: Value, keys: _Keys, lanes: int
) -> None:
    """Each group gives one chunk of the merge of two runs of `2**level` chunks."""
    row, number = chunks.per_row.divmod(group_id())
    pair, step = number >> (level + 1), _STEP * lanes
    first, start = (pair << (level + 1)) * chunks.chunk, number * chunks.chunk
    rising = minimum(chunks.chunk << level, chunks.length - first)
    falling = minimum(chunks.chunk << level, chunks.length - first - rising)
    both, target = runs + (row * chunks.length + first), out + (row * chunks.length + start)
    before, count = start - first, minimum(chunks.chunk, chunks.length - start)
    left, low, high = rising + falling - before, maximum(before - falling, 0), minimum(before, rising)
    # The merge path: how many of the keys before this chunk come from the rising run.
    while low < high:
        middle = (low + high) >> 1
        is_taken = both[middle] <= both[middle + left]
        low, high = where(is_taken, middle + 1, low), where(is_taken, high, middle)
    written = _as_written(keys, is_last, pair)

    def put(at: Index, found: Value) -> None:
        target.store(at, written.bits(found))

    rest = _merge_steps(both + low, left - step, count // step, lanes, put)
    for i in range(count - count % step, count):
        a, b = rest[0], rest[left - 1 - i]
        put(i, minimum(a, b))
        rest += (a <= b).astype(int32)


@kernel(distinct_buffers=True)
def restore_ties_cpu(x: Pointer, stride: Value, values: Pointer, length: Value, ties: Order, lanes: int) -> None:
    restore_ties(ties, x + group_id() * stride, values + group_id() * length, length, lanes, has_bits=True)


def _capacity(runtime: Runtime, dtype: DType) -> int:
    """The longest chunk."""
    return min(axes.power_of_two_below(runtime.limits.local_bytes // 3), _CHUNK_BYTES) // dtype.itemsize


def _leaf(chunk: int, capacity: int, lanes: int) -> int:
    """The length of the first runs that takes least time, counted in levels of merging."""

    def cost(leaf: int) -> float:
        padded, bits = round_up(chunk, leaf * lanes), (leaf - 1).bit_length()
        network = bits * (bits + 1) / 14 * (1 + 2**bits / leaf) / 2
        return padded * (network + (padded // leaf - 1).bit_length()) if padded <= capacity else math.inf

    unit = max(_STEP * lanes // 2, HELD)
    return min(range(unit, min(_LONGEST_LEAF, capacity // lanes) + 1, unit), key=cost)


def takes(runtime: Runtime, x: Metadata) -> bool:
    """Whether this is the fastest way to sort the values of the rows of `x`.

    Shorter rows would be mostly padding, and narrower types take a radix sort only one or two passes.
    """
    if runtime.schedule != "cpu" or x.dtype.itemsize < 4:
        return False
    lanes = axes.cpu_lanes(runtime, x.dtype)
    return lanes > 1 and x.shape[1] > max(3 * lanes**2, _SHORTEST_ROW)


def emit_merge(plan: Builder, sort: Sort) -> None:
    runtime, (x, values, _, descending) = plan.runtime, sort
    assert values is not None
    (rows, length), lanes, capacity = x.shape, axes.cpu_lanes(runtime, x.dtype), _capacity(runtime, x.dtype)
    longest = min(max(x.size // (2 * runtime.limits.compute_units), _LEAST_CHUNK), capacity)
    levels = (ceil_div(length, longest) - 1).bit_length()
    chunk = round_up(ceil_div(length, 1 << levels), _STEP * lanes)
    per_row = ceil_div(length, chunk)
    chunks, units = _Chunks(size(length), size(chunk), Divisor.of(per_row)), rows * per_row
    keys, ties, leaf = _Keys.of(x.dtype, descending), Order.of(x.dtype, descending), _leaf(chunk, capacity, lanes)
    given, results = (each._replace(dtype=keys.flip.dtype) for each in (x, values))
    # Levels alternate between two arrays, so that the last one ends in the first.
    arrays = [results, plan.empty(dense(x.shape, results.dtype))] if levels else [results]
    share, work = axes.cpu_share(runtime, units, _LEAST_CHUNK // chunk), 200.0 * x.size
    source = {"x": pointer(given), "stride": index(x.strides[0]), "ties": ties}
    plan.launch(
        sort_chunks_cpu,
        ceil_div(units, share),
        1,
        work,
        **source,
        out=pointer(arrays[levels % 2]),
        chunks=chunks,
        units=size(units),
        share=size(share),
        keys=keys,
        leaves=_Leaves(fixed(leaf, int32), fixed((leaf - 1).bit_length(), int32), lanes),
        capacity=capacity,
    )
    for level in range(levels):
        runs, out = (pointer(arrays[(levels - done) % 2]) for done in (level, level + 1))
        stage = {"level": fixed(level, int32), "is_last": fixed(level == levels - 1, bool_)}
        plan.launch(
            merge_chunks_cpu, units, 1, work, runs=runs, out=out, chunks=chunks, **stage, keys=keys, lanes=lanes
        )
    if levels and x.dtype in FLOATS:
        plan.launch(
            restore_ties_cpu, rows, 1, work, **source, values=pointer(results), length=size(length), lanes=lanes
        )
