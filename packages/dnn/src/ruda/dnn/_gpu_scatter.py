"""The adjoint of sampling an image, on a GPU: points are sorted by where they fall, and each pixel gathers its own.

That needs no atomics, so the sums have the same bits in every run. A point reads a few neighbouring pixels along each
axis, and its *anchor* is the first of them. The points of one image are a *list*, which is sorted by anchor.
"""

from __future__ import annotations

import abc
import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ruda.core import Metadata
from ruda.core.dtypes import DType, compute_type, int64, uint32, uint64
from ruda.core.metadata import dense, is_channels_last, select_axes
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
from ruda.kernels.dsl.arguments import index, pointer, size
from ruda.kernels.dsl.intrinsics import as_value
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons import axes, emit_sort
from ruda.kernels.skeletons.axes import Axes, Divisor, Index, Shape, ceil_div, dot

# The scratch memory for each pixel of a list: where its points start.
PIXEL_BYTES = uint32.itemsize
# For each point, beside its weights: two anchors, its position in the order, and the sort's own copies of those.
_SORTING_BYTES = 40
# The channels that a thread takes, in vectors or else one by one. They share the search for a pixel's points.
_VECTORS, _SCALARS = 2, 4
# One running sum of more points than this would lose accuracy.
_MOST_TERMS = 2**10


class Footprint(NamedTuple):
    """For each axis, a point's anchor and the weights of the pixels from there on; and whether it reads any pixel."""

    anchor: Sequence[Value]
    weights: Sequence[Sequence[Value]]
    touches: Value


@dataclass(frozen=True)
class Points(abc.ABC):
    """Points that each read `taps` pixels along each axis. A pixel's weight is the product of those of its axes.

    If they `are_clamped`, anchors lie in the image, and a weight of NaN marks a pixel that is not read. Otherwise a
    footprint may hang over any edge, and every weight counts.
    """

    taps: int
    are_clamped: bool

    @abc.abstractmethod
    def footprint(self, point: Value) -> Footprint:
        """That of a point, by its number in all the lists together."""


@dataclass(frozen=True)
class _Cells:
    """The `count` positions that an anchor can have, in row-major order. They start `margin` before the image."""

    lengths: tuple[Value, ...]
    count: Value
    margin: int

    def number(self, anchor: Sequence[Index]) -> Index:
        flat: Index = 0
        for length, coordinate in zip(self.lengths, anchor, strict=True):
            flat = flat * length + (coordinate + self.margin)
        return flat


@kernel(distinct_buffers=True)
def scatter_anchors_gpu(points: Points, cells: _Cells, anchors: Pointer, weights: Pointer, total: Value) -> None:
    """Write each point's cell and weights. One that reads no pixel sorts last."""
    point = global_id()
    if point < total:
        anchor, along, touches = points.footprint(point)
        for axis, shares in enumerate(along):
            for tap, share in enumerate(shares):
                weights[(point * len(along) + axis) * points.taps + tap] = share
        anchors[point] = where(touches, cells.number(anchor), cells.count)


@kernel(distinct_buffers=True)
def scatter_starts_gpu(anchors: Pointer, starts: Pointer, count: Value, cells: Divisor, total: Value) -> None:
    """For each list and cell, and one after the last, how many of its `count` sorted anchors come before."""
    if global_id() < total:
        number, cell = cells.divmod(global_id())
        low, left = constant(0, count.dtype), count
        while left > 0:
            half = left - (left >> 1)
            low = where(anchors[number * count + low + half - 1].astype(cell.dtype) < cell, low + half, low)
            left -= half
        starts[global_id()] = low


@dataclass(frozen=True)
class _Array:
    """An array with some axes for the lists, one for the channels, and then the `spatial` ones."""

    data: Pointer
    lists: Axes
    channel: Index
    spatial: tuple[Value, ...]

    @staticmethod
    def of(x: Ref, channel_axis: int, lanes: int) -> _Array:
        lists = Axes(Shape.of(x.shape[:channel_axis]), tuple(map(index, x.strides[:channel_axis])))
        channel, *spatial = map(index, x.strides[channel_axis:])
        return _Array(pointer(x), lists, 1 if lanes > 1 else channel, tuple(spatial))


@dataclass(frozen=True)
class _Lists:
    """Lists of `count` points: their `order` by anchor, where each cell `starts` in that, and what they carry."""

    cells: _Cells
    count: Value
    starts: Pointer
    order: Pointer
    weights: Pointer
    grad: _Array
    taps: int
    are_clamped: bool
    lanes: int

    def select(self, number: Value) -> _Lists:
        """With the pointers at one list, as the other methods need them."""
        return replace(
            self,
            starts=self.starts + number * (self.cells.count + 1),
            order=self.order + number * self.count,
            weights=self.weights + number * self.count * (len(self.cells.lengths) * self.taps),
            grad=replace(self.grad, data=self.grad.data + self.grad.lists.offset(number)),
        )

    def _first_anchor(self, coordinate: Value) -> Value:
        return maximum(coordinate - (self.taps - 1), -self.cells.margin)

    def is_far(self, pixel: Sequence[Value]) -> Value:
        """Whether no point lies between the first and the last cell from which the pixel can be read."""
        first, last = self.cells.number([self._first_anchor(at) for at in pixel]), self.cells.number(pixel)
        return self.starts[first] == self.starts[last + 1]

    @device
    def gather(self, pixel: Sequence[Value], channels: Sequence[Value], anchor: Sequence[Index] = ()) -> list[Value]:
        """What the pixel gets from the points whose anchors have these first coordinates."""
        totals = [constant(0, self.weights.dtype, self.lanes)] * len(channels)
        if len(anchor) < len(pixel):
            for coordinate in range(self._first_anchor(pixel[len(anchor)]), pixel[len(anchor)] + 1):
                totals = list(map(operator.add, totals, self.gather(pixel, channels, (*anchor, coordinate))))
            return totals
        cell, steps = self.cells.number(anchor), list(map(operator.sub, pixel, anchor))
        start, stop = (self.starts[at].astype(pixel[0].dtype) for at in (cell, cell + 1))
        for first in range(start, stop, _MOST_TERMS):
            some = self._sum(first, minimum(first + _MOST_TERMS, stop), steps, channels)
            totals = list(map(operator.add, totals, some))
        return totals

    @device
    def _sum(self, first: Index, last: Value, steps: Sequence[Value], channels: Sequence[Value]) -> list[Value]:
        """What these entries of the order give to the pixel that lies `steps` from their anchor."""
        rank, grad, lanes = len(steps), self.grad, self.lanes
        totals = [constant(0, self.weights.dtype, lanes)] * len(channels)
        for entry in range(first, last):
            point = self.order[entry].astype(last.dtype)
            shares = [self.weights[(point * rank + a) * self.taps + steps[a]] for a in unrolled(rank)]
            weight, at = functools.reduce(operator.mul, shares), grad.data + point * grad.spatial[0]
            if not (self.are_clamped and isnan(weight)):
                loaded = [at.load(channel * grad.channel, lanes, aligned=lanes > 1) for channel in channels]
                totals = [total + weight * value for total, value in zip(totals, loaded, strict=True)]
        return totals


class _Threads(NamedTuple):
    """There is one for each of the `lists`, each pixel, and each of the `packs` of `vectors` of the `channels`."""

    shape: Shape
    lists: Value
    channels: Value
    packs: Value
    vectors: int
    channels_last: bool


@kernel(distinct_buffers=True)
def scatter_gather_gpu(lists: _Lists, out: _Array, threads: _Threads, adds: bool) -> None:
    number, *pixel = map(as_value, threads.shape.coordinates(global_id()))
    if number >= threads.lists:
        return
    pack, lanes, points = pixel.pop() if threads.channels_last else pixel.pop(0), lists.lanes, lists.select(number)
    # In a large image, most pixels are far from every point of one block.
    if adds and points.is_far(pixel):
        return
    own = [(pack + v * threads.packs) * lanes for v in unrolled(threads.vectors)]
    totals = points.gather(pixel, [minimum(channel, threads.channels - lanes) for channel in own])
    target = out.data + (out.lists.offset(number) + dot(pixel, out.spatial))
    for channel, total in zip(own, totals, strict=True):
        if channel < threads.channels:
            if adds:
                total += target.load(channel * out.channel, lanes, aligned=lanes > 1)
            target.store(channel * out.channel, total, aligned=lanes > 1)


def vector_lanes(*arrays: Metadata, axis: int = 1) -> int:
    """How many channels of each array, which lie along `axis`, one aligned access can take."""
    lanes = min(axes.GPU_ACCESS_BYTES // x.dtype.itemsize for x in arrays)
    in_vectors = all(x.strides[axis] == 1 and axes.is_aligned(x, axis, lanes) for x in arrays)
    return lanes if in_vectors and arrays[0].shape[axis] % lanes == 0 else 1


def point_bytes(rank: int, taps: int, dtype: DType) -> int:
    """The scratch memory that `emit_scatter` takes for each point, with weights of this type."""
    return _SORTING_BYTES + rank * taps * dtype.itemsize


def emit_scatter(plan: Builder, points: Points, grad: Ref, out: Ref, *, adds: bool) -> None:
    """Sum the gradients of the points, `[*lists, C, points]`, into `out`, `[*lists, C, *pixels]`.

    If it `adds`, the sums go on top of what `out` holds.
    """
    axis, group = grad.ndim - 2, axes.gpu_group(plan.runtime)
    lists, (channels, *lengths), count = math.prod(grad.shape[:axis]), out.shape[axis:], grad.shape[-1]
    margin = 0 if points.are_clamped else points.taps - 1
    cell_count = math.prod(length + margin for length in lengths)
    cells = _Cells(tuple(size(length + margin) for length in lengths), size(cell_count), margin)

    anchors, ordered = (plan.empty(dense((lists, count), uint32 if cell_count < 2**32 else uint64)) for _ in range(2))
    weights = plan.empty(dense((lists, count, len(lengths), points.taps), compute_type(out.dtype)))
    plan.launch(
        scatter_anchors_gpu,
        ceil_div(anchors.size, group),
        group,
        200.0 * anchors.size,
        points=points,
        cells=cells,
        anchors=pointer(anchors),
        weights=pointer(weights),
        total=size(anchors.size),
    )
    order = plan.empty(dense((lists, count), int64))
    emit_sort(plan, anchors, ordered, order, bits=cell_count.bit_length())
    starts = plan.empty(dense((lists, cell_count + 1), uint32 if count < 2**32 else uint64))
    plan.launch(
        scatter_starts_gpu,
        ceil_div(starts.size, group),
        group,
        400.0 * starts.size,
        anchors=pointer(ordered),
        starts=pointer(starts),
        count=size(count),
        cells=Divisor.of(cell_count + 1),
        total=size(starts.size),
    )

    lanes = vector_lanes(out, grad, axis=axis)
    channels_last = is_channels_last(select_axes(out, range(axis - 1, out.ndim)))
    vectors = _VECTORS if lanes > 1 else _SCALARS
    packs = ceil_div(channels, lanes * vectors)
    shape = (lists, *lengths, packs) if channels_last else (lists, packs, *lengths)
    sorted_lists = _Lists(
        cells=cells,
        count=size(count),
        starts=pointer(starts),
        order=pointer(order),
        weights=pointer(weights),
        grad=_Array.of(grad, axis, lanes),
        taps=points.taps,
        are_clamped=points.are_clamped,
        lanes=lanes,
    )
    plan.launch(
        scatter_gather_gpu,
        ceil_div(math.prod(shape), group),
        group,
        400.0 * (grad.size + out.size),
        lists=sorted_lists,
        out=_Array.of(out, axis, lanes),
        adds=adds,
        threads=_Threads(Shape.of(shape), size(lists), size(channels), size(packs), vectors, channels_last),
    )
