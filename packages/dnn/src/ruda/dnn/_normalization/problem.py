"""The four norms as one problem: which axes the statistics span, and which the weights do."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ruda.core import Metadata, ShapeError
from ruda.core.arguments import as_axis, as_count
from ruda.core.dtypes import DType, compute_type
from ruda.core.metadata import dense, image_like, memory_order, split_axis, with_axis
from ruda.dnn._operands import check_shape, float_type
from ruda.kernels.plan import Builder, Ref

_WEIGHTS = ("weight", "bias", "out_weight", "out_bias")
_STATISTICS = ("mean", "rstd", "out_mean", "out_rstd", "out_variance")
_RUNNING = ("running_mean", "running_var")


class Forward(NamedTuple):
    """The arrays of a forward pass, under the names that row programs know them by."""

    x: Ref
    weight: Ref | None
    bias: Ref | None
    out: Ref
    out_mean: Ref | None = None
    out_rstd: Ref | None = None
    out_variance: Ref | None = None


class Backward(NamedTuple):
    """The arrays of a backward pass. RMS norm has no `mean`."""

    x: Ref
    grad: Ref
    weight: Ref | None
    mean: Ref | None
    rstd: Ref
    out_x: Ref | None = None
    out_weight: Ref | None = None
    out_bias: Ref | None = None


class NormProblem(NamedTuple):
    """`shape` is that of `x`, but a norm of channels has axis 1 split into the groups and their members.

    A *row* spans the `reduced` axes, and has one mean. A *cell* is the part of a row that also has one weight.
    Arithmetic is in `dtype`. Unless it `is_training`, the statistics are given, and do not depend on `x`.
    """

    shape: tuple[int, ...]
    dtype: DType
    reduced: tuple[int, ...]
    weighted: tuple[int, ...]
    of_channels: bool
    is_centred: bool = True
    is_training: bool = True

    @staticmethod
    def of(operator: str, kind: str, x: Metadata, option: Any) -> NormProblem:
        """`option` is the first axis for a "layer" or "rms" norm, `groups` for "group", and `training` for "batch"."""
        dtype = compute_type(x.dtype)
        if kind in ("layer", "rms"):
            trailing = tuple(range(as_axis(option, x.ndim, operator), x.ndim))
            return NormProblem(x.shape, dtype, trailing, trailing, of_channels=False, is_centred=kind == "layer")
        if x.ndim < 2:
            raise ShapeError(f"{operator}: x must have at least 2 axes, [N, C, ...], but its shape is {x.shape}")
        batch, channels, *sizes = x.shape
        within = tuple(range(2, x.ndim + 1))
        if kind == "batch":
            return NormProblem(
                (batch, channels, 1, *sizes), dtype, (0, *within), (1, 2), of_channels=True, is_training=option
            )
        groups = as_count(option, 1, operator, "groups")
        if channels % groups:
            raise ShapeError(
                f"{operator}: the {channels} channels of x (shape {x.shape}) do not make {groups} equal groups"
            )
        return NormProblem((batch, groups, channels // groups, *sizes), dtype, within, (1, 2), of_channels=True)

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

    @property
    def statistic(self) -> Metadata:
        """The layout of a mean or an `rstd`, as the caller sees it."""
        return dense(self.sizes(self.kept), self.dtype)

    def result(self, x: Metadata) -> Metadata:
        return image_like(x, x.shape) if self.of_channels else dense(x.shape, x.dtype, memory_order(x))

    def check(self, operator: str, **operands: Metadata | None) -> None:
        """Refuse operands whose types or shapes do not go with the first, which is `x`."""
        float_type(operator, (*_WEIGHTS, *_STATISTICS, *_RUNNING), **operands)
        given = {name: layout for name, layout in operands.items() if layout is not None}
        shape, spanned = given["x"].shape, "the channels" if self.of_channels else "the normalised axes"
        for name, layout in given.items():
            if name in _WEIGHTS or name in _RUNNING:
                check_shape(operator, name, layout, self.weight_shape, f"{spanned} of x {shape}")
            elif name in _STATISTICS:
                check_shape(operator, name, layout, self.statistic.shape, f"the statistics of x {shape}")
            else:
                check_shape(operator, name, layout, shape, "x")

    def views(self, operands: Mapping[str, Ref | None]) -> dict[str, Any]:
        """The operands with all the axes of `shape`. Those along which one does not vary have size 1."""

        def view(name: str, x: Ref) -> Ref:
            if name in _STATISTICS:
                return self._spread(x, self.kept)
            if self.of_channels:
                x = split_axis(x, 0 if name in _WEIGHTS else 1, *self.shape[1:3])
            return self._spread(x, self.weighted) if name in _WEIGHTS else x

        return {name: x and view(name, x) for name, x in operands.items()}

    def scratch(self, plan: Builder, axes: Sequence[int]) -> Ref:
        """An array that varies along these axes, in the form that `views` gives."""
        return self._spread(plan.empty(dense(self.sizes(axes), self.dtype)), axes)

    def _spread(self, x: Ref, axes: Sequence[int]) -> Ref:
        for axis in self.other_than(axes):
            x = with_axis(x, axis)
        return x
