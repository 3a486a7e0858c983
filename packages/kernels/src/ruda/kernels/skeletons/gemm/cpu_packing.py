"""Copies a block of a view into panels, `[panel][tap][step][line]`, that a CPU streams through."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import NamedTuple

from ruda.core.metadata import extent
from ruda.kernels.dsl import Pointer, Value, device, maximum, minimum, reduce_lanes, unrolled, vector, where
from ruda.kernels.dsl.arguments import index, on_host, ref_of, size
from ruda.kernels.skeletons.axes import Index, is_unit, lane_numbers, transpose
from ruda.kernels.skeletons.gemm.views import View
from ruda.kernels.skeletons.pairs import SINGLE, Steps

# Rows of a row-major matrix that are read side by side: few enough for the hardware to prefetch each.
_ROWS_AT_ONCE = 16


class KBlock(NamedTuple):
    """A block of K: the same part of the runs of some taps."""

    first_tap: Index
    taps: Index
    first: Index
    length: Index


@dataclass(frozen=True)
class Packer:
    """`low` and `high` bound the offsets that are safe to read, whether or not the view covers them."""

    low: Value
    high: Value
    chunk: Value
    may_be_adjacent: bool
    steps: Steps

    @staticmethod
    def of(view: View, taps: int, run: int, steps: Steps = SINGLE) -> Packer:
        low, high = extent(ref_of(view.data)._replace(offset=0))
        adjacent = view.line_stride() == 1
        chunk = _ROWS_AT_ONCE if adjacent and taps == 1 and on_host(view.step) != 1 else max(run, 1)
        return Packer(index(low), index(high), size(chunk), adjacent, steps)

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
                    self._copy_runs(view, offsets, inside, line < last_line, length, target, width)

    @device
    def _copy_runs(
        self, view: View, offsets: Value, inside: Value, wanted: Value, length: Value, target: Pointer, width: int
    ) -> None:
        lanes, step, steps = offsets.lanes, view.step, self.steps
        if self.may_be_adjacent:
            start, end = offsets[0], offsets[0] + (length - 1) * step
            is_safe = (minimum(start, end) >= self.low) & (maximum(start, end) + lanes <= self.high)
            if is_safe & reduce_lanes((offsets - lane_numbers(lanes) == start) | ~wanted, operator.and_):
                for i in range(steps.covering(length)):
                    factors = steps.factor(lambda k: view.data.load(start + k * step, lanes), i, length)
                    target.store(i * width, where(inside, factors, 0))
                return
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
