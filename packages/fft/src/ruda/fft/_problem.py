"""Describes a batch of one-dimensional transforms, and where its lines lie in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ruda.core import Metadata
from ruda.core.dtypes import COMPLEX_PART, DType
from ruda.core.metadata import dense, memory_order
from ruda.fft._lengths import convolution_length, largest_prime
from ruda.kernels.elementwise import complex_type
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.streams import LINE_BYTES, as_parts


class Lines(NamedTuple):
    """Where the lines of a batch lie, counted in floats from the start of `real` and of `imag`.

    Those two are one view unless a spectrum is split. A point's imaginary part is `gap` further on in `imag` than its
    real part is in `real`; with None it has none. The lines may be pieces of longer ones, in which a point has the
    index `index_strides · coordinates + spread * point`. Only the first `limit` floats of those exist, at two to a
    point: the rest read as zero, and are not written.
    """

    real: Ref
    imag: Ref
    strides: tuple[int, ...]
    step: int
    gap: int | None
    limit: int
    index_strides: tuple[int, ...]
    spread: int = 1

    @staticmethod
    def of(arrays: Sequence[Ref], axis: int) -> Lines:
        """The lines along `axis` of one array, or of the two parts of a split spectrum."""
        x, is_complex = arrays[0], arrays[0].dtype in COMPLEX_PART
        real, imag = (as_parts(x),) * 2 if is_complex else (x, arrays[-1])
        strides = list(real.strides[: x.ndim])
        step, gap = strides.pop(axis), 0 if len(arrays) == 2 else 1 if is_complex else None
        return Lines(real, imag, tuple(strides), step, gap, limit=2 * x.shape[axis], index_strides=(0,) * len(strides))

    @property
    def is_interleaved(self) -> bool:
        return self.gap == 1

    @property
    def unit(self) -> int:
        """The distance between points that are neighbours in memory."""
        return 2 if self.is_interleaved else 1

    def shifted(self, floats: int) -> Lines:
        return self._replace(real=self.real.shifted(floats), imag=self.imag.shifted(floats))

    def paired(self) -> Lines:
        """Real lines as complex ones of half the length."""
        return self._replace(step=2 * self.step, gap=self.step, limit=self.limit // 2)

    def dealt(self, hands: int) -> Lines:
        """Each line as `hands` lines that take its points in turn, along a new last axis of the batch."""
        return self._replace(
            strides=(*self.strides, self.step),
            step=hands * self.step,
            index_strides=(*self.index_strides, self.spread),
            spread=hands * self.spread,
        )


class FftProblem(NamedTuple):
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

    def streams_from(self, *strides: int) -> bool:
        """Whether the target is streamed, in runs that lie these numbers of floats apart. They must be whole lines."""
        starts = self.target.real.offset, *strides
        return self.streamed and all(floats * self.dtype.itemsize % LINE_BYTES == 0 for floats in starts)

    def length_on_chip(self, largest_radix: int) -> int:
        """`n`, or the length of the convolution that does the transform if `n` has a larger prime factor."""
        if largest_prime(self.n) <= largest_radix:
            return self.n
        return convolution_length(self.n + min(self.bins, self.n) - 1)

    def scratch(self, plan: Builder, points: int) -> Lines:
        """A batch of complex lines in new memory, with its axes in the source's order."""
        shape = (*self.batch, points)
        order = memory_order(Metadata(shape, (*self.source.strides, self.source.step)))
        return Lines.of([plan.empty(dense(shape, complex_type(self.dtype), order))], -1)
