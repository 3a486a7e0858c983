"""Turns short rows on their side in a CPU's local memory, so that each lane has a row and none is left over."""

import dataclasses
from collections.abc import Sequence

from ruda.core.dtypes import compute_type
from ruda.kernels.dsl import Value, device, local_array, minimum, unrolled
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.axes import Index
from ruda.kernels.skeletons.rows.problem import Operand, RowProblem

LONGEST_ROW = 64


def staged(problem: RowProblem, names: Sequence[str], lanes: int) -> RowProblem:
    """The problem with a tile in place of each of these operands, whose rows are contiguous."""

    def tile(x: Operand) -> Operand:
        data = local_array(compute_type(x.data.dtype), LONGEST_ROW * lanes)
        return Operand(x.name, data, (0,) * len(x.outer), (lanes,), 1, streams=False)

    return dataclasses.replace(problem, operands=tuple(tile(x) if x.name in names else x for x in problem.operands))


@device
def exchange(
    problem: RowProblem, tiles: RowProblem, coordinates: Sequence[Index], length: Value, lanes: int, outputs: bool
) -> None:
    """Fill the tiles of the inputs, or empty those of the `outputs`. The last square steps back."""
    for x, tile in zip(problem.operands, tiles.operands, strict=True):
        if tile is not x and x.is_output == outputs:
            for column in range(0, length, lanes):
                left = minimum(column, length - lanes)
                rows = [x.data + (x.offset(coordinates) + left + i * x.step) for i in unrolled(lanes)]
                columns = [tile.data + (left + i) * lanes for i in unrolled(lanes)]
                sources, targets = (columns, rows) if outputs else (rows, columns)
                for target, value in zip(targets, axes.transpose([p.load(0, lanes) for p in sources]), strict=True):
                    target.store(0, value)
                if not outputs:
                    for row in rows:
                        row.prefetch(lanes * x.step)
