"""Describes a batch of one-dimensional transforms on the host, and joins the kernels that carry them out."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from ruda.core import Metadata
from ruda.core.dtypes import COMPLEX_PART, DType
from ruda.core.metadata import dense, memory_order
from ruda.fft._lengths import convolution_length, largest_prime
from ruda.kernels import Runtime, Tensor
from ruda.kernels._runtime.array import DeviceArray
from ruda.kernels.skeletons.steps import Step

# The arrays of the real and of the imaginary parts, as floats. Unless they are split, the two are one.
Parts: TypeAlias = tuple[Any, Any]


class Lines(NamedTuple):
    """Where the lines of a batch lie, counted in floats.

    A point's imaginary part is `gap` further on than its real part, in the second array; with None it has none.
    The lines may be pieces of longer ones, in which a point has the index `places · coordinates + spread * point`.
    Only the first `limit` floats of those exist, at two to a point: the rest read as zero, and are not written.
    """

    strides: tuple[int, ...]
    step: int
    gap: int | None
    limit: int
    offset: int = 0
    split: bool = False
    places: tuple[int, ...] = ()
    spread: int = 1

    @staticmethod
    def of(layout: Metadata, axis: int, split: bool = False) -> Lines:
        floats = 2 if layout.dtype in COMPLEX_PART else 1
        strides = [floats * stride for stride in layout.strides]
        step, gap = strides.pop(axis), 0 if split else 1 if floats == 2 else None
        limit, places = 2 * layout.shape[axis], (0,) * len(strides)
        return Lines(tuple(strides), step, gap, limit, floats * layout.offset, split, places)

    @property
    def is_interleaved(self) -> bool:
        return self.gap == 1 and not self.split

    @property
    def unit(self) -> int:
        """The distance between points that are neighbours in memory."""
        return 2 if self.is_interleaved else 1

    def paired(self) -> Lines:
        """Real lines as complex ones of half the length."""
        return self._replace(step=2 * self.step, gap=self.step, limit=self.limit // 2)

    def dealt(self, hands: int) -> Lines:
        """Each line as `hands` lines that take its points in turn, along a new last axis of the batch."""
        return self._replace(
            strides=(*self.strides, self.step), step=hands * self.step,
            places=(*self.places, self.spread), spread=hands * self.spread,
        )  # fmt: skip


class Job(NamedTuple):
    """Transforms of `n` complex points, which are scaled on the way out.

    If they are `real`, the spectrum is half of one, whose first bin is real and is multiplied by `edge`. If they
    are also `paired`, the signal's points are pairs of real numbers, and bin `n` is like the first.
    With `whole`, this is the first pass over lines of that length: bin `k` of the line at `j` on the batch's
    last axis is multiplied by the root of unity for `j * k`. A CPU may write a `streamed` target past its caches.
    """

    dtype: DType
    batch: tuple[int, ...]
    n: int
    source: Lines
    target: Lines
    inverse: bool = False
    scale: float = 1.0
    real: bool = False
    paired: bool = False
    edge: float = 1.0
    whole: int = 0
    streamed: bool = False

    @property
    def lines(self) -> int:
        return math.prod(self.batch)

    @property
    def bins(self) -> int:
        return self.n + 1 if self.paired else self.n // 2 + 1 if self.real else self.n

    @property
    def reads(self) -> int:
        return self.bins if self.inverse else self.n

    @property
    def writes(self) -> int:
        return self.n if self.inverse else self.bins

    @property
    def work(self) -> float:
        return 20.0 * self.lines * self.n * self.n.bit_length()

    def length_on_chip(self, largest_radix: int) -> int:
        """`n`, or the length of the convolution that does the transform if `n` has a larger prime factor."""
        if largest_prime(self.n) <= largest_radix:
            return self.n
        return convolution_length(self.n + min(self.bins, self.n) - 1)

    def scratch(self, points: int, pitch: int = 0) -> tuple[Lines, Metadata]:
        """Complex lines in new memory, `pitch` points apart, with their axes in the source's order."""
        shape = (*self.batch, max(points, pitch))
        order = memory_order(Metadata(shape, (*self.source.strides, self.source.step)))
        *strides, step = (2 * stride for stride in dense(shape, self.dtype, order).strides)
        lines = Lines(tuple(strides), step, 1, 2 * points, places=(0,) * len(strides))
        return lines, dense((2 * math.prod(shape),), self.dtype)


def _moved(parts: Parts, floats: int) -> Parts:
    real, imag = (part._view(part._layout._replace(offset=part._offset + floats)) for part in parts)
    return real, imag


class Pass(NamedTuple):
    """Queues the kernels that read one pair of arrays and write another. It keeps its tables alive."""

    run: Callable[[Parts, Parts], None]
    tables: tuple[Any, ...] = ()

    @staticmethod
    def of(launch: Step, tables: Sequence[Tensor], *kept: Any) -> Pass:
        return Pass(lambda source, target: launch((*source, *target, *tables)), (*tables, *kept))

    def then_in_place(self, second: Pass) -> Pass:
        def run(source: Parts, target: Parts) -> None:
            self.run(source, target)
            second.run(target, target)

        return Pass(run, self.tables + second.tables)

    def then_moved(self, second: Pass, times: int, distances: tuple[int, int]) -> Pass:
        """This pass so many times, each further on in the source and the target, and then `second` past those."""

        def run(source: Parts, target: Parts) -> None:
            for at, step in enumerate([self] * times + [second]):
                step.run(_moved(source, at * distances[0]), _moved(target, at * distances[1]))

        return Pass(run, self.tables + second.tables)

    def then(self, runtime: Runtime, between: Metadata, second: Pass) -> Pass:
        """`second` reads what this pass writes to new memory, of the layout `between`."""

        def run(source: Parts, target: Parts) -> None:
            scratch = (DeviceArray._empty(runtime, between),) * 2
            self.run(source, scratch)
            second.run(scratch, target)

        return Pass(run, self.tables + second.tables)
