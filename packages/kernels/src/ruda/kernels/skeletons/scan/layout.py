"""A scan as the host plans it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from ruda.core import Metadata
from ruda.core.dtypes import DType
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels.dsl.arguments import array, fixed, index, size
from ruda.kernels.dsl.teams import Join
from ruda.kernels.skeletons.axes import Divisor, Index, Shape, ceil_div
from ruda.kernels.skeletons.scan.shortcuts import Shortcut
from ruda.kernels.skeletons.scan.walk import Lines, Problem


class Monoid(NamedTuple):
    """An associative `op` on elements of `dtype`, which have a part for each number in `identity`.

    `is_sum` says that it adds each part, and that its rounding errors are to be made up for. An `op` that is an
    `Encoding` works on its states, and the arrays of the scan have `parts` of their own. A CPU tries the `shortcut`
    first, and starts a chunk again if that went wrong.
    """

    op: Join
    identity: tuple[Any, ...]
    dtype: DType
    is_sum: bool = False
    parts: int | None = None
    shortcut: type[Shortcut] | None = None

    @property
    def stored_parts(self) -> int:
        return self.parts or len(self.identity)


def _lane_stride(stride: int) -> Index:
    return stride if stride in (-1, 1) else index(stride)


@dataclass(frozen=True)
class Scan:
    """The lines lie along the last axis of both layouts. The axis before it, of size `width`, counts neighbours."""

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

    def _lines(self, places: range, layout: Metadata, reverse: bool, along: bool) -> Lines:
        *outer, step = layout.strides
        origin = index((layout.shape[-1] - 1) * step if reverse else 0)
        step = -step if reverse else step
        steps = *map(index, outer[:-1]), index(outer[-1]) if along else _lane_stride(outer[-1])
        parts = tuple(array(place, layout) for place in places)
        return Lines(parts, origin, steps, _lane_stride(step) if along else index(step))

    def problem(self, along: bool, chunk: int, totals: Metadata | None, seeds: Metadata | None) -> Problem:
        """For a launch that takes `[x, totals]`, or else `[x, out]` and any `seeds`."""
        monoid, writes_out = self.monoid, totals is None
        stored, held = monoid.stored_parts, len(monoid.identity)
        end = stored + (stored if writes_out else held)
        return Problem(
            monoid.op, tuple(fixed(number, monoid.dtype) for number in monoid.identity),
            monoid.is_sum and monoid.dtype.kind == "f", self.exclusive and writes_out, not writes_out,
            monoid.parts is not None, self._lines(range(stored), self.x, self.reverse, along),
            self._lines(range(stored, end), totals or self.out, self.reverse and writes_out, along),
            None if seeds is None else self._lines(range(end, end + held), seeds, False, along),
            Shape.of(self.x.shape[:-1]), size(self.length), size(chunk), Divisor.of(ceil_div(self.length, chunk)),
        )  # fmt: skip
