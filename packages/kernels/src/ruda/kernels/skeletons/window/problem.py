"""What the window skeleton computes for one position, apart from where a schedule keeps the images."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

from ruda.core.dtypes import compute_type
from ruda.kernels.dsl import Pointer, Value, constant, device, minimum, where
from ruda.kernels.dsl.arguments import index, pointer
from ruda.kernels.dsl.intrinsics import as_value
from ruda.kernels.plan import Ref
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.axes import Index, dot
from ruda.kernels.skeletons.window.spans import Axis, Span, Window

State: TypeAlias = tuple[Value, ...]

# A longer window is combined in blocks, and those in blocks again, so that a sum's rounding errors grow slowly.
_LONGEST_CHAIN = 512
_BLOCKS = (2**16, 2**8)


class Fold(Protocol):
    """How the inputs of a window combine. A state is about one vector of channels."""

    def identity(self, spans: Sequence[Span]) -> tuple[Value | float, ...]:
        """The state of an empty window. Python numbers take the type that the first input is computed in."""

    def enter(self, elements: State, source: Sequence[Index], target: Sequence[Index]) -> State:
        """The state of each input's element at `source`, for the output at `target`."""

    def merge(self, total: State, later: State) -> State: ...

    def merge_interleaved(self, total: State, other: State) -> State:
        """`merge` for two columns of a window, whose inputs alternate in row-major order."""

    def finish(self, states: Sequence[State], spans: Sequence[Span]) -> Sequence[State]:
        """For each state, an element of each output."""


class WindowProblem(NamedTuple):
    """Images are `[N, C, ...]`, with an entry of `axes` for each spatial axis."""

    fold: Fold
    inputs: Sequence[Ref]
    outputs: Sequence[Ref]
    axes: Sequence[Axis]

    @property
    def taps(self) -> float:
        return math.prod(axis.taps for axis in self.axes)

    @property
    def work(self) -> float:
        return 100.0 * (self.inputs[0].size + self.outputs[0].size) + 8.0 * self.taps * self.outputs[0].size

    def stencil(self, lanes: int, aligned: bool = False, ahead: int = 0) -> Stencil:
        """The description that a kernel takes, for vectors of `lanes` channels. It prefetches so far `ahead`."""
        return Stencil(
            fold=self.fold,
            inputs=tuple(map(Image.of, self.inputs)),
            outputs=tuple(map(Image.of, self.outputs)),
            windows=tuple(axis.window for axis in self.axes),
            blocks=tuple(_BLOCKS if axis.taps > _LONGEST_CHAIN else () for axis in self.axes),
            lanes=lanes,
            aligned=aligned,
            ahead=index(ahead) if ahead else None,
        )


@dataclass(frozen=True)
class Image:
    data: Pointer
    batch: Index
    channel: Index
    spatial: tuple[Index, ...]

    @staticmethod
    def of(x: Ref) -> Image:
        batch, channel, *spatial = x.strides
        return Image(pointer(x), index(batch), 1 if channel == 1 else index(channel), (*map(index, spatial),))

    def bundle(self, batch: Index, channels: Sequence[Index]) -> Bundle:
        return Bundle(self, batch * self.batch, tuple(channel * self.channel for channel in channels))


class Bundle(NamedTuple):
    """Some vectors of an image's channels, by their offsets from a pixel. `origin` is that of the pixel at zero."""

    image: Image
    origin: Index
    starts: tuple[Index, ...]

    def pixel(self, position: Sequence[Index]) -> Pointer:
        return self.image.data + (self.origin + dot(position, self.image.spatial))


@dataclass(frozen=True)
class Stencil:
    """A `WindowProblem` in a kernel. `blocks` has the sizes of the partial results along each axis."""

    fold: Fold
    inputs: tuple[Image, ...]
    outputs: tuple[Image, ...]
    windows: tuple[Window, ...]
    blocks: tuple[tuple[int, ...], ...]
    lanes: int
    aligned: bool
    ahead: Value | None

    def results(self, sources: Sequence[Bundle], target: Sequence[Value], spans: Sequence[Span]) -> Sequence[State]:
        """For each vector of channels, an element of each output."""
        dtype = compute_type(sources[0].image.data.dtype)
        identity = tuple(
            constant(part, part.dtype if isinstance(part, Value) else dtype, self.lanes)
            for part in self.fold.identity(spans)
        )
        return self.fold.finish(_Sweep(self, sources, target, spans, identity).over([]), spans)


class _Sweep(NamedTuple):
    """Each axis has its own partial result, which keeps a sum accurate and weighs each line only once."""

    stencil: Stencil
    sources: Sequence[Bundle]
    target: Sequence[Value]
    spans: Sequence[Span]
    identity: State

    def over(self, source: Sequence[Index]) -> list[State]:
        """The part of the window whose first coordinates are `source`."""
        if len(source) == len(self.spans):
            vectors = zip(*(self._read(bundle, source) for bundle in self.sources), strict=True)
            return [self.stencil.fold.enter(elements, source, self.target) for elements in vectors]
        span = self.spans[len(source)]
        if span.taps is None:
            return self._along(source, span.start + span.skipped, span.stop, self.stencil.blocks[len(source)])
        totals, *others = (self._term(source, coordinate, tap) for tap, coordinate in enumerate(span.taps))
        for other in others:
            totals = self._merged(totals, other)
        return totals

    def _read(self, bundle: Bundle, source: Sequence[Index]) -> list[Value]:
        pixel, stencil = bundle.pixel(source), self.stencil
        if stencil.ahead is not None:
            for start in bundle.starts:
                (pixel + stencil.ahead).prefetch(start)
        return [
            axes.load_lanes(pixel, at, bundle.image.channel, stencil.lanes, stencil.aligned) for at in bundle.starts
        ]

    def _term(self, source: Sequence[Index], coordinate: Value, tap: Index) -> list[State]:
        states, span = self.over([*source, coordinate]), self.spans[len(source)]
        if span.present is not None and isinstance(tap, int):
            states = [tuple(where(span.present[tap], part, 0) for part in state) for state in states]
        if span.weight is None:
            return states
        weight = span.weight(tap, coordinate)
        return [(total * weight,) for (total,) in states]

    def _merged(self, totals: Sequence[State], later: Sequence[State]) -> list[State]:
        return list(map(self.stencil.fold.merge, totals, later))

    @device
    def _along(self, source: Sequence[Index], start: Index, stop: Value, blocks: Sequence[int]) -> list[State]:
        totals, span = [self.identity] * len(self.sources[0].starts), self.spans[len(source)]
        if blocks and isinstance(span.step, int):
            for first in range(start, stop, blocks[0]):
                totals = self._merged(totals, self._along(source, first, minimum(first + blocks[0], stop), blocks[1:]))
        else:
            for coordinate in range(start, stop, span.step):
                totals = self._merged(totals, self._term(source, as_value(coordinate), coordinate - span.start))
        return totals
