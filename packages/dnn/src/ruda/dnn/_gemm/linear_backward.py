"""The gradients of `linear`."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ruda.core import Metadata
from ruda.core._dtypes import DType
from ruda.core._metadata import dense
from ruda.dnn._gemm.matmul import STRATEGIES, check_linear, plan_matmul
from ruda.dnn._gemm.method import StrategyOption, method_of
from ruda.dnn._operands import PLANS, Plan, check_shape, checked_needs, float_type, optional_dtype, result_type
from ruda.kernels import Runtime, Tensor
from ruda.kernels._skeletons.sum import plan_sum
from ruda.kernels._tensor.creation import TensorLike, tensors

_OPERATOR = "linear_backward"


class LinearGradients(NamedTuple):
    """Each is None if it was not needed."""

    x: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


def linear_backward(
    x: TensorLike, weight: TensorLike, grad: TensorLike, *, needs: Sequence[bool] = (True, True, True),
    out_dtype: Any = None, strategy: StrategyOption = None, precision: str = "strict",
) -> LinearGradients:  # fmt: skip
    """The gradients of `linear`, without an activation, for `x` `[..., K]`, `weight` `[N, K]` and the bias `[N]`.

    `grad` is `[..., N]`. `out_dtype` is the type of the last two gradients.

    >>> linear_backward([[1.0, 2.0]], [[3.0, 4.0]], [[10.0]]).weight.numpy()
    array([[10., 20.]], dtype=float32)
    """
    needs_x, needs_weight, needs_bias = checked_needs(_OPERATOR, needs, LinearGradients._fields)
    method = method_of(_OPERATOR, strategy, precision, STRATEGIES)
    x, weight, grad = tensors(_OPERATOR, x=x, weight=weight, grad=grad)
    runtime, wanted = x._runtime, optional_dtype(_OPERATOR, out_dtype)
    dtype = _checked(runtime, x._layout, weight._layout, grad._layout, wanted)
    rows, outputs, inputs = math.prod(x.shape[:-1]), math.prod(weight.shape[:-1]), x.shape[-1]

    def product(a: Tensor, b: Tensor, like: Tensor, dtype: DType) -> Tensor:
        return plan_matmul(runtime, _OPERATOR, a._layout, b._layout, dtype, method)(a, b, None).reshape(like.shape)

    flat = grad.reshape(rows, outputs) if needs_x or needs_weight else grad
    return LinearGradients(
        product(flat, weight.reshape(outputs, inputs), x, x.dtype) if needs_x else None,
        product(flat.permute(1, 0), x.reshape(rows, inputs), weight, dtype) if needs_weight else None,
        _plan_bias(runtime, grad._layout, x.ndim - 1, dtype)(grad) if needs_bias else None,
    )


@functools.lru_cache(maxsize=PLANS)
def _checked(runtime: Runtime, x: Metadata, weight: Metadata, grad: Metadata, out_dtype: DType | None) -> DType:
    dtype = result_type(runtime, _OPERATOR, out_dtype, float_type(_OPERATOR, x=x, weight=weight, grad=grad))
    check_linear(_OPERATOR, x, weight)
    check_shape(_OPERATOR, "grad", grad, x.shape[:-1] + weight.shape[:-1], "the result of linear")
    return dtype


@functools.lru_cache(maxsize=PLANS)
def _plan_bias(runtime: Runtime, grad: Metadata, leading: int, dtype: DType) -> Plan:
    out = dense(grad.shape[leading:], dtype)
    return Plan(runtime, out, plan_sum(runtime, grad, out, range(leading)))
