"""Winograd on a CPU with the filters' spectra in memory: the kernel that writes them once, and the one that reads them.

With nothing to transform, a work-group can take several panels of output channels, which share each block of the
source's spectra while it is in the first cache. The filters' spectra stream past, and are fetched a block ahead.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ruda.core.dtypes import int32, uint16
from ruda.dnn.convolution._winograd.cpu import Products, transform_back
from ruda.dnn.convolution._winograd.cpu_doubts import Doubts, Halfway
from ruda.dnn.convolution._winograd.cpu_spectra import SKEW, Channels, Extremes, Panel, Spectra, transform_filters
from ruda.dnn.convolution._winograd.tiles import Tiles
from ruda.dnn.convolution._winograd.transforms import Transform
from ruda.kernels.dsl import Pointer, RegisterTile, Value, device, group_id, kernel, local_array, minimum, where
from ruda.kernels.dsl.intrinsics import as_value
from ruda.kernels.skeletons.axes import Divisor, Index, Shape
from ruda.kernels.skeletons.gemm import Strided
from ruda.kernels.skeletons.gemm.cpu import Tile
from ruda.kernels.skeletons.streams import LINE_BYTES

# Register tiles of these two heights cover any even number of tiles from the shorter up.
TALL, SHORT = 6, 4


@dataclass(frozen=True)
class FilterSpectra:
    """`[group][panel][point][layer][channel][filter]`. After a panel's points come its `Extremes`.

    `taps` are the filters themselves, in panels. A group has `outputs` filters in `panels`, and `k` counts the
    channels of all layers.
    """

    data: Pointer
    taps: Strided
    transforms: tuple[Transform, Transform]
    tile: Tile
    panels: Divisor
    inputs: Value
    outputs: Value
    k: Value

    @staticmethod
    def lines(points: int, k: Index) -> Index:
        """The rows of one panel."""
        return (points + 1) * k + 2

    @property
    def points(self) -> int:
        return self.transforms[0].points * self.transforms[1].points

    def at(self, group: Index, number: Index, point: Index, channel: Index) -> Pointer:
        first = (group * self.panels.size + number) * self.lines(self.points, self.k)
        return self.data + (first + point * self.k + channel) * self.tile.width

    def panel(self, number: Index) -> Panel:
        first, (down, across) = as_value(number * self.tile.width), self.transforms
        count = minimum(self.tile.width, self.outputs - first)
        return Panel(self.taps, None, None, self.tile, down.taps * across.taps, self.inputs, first, count)

    def extremes(self, group: Index, number: Index) -> Extremes:
        largest = self.at(group, number, self.points, 0)
        return Extremes(largest, largest + self.tile.width, self.k)


@kernel(distinct_buffers=True)
def winograd_filters_cpu(filters: FilterSpectra, layers: Value) -> None:
    group, number = filters.panels.divmod(group_id())
    extremes, pitch = filters.extremes(group, number), filters.k * filters.tile.width
    extremes.clear(filters.tile)
    for layer in range(layers):
        block = Channels(filters.at(group, number, 0, layer * filters.inputs), layer, 0, filters.inputs)
        transform_filters(filters.transforms, filters.panel(number), group, block, pitch, extremes)


class Tasks(NamedTuple):
    """A work-group takes a unit of tiles and up to `panels`, with room for the sums of `room` pairs of the two.

    Each register tile prefetches the next block of filters at `pace`, and `ahead` elements of the source's next block.
    """

    panels: Value
    room: int
    pace: Value
    ahead: Value


@device
def _multiply(products: Products, tile: Tile, tiles: Value, tasks: Tasks, upcoming: tuple[Pointer, Pointer]) -> None:
    """All of a unit's tiles, by one block of one panel."""
    (filters, source), row = upcoming, as_value(0).astype(tiles.dtype)
    while row < tiles:
        for at in range(0, tasks.ahead, LINE_BYTES // source.dtype.itemsize):
            source.prefetch(at)
        if (tiles - row <= SHORT) | ((tiles - row > TALL) & (tiles - row <= 2 * SHORT)):
            products.add(tile._replace(rows=SHORT), row, filters, tasks.pace)
            row += SHORT
        else:
            products.add(tile._replace(rows=TALL), row, filters, tasks.pace)
            row += TALL
        filters, source = filters + products.channels * tasks.pace, source + tasks.ahead


@kernel(distinct_buffers=True)
def winograd_prepared_cpu(
    tiles: Tiles, spectra: Spectra, filters: FilterSpectra, tasks: Tasks, grid: Shape, share: Value
) -> None:
    dtype, tile = spectra.data.dtype, filters.tile
    sums = local_array(dtype, tiles.points * (tasks.room * tile.width + SKEW))
    halfway = local_array(dtype, Halfway.lines(tiles) * tile.width)
    listed = local_array(uint16, tasks.room * tiles.area)
    slot, part = grid.coordinates(group_id())
    unit, first = spectra.unit(tiles, slot), part * tasks.panels
    panels = where(unit.count > 0, minimum(tasks.panels, filters.panels.size - first), 0)
    # The sums are `[panel][point][tile][filter]`, so that a finished panel's are room for its doubtful outputs.
    sum_pitch = spectra.tiles * tile.width + SKEW
    source_share = tasks.ahead * ((unit.count + TALL - 1) // TALL)

    def blocks(point: Index, step: Index) -> tuple[Channels, Pointer, Pointer]:
        block = spectra.step(tiles, unit, step)
        of_filters = filters.at(unit.group, first, point, block.layer * tiles.inputs + block.first)
        return block, block.spectra + point * spectra.point_pitch, of_filters

    panel_pitch = filters.lines(tiles.points, filters.k) * tile.width
    for point in range(tiles.points):
        for step in range(spectra.steps):
            (block, runs, weights), is_last = blocks(point, step), step + 1 == spectra.steps
            _, next_runs, next_weights = blocks(where(is_last, point + 1, point), where(is_last, 0, step + 1))
            for number in range(panels):
                target, of_panel = sums + (number * tiles.points + point) * sum_pitch, weights + number * panel_pitch
                upcoming = where(number + 1 < panels, of_panel + panel_pitch, next_weights)
                products = Products(runs, spectra.channels, of_panel, block.count, target, step == 0)
                _multiply(products, tile, unit.count, tasks, (upcoming, next_runs + number * source_share))
    for number in range(panels):
        panel, extremes = filters.panel(first + number), filters.extremes(unit.group, first + number)
        doubts = Doubts(tiles, spectra, unit, panel, extremes, share, listed, RegisterTile(1, 1, int32))
        finished = sums + number * tiles.points * sum_pitch
        for at in range(unit.count):
            transform_back(doubts, at, finished + at * tile.width, sum_pitch, halfway)
        doubts.compute_directly(finished)
