"""The operands of a row program, simplified on the host and addressed on the device."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ruda.core.dtypes import DType, compute_type
from ruda.core.metadata import expand, memory_order
from ruda.kernels.dsl import Pointer, Value
from ruda.kernels.dsl.arguments import index, pointer, size
from ruda.kernels.plan import Ref
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.axes import Index, Shape, dot
from ruda.kernels.skeletons.prologue import Prologue, expanded


@dataclass(frozen=True)
class Operand:
    """Its strides between rows and within one, and the `step` between lanes. It `streams` if no element repeats."""

    name: str
    data: Pointer
    outer: tuple[Index, ...]
    inner: tuple[Index, ...]
    step: Index
    streams: bool

    @property
    def is_output(self) -> bool:
        return self.name.startswith("out")

    def offset(self, row: Sequence[Index], within: Sequence[Index] = ()) -> Index:
        """Of the element whose remaining coordinates are zero."""
        return dot(row, self.outer) + dot(within, self.inner[: len(within)])


@dataclass(frozen=True)
class RowProblem:
    """The lanes of a vector lie `along` the last axis of a row, or else across neighbouring rows.

    An input with one of the `prologues` is computed from the operands that `parts_of` its name gives.
    """

    program: Callable[[Any], None]
    operands: tuple[Operand, ...]
    outer: Shape
    length: Value
    along: bool
    prologues: tuple[tuple[str, Prologue], ...]

    @property
    def dtype(self) -> DType:
        return compute_type(self.operands[0].data.dtype)

    def find(self, name: str) -> Operand | None:
        return next((x for x in self.operands if x.name == name), None)


def parts_of(name: str, prologue: Prologue) -> list[str]:
    return [name, *(f"{name}_part_{number}" for number in range(1, prologue.count))]


class Operands:
    """The layouts have the `outer` axes, between rows, and then the `inner` ones: merged, and at least one of each."""

    def __init__(self, given: Mapping[str, Ref | None], reduced: Sequence[int]) -> None:
        found = {name: expanded(x) for name, x in given.items() if x is not None}
        self._prologues = tuple((name, prologue) for name, (prologue, _) in found.items() if prologue.formula)
        parts = (zip(parts_of(name, prologue), views, strict=True) for name, (prologue, views) in found.items())
        present = {name: x for pairs in parts for name, x in pairs}
        spread = [expand(x, next(iter(present.values())).shape) for x in present.values()]
        order = memory_order(*spread)
        self.outer, between = axes.merged(spread, [axis for axis in order if axis not in reduced])
        self.inner, within = axes.merged(spread, [axis for axis in order if axis in reduced])
        self.layouts = {
            name: x._replace(shape=self.outer + self.inner, strides=outer + inner)
            for name, x, outer, inner in zip(present, spread, between, within, strict=True)
        }
        self.lead, *_ = self.layouts.values()
        self.rows, self.length = math.prod(self.outer), math.prod(self.inner)
        self.work = 100.0 * max(self.lead.size, self.rows)

    def lane_axis(self, along: bool) -> int:
        return len(self.outer) - 1 + along * len(self.inner)

    @property
    def rows_are_nearer(self) -> bool:
        """Whether neighbouring rows lie closer together than the neighbours in a row."""
        across, along = (abs(self.lead.strides[self.lane_axis(way)]) for way in (False, True))
        return self.inner[-1] <= 1 or (self.outer[-1] > 1 and across < along)

    def problem(self, program: Callable[[Any], None], along: bool) -> RowProblem:
        rank, lane_axis = len(self.outer), self.lane_axis(along)

        def operand(name: str, x: Ref) -> Operand:
            strides: list[Index] = [index(stride) for stride in x.strides]
            strides[lane_axis] = step = axes.stride_of(x.strides[lane_axis])
            streams = all(stride or n == 1 for n, stride in zip(x.shape, x.strides, strict=True))
            return Operand(name, pointer(x), tuple(strides[:rank]), tuple(strides[rank:]), step, streams)

        operands = tuple(operand(name, x) for name, x in self.layouts.items())
        return RowProblem(program, operands, Shape.of(self.outer), size(self.length), along, self._prologues)
