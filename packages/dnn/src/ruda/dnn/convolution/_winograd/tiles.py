"""Where the tiles lie in the source and in the result. A dilated kernel has tiles that are dilated alike."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from ruda.core.dtypes import bool_
from ruda.dnn.convolution._images import CHANNELS, Image, Result, is_within
from ruda.dnn.convolution._problems import Correlation
from ruda.dnn.convolution._winograd.transforms import Transform
from ruda.kernels.dsl import Value, constant
from ruda.kernels.dsl.arguments import index, reach, size
from ruda.kernels.skeletons.axes import Divisor, Index, Shape
from ruda.kernels.skeletons.map import unchanged


def transforms_of(problem: Correlation, tile: int) -> list[Transform]:
    leading = [Transform(1)] * (len(problem.slides) - 2)
    return leading + [Transform(tile if taps == 3 else 1) for taps in problem.kernel[-2:]]


def _grid(problem: Correlation, tile: int) -> list[int]:
    counts = [problem.out.shape[0]]
    for transform, slide, outputs in zip(
        transforms_of(problem, tile), problem.slides, problem.out.shape[2:], strict=True
    ):
        whole, rest = divmod(outputs, transform.outputs * slide.dilation)
        counts.append(whole * slide.dilation + min(rest, slide.dilation))
    return counts


class Sizes(NamedTuple):
    """On the host. `layers` are the taps along the leading axes, and `taps` those along the last two."""

    groups: int
    outputs: int
    inputs: int
    tiles: int
    points: int
    quads: int
    layers: int
    taps: int

    @staticmethod
    def of(problem: Correlation, tile: int) -> Sizes:
        groups, outputs, inputs, *kernel = problem.filters.shape
        points = math.prod(transform.points for transform in transforms_of(problem, tile))
        quads = math.prod(transform.pairs for transform in transforms_of(problem, tile))
        tiles = math.prod(_grid(problem, tile))
        return Sizes(groups, outputs, inputs, tiles, points, quads, math.prod(kernel[:-2]), math.prod(kernel[-2:]))

    @property
    def factors(self) -> int:
        """The points, and after them the factors of the peak and of each quad's floor."""
        return self.points + 1 + self.quads


@dataclass(frozen=True)
class _Axis:
    transform: Transform
    inputs: Value
    outputs: Value
    before: Value
    dilation: Divisor


@dataclass(frozen=True)
class Tiles:
    """`inputs` and `outputs` count the channels of a group."""

    source: Image
    result: Result
    axes: tuple[_Axis, ...]
    grid: Shape
    layers: Shape
    layer_count: Value
    count: Value
    inputs: Value
    outputs: Value
    # How far padding can take an offset from the image.
    reach: Value

    @staticmethod
    def of(problem: Correlation, tile: int) -> Tiles:
        source, sizes = problem.source, Sizes.of(problem, tile)
        each = list(
            zip(transforms_of(problem, tile), source.shape[2:], problem.out.shape[2:], problem.slides, strict=True)
        )
        spans = [n + m + abs(b) + (k + 6) * d for (_, n, m, (_, b, d)), k in zip(each, problem.kernel, strict=True)]
        return Tiles(
            source=Image.of(source, CHANNELS),
            result=Result.of(problem, CHANNELS),
            axes=tuple(_Axis(t, size(n), size(m), index(b), Divisor.of(d)) for t, n, m, (_, b, d) in each),
            grid=Shape.of(_grid(problem, tile)),
            layers=Shape.of(problem.kernel[:-2]),
            layer_count=size(sizes.layers),
            count=size(sizes.tiles),
            inputs=size(sizes.inputs),
            outputs=size(sizes.outputs),
            reach=reach(sum(span * max(abs(step), 1) for span, step in zip(spans, source.strides[2:], strict=True))),
        )

    def without_epilogue(self) -> Tiles:
        """For a kernel that only reads the source, so that it is compiled once for all epilogues."""
        return replace(self, result=Result(self.result.out, (), unchanged))

    @property
    def down(self) -> Transform:
        return self.axes[-2].transform

    @property
    def across(self) -> Transform:
        return self.axes[-1].transform

    @property
    def points(self) -> int:
        return self.down.points * self.across.points

    @property
    def quads(self) -> int:
        return self.down.pairs * self.across.pairs

    @property
    def taps(self) -> int:
        return self.down.taps * self.across.taps

    @property
    def area(self) -> int:
        """The outputs of a tile."""
        return self.down.outputs * self.across.outputs

    def quad(self, row: Index, column: Index) -> Index:
        return row // 2 * self.across.pairs + column // 2

    def corner(self, tile: Index) -> list[Index]:
        """The sample and the position of a tile's first output."""
        sample, *counts = self.grid.coordinates(tile)
        corner = [sample]
        for axis, count in zip(self.axes, counts, strict=True):
            if axis.transform.outputs > 1:
                block, phase = axis.dilation.divmod(count)
                count = block * axis.transform.outputs * axis.dilation.size + phase
            corner.append(count)
        return corner

    def input(self, corner: list[Index], group: Index, layer: Index, row: Index, column: Index) -> tuple[Index, Value]:
        """The offset of a group's first channel at one of a tile's inputs, and whether that is in the image."""
        inside, position = constant(True, bool_), []
        for axis, first, tap in zip(self.axes, corner[1:], [*self.layers.coordinates(layer), row, column], strict=True):
            position.append(first - axis.before + tap * axis.dilation.size)
            inside &= is_within(position[-1], axis.inputs)
        return self.source.at([corner[0], group * self.inputs, *position]), inside

    def output(self, corner: list[Index], channel: Index, row: Index, column: Index) -> tuple[list[Index], Value]:
        """The coordinates of one of a tile's outputs, and whether the result has it."""
        down, across = self.axes[-2:]
        y, x = corner[-2] + row * down.dilation.size, corner[-1] + column * across.dilation.size
        return [corner[0], channel, *corner[1:-2], y, x], (y < down.outputs) & (x < across.outputs)
