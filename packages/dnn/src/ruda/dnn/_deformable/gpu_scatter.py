"""The GPU schedule of the image's gradient: samples are sorted by where they fall, and each pixel gathers its own.

The samples of one offset group of one image are a *list*. A sample's key is its cell (its top left corner, in
row-major order) above its number in the list. No two keys are equal, so a key's place is the count of smaller ones.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ruda.core import Metadata
from ruda.core.dtypes import DType, int64
from ruda.core.metadata import dense
from ruda.dnn._deformable.geometry import Geometry
from ruda.dnn._deformable.gpu import channel_lanes
from ruda.dnn._deformable.samples import COLUMNS, IMAGE, Array, Sampler
from ruda.kernels import Runtime
from ruda.kernels._runtime.array import DeviceArray
from ruda.kernels.dsl import (
    Pointer,
    Value,
    barrier,
    constant,
    device,
    global_id,
    group_id,
    group_size,
    kernel,
    local_array,
    local_id,
    minimum,
    unrolled,
    where,
)
from ruda.kernels.dsl.arguments import array, on_host, size
from ruda.kernels.dsl.intrinsics import as_value
from ruda.kernels.skeletons.axes import Divisor, Index, Shape, ceil_div, gpu_group

_KEYS, _WEIGHTS = COLUMNS + 1, COLUMNS + 2
# Sorted runs that one launch merges. More would search more in all, and fewer would take more launches.
_WAYS = 4
# One running sum of more samples than this would lose accuracy.
_MOST_TERMS = 2**10


def bytes_per_sample(dtype: DType) -> int:
    """Two keys, and the weights of four corners."""
    return 2 * int64.itemsize + 4 * dtype.itemsize


@dataclass(frozen=True)
class _Lists:
    keys: Pointer
    weights: Pointer
    length: Value
    number_bits: Value
    # Rows of cells start two before the image's, and end one after.
    cells_across: Value

    def key(self, row: Value, column: Value, number: Index = 0) -> Value:
        cell = (row.astype(int64) + 2) * self.cells_across + (column + 2)
        return (cell << self.number_bits) | number


@device
def _count_below(keys: Pointer, searches: list[tuple[Value, Value, Value]], longest: Value) -> list[Value]:
    """For each `(first, stop, key)`, where in that sorted part `key` belongs. The searches overlap their loads."""
    places, span = [first for first, _, _ in searches], longest
    while span > 0:
        step, span = (span + 1) >> 1, span >> 1
        places = [
            where((at + step <= stop) & (keys[minimum(at + step, stop) - 1] < key), at + step, at)
            for at, (_, stop, key) in zip(places, searches, strict=True)
        ]
    return places


@kernel(distinct_buffers=True)
def deform_rank_gpu(sampler: Sampler, lists: _Lists, grid: Shape, taps: Divisor, per_image: Value) -> None:
    """Write each sample's weights, and the keys in sorted runs of one work-group's."""
    image, group, block = grid.coordinates(group_id())
    first, start = block * group_size(), (image * sampler.groups + group) * lists.length
    number = first + local_id()
    flat, tap = taps.divmod(minimum(number, lists.length - 1))
    sample = sampler.sample(sampler.positions.coordinates(image * per_image + flat), tap, group)
    key, keys = lists.key(sample.y.low, sample.x.low, number), local_array(int64, group_size())
    keys[local_id()] = key
    barrier()
    if number < lists.length:
        weights = sample.weights()
        for corner in unrolled(4):
            lists.weights[4 * (start + number) + corner] = weights[corner]
        place = start + first
        for other in range(minimum(lists.length - first, group_size())):
            place += (keys[other] < key).astype(place.dtype)
        lists.keys[place] = key


@kernel(distinct_buffers=True)
def deform_merge_gpu(source: Pointer, target: Pointer, count: Value, length: Divisor, run_bits: Value) -> None:
    if global_id() < count:
        _, at = length.divmod(global_id())
        start, key = global_id() - at, source[global_id()]
        own, run = at >> run_bits, 1 << run_bits
        firsts = [minimum((own ^ way) << run_bits, length.size) for way in unrolled(1, _WAYS)]
        places = _count_below(
            source + start, [(first, minimum(first + run, length.size), key) for first in firsts], run
        )
        merged = ((own & -_WAYS) << run_bits) + (at & (run - 1))
        for place, first in zip(places, firsts, strict=True):
            merged += place - first
        target[start + merged] = key


@kernel(distinct_buffers=True)
def deform_gather_gpu(
    lists: _Lists, sums: Array, columns: Pointer, threads: Shape, images: Value, groups: Value, run: Value, lanes: int
) -> None:
    image, row, column, group, pack = map(as_value, threads.coordinates(global_id()))
    if image >= images:
        return
    start = (image * groups + group) * lists.length
    keys, weights = lists.keys + start, lists.weights + 4 * start
    # In a large image, most pixels are far from every sample of one block.
    if lists.key(row, column + 1) <= keys[0] or keys[lists.length - 1] < lists.key(row - 1, column - 1):
        return
    channel = group * run + pack * lanes
    grads = columns + (image * lists.length * groups * run + channel)
    zero = constant(0, row.dtype)
    searches = [(zero, lists.length, lists.key(row - up, column + side)) for up in (0, 1) for side in (-1, 1)]
    bounds = _count_below(keys, searches, lists.length)
    total = constant(0, columns.dtype, lanes)
    for up in unrolled(2):
        own_cell = lists.key(row - up, column)
        for first in range(bounds[2 * up], bounds[2 * up + 1], _MOST_TERMS):
            some = constant(0, columns.dtype, lanes)
            for entry in range(first, minimum(first + _MOST_TERMS, bounds[2 * up + 1])):
                key = keys[entry]
                number = (key & ((1 << lists.number_bits) - 1)).astype(row.dtype)
                weight = weights[4 * number + 2 * up + (key < own_cell).astype(row.dtype)]
                some += weight * grads.load(number * groups * run, lanes, aligned=lanes > 1)
            total += some
    at = sums.at((image, row, column)) + channel
    sums.data.store(at, sums.data.load(at, lanes, aligned=lanes > 1) + total, aligned=lanes > 1)


def plan_scatter(
    runtime: Runtime, offset: Metadata, mask: Metadata | None, sums: Metadata, columns: Metadata, *, geometry: Geometry
) -> Any:
    """Add the gradient of the columns to `sums`, an image whose channels are adjacent."""
    sampler, group = Sampler.of(geometry, offset, mask, sums), gpu_group(runtime)
    (images, _, height, width), groups, run = sums.shape, geometry.offset_groups, on_host(sampler.run)
    per_image = on_host(sampler.count) // images
    length = per_image * geometry.taps
    keys = dense((images * groups * length,), int64)
    weights = dense((keys.size, 4), columns.dtype)
    lists = _Lists(
        array(_KEYS, keys), array(_WEIGHTS, weights), size(length), size(length.bit_length()), size(width + 3)
    )

    grid = images, groups, ceil_div(length, group)
    rank = deform_rank_gpu._bind(
        runtime, images * groups * grid[2], group, 4.0 * group * keys.size,
        sampler=sampler, lists=lists, grid=Shape.of(grid), taps=Divisor.of(geometry.taps), per_image=size(per_image),
    )  # fmt: skip
    merges = [
        deform_merge_gpu._bind(
            runtime, ceil_div(keys.size, group), group, 400.0 * keys.size,
            source=array(0, keys), target=array(1, keys), count=size(keys.size), length=Divisor.of(length),
            run_bits=size(bits),
        )
        for bits in range(group.bit_length() - 1, (length - 1).bit_length(), _WAYS.bit_length() - 1)
    ]  # fmt: skip
    lanes = channel_lanes(sums, columns, run)
    gather = deform_gather_gpu._bind(
        runtime, ceil_div(sums.size // lanes, group), group, 30.0 * (columns.size + sums.size),
        lists=lists, sums=Array.of(IMAGE, sums), columns=array(COLUMNS, columns),
        threads=Shape.of((images, height, width, groups, run // lanes)), images=size(images), groups=size(groups),
        run=size(run), lanes=lanes,
    )  # fmt: skip

    def scatter(arrays: Sequence[Any], scalars: Sequence[int]) -> None:
        ordered, spare, shares = (DeviceArray._empty(runtime, layout) for layout in (keys, keys, weights))
        rank((*arrays, ordered, shares), scalars)
        for merge in merges:
            merge((ordered, spare))
            ordered, spare = spare, ordered
        gather((*arrays, ordered, shares))

    return scatter
