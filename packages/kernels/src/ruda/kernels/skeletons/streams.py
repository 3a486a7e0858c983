"""The operands of the map and fold skeletons: arrays of real or complex elements, scalars and positions."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from ruda.core import Metadata
from ruda.core.dtypes import COMPLEX_PART, UNSIGNED, DType, compute_type, int64
from ruda.core.metadata import M, extent
from ruda.kernels.dsl import Pointer, Value, constant, shuffle, vector
from ruda.kernels.dsl.arguments import pointer, scalar
from ruda.kernels.dsl.complex import Complex, Number, cast, from_members, members
from ruda.kernels.dsl.intrinsics import as_value, narrowed_for
from ruda.kernels.plan import Ref, Scalar
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.axes import Index

LINE_BYTES = 64
LEAST_STREAMED_BYTES = 2048
# Operands that span more than this would push a result out of a CPU's caches before anything could read it.
_STREAMING_BYTES = 24 * 2**20
_PARTS = operator.attrgetter("real"), operator.attrgetter("imag")


class Position(NamedTuple):
    """An input that is the dot product of each element's coordinates with `strides`."""

    strides: tuple[int, ...]
    dtype: DType = int64


Source: TypeAlias = Ref | Scalar | Position


def layout_of(source: Ref | Position, shape: tuple[int, ...]) -> Metadata:
    return Metadata(shape, source.strides, 0, source.dtype) if isinstance(source, Position) else source


def is_worth_streaming(layouts: Iterable[Metadata]) -> bool:
    return sum((extent(x)[1] - extent(x)[0]) * x.dtype.itemsize for x in layouts) >= _STREAMING_BYTES


def as_parts(layout: M) -> M:
    """A complex array as a real one with a last axis of two."""
    strides = (*(2 * stride for stride in layout.strides), 1)
    part = COMPLEX_PART[layout.dtype]
    return layout._replace(shape=(*layout.shape, 2), strides=strides, offset=2 * layout.offset, dtype=part)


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
    def of(x: Metadata) -> Stream:
        """Of an array or, if `x` is only a layout, of its offsets."""
        if not isinstance(x, Ref):
            return Stream(None, x.dtype)
        return Stream(pointer(as_parts(x) if x.dtype in COMPLEX_PART else x), x.dtype)

    def shifted(self, offset: Index) -> Stream:
        """The elements of an array from `offset` on."""
        assert self.data is not None
        return Stream(self.data + (2 * offset if self.dtype in COMPLEX_PART else offset), self.dtype)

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
        self,
        offset: Index,
        number: Any,
        stride: Index = 1,
        lanes: int = 1,
        aligned: bool = False,
        streaming: Value | None = None,
    ) -> None:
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
            self.data.stream(offset, number, streaming)
        else:
            self.data.store(offset, number, aligned=aligned and number.lanes > 1)


def scalar_input(number: Scalar) -> Number:
    """A kernel sees a complex scalar as two numbers."""
    if number.dtype in COMPLEX_PART:
        return Complex(*(scalar(number.map(part, COMPLEX_PART[number.dtype])) for part in _PARTS))
    return scalar(number)


def as_bits(layout: M) -> M:
    """Moving bits takes one kernel per size instead of one per type, and keeps every NaN as it is."""
    return layout._replace(dtype=UNSIGNED.get(layout.dtype.itemsize, layout.dtype))
