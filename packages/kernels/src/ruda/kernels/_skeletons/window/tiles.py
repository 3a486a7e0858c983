"""Boxes of outputs, which are a CPU's pieces of work."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ruda.kernels._skeletons.axes import Shape, ceil_div
from ruda.kernels._skeletons.window.spans import Span, Window
from ruda.kernels.dsl import Value, device, group_id, minimum
from ruda.kernels.dsl._arguments import size
from ruda.kernels.dsl._values import as_value, assume_nonnegative

Box = Sequence[tuple[Value, Value]]


@dataclass(frozen=True)
class Tiles:
    """A work-group has one box of one set of channels. The last channels of an image are a set of any size."""

    grid: Shape
    sides: tuple[Value, ...]
    lengths: tuple[Value, ...]

    @staticmethod
    def of(batch: int, sets: int, sides: Sequence[int], lengths: Sequence[int]) -> tuple[Tiles, int]:
        """With their number."""
        grid = (batch, sets, *map(ceil_div, lengths, sides))
        return Tiles(Shape.of(grid), tuple(map(size, sides)), tuple(map(size, lengths))), math.prod(grid)

    def own(self) -> tuple[Value, Value, Box]:
        """The image, the set of channels, and where the box starts and stops along each axis."""
        batch, channels, *places = (assume_nonnegative(as_value(at)) for at in self.grid.coordinates(group_id()))
        sizes = zip(places, self.sides, self.lengths, strict=True)
        return batch, channels, [(at * side, minimum((at + 1) * side, length)) for at, side, length in sizes]


@device
def walk(
    windows: Sequence[Window], box: Box, visit: Callable[[Sequence[Value], Sequence[Span]], None],
    target: Sequence[Value] = (), spans: Sequence[Span] = (),
) -> None:  # fmt: skip
    """Call `visit` with each position of the box and its windows."""
    if len(target) == len(box):
        visit(target, spans)
    else:
        for position in range(*box[len(target)]):
            walk(windows, box, visit, (*target, position), (*spans, windows[len(target)].span(position)))
