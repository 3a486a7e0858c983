"""Copies a block of a `Transposed` view into the panels of `cpu_packing`."""

from __future__ import annotations

import operator
from dataclasses import dataclass

from ruda.core.dtypes import compute_type, uint32
from ruda.core.metadata import extent
from ruda.kernels.dsl import (
    Pointer,
    Value,
    constant,
    device,
    local_array,
    minimum,
    reduce_lanes,
    shuffle,
    unrolled,
    where,
)
from ruda.kernels.dsl.arguments import index, on_host, ref_of
from ruda.kernels.skeletons.axes import Index, is_unit, lane_numbers, load_lanes, transpose
from ruda.kernels.skeletons.gemm.cpu_packing import KBlock, Packer
from ruda.kernels.skeletons.gemm.views import Transposed, View
from ruda.kernels.skeletons.pairs import Steps


def _all(mask: Value) -> Value:
    return reduce_lanes(mask, operator.and_)


@dataclass(frozen=True)
class TransposingPacker:
    """A vector of lines can be read from any offset between `low` and `high`, whether or not the view covers it.

    If it is the positions of K that lie side by side, as in a planar image, `across` loads vectors of those instead.
    """

    low: Value
    high: Value
    across: Packer | None
    steps: Steps

    @staticmethod
    def of(view: Transposed, lanes: int, steps: Steps) -> TransposingPacker:
        low, high = extent(ref_of(view.data)._replace(offset=0))
        reach = (lanes - 1) * on_host(view.of.step)
        packer = Packer.of(view.of, 1, 1)
        across = packer if packer.spacing and not is_unit(view.of.step) else None
        return TransposingPacker(index(low - min(reach, 0)), index(high - max(reach, 0)), across, steps)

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
        dtype = compute_type(view.data.dtype) if self.steps.are_pairs else panels.dtype
        square = local_array(dtype, lanes * lanes)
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
                line += taken
                if self.across is None:
                    offsets += (within - lane) * source.step
                    self._copy(view, offsets, inside, count, (lane, taken), target, width)
                    continue
                offsets += within * source.step
                if self.across.spacing == 1 and (taken == lanes) & self._is_one_load(offsets):
                    self._copy_square(source, offsets[0], inside, target, width)
                else:
                    wanted, rows = lane_numbers(lanes) < count, square + lane * lanes
                    self.across.copy_runs(source, offsets, inside & wanted, wanted, taken, rows, lanes)
                    if (lane + taken == lanes) | (line == last_line):
                        self._turn(square, lane + taken, count, target, width, lanes)

    def _is_one_load(self, offsets: Value) -> Value:
        is_safe = (offsets >= self.low) & (offsets < self.high)
        return _all(is_safe & (offsets - lane_numbers(offsets.lanes) == offsets[0]))

    def _copy_square(self, source: View, start: Value, inside: Value, target: Pointer, width: int) -> None:
        """Transpose whole vectors of positions in registers. Pairs stay together, which makes two smaller squares."""
        lanes, side = inside.lanes, self.steps.within(inside.lanes)
        if self.steps.are_pairs:
            bits = where(inside, constant(0xFFFF, uint32), 0)
            kept = shuffle(bits, bits, range(0, lanes, 2)) | shuffle(bits, bits, range(1, lanes, 2)) << 16
        for first in range(0, lanes, side):
            rows = [self.steps.load(source.data, start + (first + i) * source.step, side) for i in range(side)]
            masked = [row & kept if self.steps.are_pairs else where(inside, row, 0) for row in rows]
            for i, column in enumerate(transpose(masked)):
                target.store(i * width + first, column)

    @device
    def _turn(self, square: Pointer, lines: Value, count: Value, target: Pointer, width: int, lanes: int) -> None:
        """Store the first `count` columns of a `square` as rows. Only so many of its `lines` have been written."""
        for spare in range(lines, lanes):
            square.store(spare * lanes, constant(0, square.dtype, lanes))
        columns = transpose([square.load(i * lanes, lanes) for i in unrolled(lanes)])
        for i in unrolled(self.steps.within(lanes)):
            if i < self.steps.covering(count):
                target.store(i * width, self.steps.factor(columns.__getitem__, i))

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
