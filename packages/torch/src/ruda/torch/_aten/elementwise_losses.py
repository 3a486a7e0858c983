"""Losses that compare each element with its own target. Each is one pass, which stores only its result."""

import math
from collections.abc import Callable
from typing import Any

import torch

from ruda import prim
from ruda.core import DTypeError, OptionError
from ruda.core.arguments import broadcast_shapes
from ruda.core.dtypes import FLOATS, result_type
from ruda.kernels import Tensor, require
from ruda.kernels.dsl import Value, log, log1p, maximum, where
from ruda.torch._aten.formulas import softplus
from ruda.torch._aten.losses import MEAN, NONE
from ruda.torch._aten.pointwise import fused
from ruda.torch._aten.widened import composed_in_float32
from ruda.torch._dispatch import native, rerouted
from ruda.torch._folds import Fold
from ruda.torch._layouts import ELEMENTWISE, like


class _Loss:
    """`term` and `slope`, its derivative in `x`, are formulas of `x`, the target and any parameters."""

    def __init__(self, name: str, term: Callable[..., Any], slope: Callable[..., Any]) -> None:
        self._terms, self._total = fused(name, term), Fold(term)
        self._gradient = fused(f"{name}_backward", lambda grad, count, *operands: slope(*operands) * (grad / count))

    def forward(self, x: Tensor, target: Tensor, reduction: int, *parameters: Any) -> Any:
        if reduction == NONE:
            return self._terms(x, target, *parameters)
        if (dtype := result_type(x, target)) not in FLOATS:
            raise DTypeError(
                f"the input and the target must promote to a float dtype, got {x.dtype} and {target.dtype}"
            )
        x, target = (each if each.dtype in FLOATS else each.astype(dtype) for each in (x, target))
        return self._total(x, target, *parameters, axes=None, dtype=dtype, divisor=_divisor(x, target, reduction))

    def backward(self, grad: Tensor, x: Tensor, target: Tensor, reduction: int, *parameters: Any) -> Any:
        return self._gradient(grad, float(_divisor(x, target, reduction)), x, target, *parameters)


def _divisor(x: Tensor, target: Tensor, reduction: int) -> int:
    return math.prod(broadcast_shapes([x.shape, target.shape], "the loss")) if reduction == MEAN else 1


def _smooth_l1(x: Value, target: Value, beta: Value) -> Value:
    size = abs(x - target)
    return where(size < beta, 0.5 * size * (size / beta), size - 0.5 * beta)


def _smooth_l1_slope(x: Value, target: Value, beta: Value) -> Any:
    """With a `beta` of 0 it is the slope of `abs`, which is 0 at 0 and at NaN."""
    error = x - target
    return where((abs(error) >= beta) | (beta == 0), where(error > 0, 1, 0) - where(error < 0, 1, 0), error / beta)


def _huber(x: Value, target: Value, delta: Value) -> Value:
    size = abs(x - target)
    return where(size < delta, 0.5 * size * size, delta * (size - 0.5 * delta))


def _binary_cross_entropy(x: Value, target: Value, weight: Value) -> Value:
    return weight * ((target - 1) * maximum(log1p(-x), -100) - target * maximum(log(x), -100))


_MSE = _Loss("mse_loss", lambda x, target: (x - target) * (x - target), lambda x, target: 2 * (x - target))
_SMOOTH_L1 = _Loss("smooth_l1_loss", _smooth_l1, _smooth_l1_slope)
_HUBER = _Loss("huber_loss", _huber, lambda x, target, delta: prim.clip(x - target, -delta, delta))
_SOFT_MARGIN = _Loss(
    "soft_margin_loss", lambda x, target: softplus(-x * target), lambda x, target: -target * prim.sigmoid(-x * target)
)
_BINARY = _Loss(
    "binary_cross_entropy",
    _binary_cross_entropy,
    lambda x, target, weight: weight * (x - target) / maximum((1 - x) * x, 1e-12),
)

native("mse_loss", ELEMENTWISE)(_MSE.forward)
native("mse_loss_backward", like(1, 2))(_MSE.backward)
native("smooth_l1_loss_backward", like(1, 2))(_SMOOTH_L1.backward)
native("soft_margin_loss", like(0))(_SOFT_MARGIN.forward)
native("soft_margin_loss_backward", like(2, 0))(_SOFT_MARGIN.backward)
native("huber_loss_backward", like(1, 2))(_HUBER.backward)


@native("smooth_l1_loss", ELEMENTWISE)
def smooth_l1_loss(x: Tensor, target: Tensor, reduction: int, beta: float) -> Any:
    if not beta >= 0:
        raise OptionError(f"beta must not be negative, got {beta}")
    return _SMOOTH_L1.forward(x, target, reduction, beta)


_composed_l1_loss = composed_in_float32("l1_loss")


@rerouted("l1_loss")
def l1_loss(x: torch.Tensor, target: torch.Tensor, reduction: int) -> Any:
    if x.is_floating_point() and (x.dtype, x.shape) == (target.dtype, target.shape):
        return torch.ops.aten.smooth_l1_loss(x, target, reduction, 0.0)
    return _composed_l1_loss(x, target, reduction)


@native("huber_loss", ELEMENTWISE)
def huber_loss(x: Tensor, target: Tensor, reduction: int, delta: float) -> Any:
    if not delta > 0:
        raise OptionError(f"delta must be positive, got {delta}")
    return _HUBER.forward(x, target, reduction, delta)


def _are_probabilities(x: Value, target: Value) -> Value:
    return (x >= 0) & (x <= 1) & (target >= 0) & (target <= 1)


def _of_probabilities(result: Tensor, x: Tensor, target: Tensor) -> Tensor:
    message = "all elements of input and target should be between 0 and 1"
    require(_are_probabilities, x, target, message=message, spoils=[result])
    return result


@native("binary_cross_entropy", like(1, 0))
def binary_cross_entropy(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int) -> Tensor:
    weights = 1.0 if weight is None else weight.expand(x.shape)
    return _of_probabilities(_BINARY.forward(x, target, reduction, weights), x, target)


@native("binary_cross_entropy_backward", ELEMENTWISE)
def binary_cross_entropy_backward(grad: Tensor, x: Tensor, target: Tensor, weight: Any, reduction: int) -> Tensor:
    weights = 1.0 if weight is None else weight
    return _of_probabilities(_BINARY.backward(grad, x, target, reduction, weights), x, target)
