"""A map's operands, simplified on the host and addressed on the device."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ruda.core import Metadata
from ruda.core.dtypes import COMPLEX_PART, compute_type
from ruda.core.metadata import is_dense, memory_order, merge_axes, select_axes, with_axis
from ruda.kernels.dsl import Value
from ruda.kernels.dsl.arguments import index, size
from ruda.kernels.dsl.complex import Number
from ruda.kernels.plan import Ref, Scalar
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.axes import Index, Shape, dot
from ruda.kernels.skeletons.streams import Source, Stream, layout_of, scalar_input

_GATHER_RANK = 4
_LEAST_TILE = 16


@dataclass(frozen=True)
class Operand:
    """A `flat` one has no gaps, and the first output's order of axes. A `staged` one is read a tile at a time."""

    stream: Stream
    strides: tuple[Index, ...]
    flat: bool = False
    staged: bool = False

    @property
    def inner(self) -> Index:
        return self.strides[-1]

    def offset(self, coordinates: Sequence[Index]) -> Index:
        """Of the element whose remaining coordinates are zero."""
        return dot(coordinates, self.strides[: len(coordinates)])


@dataclass(frozen=True)
class MapProblem:
    """`shape` splits a flat index into the leading coordinates that a kernel does not loop over itself."""

    formula: Callable[..., Any]
    outputs: tuple[Operand, ...]
    inputs: tuple[Operand | Number, ...]
    shape: Shape
    count: Value

    def results(self, read: Callable[[int, Operand], Number]) -> list[tuple[Operand, Any]]:
        """Each output with its value, given a way to read an input, which gets its position among them."""
        values = self.formula(*(read(i, x) if isinstance(x, Operand) else x for i, x in enumerate(self.inputs)))
        return list(zip(self.outputs, values if isinstance(values, tuple) else (values,), strict=True))


class Operands:
    """The layouts with their axes merged, in the first output's memory order, and at least one axis.

    If an operand is transposed, the axis along which it is dense comes second to last. Slots count the outputs and
    then the inputs, and a scalar has no layout. `staged_bytes` is what local memory holds for each position of a tile.
    """

    def __init__(self, formula: Callable[..., Any], outputs: Sequence[Ref], inputs: Sequence[Source]) -> None:
        self.in_place = any(isinstance(x, Ref) and x.array is out.array for x in inputs for out in outputs)
        self._formula, self._all, self._outputs = formula, (*outputs, *inputs), len(outputs)
        given = {slot: layout_of(x, outputs[0].shape) for slot, x in enumerate(self._all) if not isinstance(x, Scalar)}
        self.layouts = dict(zip(given, _simplest(list(given.values())), strict=True))
        self.shape, self.size = self.layouts[0].shape, outputs[0].size
        self.dtypes = [layout.dtype for layout in given.values()]
        self.outputs = [self.layouts[slot] for slot in range(len(outputs))]
        self.inputs = [self.layouts.get(slot) for slot in range(len(outputs), len(self._all))]
        self.work = 100.0 * self.size
        arrays = (slot for slot, x in enumerate(inputs, len(outputs)) if isinstance(x, Ref))
        self.staged = [slot for slot in arrays if _is_worth_staging(self.layouts[slot])]
        self.staged_bytes = sum(compute_type(self.layouts[slot].dtype).itemsize for slot in self.staged)

    def in_tiles(self, tiles: Sequence[int]) -> dict[str, Any]:
        """The first arguments of a kernel that cuts the last two axes into tiles, and stages the transposed inputs."""
        rows, columns = map(size, self.shape[-2:])
        return dict(problem=self.problem(2, staging=True), tiles=Shape.of(tiles), rows=rows, columns=columns)

    def problem(self, looped: int, staging: bool = False, flattening: bool = False) -> MapProblem:
        """For a kernel that loops over the last few axes itself."""

        def operand(slot: int, source: Source) -> Any:
            if isinstance(source, Scalar):
                return scalar_input(source)
            layout = self.layouts[slot]
            *outer, inner = layout.strides
            strides = (*map(index, outer), axes.stride_of(inner)) if any(layout.strides) else layout.strides
            flat = flattening and is_dense(layout)
            return Operand(Stream.of(layout), strides, flat, staging and slot in self.staged)

        operands = tuple(operand(slot, source) for slot, source in enumerate(self._all))
        leading = self.shape[: len(self.shape) - looped]
        outputs, inputs = operands[: self._outputs], operands[self._outputs :]
        count = size(math.prod(leading) if self.size else 0)
        return MapProblem(self._formula, outputs, inputs, Shape.of(leading), count)


def _is_worth_staging(x: Metadata) -> bool:
    is_transposed = x.ndim > 1 and x.strides[-2] == 1 and abs(x.strides[-1]) > 1
    return is_transposed and min(x.shape[-2:]) >= _LEAST_TILE and x.dtype not in COMPLEX_PART


def _simplest(layouts: list[Metadata]) -> list[Metadata]:
    order = memory_order(*layouts)
    layouts = [select_axes(layout, order) for layout in layouts]
    shape, strides = merge_axes(layouts[0].shape, (layout.strides for layout in layouts))
    merged = [
        layout._replace(shape=shape or (1,), strides=steps or (1,))
        for layout, steps in zip(layouts, strides, strict=True)
    ]
    for layout in merged:
        if abs(layout.strides[-1]) > 1 and 1 in layout.strides[:-1]:
            near = layout.strides.index(1)
            *outer, inner = (axis for axis in range(layout.ndim) if axis != near)
            merged = [select_axes(each, (*outer, near, inner)) for each in merged]
            # Beside a gather a few more divisions cost little, and let ranks share a kernel.
            for _ in range(_GATHER_RANK - layout.ndim if layout.ndim > 2 else 0):
                merged = [with_axis(each, 0) for each in merged]
            break
    return merged
