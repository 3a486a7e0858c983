"""The gradient of max pooling: each window's goes to the input that its index names.

On a GPU each input gathers from the windows that hold it. A CPU does less work by giving each plane to one core,
which adds up its gradients in order.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from ruda.core import Metadata
from ruda.core.dtypes import compute_type, int64, uint64
from ruda.core.metadata import channels_last_order, dense, is_channels_last, is_dense
from ruda.dnn._pooling.folds import plane_strides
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
from ruda.kernels.dsl.arguments import array, size
from ruda.kernels.skeletons import axes, faults
from ruda.kernels.skeletons.axes import Divisor, Index, ceil_div, channel_parts, dot
from ruda.kernels.skeletons.steps import Step, in_order
from ruda.kernels.skeletons.streams import LINE_BYTES
from ruda.kernels.skeletons.window import State, plan_window
from ruda.kernels.skeletons.window.layouts import in_layouts
from ruda.kernels.skeletons.window.spans import Axis, Span

_GRAD, _INDICES, _OUT, _FAULT = range(4)
_BLOCK = 16
_LEAST_ELEMENTS = 2**14
# Zeros are written a little ahead of the sums, so that both find a line in the cache.
_CLEARED_AHEAD = 2048
# One running sum of more windows than this would lose accuracy, so then a CPU gathers too.
_MOST_TERMS = 2**12


@dataclass(frozen=True)
class _Gathered:
    """The sum of the gradients whose index is the output's own position; and the worst index, plus 1."""

    strides: tuple[Index, ...]
    plane: Value
    fault: Pointer

    def identity(self, spans: Sequence[Span]) -> tuple[float, Value]:
        return 0.0, constant(0, uint64)

    def enter(self, elements: State, source: Sequence[Index], target: Sequence[Index]) -> State:
        grad, index = elements
        worst = reduce_lanes(index.astype(uint64) + 1, maximum)
        return where(index == dot(target, self.strides), grad, 0), worst

    def merge(self, total: State, later: State) -> State:
        return total[0] + later[0], maximum(total[1], later[1])

    @device
    def finish(self, states: Sequence[State], spans: Sequence[Span]) -> Sequence[State]:
        worst = functools.reduce(maximum, (state[1][0] for state in states))
        if worst > self.plane.astype(uint64):
            faults.report(self.fault, (worst - 1).astype(int64), self.plane)
        return [state[:1] for state in states]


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
    fault: Pointer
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
                    faults.report(self.fault, index, self.plane)
                elif index >= 0:
                    if index >= cleared:
                        reached = minimum(index.astype(cleared.dtype) + ahead, self.plane)
                        self.clear(cleared, reached)
                        cleared = reached
                    add_one(one, 0)
        return cleared


@kernel(distinct_buffers=True)
def route_cpu(
    grad: Pointer, indices: Pointer, out: Pointer, fault: Pointer, images: Value, share: Value, windows: Value,
    plane: Value, channels: Index, parts: Divisor, part: Value, ahead: Value, lanes: int,
) -> None:  # fmt: skip
    """A work-group has a `share` of the images and a `part` of their channels. An image of one channel is a plane."""
    (number, place), is_planar = parts.divmod(group_id()), axes.is_unit(channels)
    first: Index = 0 if is_planar else place * part
    last: Index = 1 if is_planar else where(place == parts.size - 1, channels, (place + 1) * part)
    for image in range(number * share, minimum((number + 1) * share, images)):
        sums = _Sums(out + image * plane * channels, plane, channels, first, last, fault, lanes)
        start, cleared = image * windows * channels, minimum(ahead, plane)
        sums.clear(constant(0, plane.dtype), cleared)
        if is_planar:
            cleared = sums.add(grad + start, indices + start, 0, windows, cleared, ahead)
        else:
            for at in range(start, start + windows * channels, channels):
                cleared = sums.add(grad + at, indices + at, first, last, cleared, ahead)
        sums.clear(cleared, plane)


def _plan_cpu(runtime: Runtime, grad: Metadata, indices: Metadata, out: Metadata) -> Step:
    order = channels_last_order(out.ndim) if is_channels_last(out) else None
    images, channels = out.shape[:2] if order else (out.shape[0] * out.shape[1], 1)
    wanted = [x if is_dense(x, order) else dense(x.shape, x.dtype, order) for x in (grad, indices)]
    wanted.append(out._replace(dtype=compute_type(out.dtype)))
    share = axes.cpu_share(runtime, images, _LEAST_ELEMENTS * images // out.size)
    parts, part = channel_parts(runtime, images, channels, LINE_BYTES // wanted[_OUT].dtype.itemsize)
    launch = route_cpu._bind(
        runtime, ceil_div(images, share) * parts, 1, 100.0 * (grad.size + out.size),
        grad=array(_GRAD, wanted[_GRAD]), indices=array(_INDICES, wanted[_INDICES]), out=array(_OUT, wanted[_OUT]),
        fault=faults.record(_FAULT), images=size(images), share=size(share), windows=size(math.prod(grad.shape[2:])),
        plane=size(math.prod(out.shape[2:])), channels=size(channels) if order else 1, parts=Divisor.of(parts),
        part=size(part), ahead=size(ceil_div(_CLEARED_AHEAD, part)), lanes=axes.cpu_lanes(runtime, out.dtype),
    )  # fmt: skip
    return in_layouts(runtime, launch, [grad, indices, out], wanted, written=_OUT)


def plan_routing(
    runtime: Runtime, operator: str, grad: Metadata, indices: Metadata, out: Metadata, holding: Sequence[Axis]
) -> Step:
    """`holding` gives the windows that hold each input. The step takes `[grad, indices, out]`."""
    if not out.size:
        return in_order()
    if runtime.schedule == "cpu" and math.prod(axis.taps for axis in holding) <= _MOST_TERMS:
        step = _plan_cpu(runtime, grad, indices, out)
    else:
        fold = _Gathered(plane_strides(out), size(math.prod(out.shape[2:])), faults.record(_FAULT))
        step = plan_window(runtime, fold, [grad, indices], [out], holding)
    complaint = f"{operator}: index {{value}} is out of range for a plane of x, which has {{bound}} elements"
    return faults.reporting(runtime, step, complaint)
