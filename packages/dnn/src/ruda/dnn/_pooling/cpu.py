"""The gradient of max pooling on a CPU: a core takes a band of rows, and adds each window's gradient at its index.

That is usually less work than for each input to gather from the windows that hold it, as on a GPU.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ruda.core import Metadata
from ruda.core.dtypes import compute_type, int64, uint64
from ruda.core.metadata import channels_last_order, dense, is_channels_last
from ruda.kernels import Runtime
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
from ruda.kernels.skeletons.axes import Divisor, Index, ceil_div
from ruda.kernels.skeletons.window import Axis, Window, as_dense

_BLOCK = 16
_LEAST_ELEMENTS = 2**14
# Zeros are written a little ahead of the sums, so that both find a line in the cache.
_CLEARED_AHEAD = 2048
# One running sum of more windows' gradients than this would lose accuracy.
_MOST_TERMS = 2**12
# In cycles: to add one window's gradient here, and to gather one vector of channels from one window.
_ADDING_COST, _GATHERING_COST = 5, 14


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
    """The positions from `low` up to `high` of one image, `[position, channel]`. Each is zeroed when reached."""

    data: Pointer
    plane: Value
    channels: Index
    low: Value
    high: Value
    record: Pointer
    lanes: int

    def clear(self, start: Value, stop: Value) -> None:
        _clear(self.data, start * self.channels, stop * self.channels, self.lanes)

    @device
    def add(self, grad: Pointer, indices: Pointer, count: Index, cleared: Value, ahead: Value) -> Value:
        """Add a pixel's channels or, if there is only one, a run of windows. It returns how far is now cleared."""
        is_planar = axes.is_unit(self.channels)

        def add_one(at: Index, lane: int) -> None:
            column = self.data if is_planar else self.data + at + lane
            column[(indices + at)[lane] * self.channels] += (grad + at)[lane]

        def are_ready(at: Index, lanes: int, cleared: Value) -> Value:
            distances = (indices.load(at, lanes).astype(int64) - self.low).astype(uint64)
            return reduce_lanes(distances, maximum) < (cleared - self.low).astype(uint64)

        for at in range(0, count, _BLOCK):
            if at + _BLOCK <= count and are_ready(at, _BLOCK, cleared):
                for lane in unrolled(_BLOCK):
                    add_one(at, lane)
                continue
            for one in range(at, minimum(at + _BLOCK, count)):
                index = indices[one]
                if are_ready(one, 1, cleared):
                    add_one(one, 0)
                elif index < -1 or index >= self.plane:
                    report(self.record, index, self.plane)
                elif index >= self.low and index < self.high:
                    reached = minimum(index.astype(cleared.dtype) + ahead, self.high)
                    self.clear(cleared, reached)
                    cleared = reached
                    add_one(one, 0)
        return cleared


class _Sizes(NamedTuple):
    """An image has `rows` of `width` positions, and `window_rows` of `windows`. One of one channel is a plane."""

    images: Value
    rows: Value
    width: Value
    window_rows: Value
    windows: Value
    channels: Index


class _Shares(NamedTuple):
    """A work-group takes `share` images and one of their `bands`, of `band` rows. It clears `ahead` positions early."""

    share: Value
    bands: Divisor
    band: Value
    ahead: Value


@kernel(distinct_buffers=True)
def route_cpu(
    grad: Pointer,
    indices: Pointer,
    out: Pointer,
    record: Pointer,
    holding: Window,
    sizes: _Sizes,
    shares: _Shares,
    lanes: int,
) -> None:
    """`holding` gives the rows of windows that reach a row. Two bands may both read one; each adds only its own."""
    (images, rows, width, window_rows, windows, channels), (share, bands, band, ahead) = sizes, shares
    number, own = bands.divmod(group_id())
    top, bottom = own * band, minimum((own + 1) * band, rows)
    first = where(top == 0, 0, holding.span(top).start) * windows
    last = where(bottom == rows, window_rows, holding.span(minimum(bottom, rows - 1)).stop) * windows
    plane, low, high = rows * width, top * width, bottom * width
    for image in range(number * share, minimum((number + 1) * share, images)):
        sums = _Sums(out + image * plane * channels, plane, channels, low, high, record, lanes)
        start, cleared = (image * window_rows * windows + first) * channels, minimum(low + ahead, high)
        sums.clear(low, cleared)
        if axes.is_unit(channels):
            cleared = sums.add(grad + start, indices + start, last - first, cleared, ahead)
        else:
            for at in range(start, start + (last - first) * channels, channels):
                cleared = sums.add(grad + at, indices + at, channels, cleared, ahead)
        sums.clear(cleared, high)


def suits(runtime: Runtime, grad: Metadata, out: Metadata, holding: Sequence[Axis]) -> bool:
    """False if the inputs had better gather, as they can in vectors if their channels are adjacent."""
    taps, lanes = math.prod(axis.taps for axis in holding), axes.cpu_lanes(runtime, out.dtype)
    in_vectors = is_channels_last(out) and out.shape[1] >= lanes
    is_dearer = in_vectors and grad.size * _ADDING_COST > out.size / lanes * taps * _GATHERING_COST
    return taps <= _MOST_TERMS and not is_dearer


def emit(plan: Builder, grad: Ref, indices: Ref, out: Ref, record: Ref, holding: Sequence[Axis]) -> None:
    """`out` is dense. An index that is out of range is reported to `record`."""
    order = channels_last_order(out.ndim) if is_channels_last(out) else None
    images, channels = out.shape[:2] if order else (out.shape[0] * out.shape[1], 1)
    indices, grad = as_dense(plan, indices, order), as_dense(plan, grad, order)
    dtype, cores = compute_type(out.dtype), plan.runtime.limits.compute_units
    sums = out if out.dtype == dtype else plan.empty(dense(out.shape, dtype, order))
    share = axes.cpu_share(plan.runtime, images, _LEAST_ELEMENTS * images // out.size)
    wanted = cores // math.gcd(images, cores) if images < 4 * cores else 1
    band = ceil_div(out.shape[2], max(min(wanted, out.size // images // _LEAST_ELEMENTS), 1))
    bands, planes = ceil_div(out.shape[2], band), (n for x in (out, grad) for n in (x.shape[2], math.prod(x.shape[3:])))
    plan.launch(
        route_cpu,
        ceil_div(images, share) * bands,
        1,
        100.0 * (grad.size + out.size),
        grad=pointer(grad),
        indices=pointer(indices),
        out=pointer(sums),
        record=pointer(record),
        holding=holding[0].window,
        sizes=_Sizes._make([size(images), *map(size, planes), size(channels) if order else 1]),
        shares=_Shares(size(share), Divisor.of(bands), size(band), size(ceil_div(_CLEARED_AHEAD, channels))),
        lanes=axes.cpu_lanes(plan.runtime, out.dtype),
    )
    if sums is not out:
        emit_copy(plan, out, sums)
