"""The gradient of max pooling on a CPU: one core takes each plane, and adds each window's gradient at its index.

That is less work than for each input to gather from the windows that hold it, as on a GPU.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from ruda.core.dtypes import compute_type, uint64
from ruda.core.metadata import channels_last_order, dense, is_channels_last
from ruda.kernels.dsl import (
    Pointer,
    Value,
    constant,
    device,
    group_id,
    kernel,
    maximum,
    minimum,
    reduce_lanes,
    unrolled,
    where,
)
from ruda.kernels.dsl.arguments import pointer, size
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons import axes, emit_copy, report
from ruda.kernels.skeletons.axes import Divisor, Index, ceil_div, channel_parts
from ruda.kernels.skeletons.streams import LINE_BYTES
from ruda.kernels.skeletons.window import as_dense

_BLOCK = 16
_LEAST_ELEMENTS = 2**14
# Zeros are written a little ahead of the sums, so that both find a line in the cache.
_CLEARED_AHEAD = 2048


@device
def _clear(data: Pointer, start: Index, stop: Index, lanes: int) -> None:
    if stop - start >= lanes:
        for at in range(start, stop, lanes):
            data.store(minimum(at, stop - lanes), constant(0, data.dtype, lanes))
    else:
        for at in range(start, stop):
            data[at] = 0


@dataclass(frozen=True)
class _Sums:
    """The channels from `first` up to `last` of one image, `[position, channel]`. Each is zeroed when reached."""

    data: Pointer
    plane: Value
    channels: Index
    first: Index
    last: Index
    record: Pointer
    lanes: int

    @device
    def clear(self, start: Value, stop: Value) -> None:
        if self.last - self.first == self.channels:
            _clear(self.data, start * self.channels, stop * self.channels, self.lanes)
        else:
            for pixel in range(start * self.channels, stop * self.channels, self.channels):
                _clear(self.data, pixel + self.first, pixel + self.last, self.lanes)

    @device
    def add(self, grad: Pointer, indices: Pointer, start: Index, stop: Index, cleared: Value, ahead: Value) -> Value:
        """Add a run of channels or, if there is only one, of windows. It returns how many positions are now cleared."""
        is_planar = axes.is_unit(self.channels)

        def add_one(at: Index, lane: int) -> None:
            column = self.data if is_planar else self.data + at + lane
            column[(indices + at)[lane] * self.channels] += (grad + at)[lane]

        for at in range(start, stop, _BLOCK):
            if at + _BLOCK <= stop:
                highest = reduce_lanes(indices.load(at, _BLOCK).astype(uint64), maximum)
                if highest < cleared.astype(uint64):
                    for lane in unrolled(_BLOCK):
                        add_one(at, lane)
                    continue
            for one in range(at, minimum(at + _BLOCK, stop)):
                index = indices[one]
                if index < -1 or index >= self.plane:
                    report(self.record, index, self.plane)
                elif index >= 0:
                    if index >= cleared:
                        reached = minimum(index.astype(cleared.dtype) + ahead, self.plane)
                        self.clear(cleared, reached)
                        cleared = reached
                    add_one(one, 0)
        return cleared


class _Sizes(NamedTuple):
    """Each image has so many `windows`, positions in a `plane`, and `channels`. An image of one channel is a plane."""

    images: Value
    windows: Value
    plane: Value
    channels: Index


class _Shares(NamedTuple):
    """A work-group takes `share` images and one of the `parts` of their channels. It clears `ahead` positions early."""

    share: Value
    parts: Divisor
    part: Value
    ahead: Value


@kernel(distinct_buffers=True)
def route_cpu(
    grad: Pointer, indices: Pointer, out: Pointer, record: Pointer, sizes: _Sizes, shares: _Shares, lanes: int
) -> None:
    (images, windows, plane, channels), (share, parts, part, ahead) = sizes, shares
    (number, own), is_planar = parts.divmod(group_id()), axes.is_unit(channels)
    first: Index = 0 if is_planar else own * part
    last: Index = 1 if is_planar else where(own == parts.size - 1, channels, (own + 1) * part)
    for image in range(number * share, minimum((number + 1) * share, images)):
        sums = _Sums(out + image * plane * channels, plane, channels, first, last, record, lanes)
        start, cleared = image * windows * channels, minimum(ahead, plane)
        sums.clear(constant(0, plane.dtype), cleared)
        if is_planar:
            cleared = sums.add(grad + start, indices + start, 0, windows, cleared, ahead)
        else:
            for at in range(start, start + windows * channels, channels):
                cleared = sums.add(grad + at, indices + at, first, last, cleared, ahead)
        sums.clear(cleared, plane)


def emit(plan: Builder, grad: Ref, indices: Ref, out: Ref, record: Ref) -> None:
    """`out` is dense. An index that is out of range is reported to `record`."""
    order = channels_last_order(out.ndim) if is_channels_last(out) else None
    images, channels = out.shape[:2] if order else (out.shape[0] * out.shape[1], 1)
    indices, grad = as_dense(plan, indices, order), as_dense(plan, grad, order)
    dtype = compute_type(out.dtype)
    sums = out if out.dtype == dtype else plan.empty(dense(out.shape, dtype, order))
    share = axes.cpu_share(plan.runtime, images, _LEAST_ELEMENTS * images // out.size)
    parts, part = channel_parts(plan.runtime, images, channels, LINE_BYTES // dtype.itemsize)
    windows, plane = (size(math.prod(x.shape[2:])) for x in (grad, out))
    plan.launch(
        route_cpu,
        ceil_div(images, share) * parts,
        1,
        100.0 * (grad.size + out.size),
        grad=pointer(grad),
        indices=pointer(indices),
        out=pointer(sums),
        record=pointer(record),
        sizes=_Sizes(size(images), windows, plane, size(channels) if order else 1),
        shares=_Shares(size(share), Divisor.of(parts), size(part), size(ceil_div(_CLEARED_AHEAD, part))),
        lanes=axes.cpu_lanes(plan.runtime, out.dtype),
    )
    if sums is not out:
        emit_copy(plan, out, sums)
