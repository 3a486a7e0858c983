"""For a weight gradient on a CPU: the spectra of the source and of the gradient, a slice of tiles at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ruda.dnn.convolution._images import Image
from ruda.dnn.convolution._winograd import bounds
from ruda.dnn.convolution._winograd.tiles import Tiles
from ruda.kernels.dsl import Pointer, Value, device, group_id, kernel, local_array, minimum, unrolled, where
from ruda.kernels.skeletons.axes import Index, Shape
from ruda.kernels.skeletons.gemm.cpu import Tile
from ruda.kernels.skeletons.streams import LINE_BYTES

# A work-group transforms so many panels.
PANELS_AT_ONCE = 4


@dataclass(frozen=True)
class Slice:
    """The launches of this `number` take `count` tiles. All that come before take `each`."""

    number: Value
    each: Value
    count: Value


@dataclass(frozen=True)
class Panels:
    """An image's spectra as `[group][panel][point][tile][channel]`. After the `points` come the largest magnitudes.

    A group has `count` panels of `width` of its `channels`. The last steps back over the one before.
    """

    data: Pointer
    channels: Value
    count: Value
    pitch: Value
    points: int
    width: int

    def first_channel(self, panel: Index) -> Value:
        return minimum(panel * self.width, self.channels - self.width)

    def line(self, group: Index, panel: Index, point: Index) -> Pointer:
        return self.data + ((group * self.count + panel) * (self.points + 1) + point) * self.pitch


@dataclass(frozen=True)
class _Operand:
    """An image with tiles of `side` by `side`. `pixel` gives a group's offset at one, and whether it exists."""

    image: Image
    panels: Panels
    side: int
    pixel: Callable[[Index, Index], tuple[Index, Value]]
    transform: Callable[[Sequence[Value]], list[Value]]


@device
def _transform_tile(
    tiles: Tiles, operand: _Operand, group: Index, first_panel: Index, slot: Index, halfway: Pointer, tile: Tile
) -> None:
    """Down the columns into `halfway`, which is `[panel][row][column][channel]`, and then along its rows."""
    image, panels, side, points = operand.image, operand.panels, operand.side, tiles.down.points
    count, to_next_tile = minimum(panels.count - first_panel, PANELS_AT_ONCE), tiles.across.outputs * image.strides[-1]

    def held(panel: Index, row: Index, column: Index) -> Pointer:
        return halfway + ((panel * (points + 1) + row) * side + column) * tile.width

    for column in range(side):
        pixels = [operand.pixel(row, column) for row in unrolled(side)]
        runs = [(image.data + where(inside, offset, 0), inside) for offset, inside in pixels]
        for panel in range(count):
            first = panels.first_channel(first_panel + panel)
            for run, _ in runs:
                for c in unrolled(0, tile.width, LINE_BYTES // image.data.dtype.itemsize):
                    (run + to_next_tile).prefetch(first + c)
            for c in unrolled(0, tile.width, tile.lanes):
                values = [
                    where(inside, run.load(first + c, tile.lanes).astype(halfway.dtype), 0) for run, inside in runs
                ]
                for row, value in enumerate([*operand.transform(values), bounds.largest([abs(x) for x in values])]):
                    held(panel, row, column).store(c, value)
    for panel in range(count):
        target = panels.line(group, first_panel + panel, 0) + slot * tile.width
        for row in range(points):
            lines = [target + (row * points + column) * panels.pitch for column in unrolled(points)]
            for c in unrolled(0, tile.width, tile.lanes):
                values = [held(panel, row, column).load(c, tile.lanes) for column in unrolled(side)]
                for line, value in zip(lines, operand.transform(values), strict=True):
                    line.store(c, value)
            # There are more streams than the hardware follows.
            for line in lines:
                line.prefetch(tile.width)
        for c in unrolled(0, tile.width, tile.lanes):
            most = bounds.largest([held(panel, points, column).load(c, tile.lanes) for column in unrolled(side)])
            target.store(tiles.points * panels.pitch + c, most)


@kernel(distinct_buffers=True)
def winograd_weight_spectra_cpu(
    tiles: Tiles, of_source: Panels, of_grad: Panels, part: Slice, grid: Shape, share: Value, tile: Tile
) -> None:
    """A work-group takes `share` tiles of a few panels of both images. The gradient stands in for the result."""
    transform, grad = tiles.down, tiles.result.out
    halfway = local_array(of_source.data.dtype, PANELS_AT_ONCE * (transform.points + 1) * transform.points * tile.width)
    block, group, chunk = grid.coordinates(group_id())
    for slot in range(block * share, minimum((block + 1) * share, part.count)):
        corner = tiles.corner(part.number * part.each + slot)

        def source_pixel(row: Index, column: Index, corner: list[Index] = corner) -> tuple[Index, Value]:
            return tiles.input(corner, group, 0, row, column)

        def grad_pixel(row: Index, column: Index, corner: list[Index] = corner) -> tuple[Index, Value]:
            coordinates, exists = tiles.output(corner, group * tiles.outputs, row, column)
            return grad.at(coordinates), exists

        for operand in (
            _Operand(tiles.source, of_source, transform.points, source_pixel, transform.of_inputs),
            _Operand(grad, of_grad, transform.outputs, grad_pixel, transform.of_gradients),
        ):
            _transform_tile(tiles, operand, group, chunk * PANELS_AT_ONCE, slot, halfway, tile)
