"""The two kinds of work that every convolution and every gradient of one comes down to."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ruda.core import ConvOptions, ConvTransposeOptions, Metadata
from ruda.core.dtypes import DType, compute_type, promote
from ruda.core.metadata import select_axes, split_axis, with_axis
from ruda.dnn._gemm.fusion import AddThenActivate
from ruda.kernels._runtime.array import ALIGNMENT_CLASSES
from ruda.kernels.skeletons.gemm import Slide
from ruda.kernels.skeletons.steps import Step, shifted

# The places of a correlation's arrays, and of a weight gradient's.
SOURCE, FILTERS, BIAS, RESIDUAL, OUT = range(5)
GRAD, WEIGHT_GRAD = 1, 2

STILL = Slide(1, 0, 1)


def slides_of(options: ConvOptions | ConvTransposeOptions) -> tuple[Slide, ...]:
    return tuple(map(Slide, options.stride, (before for before, _ in options.padding), options.dilation))


def grouped(weight: Metadata, groups: int, swapped: bool = False) -> Metadata:
    """`[G * A, B, *kernel]` as `[G, A, B, *kernel]` or, `swapped`, as `[G, B, A, *kernel]`."""
    split = split_axis(weight, 0, groups, weight.shape[0] // groups)
    return select_axes(split, (0, 2, 1, *range(3, split.ndim))) if swapped else split


def part(layout: Metadata, axes: Sequence[int], ranges: Sequence[range]) -> Metadata:
    """`layout` with only these indices along these axes."""
    shape, strides, offset = list(layout.shape), list(layout.strides), layout.offset
    for axis, picked in zip(axes, ranges, strict=True):
        offset += picked.start * strides[axis]
        shape[axis], strides[axis] = len(picked), strides[axis] * picked.step * (len(picked) > 1)
    return Metadata(tuple(shape), tuple(strides), offset, layout.dtype)


class Correlation(NamedTuple):
    """`out = formula(sum, bias, residual)`, where filters `[G, O, C, *kernel]` slide over `source`.

    The images are `[N, G * C, ...]` and `[N, G * O, ...]`. If it is `transposed`, the slides lead from `source` to
    `out`. With `panels`, filters are stored as `[G, panel, *kernel, C, width]`, and `filters` gives only their shape.
    """

    source: Metadata
    filters: Metadata
    bias: Metadata | None
    residual: Metadata | None
    out: Metadata
    slides: tuple[Slide, ...]
    formula: AddThenActivate = AddThenActivate()
    transposed: bool = False
    panels: Metadata | None = None

    @property
    def operands(self) -> tuple[Metadata | None, ...]:
        return self.source, self.panels or self.filters, self.bias, self.residual

    @property
    def kernel(self) -> tuple[int, ...]:
        return self.filters.shape[3:]

    @property
    def dtype(self) -> DType:
        """The type of the sums."""
        return compute_type(self.source.dtype)

    @property
    def products(self) -> int:
        walked = self.source if self.transposed else self.out
        return self.filters.size * walked.shape[0] * math.prod(walked.shape[2:])

    def addends(self) -> dict[int, Metadata]:
        """The bias and the residual by their places, each with the shape of `out`."""
        found = {}
        if self.bias is not None:
            strides = (0, *self.bias.strides, *[0] * len(self.slides))
            found[BIAS] = self.bias._replace(shape=self.out.shape, strides=strides)
        if self.residual is not None:
            found[RESIDUAL] = self.residual
        return found

    def with_axis(self, at: int) -> Correlation:
        """The same work, with one more spatial axis of size 1."""
        return self._replace(
            source=with_axis(self.source, 2 + at),
            filters=with_axis(self.filters, 3 + at),
            residual=self.residual and with_axis(self.residual, 2 + at),
            out=with_axis(self.out, 2 + at),
            slides=(*self.slides[:at], STILL, *self.slides[at:]),
        )

    def with_height(self) -> Correlation:
        """With at least two spatial axes."""
        return self.with_axis(0) if len(self.slides) == 1 else self

    def aligned(self) -> Correlation:
        """With only the alignment of each offset, so that parts which differ in no other way are equal."""
        source, filters, out = (
            x._replace(offset=x.offset % ALIGNMENT_CLASSES) for x in (self.source, self.filters, self.out)
        )
        return self._replace(source=source, filters=filters, out=out)

    def plan_parts(self, parts: Sequence[Correlation], plan: Callable[[Correlation], Step]) -> list[Step]:
        """Steps that take this problem's arrays, for problems over parts of its source, filters and result."""
        plans = {each: plan(each) for each in dict.fromkeys(each.aligned() for each in parts)}
        return [
            shifted(plans[each.aligned()], {at: each[at].offset - self[at].offset for at in (SOURCE, FILTERS, OUT)})  # type: ignore[union-attr]
            for each in parts
        ]


class WeightGradient(NamedTuple):
    """`out`, `[G, O, C, *kernel]`, is the sum over all positions of `grad` times the patch of `source` there."""

    source: Metadata
    grad: Metadata
    out: Metadata
    slides: tuple[Slide, ...]

    @property
    def operands(self) -> tuple[Metadata | None, ...]:
        return self.source, self.grad

    @property
    def dtype(self) -> DType:
        return compute_type(promote(self.source.dtype, self.grad.dtype))

    def forward(self) -> Correlation:
        """The correlation that this is a gradient of."""
        return Correlation(self.source, self.out, None, None, self.grad, self.slides)
