"""The plans of max pooling, sliding or adaptive: the values, their indices, and the gradient from those."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ruda.core import DTypeError, Metadata, ShapeError
from ruda.core.dtypes import DType, int32, int64
from ruda.dnn._operands import Plan, allocated, resized_like
from ruda.dnn._pooling.folds import Maximum, PlacedMaximum, plane_strides
from ruda.dnn._pooling.routing import plan_routing
from ruda.kernels import Runtime, Tensor
from ruda.kernels.skeletons.steps import Step
from ruda.kernels.skeletons.window import plan_separable, plan_window
from ruda.kernels.skeletons.window.spans import Axis


class Maxima(NamedTuple):
    """`indices` has each maximum's position in its own plane of `x`, counted in row-major order."""

    output: Tensor
    indices: Tensor


class IndexedPlan(NamedTuple):
    layouts: tuple[Metadata, Metadata]
    step: Step

    def __call__(self, x: Tensor) -> Maxima:
        results = Maxima(*allocated(x._runtime, self.layouts))
        self.step((x, *results))
        return results


def plan_values(runtime: Runtime, x: Metadata, out: Metadata, axes: Sequence[Axis]) -> Plan:
    return Plan(runtime, out, plan_separable(runtime, Maximum(), x, out, axes))


def plan_indices(
    runtime: Runtime, operator: str, x: Metadata, out: Metadata, axes: Sequence[Axis], dtype: DType
) -> IndexedPlan:
    if dtype not in (int32, int64):
        raise DTypeError(f"{operator}: index_dtype must be int32 or int64, got {dtype}")
    if dtype == int32 and math.prod(x.shape[2:]) > 2**31:
        raise DTypeError(f"{operator}: index_dtype int32 cannot count the positions of {x.shape[2:]}; use int64")
    layouts = out, out._replace(dtype=dtype)
    return IndexedPlan(layouts, plan_window(runtime, PlacedMaximum(plane_strides(x)), [x], layouts, axes))


def plan_gradient(
    runtime: Runtime, operator: str, x: Metadata, grad: Metadata, indices: Metadata, axes: Sequence[Axis]
) -> Plan:
    """`axes` give the windows that hold each input. The plan takes `grad` and `indices`."""
    if indices.dtype not in (int32, int64):
        raise DTypeError(f"{operator}: indices must be int32 or int64, got {indices.dtype}")
    if indices.shape != grad.shape:
        raise ShapeError(f"{operator}: indices must have the shape of grad, {grad.shape}, got {indices.shape}")
    out = resized_like(runtime, operator, x, x.shape[2:])
    return Plan(runtime, out, plan_routing(runtime, operator, grad, indices, out, axes))
