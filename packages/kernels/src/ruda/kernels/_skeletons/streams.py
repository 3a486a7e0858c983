"""The operands of the map and fold skeletons: arrays of real or complex elements, scalars and positions."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

from ruda.core import Metadata
from ruda.core._dtypes import COMPLEX_PART, UNSIGNED, DType, compute_type, int64
from ruda.core._metadata import extent
from ruda.kernels._skeletons import axes
from ruda.kernels._skeletons.axes import Index
from ruda.kernels.dsl import Pointer, Value, constant, shuffle, vector
from ruda.kernels.dsl._arguments import array, scalar
from ruda.kernels.dsl._complex import Complex, Number, cast, from_members, members
from ruda.kernels.dsl._memory import narrowed_for
from ruda.kernels.dsl._values import as_value

LINE_BYTES = 64
LEAST_STREAMED_BYTES = 2048
# Operands that span more than this would push a result out of a CPU's caches before anything could read it.
_STREAMING_BYTES = 24 * 2**20


class Scalar(NamedTuple):
    """An input that is one number, given at each launch."""

    dtype: DType


class Position(NamedTuple):
    """An input that is the dot product of each element's coordinates with `strides`."""

    strides: tuple[int, ...]
    dtype: DType = int64


Source: TypeAlias = Metadata | Scalar | Position


class Queue(Protocol):
    """Queues a planned kernel."""

    def __call__(self, arrays: Sequence[Any], scalars: Sequence[Any] = ...) -> None: ...


def layout_of(source: Metadata | Position, shape: tuple[int, ...]) -> Metadata:
    return Metadata(shape, source.strides, 0, source.dtype) if isinstance(source, Position) else source


def is_worth_streaming(layouts: Iterable[Metadata]) -> bool:
    return sum((extent(x)[1] - extent(x)[0]) * x.dtype.itemsize for x in layouts) >= _STREAMING_BYTES


def as_parts(layout: Metadata) -> Metadata:
    """A complex array as a real one with a last axis of two."""
    strides = (*(2 * stride for stride in layout.strides), 1)
    return Metadata((*layout.shape, 2), strides, 2 * layout.offset, COMPLEX_PART[layout.dtype])


def in_every_lane(number: Number, lanes: int) -> Number:
    return from_members([constant(part, part.dtype, lanes) for part in members(number)])


def lane_of(number: Number, lane: int) -> Number:
    """A scalar stands for every lane."""
    return from_members([part[lane % part.lanes] for part in members(number)])


@dataclass(frozen=True)
class Stream:
    """Elements of `dtype` at offsets that count whole elements. With no `data`, each is its own offset."""

    data: Pointer | None
    dtype: DType

    @staticmethod
    def of(place: int, source: Metadata | Position) -> Stream:
        if isinstance(source, Position):
            return Stream(None, source.dtype)
        return Stream(array(place, as_parts(source) if source.dtype in COMPLEX_PART else source), source.dtype)

    def load(self, offset: Index, stride: Index = 1, lanes: int = 1, aligned: bool = False) -> Number:
        """Elements `stride` apart. With a stride of 0 this is a scalar, which stands for every lane."""
        if self.data is None:
            return (offset + axes.lane_numbers(lanes) * stride).astype(self.dtype)
        if self.dtype not in COMPLEX_PART:
            return axes.load_lanes(self.data, offset, stride, lanes, aligned)
        if not axes.is_unit(stride):
            return Complex(*(axes.load_lanes(self.data + part, 2 * offset, 2 * stride, lanes) for part in (0, 1)))
        pairs = self.data.load(2 * offset, 2 * lanes, aligned=aligned)
        return Complex(*(shuffle(pairs, pairs, range(part, 2 * lanes, 2)) for part in (0, 1)))

    def prefetch(self, offset: Index) -> None:
        if self.data is not None:
            self.data.prefetch(2 * offset if self.dtype in COMPLEX_PART else offset)

    def gather(self, offsets: Index) -> Number:
        """An element for each lane of `offsets`."""
        offsets = as_value(offsets)
        if self.data is None:
            return offsets.astype(self.dtype)
        elements = [members(self.load(offsets[lane])) for lane in range(offsets.lanes)]
        return from_members([vector(part) for part in zip(*elements, strict=True)])

    def store(
        self, offset: Index, number: Any, stride: Index = 1, lanes: int = 1, aligned: bool = False,
        streaming: Value | None = None,
    ) -> None:  # fmt: skip
        """`streaming` says at run time whether a CPU should write past its caches."""
        assert self.data is not None
        number = in_every_lane(cast(narrowed_for(number, self.dtype), compute_type(self.dtype)), lanes)
        if not axes.is_unit(stride):
            for lane in range(lanes):
                self.store(offset + lane * stride, lane_of(number, lane))
            return
        if isinstance(number, Complex):
            offset = 2 * offset
            number = shuffle(number.real, number.imag, [lane + part for lane in range(lanes) for part in (0, lanes)])
        if streaming is not None and lanes > 1:
            self.data._stream(offset, number, streaming)
        else:
            self.data.store(offset, number, aligned=aligned and number.lanes > 1)


def scalar_input(place: int, dtype: DType, count: int) -> Number:
    """The scalar at `place` among `count` operands. An imaginary part goes `count` places further on."""
    if dtype in COMPLEX_PART:
        return Complex(scalar(place, COMPLEX_PART[dtype]), scalar(count + place, COMPLEX_PART[dtype]))
    return scalar(place, dtype)


def with_complex_parts(queue: Queue, operands: Sequence[Source]) -> Queue:
    """A kernel sees a complex array as twice as many floats, and a complex scalar as two numbers."""
    places = [place for place, x in enumerate(operands) if x.dtype in COMPLEX_PART]
    layouts = {place: as_parts(x) for place in places if isinstance(x := operands[place], Metadata)}

    def run(arrays: Sequence[Any], scalars: Sequence[Any] = ()) -> None:
        views, numbers = list(arrays), [*scalars, *scalars]
        for place in places:
            if place in layouts:
                views[place] = arrays[place]._view(layouts[place]._replace(offset=2 * arrays[place]._offset))
            else:
                numbers[place], numbers[len(operands) + place] = scalars[place].real, scalars[place].imag
        queue(views, numbers)

    return run if places else queue


def as_bits(layout: Metadata) -> Metadata:
    """Moving bits takes one kernel per size instead of one per type, and keeps every NaN as it is."""
    return layout._replace(dtype=UNSIGNED.get(layout.dtype.itemsize, layout.dtype))
