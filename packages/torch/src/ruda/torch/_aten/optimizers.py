"""Fused optimiser steps and gradient scaling, each one kernel for a parameter.

PyTorch runs a `_foreach_` operator as a loop over the pointwise one, such as `addcdiv_`, which is one kernel too.
"""

import functools
from collections.abc import Sequence
from typing import Any

from ruda import prim
from ruda.kernels import Tensor
from ruda.kernels.dsl import Value, expm1, log1p, maximum, sqrt, where
from ruda.torch._dispatch import native


def _unless(skips: Any, old: Sequence[Value], new: Sequence[Value]) -> tuple[Value, ...]:
    return tuple(where(skips != 0, before, after) for before, after in zip(old, new, strict=False))


def _scaling(scale: Tensor | None, found_inf: Tensor | None) -> tuple[Any, Any]:
    return 1.0 if scale is None else scale.reshape(()), 0.0 if found_inf is None else found_inf.reshape(())


@functools.cache
def _adam_formula(is_decoupled: bool, amsgrad: bool, maximize: bool, is_scaled: bool) -> Any:
    def adam(
        step: Value, rate: Value, rest1: Value, rest2: Value, decay: Value, eps: Value, scale: Value, skips: Value,
        grad: Value, *state: Value,
    ) -> tuple[Value, ...]:  # fmt: skip
        """`rest1` is `1 - beta1`, which keeps more digits in float32."""
        (p, mean, square, *peak), unscaled = state, grad / scale
        signed = -unscaled if maximize else unscaled
        p, total = (p * (1 - rate * decay), signed) if is_decoupled else (p, signed + decay * p)
        mean, square = mean + rest1 * (total - mean), square + rest2 * (total * total - square)
        peak = [maximum(each, square) for each in peak]
        first, second = (-expm1(step * log1p(-rest)) for rest in (rest1, rest2))
        p = p - rate / first * mean / (sqrt([square, *peak][-1]) / sqrt(second) + eps)
        return _unless(skips, (*state, grad), (p, mean, square, *peak, *[unscaled] * is_scaled))

    return prim.elementwise(adam)


def _adam(is_decoupled: bool, *arguments: Any) -> None:
    parameters, grads, means, squares, peaks, steps = arguments[:6]
    rate, beta1, beta2, decay, eps, amsgrad, maximize, scale, found_inf = arguments[6:]
    formula = _adam_formula(is_decoupled, amsgrad, maximize, scale is not None)
    for i, (p, grad) in enumerate(zip(parameters, grads, strict=True)):
        state = (p, means[i], squares[i], *peaks[i : i + amsgrad])
        numbers = steps[i].reshape(()), rate, 1 - beta1, 1 - beta2, decay, eps, *_scaling(scale, found_inf)
        formula(*numbers, grad, *state, out=(*state, *[grad] * (scale is not None)))


native("_fused_adam_ _fused_adam_.tensor_lr")(functools.partial(_adam, False))
native("_fused_adamw_ _fused_adamw_.tensor_lr")(functools.partial(_adam, True))


@functools.cache
def _sgd_formula(nesterov: bool, maximize: bool, is_first: bool, is_scaled: bool) -> Any:
    def sgd(
        decay: Value, momentum: Value, rate: Value, dampening: Value, scale: Value, skips: Value, grad: Value,
        p: Value, *velocity: Value,
    ) -> tuple[Value, ...]:  # fmt: skip
        unscaled = grad / scale
        total = (-unscaled if maximize else unscaled) + decay * p
        moved = [total if is_first else momentum * each + (1 - dampening) * total for each in velocity]
        if moved:
            total = total + momentum * moved[0] if nesterov else moved[0]
        return _unless(skips, (p, *velocity, grad), (p - rate * total, *moved, *[unscaled] * is_scaled))

    return prim.elementwise(sgd)


@native("_fused_sgd_ _fused_sgd_.tensor_lr")
def fused_sgd(parameters: list[Tensor], grads: list[Tensor], velocities: list[Tensor], *options: Any) -> None:
    *numbers, nesterov, maximize, is_first, scale, found_inf = options
    formula = _sgd_formula(nesterov, maximize, is_first, scale is not None)
    for i, (p, grad) in enumerate(zip(parameters, grads, strict=True)):
        state = (p, *velocities[i : i + 1])
        formula(*numbers, *_scaling(scale, found_inf), grad, *state, out=(*state, *[grad] * (scale is not None)))


@native("_amp_foreach_non_finite_check_and_unscale_")
def unscale(grads: list[Tensor], found_inf: Tensor, inverse: Tensor) -> None:
    for grad in grads:
        prim.where(prim.all(prim.isfinite(grad)), found_inf, 1, out=found_inf)
        grad *= inverse.reshape(())


@native("_amp_update_scale_")
def update_scale(
    scale: Tensor, streak: Tensor, found_inf: Tensor, growth: float, backoff: float, interval: int
) -> None:
    failed = found_inf.reshape(()) != 0
    longer = prim.where(failed, 0, streak + 1)
    grows = (longer == interval) & prim.isfinite(scale * growth)
    scale[...] = prim.where(failed, scale * backoff, prim.where(grows, scale * growth, scale))
    streak[...] = longer % interval
