"""A scan as the host plans it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ruda.core.dtypes import DType
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels.dsl.arguments import fixed, index, pointer, size
from ruda.kernels.dsl.teams import Join
from ruda.kernels.plan import Ref
from ruda.kernels.skeletons.axes import Divisor, Index, Shape, ceil_div
from ruda.kernels.skeletons.scan.shortcuts import Shortcut
from ruda.kernels.skeletons.scan.walk import Lines, ScanProblem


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


def _lane_stride(stride: int) -> Index:
    return stride if stride in (-1, 1) else index(stride)


def _lines(parts: Sequence[Ref], reverse: bool, along: bool) -> Lines:
    *outer, step = parts[0].strides
    origin = index((parts[0].shape[-1] - 1) * step if reverse else 0)
    step = -step if reverse else step
    steps = *map(index, outer[:-1]), index(outer[-1]) if along else _lane_stride(outer[-1])
    return Lines(tuple(map(pointer, parts)), origin, steps, _lane_stride(step) if along else index(step))


class Scan:
    """The lines lie along the last axis of every part. The axis before it, of size `width`, counts neighbours."""

    def __init__(
        self, runtime: Runtime, monoid: Monoid, x: Sequence[Ref], out: Sequence[Ref], exclusive: bool, reverse: bool
    ) -> None:
        self.runtime, self.monoid, self.exclusive, self.reverse = runtime, monoid, exclusive, reverse
        self.x_parts, self.out_parts, self.x, self.out = x, out, x[0], out[0]
        self.width, self.length = self.x.shape[-2:]
        self.lines = math.prod(self.x.shape[:-1])
        self.lines_are_nearer = self.width > 1 and abs(self.x.strides[-2]) < abs(self.x.strides[-1])

    def problem(self, along: bool, chunk: int, *, totals: Sequence[Ref] = (), seeds: Sequence[Ref] = ()) -> ScanProblem:
        """For a launch that writes each chunk's `totals`, or else the result, which starts from any `seeds`."""
        monoid = self.monoid
        return ScanProblem(
            op=monoid.op,
            identity=tuple(fixed(number, monoid.dtype) for number in monoid.identity),
            is_float_sum=monoid.is_sum and monoid.dtype.kind == "f",
            exclusive=self.exclusive and not totals,
            only_totals=bool(totals),
            encodes=monoid.parts is not None,
            x=_lines(self.x_parts, self.reverse, along),
            out=_lines(totals or self.out_parts, self.reverse and not totals, along),
            seeds=_lines(seeds, False, along) if seeds else None,
            outer=Shape.of(self.x.shape[:-1]),
            length=size(self.length),
            chunk=size(chunk),
            chunks=Divisor.of(ceil_div(self.length, chunk)),
        )
