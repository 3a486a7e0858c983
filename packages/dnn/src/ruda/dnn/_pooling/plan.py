"""Pooling and its gradients, described to the window skeleton."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ruda.core import DTypeError, Metadata, ShapeError
from ruda.core.dtypes import DType, as_dtype, compute_type, int32, int64
from ruda.core.metadata import is_channels_last, select_axes
from ruda.dnn._operands import resized_like
from ruda.dnn._pooling import cpu
from ruda.dnn._pooling.folds import ArgMaximum, Routed, Sum, plane_strides
from ruda.kernels.dsl import Value
from ruda.kernels.dsl.arguments import fixed, pointer, size
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.axes import Index
from ruda.kernels.skeletons.fold import Monoid, State, emit_fold
from ruda.kernels.skeletons.rows import Row, emit_rows
from ruda.kernels.skeletons.window import (
    UNCHANGED,
    Adaptive,
    Axis,
    Counted,
    Covering,
    Slide,
    Sliding,
    Span,
    Window,
    emit_separable,
    emit_window,
)


@dataclass(frozen=True)
class _Shared:
    """Each of the `forward` windows that hold an input gives it one part of its gradient."""

    holding: Window
    forward: Window
    dtype: DType

    def _part(self, tap: Index, window: Value) -> Value:
        share = self.forward.span(window).share
        assert share is not None
        return 1 / share.astype(self.dtype)

    def span(self, position: Value) -> Span:
        return self.holding.span(position)._replace(weight=self._part, share=None)


def _shared(holding: Axis, forward: Axis, dtype: DType) -> Axis:
    """The adjoint of averages that do not all divide by one number."""
    return holding._replace(window=_Shared(holding.window, forward.window, compute_type(dtype)))


def max_axes(along: Sequence[Slide]) -> list[Axis]:
    """The windows of max pooling."""
    return [UNCHANGED if slide.is_identity else Sliding.axis(slide) for slide in along]


def mean_axes(along: Sequence[Slide], with_padding: bool, divisor: int | None, grad: Metadata | None) -> list[Axis]:
    """The windows of average pooling or, given `grad`, their adjoint. The last axis divides by `divisor`, if any."""

    def axis(slide: Slide, divisor: int | None) -> Axis:
        if slide.is_identity and divisor in (None, 1):
            return UNCHANGED
        length, kernel, stride, padding, _, windows = slide
        margin, end = padding * with_padding, (windows - 1) * stride - padding + kernel
        forward = Sliding.axis(slide, Counted(-margin, length + margin, divisor or 0))
        if grad is None:
            return forward
        if divisor or (margin == padding and end <= length + margin):
            return Covering.axis(windows, kernel, stride, padding, divisor or kernel)
        return _shared(Covering.axis(windows, kernel, stride, padding), forward, grad.dtype)

    return [*(axis(slide, divisor and 1) for slide in along[:-1]), axis(along[-1], divisor)]


def adaptive_axes(x: Metadata, out: Metadata, is_mean: bool) -> list[Axis]:
    """The windows of adaptive pooling. Sizes choose no other kernel, but to halve every axis, which is unrolled."""
    pairs = list(zip(x.shape[2:], out.shape[2:], strict=True))
    if all(length == 2 * count for length, count in pairs):
        return [Sliding.axis(Slide(n, 2, 2, 0, 1, count), Counted(0, n) if is_mean else None) for n, count in pairs]
    return [Adaptive.axis(length, count) for length, count in pairs]


def _row_mean(row: Row) -> None:
    row.write(out=row.sum(lambda at: at.x) / row.length)


@dataclass(frozen=True)
class _Mean(Monoid):
    count: Value

    def finish(self, state: State) -> Value:
        return state[0] / self.count


def emit_adaptive_mean(plan: Builder, x: Ref, out: Ref) -> None:
    """Average `x` down, or up, to the shape of `out`."""
    plane, dtype = range(2, x.ndim), compute_type(x.dtype)
    if set(out.shape[2:]) != {1}:
        emit_separable(plan, Sum(), x, out, adaptive_axes(x, out, is_mean=True))
    elif plan.runtime.schedule == "cpu" and x.size and is_channels_last(x):
        # A fold reads the pixels in the order of memory, where a row would take one line of each.
        mean = _Mean((dtype,), (0,), operator.add, dtype, fixed(math.prod(x.shape[2:]), dtype))
        emit_fold(plan, mean, [x], select_axes(out, (0, 1)), plane)
    else:
        emit_rows(plan, _row_mean, {"x": x, "out": out}, plane, folds=1)


def emit_adaptive_mean_backward(plan: Builder, grad: Ref, out: Ref) -> None:
    """The adjoint of `emit_adaptive_mean`. The last axes are unrolled, as far as they divide evenly."""
    axes: list[Axis] = []
    is_even = True
    for length, count in zip(out.shape[:1:-1], grad.shape[:1:-1], strict=True):
        is_even &= bool(length and count) and length % count == 0
        if is_even:
            axes.insert(0, Covering.axis(count, length // count, length // count, 0, length // count))
        else:
            axis = _shared(Adaptive.axis(count, length), Adaptive.axis(length, count), grad.dtype)
            # Where each pixel finds its own weights, that costs as much as another tap.
            axes.insert(0, axis._replace(taps=axis.taps + is_channels_last(out)))
    emit_separable(plan, Sum(), grad, out, axes)


def emit_argmax(plan: Builder, x: Ref, sizes: Sequence[int], axes: Sequence[Axis], index_dtype: Any) -> list[Ref]:
    """Each window's maximum, and its position in its plane as an `index_dtype`, which is checked here."""
    dtype = as_dtype(index_dtype, plan.name)
    if dtype not in (int32, int64):
        raise DTypeError(f"{plan.name}: index_dtype must be int32 or int64, got {dtype}")
    if dtype == int32 and math.prod(x.shape[2:]) > 2**31:
        raise DTypeError(f"{plan.name}: index_dtype int32 cannot count the positions of {x.shape[2:]}; use int64")
    out = resized_like(plan, x, sizes)
    results = [out, plan.empty(out.layout._replace(dtype=dtype))]
    emit_window(plan, ArgMaximum(plane_strides(x)), [x], results, axes)
    return results


def emit_argmax_backward(plan: Builder, x: Metadata, grad: Ref, indices: Ref, holding: Sequence[Axis]) -> Ref:
    """The gradient of `x`: each window's goes to the input at its index. `holding` gives each input's windows."""
    if indices.dtype not in (int32, int64):
        raise DTypeError(f"{plan.name}: indices must be int32 or int64, got {indices.dtype}")
    if indices.shape != grad.shape:
        raise ShapeError(f"{plan.name}: indices must have the shape of grad, {grad.shape}, got {indices.shape}")
    out = resized_like(plan, x, x.shape[2:])
    record = plan.check(f"{plan.name}: index {{value}} is out of range for a plane of x, which has {{bound}} elements")
    if out.size and plan.runtime.schedule == "cpu" and cpu.suits(plan.runtime, grad, out, holding):
        cpu.emit(plan, grad, indices, out, record, holding)
    else:
        fold = Routed(plane_strides(out), size(math.prod(out.shape[2:])), pointer(record))
        emit_window(plan, fold, [grad, indices], [out], holding)
    return out
