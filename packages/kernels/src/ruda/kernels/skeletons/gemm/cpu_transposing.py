"""Copies a block of a `Transposed` view into the panels of `cpu_packing`."""

from __future__ import annotations

import operator
from dataclasses import dataclass

from ruda.core.dtypes import compute_type
from ruda.core.metadata import extent
from ruda.kernels.dsl import Pointer, Value, constant, device, local_array, minimum, reduce_lanes, unrolled, where
from ruda.kernels.dsl.arguments import index, on_host, ref_of
from ruda.kernels.skeletons.axes import Index, is_unit, lane_numbers, load_lanes, transpose
from ruda.kernels.skeletons.gemm.cpu_packing import KBlock
from ruda.kernels.skeletons.gemm.views import Transposed
from ruda.kernels.skeletons.pairs import Steps


def _all(mask: Value) -> Value:
    return reduce_lanes(mask, operator.and_)


@dataclass(frozen=True)
class TransposingPacker:
    """A vector of lines can be read from any offset between `low` and `high`, whether or not the view covers it."""

    low: Value
    high: Value
    lines_are_adjacent: bool
    steps: Steps

    @staticmethod
    def of(view: Transposed, lanes: int, steps: Steps) -> TransposingPacker:
        low, high = extent(ref_of(view.data)._replace(offset=0))
        reach = (lanes - 1) * on_host(view.of.step)
        adjacent = not is_unit(view.of.step) and view.of.line_stride() == 1
        return TransposingPacker(index(low - min(reach, 0)), index(high - max(reach, 0)), adjacent, steps)

    @device
    def pack(
        self,
        view: Transposed,
        batch: Index,
        lines: tuple[Index, Index],
        k_block: KBlock,
        panels: Pointer,
        width: int,
        lanes: int,
    ) -> None:
        """A square at a time: `lanes` positions of K by `lanes` lines, in a piece for each tap."""
        (first_line, last_line), source, height = lines, view.of, self.steps.covering(k_block.length)
        # The rest of the last panel is multiplied too, and stray denormals would slow that down.
        last_panel, filled = divmod(last_line - first_line, width)
        for spare in range(where(filled > 0, filled & -lanes, width), width, lanes):
            for k in range(height):
                panels.store((last_panel * height + k) * width + spare, constant(0, panels.dtype, lanes))
        for done in range(0, k_block.length, lanes):
            count = minimum(k_block.length - done, lanes)
            located = source.locate(batch, k_block.first + done + minimum(lane_numbers(lanes), count - 1))
            line = first_line
            while line < last_line:
                tap, within = view.tap_of(line)
                panel, column = divmod(line - first_line, width)
                lane = column % lanes
                taken = minimum(minimum(lanes - lane, last_line - line), view.run.size - within)
                offsets, inside = source.run(located, tap)
                target = panels + ((panel * height + self.steps.within(done)) * width + column - lane)
                inside = constant(inside, inside.dtype, lanes)
                self._copy(view, offsets + (within - lane) * source.step, inside, count, (lane, taken), target, width)
                line += taken

    @device
    def _copy(
        self,
        view: Transposed,
        offsets: Value,
        inside: Value,
        count: Value,
        piece: tuple[Index, Value],
        target: Pointer,
        width: int,
    ) -> None:
        """Fill `taken` lanes from `lane` on. Those before are kept, and those after may be spoiled."""
        (lane, taken), lanes, data, step = piece, offsets.lanes, view.data, view.of.step
        is_safe, steps = (offsets >= self.low) & (offsets < self.high), self.steps
        if self.lines_are_adjacent:
            start = offsets[0]
            if (taken == lanes) & _all(is_safe & (offsets - lane_numbers(lanes) == start)):
                square = transpose([where(inside, data.load(start + i * step, lanes), 0) for i in unrolled(lanes)])
                for i in unrolled(steps.within(lanes)):
                    target.store(i * width, steps.factor(square.__getitem__, i))
                return
        starts, present = local_array(offsets.dtype, lanes), local_array(offsets.dtype, lanes)
        starts.store(0, offsets)
        present.store(0, inside.astype(offsets.dtype))
        dtype = compute_type(data.dtype) if steps.are_pairs else target.dtype

        def row(k: Index) -> Value:
            return constant(load_lanes(data, starts[k], step, lanes), dtype, lanes)

        def row_or_zeros(k: Index) -> Value:
            value = constant(0, dtype, lanes)
            if present[k]:
                value = row(k)
            return value

        if (lane == 0) & _all(is_safe & inside):
            for i in range(steps.covering(count)):
                target.store(i * width, steps.factor(row, i, count))
        elif _all(is_safe | ~inside):
            for i in range(steps.covering(count)):
                factors = steps.factor(row_or_zeros, i, count)
                target.store(i * width, where(lane_numbers(lanes) < lane, target.load(i * width, lanes), factors))
        else:
            for line in range(lane, lane + taken):

                def element(k: Index, line: Index = line) -> Value:
                    return data[starts[k] + line * step] if present[k] else constant(0, dtype)

                for i in range(steps.covering(count)):
                    target[i * width + line] = steps.factor(element, i, count)
