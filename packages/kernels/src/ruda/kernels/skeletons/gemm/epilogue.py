"""What happens to a finished sum: it is combined with other operands, and stored."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from ruda.core.dtypes import bool_, compute_type
from ruda.kernels.dsl import Formula, Pointer, Value, constant
from ruda.kernels.dsl.arguments import ref_of
from ruda.kernels.skeletons.axes import Axes, Divisor, Index, load_lanes, store_lanes
from ruda.kernels.skeletons.map import unchanged

_SHORT_FORMULA = 16


@dataclass(frozen=True)
class Placement:
    """An array with an element for each batch, row and column of a product."""

    data: Pointer
    batch: Axes
    rows: Axes
    columns: Axes

    def transposed(self) -> Placement:
        return replace(self, rows=self.columns, columns=self.rows)

    def at(self, batch: Index, row: Index, column: Index) -> tuple[Index, Index]:
        """The offset of an element, and the distance to the next column."""
        offset = self.batch.offset(batch) + self.rows.offset(row) + self.columns.offset(column)
        return offset, self.columns.strides[-1] if self.columns.strides else 0

    def is_aligned(self, lanes: int) -> bool:
        """On the host: whether each `lanes` columns are one aligned vector, or one shared element."""
        starts = self.batch.multiples_of(lanes) and self.rows.multiples_of(lanes)
        is_vector = starts and ref_of(self.data).offset % lanes == 0 and self.columns.runs_of(lanes)
        return is_vector or (isinstance(self.columns.stride, int) and self.columns.stride == 0)


@dataclass(frozen=True)
class Epilogue:
    """`out = formula(sum, *operands)`. A sum may be finished twice, so no operand may share memory with `out`."""

    out: Placement
    operands: tuple[Placement, ...] = ()
    formula: Callable[..., Value] = unchanged

    def transposed(self) -> Epilogue:
        return Epilogue(self.out.transposed(), tuple(p.transposed() for p in self.operands), self.formula)

    def is_aligned(self, lanes: int) -> bool:
        return all(placement.is_aligned(lanes) for placement in (self.out, *self.operands))

    def is_short(self) -> bool:
        """Whether a copy of this epilogue for each vector of a tile would still compile quickly."""
        strides = [p.columns.strides[-1] for p in (self.out, *self.operands) if p.columns.strides]
        formula = Formula(self.formula, [compute_type(self.out.data.dtype)] * (1 + len(self.operands)), several=True)
        return formula.steps <= _SHORT_FORMULA and all(isinstance(stride, int) for stride in strides)

    def is_regular(self, column: Index, lanes: int) -> Value:
        """Whether `lanes` columns from `column` are evenly spaced in every array."""
        regular = constant(True, bool_)
        for placement in (self.out, *self.operands):
            for length in placement.columns.shape.inner[-1:]:
                assert isinstance(length, Divisor)
                regular &= length.divmod(column)[1] + lanes <= length.size
        return regular

    def finish(self, batch: Index, row: Index, column: Index, total: Value, aligned: bool = False) -> None:
        """Store `total`, whose lanes are regular columns from `column`."""
        values = self.fetch(batch, row, column, total.lanes, aligned)
        self.store(batch, row, column, self.formula(total, *values), total.lanes, aligned)

    def fetch(self, batch: Index, row: Index, column: Index, lanes: int, aligned: bool) -> list[Value]:
        return [load_lanes(p.data, *p.at(batch, row, column), lanes, aligned) for p in self.operands]

    def store(self, batch: Index, row: Index, column: Index, result: Value, lanes: int, aligned: bool) -> None:
        store_lanes(self.out.data, *self.out.at(batch, row, column), result, lanes, aligned)

    def prefetch(self, batch: Index, row: Index, column: Index) -> None:
        """An operand that is broadcast stays in the cache by itself."""
        for placement in (self.out, *self.operands):
            if not any(
                isinstance(axes.stride, int) and axes.stride == 0 for axes in (placement.rows, placement.columns)
            ):
                placement.data.prefetch(placement.at(batch, row, column)[0])
