"""Norms and softmax."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ruda import dnn, prim
from ruda.core import ShapeError
from ruda.core.dtypes import HALVES, DType, compute_type, float32
from ruda.kernels import Tensor, empty, empty_like
from ruda.kernels.dsl import Value
from ruda.torch._aten.reductions import axis_of, lifted
from ruda.torch._dispatch import native, operators
from ruda.torch._layouts import Rule, contiguous, like
from ruda.torch._tracing import correct_fakes


def _first_axis(x: Tensor, shape: list[int]) -> int:
    if not shape or list(x.shape[-len(shape) :]) != shape:
        raise ShapeError(f"given normalized_shape={shape}, expected an input that ends so, but got {x.shape}")
    return x.ndim - len(shape)


def _broadcastable(statistic: Tensor, x: Tensor) -> Tensor:
    return statistic.reshape(*statistic.shape, *[1] * (x.ndim - statistic.ndim))


def _bias_type(x: Tensor, weight: Tensor | None) -> DType:
    """Where ATen does not pass the bias, the widest type that it may have. Autograd casts the gradient to its own."""
    return compute_type(x.dtype) if weight is None else weight.dtype


def _like_unless_half(*positions: int) -> Rule:
    """The meta kernels of these gradients begin with contiguous float32 copies of halves."""
    usual = like(*positions)
    return lambda shape, arguments: (contiguous if arguments[0].dtype in HALVES else usual)(shape, arguments)


_GRADIENT = _like_unless_half(0, 1)


@native("native_layer_norm")
def layer_norm(x: Tensor, shape: list[int], weight: Any, bias: Any, eps: float) -> tuple[Tensor, ...]:
    output, mean, rstd = dnn.layer_norm_with_stats(x, weight, bias, axis=_first_axis(x, shape), eps=eps)
    return output, _broadcastable(mean, x), _broadcastable(rstd, x)


@native("native_layer_norm_backward", (_GRADIENT, _GRADIENT, _like_unless_half(0)))
def layer_norm_backward(
    grad: Tensor, x: Tensor, shape: list[int], mean: Tensor, rstd: Tensor, weight: Any, bias: Any, needs: list[bool]
) -> Any:
    axis = _first_axis(x, shape)
    statistics = (each.reshape(x.shape[:axis]) for each in (mean, rstd))
    bias_dtype = None if bias is None else bias.dtype
    return dnn.layer_norm_backward(x, weight, grad, *statistics, axis=axis, needs=needs, bias_dtype=bias_dtype)


@native("_fused_rms_norm")
def rms_norm(x: Tensor, shape: list[int], weight: Any, eps: float | None) -> tuple[Tensor, ...]:
    eps = float(np.finfo(compute_type(x.dtype)).eps) if eps is None else eps
    output, rstd = dnn.rms_norm_with_stats(x, weight, axis=_first_axis(x, shape), eps=eps)
    return output, _broadcastable(rstd, x)


@native("_fused_rms_norm_backward", _GRADIENT)
def rms_norm_backward(grad: Tensor, x: Tensor, shape: list[int], rstd: Tensor, weight: Any, needs: list[bool]) -> Any:
    axis = _first_axis(x, shape)
    return dnn.rms_norm_backward(x, weight, grad, rstd.reshape(x.shape[:axis]), axis=axis, needs=needs)


@native("native_group_norm", (like(0), contiguous, contiguous))
def group_norm(x: Tensor, weight: Any, bias: Any, n: int, c: int, size: int, groups: int, eps: float) -> Any:
    return dnn.group_norm_with_stats(x, weight, bias, groups=groups, eps=eps)


@native("native_group_norm_backward", like(0))
def group_norm_backward(grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Any, *sizes: Any) -> Any:
    *_, groups, needs = sizes
    return dnn.group_norm_backward(
        x, weight, grad, mean, rstd, groups=groups, needs=needs, bias_dtype=_bias_type(x, weight)
    )


@native("native_batch_norm _native_batch_norm_legit", like(0))
def batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, momentum: float, eps: float
) -> Any:
    options: dict[str, Any] = {"running_mean": mean, "running_var": variance, "momentum": momentum, "eps": eps}
    if training:
        return dnn.batch_norm_with_stats(x, weight, bias, training=True, **options)
    nothing = empty(0, compute_type(x.dtype), runtime=x.runtime)
    return dnn.batch_norm(x, weight, bias, **options), nothing, nothing


@native("_native_batch_norm_legit.no_stats", like(0))
def batch_norm_without_running(x: Tensor, weight: Any, bias: Any, *options: Any) -> Any:
    return batch_norm(x, weight, bias, None, None, *options)


@native("native_batch_norm_backward", like(0, 1))
def batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Any,
    running_mean: Any,
    variance: Any,
    mean: Any,
    rstd: Any,
    training: bool,
    eps: float,
    needs: list[bool],
) -> Any:
    if not training:
        wide = compute_type(x.dtype)
        mean, rstd = running_mean.astype(wide), prim.rsqrt(variance.astype(wide) + eps)
    return dnn.batch_norm_backward(
        x, weight, grad, mean, rstd, training=training, needs=needs, bias_dtype=_bias_type(x, weight)
    )


def _with_wide_statistics(results: Any, *arguments: Any) -> Any:
    """The meta kernel rounds them to a half type, which would cost the gradients most of their digits."""
    output, *statistics = results
    return output, *(each.to(torch.promote_types(each.dtype, torch.float32)) for each in statistics)


def _in_operands_types(gradients: Any, grad: Any, x: Any, mean: Any, rstd: Any, weight: Any, *sizes: Any) -> Any:
    dtypes = x.dtype, *[mean.dtype if weight is None else weight.dtype] * 2
    return tuple(each if each is None else each.to(dtype) for each, dtype in zip(gradients, dtypes, strict=True))


def _without_statistics(results: Any, *arguments: Any) -> Any:
    """In evaluation nothing reads them. The meta kernel leaves them empty only on the CPU."""
    output, mean, rstd, *running = results
    return results if arguments[5] else (output, mean.new_empty(0), rstd.new_empty(0), *running)


correct_fakes(torch.ops.aten.native_group_norm.default, _with_wide_statistics)
correct_fakes(torch.ops.aten.native_group_norm_backward.default, _in_operands_types)
for _op in operators("native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional"):
    correct_fakes(_op, _without_statistics)


def _weight_axes(v: Tensor, dim: int) -> tuple[int, ...]:
    return tuple(axis for axis in range(v.ndim) if axis != dim)


@prim.elementwise
def _by_direction(factor: Value, v: Value, norm: Value) -> Value:
    return factor * (v / norm)


@prim.elementwise
def _across_direction(grad: Value, v: Value, g: Value, norm: Value, along: Value) -> Value:
    return (grad - v / norm * along) * g / norm


@native("_weight_norm_interface")
def weight_norm(v: Tensor, g: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    norms = prim.vector_norm(v, _weight_axes(v, dim), dtype=compute_type(v.dtype), keepdims=True)
    return _by_direction(g, v, norms, out=empty_like(v)), norms


@native("_weight_norm_interface_backward")
def weight_norm_backward(grad: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    along = prim.sum(_by_direction(grad, v, norms), _weight_axes(v, dim), keepdims=True)
    return _across_direction(grad, v, g, norms, along, out=empty_like(v)), along.astype(g.dtype)


def _softmax(function: Callable[..., Tensor], x: Tensor, dim: int, widens: bool) -> Tensor:
    return function(lifted(x.astype(float32) if widens else x), axis_of(x, dim)).reshape(x.shape)


def _softmax_backward(function: Callable[..., Tensor], grad: Tensor, output: Tensor, dim: int, dtype: DType) -> Tensor:
    result = function(lifted(output), lifted(grad), axis=axis_of(output, dim)).reshape(output.shape)
    return result if result.dtype == dtype else result.astype(dtype)


for _name, _layout in {"softmax": contiguous, "log_softmax": like(0, 1)}.items():
    native(f"_{_name}")(functools.partial(_softmax, getattr(dnn, _name)))
    native(f"_{_name}_backward_data", _layout)(functools.partial(_softmax_backward, getattr(dnn, f"{_name}_backward")))
