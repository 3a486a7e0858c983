"""Fused optimiser steps and gradient scaling, each one kernel for a parameter.

PyTorch runs a `_foreach_` operator as a loop over the pointwise one, such as `addcdiv_`, which is one kernel too.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

from ruda import prim
from ruda.core.dtypes import float16
from ruda.kernels import Tensor
from ruda.kernels.dsl import Value, constant, expm1, log1p, maximum, sqrt, where
from ruda.torch._aten.pointwise import lerp
from ruda.torch._aten.scalars import least_positive
from ruda.torch._dispatch import native

# The least number that float16 stores as infinity.
_HALF_OVERFLOW = 65520.0


def _number(x: Any) -> Any:
    return x.reshape(()) if isinstance(x, Tensor) else x


def _unless(skips: Any, old: Sequence[Value], new: Sequence[Value]) -> tuple[Value, ...]:
    return tuple(where(skips != 0, before, after) for before, after in zip(old, new, strict=False))


def _decayed(grad: Value, decay: Value, p: Value) -> Value:
    return where(decay == 0, grad, grad + decay * p)


def _scaling(scale: Tensor | None, found_inf: Tensor | None) -> tuple[Any, Any]:
    return 1.0 if scale is None else scale.reshape(()), 0.0 if found_inf is None else found_inf.reshape(())


@functools.cache
def _adam_formula(is_decoupled: bool, amsgrad: bool, maximize: bool, is_scaled: bool, is_half: bool) -> Any:
    def adam(
        step: Value,
        rate: Value,
        rest1: Value,
        rest2: Value,
        decay: Value,
        eps: Value,
        scale: Value,
        skips: Value,
        grad: Value,
        *state: Value,
    ) -> tuple[Value, ...]:
        """`rest1` is `1 - beta1`, which keeps more digits in float32."""
        (p, mean, square, *peak), unscaled = state, grad / scale
        signed = -unscaled if maximize else unscaled
        p, total = (p * (1 - rate * decay), signed) if is_decoupled else (p, _decayed(signed, decay, p))
        mean, square = lerp(mean, total, rest1), (1 - rest2) * square + rest2 * total * total
        if is_half:
            # As in the unfused step, a second moment that its buffer cannot hold is infinite at once.
            square = where(square >= _HALF_OVERFLOW, math.inf, square)
        peak = [maximum(each, square) for each in peak]
        first, second = (-expm1(step * log1p(-rest)) for rest in (rest1, rest2))
        p = p - rate / first * mean / (sqrt([square, *peak][-1]) / sqrt(second) + eps)
        return _unless(skips, (*state, grad), (p, mean, square, *peak, *[unscaled] * is_scaled))

    return prim.elementwise(adam)


def _adam(is_decoupled: bool, *arguments: Any) -> None:
    parameters, grads, means, squares, peaks, steps = arguments[:6]
    rate, beta1, beta2, decay, eps, amsgrad, maximize, scale, found_inf = arguments[6:]
    for i, (p, grad) in enumerate(zip(parameters, grads, strict=True)):
        formula = _adam_formula(is_decoupled, amsgrad, maximize, scale is not None, squares[i].dtype == float16)
        state = (p, means[i], squares[i], *peaks[i : i + amsgrad])
        numbers = steps[i].reshape(()), _number(rate), 1 - beta1, 1 - beta2, decay, eps, *_scaling(scale, found_inf)
        formula(*numbers, grad, *state, out=(*state, *[grad] * (scale is not None)))


native("_fused_adam_ _fused_adam_.tensor_lr")(functools.partial(_adam, False))
native("_fused_adamw_ _fused_adamw_.tensor_lr")(functools.partial(_adam, True))


@functools.cache
def _sgd_formula(nesterov: bool, maximize: bool, is_first: bool, is_scaled: bool, may_skip: bool) -> Any:
    """PyTorch makes the velocity's buffer for the first step, even if a scaler then skips that on the device.

    A skipped first step leaves -0.0 there, and with a scaler no other step does. That tells the next one not to dampen
    its gradient. `vanishing` is the largest number that the buffer stores as a zero.
    """

    def sgd(
        decay: Value,
        momentum: Value,
        rate: Value,
        dampening: Value,
        vanishing: Value,
        scale: Value,
        skips: Value,
        grad: Value,
        p: Value,
        *buffers: Value,
    ) -> tuple[Value, ...]:
        unscaled = grad / scale
        total = _decayed(-unscaled if maximize else unscaled, decay, p)
        old, new = [], []
        for buffer in buffers:
            velocity = total if is_first else momentum * buffer + (1 - dampening) * total
            if may_skip and not is_first:
                is_fresh: Any = (buffer == 0) & prim.signbit(buffer)
                velocity = where(is_fresh, total, velocity)
            total = total + momentum * velocity if nesterov else velocity
            old.append(constant(-0.0, velocity.dtype) if is_first else buffer)
            new.append(where(abs(velocity) <= vanishing, 0, velocity) if may_skip else velocity)
        return _unless(skips, (p, *old, grad), (p - rate * total, *new, *[unscaled] * is_scaled))

    return prim.elementwise(sgd)


@native("_fused_sgd_ _fused_sgd_.tensor_lr")
def fused_sgd(parameters: list[Tensor], grads: list[Tensor], velocities: list[Tensor], *options: Any) -> None:
    *numbers, nesterov, maximize, is_first, scale, found_inf = options
    formula = _sgd_formula(nesterov, maximize, is_first, scale is not None, found_inf is not None)
    numbers, scaling = [_number(each) for each in numbers], _scaling(scale, found_inf)
    for i, (p, grad) in enumerate(zip(parameters, grads, strict=True)):
        state = (p, *velocities[i : i + 1])
        vanishing = least_positive(state[-1].dtype) / 2
        formula(*numbers, vanishing, *scaling, grad, *state, out=(*state, *[grad] * (scale is not None)))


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
    streak[...] = prim.where(longer == interval, 0, longer)
