"""How the direct kernels walk a problem, an *item* at a time: a strip of outputs along one axis, each a vector.

The geometry along the strip is compiled in, so each input is loaded once for all the outputs and taps that use it.
The taps along the other axes make a run-time loop, and each leads to a *line* of inputs. The lanes lie across the
channels, and the strip along the width. For a planar image on a GPU, threads lie along the width, and the strip
goes down the height.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ruda.core.dtypes import DType, bool_
from ruda.dnn.convolution._images import Image, is_within
from ruda.dnn.convolution._problems import Correlation
from ruda.kernels.dsl import (
    Pointer,
    Value,
    constant,
    device,
    global_id,
    group_id,
    maximum,
    minimum,
    shuffle,
    vector,
    where,
)
from ruda.kernels.dsl.arguments import index, on_host, reach, size
from ruda.kernels.skeletons.axes import Divisor, Index, Shape, is_unit
from ruda.kernels.skeletons.gemm import Slide
from ruda.kernels.skeletons.streams import LINE_BYTES

# The outputs of a strip that use one input, each with its tap.
Uses = tuple[tuple[int, int], ...]


class Strip(NamedTuple):
    """`reads` are counted from the strip's first input, which is `advance` after that of the one before."""

    axis: int
    length: int
    kernel: int
    advance: int
    reads: tuple[tuple[int, Uses], ...]


class Lanes(NamedTuple):
    """Each `per_group` lanes share a group or, if that is 0, all do. With `along_width` there is one lane."""

    size: int
    per_group: int = 0
    along_width: bool = False


@dataclass(frozen=True)
class Axis:
    inputs: Value
    outputs: Value
    stride: Divisor
    before: Value
    dilation: Value

    @staticmethod
    def of(slide: Slide, inputs: int, outputs: int) -> Axis:
        return Axis(size(inputs), size(outputs), Divisor.of(slide.stride), index(slide.before), size(slide.dilation))


def reach_of(problem: Correlation) -> Value:
    """How far padding can take an offset from the image."""
    source, total = problem.source, 0
    for axis, (stride, before, dilation) in enumerate(problem.slides, 2):
        span = source.shape[axis] + abs(before) + problem.kernel[axis - 2] * dilation
        total += (span + (2 * problem.out.shape[axis] + 16) * stride) * max(abs(source.strides[axis]), 1)
    return reach(total)


class Item(NamedTuple):
    """The lanes before `stale` repeat those of the item before, as in the last vector of a ragged axis."""

    sample: Index
    position: list[Index]
    group: Index
    output: Index
    stale: Index


class Line(NamedTuple):
    """`first` is the coordinate of the strip's first input."""

    offset: Index
    first: Index
    inside: Value


@dataclass(frozen=True)
class Tasks:
    """A CPU work-group takes `sites` by `units` items."""

    grid: Shape
    sites: Value
    units: Value


@dataclass(frozen=True)
class Walk:
    """An item is at a *site* in the images, and has a *unit* of the output channels.

    `inputs` and `outputs` count the channels of a group. `length` counts those that vectors are cut from.
    """

    source: Image
    axes: tuple[Axis, ...]
    strip: Strip
    lanes: Lanes
    transposed: bool
    dtype: DType
    inputs: Index
    outputs: Index
    grid: Shape
    sites: Value
    units: Value
    units_per_group: Divisor
    outer: Shape
    outer_taps: Value
    length: Value
    may_be_ragged: bool
    reach: Value

    def _item(self, sample: Index, position: list[Index], group: Index, first: Index) -> Item:
        start = minimum(first, self.length - self.lanes.size) if self.may_be_ragged else first
        if self.lanes.per_group:
            return Item(sample, position, start // self.lanes.per_group, 0, first - start)
        return Item(sample, position, group, start, first - start)

    @device
    def visit(self, site: Index, unit: Index, work: Callable[[Item], None]) -> None:
        sample, *position = self.grid.coordinates(site)
        position = [at * self.strip.length if axis == self.strip.axis else at for axis, at in enumerate(position)]
        group, unit = (0, unit) if self.lanes.per_group else self.units_per_group.divmod(unit)
        lanes = self.lanes.size
        first = unit * lanes
        if self.may_be_ragged:
            # The last whole vector and the one that overlaps it go together, so no two work-groups share an element.
            for start in range(first, where(first + 2 * lanes > self.length, self.length, first + lanes), lanes):
                work(self._item(sample, position, group, start))
        else:
            work(self._item(sample, position, group, first))

    @device
    def visit_task(self, tasks: Tasks, work: Callable[[Item], None]) -> None:
        """This CPU work-group's items."""
        sites, units = self.task(tasks)
        for site in range(*sites):
            for unit in range(*units):
                self.visit(site, unit, work)

    def task(self, tasks: Tasks) -> tuple[tuple[Value, Value], tuple[Value, Value]]:
        row, column = tasks.grid.coordinates(group_id())
        site, unit = row * tasks.sites, column * tasks.units
        return (site, minimum(site + tasks.sites, self.sites)), (unit, minimum(unit + tasks.units, self.units))

    def thread(self, items: Shape) -> list[Index]:
        """This GPU thread's site, unit and further coordinates. Neighbouring threads are neighbours in memory."""
        *others, slow, fast = items.coordinates(global_id())
        return [fast, slow, *others] if self.lanes.along_width else [slow, fast, *others]

    def coordinates(self, item: Item, along_strip: Index) -> list[Index]:
        """Those of one of an item's outputs."""
        position = [at + along_strip if axis == self.strip.axis else at for axis, at in enumerate(item.position)]
        return [item.sample, item.group * self.outputs + item.output, *position]

    def has_output(self, item: Item, along_strip: int) -> Value | bool:
        axis = self.strip.axis
        return along_strip == 0 or item.position[axis] + along_strip < self.axes[axis].outputs

    def tap(self, outer: Index, along_strip: int = 0) -> list[Index]:
        others = self.outer.coordinates(outer)
        return [*others[: self.strip.axis], along_strip, *others[self.strip.axis :]]

    def line(self, item: Item, outer: Index) -> Line:
        inside, found = constant(True, bool_), []
        for number, (axis, output, tap) in enumerate(zip(self.axes, item.position, self.tap(outer), strict=True)):
            at: Index
            if number == self.strip.axis:
                at = output // self.strip.length * self.strip.advance - axis.before
            elif self.transposed:
                spread = output + axis.before - tap * axis.dilation
                at, rest = axis.stride.divmod(maximum(spread, 0))
                inside &= (spread >= 0) & (rest == 0) & (at < axis.inputs)
            else:
                at = output * axis.stride.size - axis.before + tap * axis.dilation
                inside &= is_within(at, axis.inputs)
            found.append(at)
        offset = self.source.at([item.sample, item.group * self.inputs, *found])
        return Line(offset, found[self.strip.axis], inside)

    def _prefetch(self, image: Image, offset: Index, item: Item, skipped: int, pixels: int) -> None:
        """An item asks for its share of the next strip's `pixels`, in the order of memory.

        Items take a vector from each pixel of a strip in turn, which the hardware does not see as a stream.
        """
        if is_unit(image.step) and self.lanes.size > 1:
            channel = item.group * self.outputs + item.output
            start = image.data + offset + (skipped * image.strides[2 + self.strip.axis] + channel * (pixels - 1))
            for ahead in range(0, pixels * self.lanes.size, LINE_BYTES // image.data.dtype.itemsize):
                start.prefetch(ahead)

    def prefetch_outputs(self, image: Image, item: Item) -> None:
        self._prefetch(image, image.at(self.coordinates(item, 0)), item, self.strip.length, self.strip.length)

    def prefetch_inputs(self, line: Line, item: Item) -> None:
        for last, _ in self.strip.reads[-1:]:
            self._prefetch(self.source, line.offset, item, last + 1, self.strip.advance)

    def _across(self, pixel: Pointer, channel: Index) -> Value:
        (lanes, per_group, _), step = self.lanes, self.source.step
        if per_group and isinstance(self.inputs, int) and is_unit(step):
            picked = [lane // per_group * self.inputs + on_host(channel) for lane in range(lanes)]
            whole = pixel.load(0, lanes // per_group * self.inputs, aligned=self.source.aligned)
            return whole if picked == list(range(whole.lanes)) else shuffle(whole, whole, picked)
        pixel += channel * self.source.strides[1]
        if not per_group:
            return pixel[0]
        values = [pixel[g * self.inputs * step] for g in range(lanes // per_group)]
        return vector([values[lane // per_group] for lane in range(lanes)])

    def has_input(self, line: Line, distance: Index) -> Value:
        return is_within(line.first + distance, self.axes[self.strip.axis].inputs)

    def input(self, line: Line, channel: Index, distance: Index) -> Value:
        """The one that lies `distance` after the strip's first, in one channel of the group."""
        start = self.source.data + line.offset
        return self._across(start + distance * self.source.strides[2 + self.strip.axis], channel)

    @device
    def read(self, line: Line, channel: Index, use: Callable[[Value, Uses], None]) -> None:
        """Hand each input of a line to `use`."""
        for distance, uses in self.strip.reads:
            if self.has_input(line, distance):
                use(self.input(line, channel, distance), uses)
