"""The scan skeleton: the running combination of each line of an array, in linear work.

When there are too few lines to fill the device, they are cut into chunks. One kernel finds each chunk's total, a
smaller scan turns those into what precedes each chunk, and another kernel scans the chunks from there.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ruda.core import Metadata
from ruda.core._dtypes import DType, bool_
from ruda.core._metadata import dense, memory_order, merge_axes, select_axes
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels._skeletons import axes
from ruda.kernels._skeletons.axes import Divisor, Index, Shape, ceil_div, round_up
from ruda.kernels._skeletons.scan import kernels
from ruda.kernels._skeletons.scan.kernels import Lines, Problem, Spread
from ruda.kernels._skeletons.steps import Step, in_order, picking, with_scratch
from ruda.kernels._skeletons.streams import LINE_BYTES, is_worth_streaming
from ruda.kernels.dsl._arguments import array, fixed, index, size
from ruda.kernels.dsl._teams import WARP, Element, Join

_CPU_LEAST_ELEMENTS = 2**14
_CPU_LEAST_CHUNK = 2**16
_CPU_LEAST_LINE = 32
_CPU_STRIP_BYTES = 2**13
_CPU_LEAST_STRIP = 256
_PAGE_BYTES = 2**12
_CPU_VECTORS = 4
_GPU_ITEMS_PER_UNIT = 2**10
_GPU_STEP_BYTES = 64


class Monoid(NamedTuple):
    """An associative `op` on elements of `dtype`, which have a part for each number in `identity`.

    `is_sum` says that it is addition, whose rounding errors can be made up for.
    """

    op: Join
    identity: tuple[Any, ...]
    dtype: DType
    is_sum: bool = False


def _add(a: Element, b: Element) -> Element:
    return (a[0] + b[0],)


def addition(dtype: DType) -> Monoid:
    # Of the two zeros, only the negative one leaves both as they are.
    return Monoid(_add, (-0.0 if dtype.kind == "f" else 0,), dtype, is_sum=True)


@dataclass(frozen=True)
class _Scan:
    """Layouts have the lines along their last axis, after at least one other."""

    runtime: Runtime
    monoid: Monoid
    x: Metadata
    out: Metadata
    exclusive: bool
    reverse: bool

    @property
    def length(self) -> int:
        return self.x.shape[-1]

    @property
    def width(self) -> int:
        return self.x.shape[-2]

    @property
    def lines(self) -> int:
        return math.prod(self.x.shape[:-1])

    @property
    def lines_are_nearer(self) -> bool:
        return self.width > 1 and abs(self.x.strides[-2]) < abs(self.x.strides[-1])

    def _lines(self, place: int, layout: Metadata, reverse: bool, along: bool) -> Lines:
        *outer, step = layout.strides
        count = len(self.monoid.identity)
        origin = index((layout.shape[-1] - 1) * step if reverse else 0)
        step = -step if reverse else step
        steps = *map(index, outer[:-1]), index(outer[-1]) if along else _lane_stride(outer[-1])
        parts = tuple(array(place * count + part, layout) for part in range(count))
        return Lines(parts, origin, steps, _lane_stride(step) if along else index(step))

    def _problem(self, spread: Spread, chunk: int, totals: Metadata | None, seeds: Metadata | None) -> Problem:
        monoid, along = self.monoid, spread.along
        out = self._lines(1, totals or self.out, self.reverse and totals is None, along)
        if self.runtime.schedule == "cpu" and totals is None:
            in_lines = self.length >= 256 if along else self.width * self.out.dtype.itemsize % LINE_BYTES == 0
            out = replace(out, streaming=fixed(in_lines and is_worth_streaming((self.x, self.out)), bool_))
        return Problem(
            monoid.op, tuple(fixed(number, monoid.dtype) for number in monoid.identity),
            monoid.is_sum and monoid.dtype.kind == "f", self.exclusive and totals is None, totals is not None,
            self._lines(0, self.x, self.reverse, along),
            out,
            None if seeds is None else self._lines(2, seeds, False, along),
            Shape.of(self.x.shape[:-1]), size(self.length), size(chunk), Divisor.of(ceil_div(self.length, chunk)),
        )  # fmt: skip

    def plan(self) -> Step:
        is_cpu = self.runtime.schedule == "cpu"
        spread, chunk = self._cpu_spread() if is_cpu else self._gpu_spread()
        launch = self._cpu_launch if is_cpu else self._gpu_launch
        chunk = min(chunk, self.length)
        chunks = ceil_div(self.length, chunk)
        if chunks == 1:
            return launch(self._problem(spread, chunk, None, None), spread, chunk)
        rank, count = self.x.ndim, len(self.monoid.identity)
        order = None if spread.along else (rank - 1, *range(rank - 1))
        totals = dense((*self.x.shape[:-1], chunks), self.monoid.dtype, order)

        def on(step: Step, *places: int) -> Step:
            return picking(step, *(place * count + part for place in places for part in range(count)))

        steps = in_order(
            on(launch(self._problem(spread, chunk, totals, None), spread, chunk), 0, 2),
            on(plan_scan(self.runtime, self.monoid, totals, totals, rank - 1, exclusive=True), 2, 3),
            on(launch(self._problem(spread, chunk, None, totals), spread, chunk), 0, 1, 3),
        )
        return with_scratch(self.runtime, steps, *[totals] * (2 * count))

    def _strips(self, spread: Spread) -> tuple[int, int, int]:
        """How many strips the neighbouring lines make on a CPU, their width, and a bound on the last one's."""
        most = min(_CPU_STRIP_BYTES, self.runtime.limits.local_bytes // 8) // self.monoid.dtype.itemsize
        cores = ceil_div(self.runtime.limits.compute_units, self.lines // self.width)
        count = max(
            min(round_up(ceil_div(self.width, most), cores), self.width // _CPU_LEAST_STRIP), ceil_div(self.width, most)
        )
        # Gathered lines should stay in the cache from one row to the next.
        strip = round_up(ceil_div(self.width, count), 16) if abs(self.x.strides[-2]) <= 2 else 4 * spread.lanes
        return (self.width - spread.lanes) // strip + 1, strip, most + 32

    def _cpu_spread(self) -> tuple[Spread, int]:
        lanes = axes.cpu_lanes(self.runtime, self.x.dtype, self.monoid.dtype)
        along = not self.lines_are_nearer and (self.length >= _CPU_LEAST_LINE or self.width < lanes)
        if not along:
            # A whole cache line, which must be written at once to get past the caches.
            lanes = min(max(lanes, LINE_BYTES // self.monoid.dtype.itemsize), 16, axes.power_of_two_below(self.width))
        # Rows that are whole pages apart look alike to the caches, and the loads of one wait for the stores of another.
        collides = (
            not along
            and self.width >= _CPU_LEAST_STRIP
            and self.x.strides[-1] * self.x.dtype.itemsize % _PAGE_BYTES == 0
        )
        spread = Spread(along, lanes, 1 if collides else _CPU_VECTORS)
        units = self.lines if along else self.lines // self.width * self._strips(spread)[0]
        if units >= self.runtime.limits.compute_units:
            return spread, self.length
        least = ceil_div(_CPU_LEAST_CHUNK * units, self.lines)
        chunk = round_up(axes.cpu_share(self.runtime, self.length, least), 64)
        return spread, chunk if self.length >= 4 * chunk else self.length

    def _cpu_launch(self, problem: Problem, spread: Spread, chunk: int) -> Step:
        runtime, work = self.runtime, 100.0 * self.x.size
        strips, strip, most = self._strips(spread)
        units = (self.lines if spread.along else self.lines // self.width * strips) * ceil_div(self.length, chunk)
        share = axes.cpu_share(runtime, units, _CPU_LEAST_ELEMENTS * units // self.x.size)
        common = {"problem": problem, "units": size(units), "share": size(share), "spread": spread}
        if spread.along:
            return kernels.scan_along_cpu._bind(runtime, ceil_div(units, share), 1, work, **common)
        return kernels.scan_across_cpu._bind(
            runtime, ceil_div(units, share), 1, work,
            strips=Divisor.of(strips), strip=size(strip), width=size(self.width), most=most, **common,
        )  # fmt: skip

    def _is_aligned(self, axis: int, lanes: int) -> bool:
        layouts = [self.x, self.out]
        if self.reverse and axis == self.x.ndim - 1 and self.length % lanes:
            return False
        return all(axes.is_aligned(layout, axis, lanes) for layout in layouts)

    def _gpu_spread(self) -> tuple[Spread, int]:
        wanted = _GPU_ITEMS_PER_UNIT * self.runtime.limits.compute_units
        widest = max(self.x.dtype.itemsize, self.out.dtype.itemsize)
        lanes = min(axes.GPU_ACCESS_BYTES // widest, 8)
        along = self.length > 4 and not (self.lines_are_nearer and self.width >= 8)
        axis = self.x.ndim - (1 if along else 2)
        roomy = self.length > 8 * lanes if along else self.width % lanes == 0 and self.lines >= lanes * wanted // 4
        if not (roomy and self._is_aligned(axis, lanes)):
            lanes = 1
        vectors = min(_GPU_STEP_BYTES // (lanes * max(widest, 4)), 8) * (1 if along or lanes > 1 else 2)
        team = min(8 if self.length <= 16 * lanes * vectors else WARP, axes.gpu_group(self.runtime)) if along else 1
        spread = Spread(along, lanes, vectors, team, aligned=lanes > 1)
        items, step = (self.lines * team, team * vectors * lanes) if along else (self.lines // lanes, vectors)
        # Chunks cost a second reading, which a device that is a quarter full does not make up for.
        if 4 * items >= wanted or self.length <= 8 * step:
            return spread, self.length
        return spread, round_up(max(self.length * items // (8 * wanted), 2 * step), step)

    def _gpu_launch(self, problem: Problem, spread: Spread, chunk: int) -> Step:
        runtime, work, group = self.runtime, 100.0 * self.x.size, axes.gpu_group(self.runtime, 128)
        chunks = ceil_div(self.length, chunk)
        if spread.along:
            grid = ceil_div(self.lines * chunks * spread.team, group)
            units = size(self.lines * chunks)
            return kernels.scan_along_gpu._bind(runtime, grid, group, work, problem=problem, units=units, spread=spread)
        packs = self.lines // spread.lanes
        return kernels.scan_across_gpu._bind(
            runtime, ceil_div(packs * chunks, group), group, work,
            problem=problem, packs=Divisor.of(packs), spread=spread,
        )  # fmt: skip


def _lane_stride(stride: int) -> Index:
    return stride if stride in (-1, 1) else index(stride)


def plan_scan(
    runtime: Runtime, monoid: Monoid, x: Metadata, out: Metadata, axis: int, *,
    exclusive: bool = False, reverse: bool = False,
) -> Step:  # fmt: skip
    """The step takes an array for each part of `x`, then for each of `out`, which must not overlap them.

    In `reverse` the lines are walked from their ends, and `op` still gets what was met first on its left.
    """
    if not x.size:
        return in_order()
    others = [other for other in memory_order(x) if other != axis]
    outer, strides = merge_axes([x.shape[a] for a in others], (select_axes(each, others).strides for each in (x, out)))
    x, out = (
        layout._replace(shape=(*(outer or (1,)), x.shape[axis]), strides=(*(steps or (1,)), layout.strides[axis]))
        for layout, steps in zip((x, out), strides, strict=True)
    )
    return _Scan(runtime, monoid, x, out, exclusive, reverse).plan()
