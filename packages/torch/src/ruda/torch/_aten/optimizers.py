"""Fused optimiser steps and gradient scaling, with many parameters in each launch."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ruda import prim
from ruda.core import ShapeError
from ruda.core.dtypes import compute_type, float16, float32
from ruda.kernels import Tensor
from ruda.kernels.dsl import Value, constant, expm1, log1p, maximum, sqrt, where
from ruda.kernels.skeletons.multi import Totals
from ruda.torch import _lists
from ruda.torch._aten.pointwise import lerp
from ruda.torch._aten.scalars import least_positive
from ruda.torch._dispatch import Kernel, by_position, native, operators, register
from ruda.torch._lists import Recipe
from ruda.torch._replay import replayed
from ruda.torch._tensors import raw

# The least number that float16 stores as infinity.
_HALF_OVERFLOW = 65520.0


def _number(x: Any) -> Any:
    """A tensor on the device, or else a float that is a new object, by which a recording tells it from an equal one."""
    return x if x is None or getattr(x, "is_ruda", False) else float(x) * 1.0


def _column(x: Any) -> Any:
    """A list of ruda's tensors or of floats, or what all rows share."""
    if type(x) is not list:
        return _tensor(x).reshape(()) if isinstance(x, torch.Tensor) else x
    return [each if type(each) is float else _tensor(each) for each in x]


def _tensor(x: Any) -> Tensor:
    if not x.is_ruda:
        raise RuntimeError(f"expected all tensors to be on the same device, but found ruda:0 and {x.device}")
    if x.is_complex() or not x.is_floating_point():
        raise RuntimeError(f"expected real floating-point tensors, but found {x.dtype}")
    return raw(x)


def _update(recipe_for: Callable[[list[Any]], Recipe], columns: list[Any]) -> list[Tensor]:
    """`recipe_for` is given the columns of some rows of one type. Rows that share memory are taken in turn."""
    if len({len(column) for column in columns if type(column) is list}) > 1:
        raise ShapeError("the lists must have the same length")
    results = []
    for positions in _lists.by_type(columns):
        recipe = recipe_for(alike := _lists.rows_of(columns, positions))
        for part in [positions] if _lists.are_independent(alike, recipe.written) else [[at] for at in positions]:
            results += _lists.apply(recipe, _lists.rows_of(columns, part))
    return results


def _fused(names: str, prepare: Kernel, run: Kernel) -> None:
    """`prepare` makes the arguments of `run`, whose floats may change at each call, of an operator's."""
    for op in operators(names):
        warm = replayed(op, run, takes_lists=True, reads_target=True)
        register(op, by_position(op, functools.partial(_run_prepared, prepare, warm)))


def _run_prepared(prepare: Kernel, warm: Kernel, *arguments: Any) -> None:
    warm(*prepare(*arguments))
    _lists.count_writes(arguments[0])


def _unless(skips: Any, old: Sequence[Value], new: Sequence[Value]) -> tuple[Value, ...]:
    return tuple(where(skips != 0, before, after) for before, after in zip(old, new, strict=False))


def _decayed(grad: Value, decay: Value, p: Value) -> Value:
    return where(decay == 0, grad, grad + decay * p)


def _scaling(scale: Any, found_inf: Any) -> tuple[Any, Any]:
    return 1.0 if scale is None else _column(scale), 0.0 if found_inf is None else _column(found_inf)


@functools.cache
def _adam_recipe(is_decoupled: bool, amsgrad: bool, maximize: bool, is_scaled: bool, is_half: bool) -> Recipe:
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

    return Recipe(adam, (*range(9, 12 + amsgrad), *[8] * is_scaled))


def _adam(lists: list[Any], steps: list[Any], numbers: list[Any], options: list[bool], scaling: list[Any]) -> None:
    """`lists` are the gradients, the parameters and their state."""
    is_scaled = scaling[0] is not None
    columns = [_column(steps), *map(_column, numbers), *_scaling(*scaling), *map(_column, lists)]
    _update(lambda rows: _adam_recipe(*options, is_scaled, rows[11][0].dtype == float16), columns)


def _adam_arguments(is_decoupled: bool, *arguments: Any) -> tuple[Any, ...]:
    parameters, grads, means, squares, peaks, steps = arguments[:6]
    rate, beta1, beta2, decay, eps, amsgrad, maximize, scale, found_inf = arguments[6:]
    return (
        [grads, parameters, means, squares, *[peaks] * amsgrad],
        [*map(float, steps)] if any(step.is_cpu for step in steps) else steps,
        [*map(_number, (rate, 1 - beta1, 1 - beta2, decay, eps))],
        [is_decoupled, amsgrad, maximize],
        [_number(scale), _number(found_inf)],
    )


_fused("_fused_adam_ _fused_adam_.tensor_lr", functools.partial(_adam_arguments, False), _adam)
_fused("_fused_adamw_ _fused_adamw_.tensor_lr", functools.partial(_adam_arguments, True), _adam)


@functools.cache
def _sgd_recipe(options: tuple[bool, ...], has_velocity: bool, vanishing: float) -> Recipe:
    """PyTorch makes the velocity's buffer for the first step, even if a scaler then skips that on the device.

    A skipped first step leaves -0.0 there, and with a scaler no other step does. That tells the next one not to dampen
    its gradient. `vanishing` is the largest number that the buffer stores as a zero.
    """
    nesterov, maximize, is_first, is_scaled, may_skip = options

    def sgd(
        decay: Value,
        momentum: Value,
        rate: Value,
        dampening: Value,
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

    return Recipe(sgd, (*range(7, 8 + has_velocity), *[6] * is_scaled))


def _sgd(lists: list[Any], numbers: list[Any], options: list[bool], scaling: list[Any]) -> None:
    """`lists` are the gradients, the parameters and, with momentum, the velocities."""
    flags = *options, *(each is not None for each in scaling)
    columns = [*map(_column, numbers), *_scaling(*scaling), *map(_column, lists)]
    _update(lambda rows: _sgd_recipe(flags, len(lists) > 2, least_positive(rows[-1][0].dtype) / 2), columns)


def _sgd_arguments(parameters: list[Any], grads: list[Any], velocities: list[Any], *options: Any) -> tuple[Any, ...]:
    lists = [grads, parameters, *[velocities] * bool(velocities)]
    return lists, [*map(_number, options[:4])], list(options[4:7]), [*map(_number, options[7:])]


_fused("_fused_sgd_ _fused_sgd_.tensor_lr", _sgd_arguments, _sgd)


@functools.cache
def _unscaling(dtype: Any) -> Recipe:
    failures = Totals(1, lambda a, b: a + b, lambda count: count, compute_type(dtype), float32)
    return Recipe(lambda grad, inverse: (grad * inverse, ~(abs(grad) < math.inf)), (0,), totals=failures)


def _unscale(grads: list[Any], found_inf: Any, inverse: Any) -> None:
    for failures in _update(lambda rows: _unscaling(rows[0][0].dtype), [_column(grads), _column(inverse)]):
        prim.where(prim.any(failures), 1, _tensor(found_inf), out=_tensor(found_inf))


_fused("_amp_foreach_non_finite_check_and_unscale_", lambda *arguments: arguments, _unscale)


@native("_amp_update_scale_")
def update_scale(
    scale: Tensor, streak: Tensor, found_inf: Tensor, growth: float, backoff: float, interval: int
) -> None:
    failed = found_inf.reshape(()) != 0
    longer = prim.where(failed, 0, streak + 1)
    grows = (longer == interval) & prim.isfinite(scale * growth)
    scale[...] = prim.where(failed, scale * backoff, prim.where(grows, scale * growth, scale))
    streak[...] = prim.where(longer == interval, 0, longer)
