"""Arrays addressed by coordinates, for the kernels that are not matrix products."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ruda.core.dtypes import UNSIGNED
from ruda.core.metadata import reshape
from ruda.dnn.convolution._problems import Correlation
from ruda.kernels.dsl import Pointer, Value, bitcast, constant
from ruda.kernels.dsl.arguments import index, pointer
from ruda.kernels.dsl.intrinsics import as_value
from ruda.kernels.plan import Ref
from ruda.kernels.skeletons.axes import Index, dot, load_lanes, store_lanes, stride_of

CHANNELS, WIDTH = 1, -1


def is_within(at: Index, length: Value) -> Value:
    """`0 <= at < length`, in one comparison: as an unsigned number, a negative one is too large."""
    unsigned = UNSIGNED[length.dtype.itemsize]
    return bitcast(as_value(at).astype(length.dtype), unsigned) < length.astype(unsigned)


def as_one_row(image: Ref) -> Ref | None:
    """A view whose last two axes are one, if their strides allow it."""
    *outer, height, width = image.shape
    return reshape(image, (*outer, height * width))


@dataclass(frozen=True)
class Image:
    """The lanes of a vector are `step` apart. `aligned` promises that every vector used is."""

    data: Pointer
    strides: tuple[Index, ...]
    step: Index
    aligned: bool

    @staticmethod
    def of(x: Ref, along: int | None, aligned: bool = False) -> Image:
        """Vectors lie `along` an axis. Without one, no stride is compiled in."""
        strides: list[Index] = [index(stride * (n > 1)) for n, stride in zip(x.shape, x.strides, strict=True)]
        if along is not None:
            strides[along] = stride_of(x.strides[along])
        return Image(pointer(x), tuple(strides), 0 if along is None else strides[along], aligned)

    def at(self, coordinates: Sequence[Index]) -> Index:
        return dot(coordinates, self.strides)

    def load(self, offset: Index, lanes: int) -> Value:
        value = load_lanes(self.data, offset, self.step, lanes, self.aligned)
        return constant(value, value.dtype, lanes)

    def store(self, offset: Index, value: Value, lanes: int) -> None:
        store_lanes(self.data, offset, self.step, value, lanes, self.aligned)


def _operand(x: Ref, along: int | None, aligned: bool) -> Image:
    """That one has a value for each channel is compiled in, so that neighbouring outputs share its loads."""
    image = Image.of(x, along, aligned)
    if along != CHANNELS or any(x.strides[axis] and x.shape[axis] > 1 for axis in (0, *range(2, x.ndim))):
        return image
    return replace(image, strides=(0, image.step, *[0] * (x.ndim - 2)))


@dataclass(frozen=True)
class Result:
    """Where a correlation's sums go."""

    out: Image
    operands: tuple[Image, ...]
    formula: Callable[..., Value]

    @staticmethod
    def of(problem: Correlation, along: int | None, aligned: bool = False) -> Result:
        operands = tuple(_operand(x, along, aligned) for x in problem.operands)
        return Result(Image.of(problem.out, along, aligned), operands, problem.formula)

    def finish(self, coordinates: Sequence[Index], total: Value) -> None:
        operands = [x.load(x.at(coordinates), total.lanes) for x in self.operands]
        self.out.store(self.out.at(coordinates), self.formula(total, *operands), total.lanes)
