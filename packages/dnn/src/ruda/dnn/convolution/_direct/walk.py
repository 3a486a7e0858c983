"""How the direct kernels walk a problem, an *item* at a time: a strip of outputs along one axis, each a vector.

The geometry along the strip is compiled in, so each input is loaded once for all the outputs and taps that use it.
The taps along the other axes make a run-time loop, and each leads to a *line* of inputs. The lanes lie across the
channels and the strip along the width or, for planar images, along the width and the strip down the height.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ruda.core._dtypes import DType, bool_, compute_type
from ruda.dnn.convolution._images import Image, is_within
from ruda.kernels._skeletons.axes import Divisor, Index, Shape, is_unit, lane_numbers
from ruda.kernels.dsl import (
    Pointer,
    Value,
    constant,
    device,
    global_id,
    group_id,
    local_array,
    maximum,
    minimum,
    shuffle,
    vector,
    where,
)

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
    """Along the width, there is that axis's `stride`. Across channels, `per_group` lanes share a group, or all do."""

    size: int
    along_width: bool
    stride: int = 1
    per_group: int = 0


@dataclass(frozen=True)
class Axis:
    inputs: Value
    outputs: Value
    stride: Divisor
    before: Value
    dilation: Value


class Item(NamedTuple):
    """The lanes before `stale` repeat those of the item before, as in the last vector of a ragged axis."""

    sample: Index
    position: list[Index]
    group: Index
    output: Index
    stale: Index


class Line(NamedTuple):
    """`first` is the coordinate of the strip's first input. `mask` has the lanes that are not padding."""

    offset: Index
    first: Index
    inside: Value
    mask: Value | None


@dataclass(frozen=True)
class Tasks:
    """A CPU work-group takes `sites` by `units` items."""

    grid: Shape
    sites: Value
    units: Value


@dataclass(frozen=True)
class Walk:
    """An item is at a *site* in the images, and has a *unit* of the output channels.

    `inputs` and `outputs` count the channels of a group. `length` is that of the axis that the lanes lie along, and
    the offsets from `low` up to `high` are safe to read.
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
    low: Value
    high: Value
    # How far padding can take an offset from the image. Being an index, it widens the others if it must.
    reach: Value

    def _item(self, sample: Index, position: list[Index], group: Index, unit: Index, first: Index) -> Item:
        start = minimum(first, self.length - self.lanes.size) if self.may_be_ragged else first
        if self.lanes.along_width:
            return Item(sample, [*position[:-1], start], group, unit, first - start)
        if self.lanes.per_group:
            return Item(sample, position, start // self.lanes.per_group, 0, first - start)
        return Item(sample, position, group, start, first - start)

    @device
    def visit(self, site: Index, unit: Index, work: Callable[[Item], None]) -> None:
        sample, *position = self.grid.coordinates(site)
        position = [at * self.strip.length if axis == self.strip.axis else at for axis, at in enumerate(position)]
        group, unit = (0, unit) if self.lanes.per_group else self.units_per_group.divmod(unit)
        lanes = self.lanes.size
        first = (position[-1] if self.lanes.along_width else unit) * lanes
        if self.may_be_ragged:
            # The last whole vector and the one that overlaps it go together, so no two work-groups share an element.
            for start in range(first, where(first + 2 * lanes > self.length, self.length, first + lanes), lanes):
                work(self._item(sample, position, group, unit, start))
        else:
            work(self._item(sample, position, group, unit, first))

    @device
    def visit_task(self, tasks: Tasks, work: Callable[[Item], None]) -> None:
        """This CPU work-group's items, in the order of memory."""
        sites, units = self.task(tasks)
        if self.lanes.along_width:
            for unit in range(*units):
                for site in range(*sites):
                    self.visit(site, unit, work)
        else:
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

    def coordinates(self, item: Item, along_strip: int) -> list[Index]:
        """Those of one of an item's outputs."""
        position = [at + along_strip if axis == self.strip.axis else at for axis, at in enumerate(item.position)]
        return [item.sample, item.group * self.outputs + item.output, *position]

    def has_output(self, item: Item, along_strip: int) -> Value | bool:
        axis = self.strip.axis
        return along_strip == 0 or item.position[axis] + along_strip < self.axes[axis].outputs

    def tap(self, outer: Index, along_strip: int = 0) -> list[Index]:
        others = self.outer.coordinates(outer)
        return [*others[: self.strip.axis], along_strip, *others[self.strip.axis :]]

    def _lanes_input(self, axis: Axis, output: Index, tap: Index) -> tuple[Index, Value]:
        numbers, stride = lane_numbers(self.lanes.size), self.lanes.stride
        if not self.transposed:
            first = output * stride - axis.before + tap * axis.dilation
            return first, is_within(first + numbers * stride, axis.inputs)
        spread = output + axis.before - tap * axis.dilation
        first = (spread + stride - 1) // stride
        return first, ((spread + numbers) % stride == 0) & is_within(first + numbers // stride, axis.inputs)

    def line(self, item: Item, outer: Index) -> Line:
        inside, mask, found = constant(True, bool_), None, []
        for number, (axis, output, tap) in enumerate(zip(self.axes, item.position, self.tap(outer), strict=True)):
            at: Index
            if number == self.strip.axis:
                at = output // self.strip.length * self.strip.advance - axis.before
            elif number == len(self.axes) - 1 and self.lanes.along_width and self.lanes.size > 1:
                at, mask = self._lanes_input(axis, output, tap)
            elif self.transposed:
                spread = output + axis.before - tap * axis.dilation
                at, rest = axis.stride.divmod(maximum(spread, 0))
                inside &= (spread >= 0) & (rest == 0) & (at < axis.inputs)
            else:
                at = output * axis.stride.size - axis.before + tap * axis.dilation
                inside &= is_within(at, axis.inputs)
            found.append(at)
        offset = self.source.at([item.sample, item.group * self.inputs, *found])
        return Line(offset, found[self.strip.axis], inside, mask)

    def _across(self, offset: Index, channel: Index) -> Value:
        (lanes, _, _, per_group), source = self.lanes, self.source
        if per_group and isinstance(self.inputs, int) and is_unit(source.strides[1]):
            picked = [lane // per_group * self.inputs + channel for lane in range(lanes)]
            whole = source.load(offset, lanes // per_group * self.inputs)
            return whole if picked == list(range(whole.lanes)) else shuffle(whole, whole, picked)  # type: ignore[arg-type]
        offset = offset + channel * source.strides[1]
        if not per_group:
            return source.data[offset]
        values = [source.data[offset + g * self.inputs * source.strides[1]] for g in range(lanes // per_group)]
        return vector([values[lane // per_group] for lane in range(lanes)])

    @device
    def _along_width(self, offset: Index, spare: Pointer) -> Value:
        """Lanes of padding get whatever lies beside the row. Only at the ends of the array is there nothing."""
        lanes, stride = self.lanes.size, self.lanes.stride
        starts = tuple(lanes * n for n in (range(1) if self.transposed else range(stride)))
        if (offset >= self.low) & (offset + len(starts) * lanes <= self.high):
            parts = [self.source.data.load(offset + start, lanes) for start in starts]
        else:
            for at in range(len(starts) * lanes):
                spare[at] = self.source.data[minimum(maximum(offset + at, self.low), self.high - 1)]
            parts = [spare.load(start, lanes) for start in starts]
        if stride == 1:
            return parts[0]
        return shuffle(parts[0], parts[-1], _spaced(lanes, stride, self.transposed))

    @device
    def read(self, line: Line, channel: Index, use: Callable[[Value, Uses], None]) -> None:
        """Hand each input of a line, in one channel of the group, to `use`."""
        axis = self.strip.axis
        spare = None if line.mask is None else local_array(compute_type(self.source.data.dtype), 2 * self.lanes.size)
        for distance, uses in self.strip.reads:
            if is_within(line.first + distance, self.axes[axis].inputs):
                offset = line.offset + distance * self.source.strides[2 + axis]
                if line.mask is None or spare is None:
                    use(self._across(offset, channel), uses)
                else:
                    use(where(line.mask, self._along_width(offset + channel * self.source.strides[1], spare), 0), uses)


def _spaced(lanes: int, stride: int, transposed: bool) -> Sequence[int]:
    return [lane // stride if transposed else lane * stride for lane in range(lanes)]
