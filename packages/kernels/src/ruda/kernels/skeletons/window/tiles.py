"""Boxes of outputs, which are a CPU's pieces of work."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ruda.kernels._runtime.interface import Runtime
from ruda.kernels.dsl import Value, device, group_id, minimum
from ruda.kernels.dsl.arguments import size
from ruda.kernels.dsl.intrinsics import as_value, assume_nonnegative
from ruda.kernels.skeletons.axes import Index, Shape, ceil_div, cpu_share
from ruda.kernels.skeletons.window.spans import Span, Window

Box = Sequence[tuple[Value, Value]]


@dataclass(frozen=True)
class Tiles:
    """A tile is one box of one set of channels of one image. A work-group takes `share` neighbouring ones."""

    grid: Shape
    sides: tuple[Value, ...]
    lengths: tuple[Value, ...]
    count: Value
    share: Value

    @staticmethod
    def of(
        runtime: Runtime, batch: int, sets: int, sides: Sequence[int], lengths: Sequence[int], least: int
    ) -> tuple[Tiles, int]:
        """With the number of work-groups, each of which has at least `least` tiles."""
        grid = (batch, sets, *map(ceil_div, lengths, sides))
        count = math.prod(grid)
        share = cpu_share(runtime, count, least)
        tiles = Tiles(Shape.of(grid), (*map(size, sides),), (*map(size, lengths),), size(count), size(share))
        return tiles, ceil_div(count, share)

    def own(self) -> tuple[Value, Value]:
        return group_id() * self.share, minimum((group_id() + 1) * self.share, self.count)

    def locate(self, tile: Index) -> tuple[Value, Value, Box]:
        """The image, the set of channels, and where the box starts and stops along each axis."""
        batch, channels, *corner = (assume_nonnegative(as_value(at)) for at in self.grid.coordinates(tile))
        sizes = zip(corner, self.sides, self.lengths, strict=True)
        return batch, channels, [(at * side, minimum((at + 1) * side, length)) for at, side, length in sizes]


def box_sides(lengths: Sequence[int], most: int) -> list[int]:
    """Those of nearly equal, unbroken boxes of at most `most` positions."""
    sides: list[int] = []
    for length in reversed(lengths):
        sides.insert(0, ceil_div(length, ceil_div(length, most)))
        most = max(most // length, 1)
    return sides


@device
def walk(
    windows: Sequence[Window],
    box: Box,
    visit: Callable[[Sequence[Value], Sequence[Span]], None],
    target: Sequence[Value] = (),
    spans: Sequence[Span] = (),
) -> None:
    """Call `visit` with each position of the box and its windows."""
    if len(target) == len(box):
        visit(target, spans)
    else:
        for step in range(*box[len(target)]):
            position = as_value(step)
            walk(windows, box, visit, (*target, position), (*spans, windows[len(target)].span(position)))
