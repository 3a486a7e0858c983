"""The four norms as one problem: which axes the statistics span, and which the weights do."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ruda.core import Metadata, ShapeError
from ruda.core.arguments import as_axis, as_count
from ruda.core.metadata import dense, image_like, memory_order, split_axis, with_axis


class Norm(NamedTuple):
    """`shape` is that of `x`, but a norm of channels has axis 1 split into the groups and their members.

    A *row* spans the `reduced` axes, and has one mean. A *cell* is the part of a row that also has one weight.
    """

    shape: tuple[int, ...]
    reduced: tuple[int, ...]
    weighted: tuple[int, ...]
    of_channels: bool
    is_centred: bool = True

    @staticmethod
    def of(operator: str, kind: str, x: Metadata, option: Any) -> Norm:
        """`option` is the first axis of a "layer" or "rms" norm, or the groups of a "group" norm."""
        if kind in ("layer", "rms"):
            trailing = tuple(range(as_axis(option, x.ndim, operator), x.ndim))
            return Norm(x.shape, trailing, trailing, of_channels=False, is_centred=kind == "layer")
        if x.ndim < 2:
            raise ShapeError(f"{operator}: x must have at least 2 axes, [N, C, ...], but its shape is {x.shape}")
        batch, channels, *sizes = x.shape
        within = tuple(range(2, x.ndim + 1))
        if kind == "batch":
            return Norm((batch, channels, 1, *sizes), (0, *within), (1, 2), of_channels=True)
        groups = as_count(option, 1, operator, "groups")
        if channels % groups:
            raise ShapeError(
                f"{operator}: the {channels} channels of x (shape {x.shape}) do not make {groups} equal groups"
            )
        return Norm((batch, groups, channels // groups, *sizes), within, (1, 2), of_channels=True)

    @property
    def kept(self) -> tuple[int, ...]:
        return self.other_than(self.reduced)

    @property
    def within_cells(self) -> tuple[int, ...]:
        return tuple(axis for axis in self.reduced if axis not in self.weighted)

    @property
    def spans_batch(self) -> bool:
        return self.of_channels and 0 in self.reduced

    def other_than(self, axes: Sequence[int]) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.shape)) if axis not in axes)

    def sizes(self, axes: Sequence[int]) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in axes)

    def count(self, axes: Sequence[int]) -> int:
        return math.prod(self.sizes(axes))

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return (self.count(self.weighted),) if self.of_channels else self.sizes(self.weighted)

    def result(self, x: Metadata) -> Metadata:
        return image_like(x, x.shape) if self.of_channels else dense(x.shape, x.dtype, memory_order(x))

    def as_data(self, layout: Metadata) -> Metadata:
        return split_axis(layout, 1, *self.shape[1:3]) if self.of_channels else layout

    def as_weight(self, layout: Metadata) -> Metadata:
        return self.placed(split_axis(layout, 0, *self.shape[1:3]) if self.of_channels else layout, self.weighted)

    def as_statistic(self, layout: Metadata) -> Metadata:
        return self.placed(layout, self.kept)

    def placed(self, layout: Metadata, axes: Sequence[int]) -> Metadata:
        """`layout` has only these axes. The others come in with a size of 1."""
        for axis in self.other_than(axes):
            layout = with_axis(layout, axis)
        return layout
