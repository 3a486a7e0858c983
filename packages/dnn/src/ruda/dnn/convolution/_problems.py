"""The two kinds of work that every convolution and every gradient of one comes down to."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from ruda.core.dtypes import DType, compute_type, promote
from ruda.core.metadata import M, select_axes, split_axis, with_axis
from ruda.dnn._gemm.fusion import AddThenActivate, Fusion
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.gemm import Slide

STILL = Slide(1, 0, 1)


def grouped(weight: M, groups: int, swapped: bool = False) -> M:
    """`[G * A, B, *kernel]` as `[G, A, B, *kernel]` or, `swapped`, as `[G, B, A, *kernel]`."""
    split = split_axis(weight, 0, groups, weight.shape[0] // groups)
    return select_axes(split, (0, 2, 1, *range(3, split.ndim))) if swapped else split


class Correlation(NamedTuple):
    """`out = formula(sum, *operands)`, where filters `[G, O, C, *kernel]` slide over `source`.

    The images are `[N, G * C, ...]` and `[N, G * O, ...]`, and the `operands` have the shape of `out`. If it is
    `transposed`, the slides lead from `source` to `out`. With `panels`, filters are stored as
    `[G, panel, *kernel, C, width]`, and `filters` gives only their shape.
    """

    source: Ref
    filters: Ref
    out: Ref
    slides: tuple[Slide, ...]
    operands: tuple[Ref, ...] = ()
    formula: Fusion = AddThenActivate()
    transposed: bool = False
    panels: Ref | None = None

    @property
    def inputs(self) -> tuple[Ref, ...]:
        return self.source, self.panels or self.filters, *self.operands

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

    def has_steady_filters(self, plan: Builder) -> bool:
        return plan.is_steady(self.panels or self.filters)

    def with_outputs(self, view: Callable[[Ref], Ref]) -> Correlation:
        """With this view of `out`, and of each operand."""
        return self._replace(out=view(self.out), operands=tuple(map(view, self.operands)))

    def with_axis(self, at: int) -> Correlation:
        """The same work, with one more spatial axis of size 1."""
        return self.with_outputs(lambda image: with_axis(image, 2 + at))._replace(
            source=with_axis(self.source, 2 + at),
            filters=with_axis(self.filters, 3 + at),
            slides=(*self.slides[:at], STILL, *self.slides[at:]),
        )

    def with_height(self) -> Correlation:
        """With at least two spatial axes."""
        return self.with_axis(0) if len(self.slides) == 1 else self


class WeightGradient(NamedTuple):
    """`out`, `[G, O, C, *kernel]`, is the sum over all positions of `grad` times the patch of `source` there."""

    source: Ref
    grad: Ref
    out: Ref
    slides: tuple[Slide, ...]

    @property
    def inputs(self) -> tuple[Ref, ...]:
        return self.source, self.grad

    @property
    def dtype(self) -> DType:
        return compute_type(promote(self.source.dtype, self.grad.dtype))

    def forward(self) -> Correlation:
        """The correlation that this is a gradient of."""
        return Correlation(self.source, self.out, self.grad, self.slides)
