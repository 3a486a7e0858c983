"""Copies a block of a view into panels, `[panel][tap][step][line]`, that a CPU streams through."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ruda.core.dtypes import bfloat16, bool_, float32
from ruda.core.metadata import extent
from ruda.kernels.dsl import (
    Pointer,
    Value,
    bitcast,
    constant,
    device,
    maximum,
    minimum,
    reduce_lanes,
    shuffle,
    unrolled,
    vector,
    where,
)
from ruda.kernels.dsl.arguments import index, on_host, ref_of, size
from ruda.kernels.dsl.intrinsics import load_pairs
from ruda.kernels.skeletons.axes import Index, is_unit, lane_numbers, transpose
from ruda.kernels.skeletons.gemm.views import Strided, View
from ruda.kernels.skeletons.pairs import SINGLE, Steps

# Rows of a row-major matrix that are read side by side: few enough for the hardware to prefetch each.
_ROWS_AT_ONCE = 16


class KBlock(NamedTuple):
    """A block of K: the same part of the runs of some taps."""

    first_tap: Index
    taps: Index
    first: Index
    length: Index


def _load_spaced(data: Pointer, start: Index, spacing: int, lanes: int) -> Value:
    """It may read all of `spacing * lanes` elements."""
    if spacing == 1:
        return data.load(start, lanes)
    if data.dtype == bfloat16:
        return bitcast(load_pairs(data, start, lanes) << 16, float32)
    return shuffle(data.load(start, lanes), data.load(start + lanes, lanes), range(0, 2 * lanes, 2))


@dataclass(frozen=True)
class Packer:
    """`low` and `high` bound the offsets that are safe to read, whether or not the view covers them.

    With a `spacing` of 1 or 2, neighbouring lines usually lie that far apart, and are loaded together. If the view
    `has_breaks`, as at the ends of an image's rows, a vector of lines may take several such loads.
    """

    low: Value
    high: Value
    chunk: Value
    spacing: int
    has_breaks: bool
    steps: Steps

    @staticmethod
    def of(view: View, taps: int, run: int, steps: Steps = SINGLE) -> Packer:
        low, high = extent(ref_of(view.data)._replace(offset=0))
        stride = view.line_stride()
        spacing = stride if stride == 1 or (stride == 2 and not is_unit(view.step)) else 0
        has_breaks = not (isinstance(view, Strided) and view.lines.stride is not None) and not is_unit(view.step)
        chunk = _ROWS_AT_ONCE * steps.k if spacing and taps == 1 and on_host(view.step) != 1 else max(run, 1)
        return Packer(index(low), index(high), size(chunk), spacing, has_breaks and spacing > 0, steps)

    @device
    def pack(
        self,
        view: View,
        batch: Index,
        lines: tuple[Index, Index],
        k_block: KBlock,
        panels: Pointer,
        width: int,
        lanes: int,
    ) -> None:
        """Lines past the end of `lines` that fill the last panel get values that must not be used."""
        first_line, last_line = lines
        per_panel, count = width // lanes, self.steps.covering(k_block.length)
        vectors = maximum(last_line - first_line + width - 1, 0) // width * per_panel
        for done in range(0, k_block.length, self.chunk):
            length = minimum(self.chunk, k_block.length - done)
            for v in range(vectors):
                line = first_line + v * lanes + lane_numbers(lanes)
                located = view.locate(batch, line)
                column = panels + (v // per_panel * k_block.taps * count * width + v % per_panel * lanes)
                for tap in range(k_block.taps):
                    offsets, inside = view.run(located, k_block.first_tap + tap)
                    offsets += (k_block.first + done) * view.step
                    target = column + (tap * count + self.steps.within(done)) * width
                    self.copy_runs(view, offsets, inside, line < last_line, length, target, width)

    @device
    def copy_runs(
        self, view: View, offsets: Value, inside: Value, wanted: Value, length: Value, target: Pointer, width: int
    ) -> None:
        """Copy a vector of runs to rows that lie `width` apart. The lanes that are not `wanted` may get anything."""
        lanes, step, steps = offsets.lanes, view.step, self.steps
        if self.spacing:
            # The lines that one load brings have the same origin.
            origins, none = offsets - lane_numbers(lanes) * self.spacing, int(np.iinfo(offsets.dtype).max)
            pending, done = constant(inside & wanted, bool_, lanes), constant(False, bool_, lanes)
            while True:
                start = reduce_lanes(where(pending, origins, none), minimum) if self.has_breaks else origins[0]
                start = where(start == none, 0, start)
                end, taken = start + (length - 1) * step, pending & (origins == start)
                pending &= ~taken
                is_last = ~reduce_lanes(pending, operator.or_)
                is_safe = (minimum(start, end) >= self.low) & (maximum(start, end) + lanes * self.spacing <= self.high)
                if ~is_safe | (~is_last & (not self.has_breaks)):
                    break

                def element(k: Index, start: Value = start) -> Value:
                    return _load_spaced(view.data, start + k * step, self.spacing, lanes)

                for i in range(steps.covering(length)):
                    factors = steps.factor(element, i, length)
                    if self.has_breaks:
                        factors = where(taken, factors, where(done, target.load(i * width, lanes), 0))
                    target.store(i * width, factors if self.has_breaks else where(inside, factors, 0))
                if is_last:
                    return
                done |= taken
        safe = where(inside & wanted, offsets, 0)
        runs = [view.data + safe[lane] for lane in unrolled(lanes)]
        whole = where(steps.within(length) < lanes, 0, steps.within(length)) if is_unit(step) else 0
        if is_unit(step):
            for wanted_step in range(0, whole, lanes):
                # The last square overlaps the one before.
                first = minimum(wanted_step, whole - lanes)
                square = transpose([steps.load(run, first * steps.k, lanes) for run in runs])
                for i in unrolled(lanes):
                    target.store((first + i) * width, where(inside, square[i], 0))
        for i in range(whole, steps.covering(length)):
            factors = steps.factor(lambda k: vector([run[k * step] for run in runs]), i, length)
            target.store(i * width, where(inside, factors, 0))
