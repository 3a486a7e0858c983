"""The plans of average pooling, sliding or adaptive, and of its gradient."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass

from ruda.core import Metadata
from ruda.core._dtypes import DType, compute_type
from ruda.dnn._pooling.folds import Sum
from ruda.kernels import Runtime
from ruda.kernels._skeletons.axes import Index
from ruda.kernels._skeletons.reduce import Row, plan_reduce
from ruda.kernels._skeletons.steps import Step
from ruda.kernels._skeletons.window import plan_separable
from ruda.kernels._skeletons.window.spans import UNCHANGED, Adaptive, Axis, Covering, Span, Window
from ruda.kernels.dsl import Value
from ruda.kernels.dsl._values import as_value


@dataclass(frozen=True)
class _Shared:
    """Each of the `forward` windows that hold an input gives it one part of its gradient."""

    holding: Window
    forward: Window
    dtype: DType

    def _part(self, window: Index) -> Value:
        share = self.forward.span(as_value(window)).share
        assert share is not None
        return 1 / share.astype(self.dtype)

    def span(self, position: Value) -> Span:
        return self.holding.span(position)._replace(weight=self._part, share=None)


def shared(holding: Axis, forward: Axis, dtype: DType) -> Axis:
    """The adjoint of averages that do not all divide by one number."""
    return holding._replace(window=_Shared(holding.window, forward.window, compute_type(dtype)))


def _row_mean(row: Row) -> None:
    row.write(row.reduce(operator.add, 0) / row.length)


def adaptive_axes(lengths: Sequence[int], counts: Sequence[int]) -> list[Axis]:
    return [UNCHANGED if n == count else Adaptive.axis(n, count) for n, count in zip(lengths, counts, strict=True)]


def plan_adaptive(runtime: Runtime, x: Metadata, out: Metadata) -> Step:
    """The step takes `[x, out]`."""
    if set(out.shape[2:]) == {1}:
        return plan_reduce(runtime, _row_mean, x, out, range(2, x.ndim))
    return plan_separable(runtime, Sum(), x, out, adaptive_axes(x.shape[2:], out.shape[2:]))


def plan_adaptive_gradient(runtime: Runtime, grad: Metadata, out: Metadata) -> Step:
    """The step takes `[grad, out]`."""

    def adjoint(length: int, count: int) -> Axis:
        if count and length % count == 0:
            return UNCHANGED if length == count else Covering.axis(count, *[length // count] * 2, 0, length // count)
        return shared(Adaptive.axis(count, length), Adaptive.axis(length, count), grad.dtype)

    return plan_separable(runtime, Sum(), grad, out, list(map(adjoint, out.shape[2:], grad.shape[2:])))
