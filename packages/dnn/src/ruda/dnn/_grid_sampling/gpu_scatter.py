"""The GPU schedule of the image's gradient: points are sorted by where they fall, and each pixel gathers its own.

A point's *anchor* is the first pixel that it reads along each axis. Even where the padding folds its taps, they all
lie within as many pixels of that as there are taps.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from ruda.core import Metadata
from ruda.core.dtypes import compute_type, int64, uint32, uint64
from ruda.core.metadata import dense, is_channels_last, memory_order
from ruda.dnn._grid_sampling.gpu import vector_lanes
from ruda.dnn._grid_sampling.points import TAPS, Channels, Options, Sampler, is_inside
from ruda.dnn._script import Box, Part, Script, boxes
from ruda.kernels import Runtime
from ruda.kernels.dsl import (
    Pointer,
    Value,
    constant,
    device,
    global_id,
    isnan,
    kernel,
    maximum,
    minimum,
    unrolled,
    where,
)
from ruda.kernels.dsl.arguments import array, size
from ruda.kernels.dsl.intrinsics import as_value
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.axes import Divisor, Index, Shape, ceil_div, dot
from ruda.kernels.skeletons.slicing import SPARE_BYTES
from ruda.kernels.skeletons.sort import plan_sort
from ruda.kernels.skeletons.steps import Step, in_order, picking, with_scratch

_GRID, _GRAD, _OUT, _ANCHORS, _WEIGHTS, _SORTED, _ORDER, _STARTS = range(8)
# The channels that a thread takes, in vectors or else one by one. They share the search for a pixel's points.
_VECTORS, _SCALARS = 2, 4
# One running sum of more points than this would lose accuracy.
_MOST_TERMS = 2**10
# For each point, beside its weights: two anchors, its place in the order, and the sort's own copies of those.
_SORTING_BYTES = 40


def _flat(sampler: Sampler, pixel: Sequence[Index]) -> Index:
    flat: Index = 0
    for length, coordinate in zip(sampler.lengths, pixel, strict=False):
        flat = flat * length + coordinate
    return flat


@kernel(distinct_buffers=True)
def grid_anchors_gpu(sampler: Sampler, grid: Pointer, anchors: Pointer, weights: Pointer, total: Value) -> None:
    """`weights` gets, for each axis, those of the pixels from the anchor on, or NaN for one that is not read.

    A point outside the image sorts last.
    """
    point = global_id()
    if point < total:
        around = sampler.around(grid, point)
        anchor = [functools.reduce(minimum, (tap.pixel for tap in taps)) for taps in around]
        for axis, taps in enumerate(around):
            for step in unrolled(sampler.taps):
                reads = [tap.inside & (tap.pixel == anchor[axis] + step) for tap in taps]
                weight = sum(where(is_read, tap.weight, 0) for is_read, tap in zip(reads, taps, strict=True))
                at = (point * len(around) + axis) * sampler.taps + step
                weights[at] = where(functools.reduce(operator.or_, reads), weight, math.nan)
        touches = [taps[0]._replace(inside=functools.reduce(operator.or_, (t.inside for t in taps))) for taps in around]
        anchors[point] = where(is_inside(touches), _flat(sampler, anchor), math.prod(sampler.lengths))


@kernel(distinct_buffers=True)
def grid_starts_gpu(anchors: Pointer, starts: Pointer, count: Value, cells: Divisor, total: Value) -> None:
    """For each image and pixel, and one after the last, how many of its sorted anchors come before."""
    if global_id() < total:
        image, cell = cells.divmod(global_id())
        low, left = constant(0, count.dtype), count
        while left > 0:
            half = left - (left >> 1)
            low = where(anchors[image * count + low + half - 1].astype(cell.dtype) < cell, low + half, low)
            left -= half
        starts[global_id()] = low


@dataclass(frozen=True)
class _Lists:
    """The points of one image: their `order` by anchor, where each anchor `starts` in that, and what they carry."""

    sampler: Sampler
    starts: Pointer
    order: Pointer
    weights: Pointer
    grad: Channels
    lanes: int

    @device
    def gather(self, pixel: Sequence[Value], channels: Sequence[Value], anchor: Sequence[Index] = ()) -> list[Value]:
        """What the pixel gets from the points whose anchors have these first coordinates."""
        taps, rank, lanes = self.sampler.taps, len(pixel), self.lanes
        totals = [constant(0, self.weights.dtype, lanes)] * len(channels)
        if len(anchor) < rank:
            for place in range(maximum(pixel[len(anchor)] - (taps - 1), 0), pixel[len(anchor)] + 1):
                totals = list(map(operator.add, totals, self.gather(pixel, channels, (*anchor, place))))
            return totals
        cell = _flat(self.sampler, anchor)
        start, stop = (self.starts[at].astype(pixel[0].dtype) for at in (cell, cell + 1))
        for first in range(start, stop, _MOST_TERMS):
            steps = list(map(operator.sub, pixel, anchor))
            totals = list(
                map(operator.add, totals, self._sum(first, minimum(first + _MOST_TERMS, stop), steps, channels))
            )
        return totals

    @device
    def _sum(self, first: Index, last: Value, steps: Sequence[Value], channels: Sequence[Value]) -> list[Value]:
        """What these entries of the order give to the pixel that lies `steps` from their anchor."""
        taps, rank, grad, lanes = self.sampler.taps, len(steps), self.grad, self.lanes
        totals = [constant(0, self.weights.dtype, lanes)] * len(channels)
        for entry in range(first, last):
            point = self.order[entry].astype(last.dtype)
            shares = [self.weights[(point * rank + a) * taps + steps[a]] for a in unrolled(rank)]
            weight, at = functools.reduce(operator.mul, shares), grad.data + point * grad.spatial[0]
            if not isnan(weight):
                loaded = [at.load(channel * grad.channel, lanes, aligned=lanes > 1) for channel in channels]
                totals = [total + weight * value for total, value in zip(totals, loaded, strict=True)]
        return totals


@kernel(distinct_buffers=True)
def grid_gather_gpu(
    lists: _Lists, out: Channels, threads: Shape, images: Value, count: Value, channels: Value, packs: Value,
    vectors: int, channels_last: bool, adds: bool,
) -> None:  # fmt: skip
    image, *pixel = map(as_value, threads.coordinates(global_id()))
    if image >= images:
        return
    pack, lanes, sampler, grad = pixel.pop() if channels_last else pixel.pop(0), lists.lanes, lists.sampler, lists.grad
    own = [(pack + v * packs) * lanes for v in unrolled(vectors)]
    of_image = _Lists(
        sampler, lists.starts + image * (math.prod(sampler.lengths) + 1), lists.order + image * count,
        lists.weights + image * count * (len(pixel) * sampler.taps),
        Channels(grad.data + image * grad.batch, grad.batch, grad.channel, grad.spatial), lanes,
    )  # fmt: skip
    totals = of_image.gather(pixel, [minimum(channel, channels - lanes) for channel in own])
    target = out.data + (image * out.batch + dot(pixel, out.spatial))
    for channel, total in zip(own, totals, strict=True):
        if channel < channels:
            if adds:
                total += target.load(channel * out.channel, lanes, aligned=lanes > 1)
            target.store(channel * out.channel, total, aligned=lanes > 1)


def _plan_block(runtime: Runtime, grid: Metadata, grad: Metadata, out: Metadata, options: Options, adds: bool) -> Step:
    (images, channels, *lengths), count, sampler = out.shape, grad.shape[2], Sampler.of(out, options)
    pixels, group, lanes = math.prod(lengths), axes.gpu_group(runtime), vector_lanes(out, grad)
    anchors, order = dense((images, count), uint32 if pixels < 2**32 else uint64), dense((images, count), int64)
    weights = dense((images, count, len(lengths), TAPS[options.mode]), compute_type(out.dtype))
    starts = dense((images, pixels + 1), uint32 if count < 2**32 else uint64)
    vectors, channels_last = _VECTORS if lanes > 1 else _SCALARS, is_channels_last(out)
    packs = ceil_div(channels, lanes * vectors)
    threads = (images, *lengths, packs) if channels_last else (images, packs, *lengths)
    lists = _Lists(
        sampler, array(_STARTS, starts), array(_ORDER, order), array(_WEIGHTS, weights),
        Channels.of(_GRAD, grad, lanes), lanes,
    )  # fmt: skip
    find_anchors = grid_anchors_gpu._bind(
        runtime, ceil_div(anchors.size, group), group, 200.0 * anchors.size,
        sampler=sampler, grid=array(_GRID, grid), anchors=array(_ANCHORS, anchors), weights=array(_WEIGHTS, weights),
        total=size(anchors.size),
    )  # fmt: skip
    sort = picking(plan_sort(runtime, anchors, anchors, order, bits=pixels.bit_length()), _ANCHORS, _SORTED, _ORDER)
    find_starts = grid_starts_gpu._bind(
        runtime, ceil_div(starts.size, group), group, 400.0 * starts.size,
        anchors=array(_SORTED, anchors), starts=array(_STARTS, starts), count=size(count),
        cells=Divisor.of(pixels + 1), total=size(starts.size),
    )  # fmt: skip
    gather = grid_gather_gpu._bind(
        runtime, ceil_div(math.prod(threads), group), group, 400.0 * (grad.size + out.size),
        lists=lists, out=Channels.of(_OUT, out, lanes), threads=Shape.of(threads), images=size(images),
        count=size(count), channels=size(channels), packs=size(packs), vectors=vectors, channels_last=channels_last,
        adds=adds,
    )  # fmt: skip
    steps = in_order(find_anchors, sort, find_starts, gather)
    return with_scratch(runtime, steps, anchors, weights, anchors, order, starts)


def plan_scatter(
    runtime: Runtime, grid: Metadata, grad: Metadata, out: Metadata, options: Options, spare_bytes: int
) -> Step:
    """The step takes `[grid, grad, out]`. It sorts a block of points at a time, to keep within `spare_bytes`.

    A block is some whole images, or a part of one.
    """
    (images, _, count), rank, dtype = grad.shape, out.ndim - 2, compute_type(out.dtype)
    point_bytes, pixels = _SORTING_BYTES + rank * TAPS[options.mode] * dtype.itemsize, math.prod(out.shape[2:])
    # An image needs its starts and, if it comes in parts, wide sums.
    image_bytes = pixels * (uint32.itemsize + out.shape[1] * dtype.itemsize * (dtype != out.dtype))
    room = SPARE_BYTES + spare_bytes
    most = room // (image_bytes + count * point_bytes) * count or max(room - image_bytes, SPARE_BYTES) // point_bytes
    script, points = Script(runtime, 3), Part(_GRID, dense((images, count, rank), grid.dtype))
    wide = None
    if most < count and dtype != out.dtype:
        wide = script.scratch(dense((1, *out.shape[1:]), dtype, memory_order(out)))
    for block in boxes((images, count), most):
        target = Part(_OUT, out).cut((0,), Box(block.start[:1], block.shape[:1]))
        parts = points.cut((0, 1), block), Part(_GRAD, grad).cut((0, 2), block), wide or target
        script.add(_plan_block, *parts, options=options, adds=block.start[1] > 0)
        if wide and block.start[1] + block.shape[1] == count:
            script.copy(target, wide)
    return script.step()
