"""Adaptive windows, and the plans of their averages and of the adjoint of those."""

from dataclasses import dataclass

from ruda.core import Metadata
from ruda.core.dtypes import DType, compute_type
from ruda.dnn._pooling.folds import Sum
from ruda.kernels import Runtime
from ruda.kernels.dsl import Value
from ruda.kernels.skeletons.axes import Index
from ruda.kernels.skeletons.rows import Row, plan_rows
from ruda.kernels.skeletons.steps import Step
from ruda.kernels.skeletons.window import plan_separable
from ruda.kernels.skeletons.window.spans import UNCHANGED, Adaptive, Axis, Counted, Covering, Sliding, Span, Window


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


def shared(holding: Axis, forward: Axis, dtype: DType) -> Axis:
    """The adjoint of averages that do not all divide by one number."""
    return holding._replace(window=_Shared(holding.window, forward.window, compute_type(dtype)))


def _row_mean(row: Row) -> None:
    row.write(out=row.sum(lambda at: at.x) / row.length)


def _adaptive_axis(length: int, count: int, is_mean: bool) -> Axis:
    if not count or length % count:
        return Adaptive.axis(length, count)
    kernel, counted = length // count, Counted(0, length) if is_mean else None
    return UNCHANGED if kernel == 1 else Sliding.axis(length, kernel, kernel, 0, 1, count, counted)


def adaptive_axes(x: Metadata, out: Metadata, is_mean: bool) -> list[Axis]:
    return [_adaptive_axis(*sizes, is_mean) for sizes in zip(x.shape[2:], out.shape[2:], strict=True)]


def plan_adaptive(runtime: Runtime, x: Metadata, out: Metadata) -> Step:
    """The step takes `[x, out]`."""
    if set(out.shape[2:]) == {1}:
        return plan_rows(runtime, _row_mean, {"x": x, "out": out}, range(2, x.ndim), folds=1)
    return plan_separable(runtime, Sum(), x, out, adaptive_axes(x, out, is_mean=True))


def plan_adaptive_gradient(runtime: Runtime, grad: Metadata, out: Metadata) -> Step:
    """The step takes `[grad, out]`."""

    def adjoint(length: int, count: int) -> Axis:
        if count and length % count == 0:
            kernel = length // count
            return UNCHANGED if kernel == 1 else Covering.axis(count, kernel, kernel, 0, kernel)
        return shared(Adaptive.axis(count, length), Adaptive.axis(length, count), grad.dtype)

    return plan_separable(runtime, Sum(), grad, out, list(map(adjoint, out.shape[2:], grad.shape[2:])))
