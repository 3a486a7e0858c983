"""The multi-tensor skeleton: one formula over lists of arrays, with as many arrays in each launch as it can take.

A *row* is the members that the lists have at one position. A kernel has a fixed number of slots for rows, which the
device's limit on arguments decides, so neither the sizes nor the number of rows cause a compile. Only a list of a few
rows has a smaller kernel, since the host pays for idle slots too.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from itertools import chain
from typing import Any, TypeAlias

import numpy as np

from ruda.core.dtypes import COMPLEX_PART, int32
from ruda.core.metadata import dense, is_dense, memory_order
from ruda.kernels.dsl.arguments import pointer, scalar, size
from ruda.kernels.plan import Builder, Ref, Scalar
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.map import copied, emit_copy, emit_map
from ruda.kernels.skeletons.multi import cpu, gpu
from ruda.kernels.skeletons.multi.problem import MultiProblem, Slot, Totals, finish_totals

__all__ = ["Column", "Totals", "emit_multi_map"]

# A member for each row, or one element or number that all rows share.
Column: TypeAlias = Sequence[Ref] | Sequence[Scalar] | Ref | Scalar
Row: TypeAlias = Sequence[Any]

# A pointer comes with an offset. The spare bytes are for flags, padding, the totals and a back end's own arguments.
_POINTER_BYTES, _INDEX_BYTES, _SPARE_BYTES = 16, 8, 56
_FEW_ROWS = 8


def _is_uniform(column: Sequence[Any], first: Sequence[Any]) -> bool:
    return isinstance(column[0], Scalar) or (all(x.size == 1 for x in column) and any(x.size != 1 for x in first))


class _Table:
    """The columns that are lists, each once and the outputs first, and where the formula's operands are."""

    def __init__(self, outputs: Sequence[Sequence[Ref]], inputs: Sequence[Column]) -> None:
        lists: list[Any] = [*outputs]
        self.shared: list[Ref | Scalar] = []
        sources = []
        for column in inputs:
            if isinstance(column, Ref | Scalar):
                sources.append((True, len(self.shared)))
                self.shared.append(column)
            elif column in outputs:
                sources.append((False, lists.index(column)))
            else:
                sources.append((False, len(lists)))
                lists.append(column)
        self.sources, self.outputs = tuple(sources), len(outputs)
        self.is_in_place = any(not is_shared and at < len(outputs) for is_shared, at in sources)
        self.uniform = tuple(_is_uniform(column, lists[0]) for column in lists)
        self.rows: list[Row] = list(zip(*lists, strict=True))

    def arrays(self, row: Row) -> list[Ref]:
        return [x for x, is_uniform in zip(row, self.uniform, strict=True) if not is_uniform]

    def inputs(self, row: Row) -> list[Ref | Scalar]:
        return [(self.shared if is_shared else row)[at] for is_shared, at in self.sources]

    def is_flat(self, row: Row) -> bool:
        """Whether its arrays are real, have no gaps, and have their elements in the same order."""
        shape, order = row[0].shape, memory_order(row[0])
        return all(x.shape == shape and x.dtype not in COMPLEX_PART and is_dense(x, order) for x in self.arrays(row))

    def flat_copy(self, plan: Builder, row: Row) -> Row:
        pairs = zip(row, self.uniform, strict=True)
        return [x if is_uniform else copied(plan, x, order=memory_order(row[0])) for x, is_uniform in pairs]


def _argument(x: Ref | Scalar) -> Any:
    return pointer(x) if isinstance(x, Ref) else scalar(x)


def _argument_bytes(operands: Row) -> int:
    return sum(_POINTER_BYTES if isinstance(x, Ref) else max(x.dtype.itemsize, 4) for x in operands)


def _integers(*numbers: int) -> Any:
    return np.array(numbers, int32)


class _Launcher:
    """Cuts rows into chunks, one for each work-group. It keeps the range of chunks that each row has."""

    def __init__(self, plan: Builder, table: _Table, formula: Callable[..., Any], totals: Totals | None) -> None:
        self._plan, self._table, self._formula, self._totals = plan, table, formula, totals
        self._schedule = cpu if plan.runtime.schedule == "cpu" else gpu
        self._group, self._chunk = self._schedule.group_and_chunk(plan.runtime)
        self._spans, self._chunks = [(0, 0)] * len(table.rows), 0
        if totals:
            chunks = sum(axes.ceil_div(row[0].size, self._chunk) for row in table.rows)
            self._partials = plan.empty(dense((max(chunks, 1) * totals.terms,), totals.dtype))

    def add(self, rows: dict[int, Row]) -> None:
        """Flat rows, by their positions."""
        alike: defaultdict[tuple[Hashable, bool], list[int]] = defaultdict(list)
        for position, row in rows.items():
            is_aligned = self._schedule.is_aligned(self._table.arrays(row))
            alike[tuple(x.dtype for x in row), is_aligned].append(position)
        room = self._plan.runtime.limits.argument_bytes - _SPARE_BYTES - _argument_bytes(self._table.shared)
        for (_, is_aligned), positions in alike.items():
            slots = max(room // (_argument_bytes(rows[positions[0]]) + _INDEX_BYTES), 1)
            slots = min(slots, _FEW_ROWS) if len(self._table.rows) <= _FEW_ROWS else slots
            for first in range(0, len(positions), slots):
                self._launch({at: rows[at] for at in positions[first : first + slots]}, slots, is_aligned)

    def _launch(self, rows: dict[int, Row], slots: int, is_aligned: bool) -> None:
        table, totals, first, filled = self._table, self._totals, self._chunks, []
        for position, row in rows.items():
            start, self._chunks = self._chunks, self._chunks + axes.ceil_div(row[0].size, self._chunk)
            self._spans[position] = start, self._chunks
            filled.append(Slot(tuple(map(_argument, row)), size((start - first) * self._chunk + row[0].size)))
        idle = Slot(filled[-1].members, size((self._chunks - first) * self._chunk))
        problem = MultiProblem(
            formula=self._formula,
            slots=(*filled, *[idle] * (slots - len(filled))),
            uniform=table.uniform,
            shared=tuple(map(_argument, table.shared)),
            sources=table.sources,
            outputs=table.outputs,
            chunk=self._chunk,
            totals=totals,
            partials=pointer(self._partials.shifted(first * totals.terms)) if totals else None,
        )
        arrays = [x for row in rows.values() for x in table.arrays(row)]
        options = self._schedule.options(self._plan.runtime, arrays, is_aligned, table.is_in_place)
        work = 100.0 * sum(row[0].size for row in rows.values())
        self._plan.launch(self._schedule.KERNEL, self._chunks - first, self._group, work, problem=problem, **options)

    def finish(self, totals: Totals) -> Ref:
        plan, count = self._plan, len(self._spans)
        out, spans = plan.empty(dense((count,), totals.out)), plan.constant(_integers, *chain(*self._spans))
        arguments = {"partials": pointer(self._partials), "spans": pointer(spans), "out": pointer(out)}
        plan.launch(finish_totals, count, self._group, self._chunks, totals=totals, **arguments)
        return out


def emit_multi_map(
    plan: Builder,
    formula: Callable[..., Any],
    outputs: Sequence[Sequence[Ref]],
    inputs: Sequence[Column],
    totals: Totals | None = None,
) -> Ref | None:
    """`emit_map` for each row, whose outputs are its members of `outputs`. No row may write what another uses.

    The first list has arrays. Those of another have the same shapes, or else one element each. Rows that have gaps or
    mixed layouts take a launch each. With `totals`, the arrays must be real, the formula gives some terms after the
    outputs, and the result has an element for each row.
    """
    table, flat, staged = _Table(outputs, inputs), {}, []
    for position, row in enumerate(table.rows):
        if table.is_flat(row) and (totals or not plan.is_dry):
            flat[position] = row
        elif totals:
            flat[position] = table.flat_copy(plan, row)
            staged += list(zip(row[: table.outputs], flat[position], strict=False))
        else:
            emit_map(plan, formula, row[: table.outputs], table.inputs(row))
    launcher = _Launcher(plan, table, formula, totals)
    launcher.add(flat)
    for target, source in staged:
        emit_copy(plan, target, source)
    return launcher.finish(totals) if totals else None
