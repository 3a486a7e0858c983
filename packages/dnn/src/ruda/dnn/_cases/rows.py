"""Norms, softmax and cross-entropy."""

from functools import partial
from typing import Any

import numpy as np

from ruda import dnn
from ruda.core import bfloat16, float16, float32, float64
from ruda.kernels.check import Case, Timing, channels_last, integers

_EPS = 1e-5


def softmax(x: Any) -> Any:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def _normalised(x: Any, grad: Any, axes: tuple[int, ...]) -> tuple[Any, Any]:
    """`x` with a mean of 0 and a variance of 1 over `axes`, and its gradient, given that of this result."""
    mean = partial(np.mean, axis=axes, keepdims=True)
    rstd = (x.var(axes, keepdims=True) + _EPS) ** -0.5
    unit = (x - mean(x)) * rstd
    return unit, rstd * (grad - mean(grad) - unit * mean(grad * unit))


def _layer_norm(x: Any, weight: Any, bias: Any, grad: Any) -> Any:
    output, mean, rstd = dnn.layer_norm_with_stats(x, weight, bias)
    return output, *dnn.layer_norm_backward(x, weight, grad, mean, rstd)


def _expected_layer_norm(x: Any, weight: Any, bias: Any, grad: Any) -> Any:
    unit, gradient = _normalised(x, grad * weight, (1,))
    return unit * weight + bias, gradient, (grad * unit).sum(0), grad.sum(0)


def _batch_norm(x: Any, weight: Any, bias: Any, grad: Any) -> Any:
    output, mean, rstd = dnn.batch_norm_with_stats(x, weight, bias, training=True)
    return output, *dnn.batch_norm_backward(x, weight, grad, mean, rstd, training=True)


def _expected_batch_norm(x: Any, weight: Any, bias: Any, grad: Any) -> Any:
    axes, weight, bias = (0, 2, 3), weight[:, None, None], bias[:, None, None]
    unit, gradient = _normalised(x, grad * weight, axes)
    return unit * weight + bias, gradient, (grad * unit).sum(axes), grad.sum(axes)


def _expected_cross_entropy(logits: Any, target: Any, grad: Any) -> Any:
    weights, is_target = softmax(logits), np.arange(logits.shape[1]) == target[:, None]
    return -np.log(weights[is_target]), (weights - is_target) * grad[:, None]


NORMS = [
    Case(
        "dnn.layer_norm_backward",
        "197×771",
        [(197, 771), (771,), (771,), (197, 771)],
        _layer_norm,
        _expected_layer_norm,
        (float32, bfloat16),
    ),
    Case(
        "dnn.rms_norm",
        "67×4096",
        [(67, 4096), (4096,)],
        partial(dnn.rms_norm, eps=_EPS),
        lambda x, weight: x * weight / np.sqrt((x * x).mean(1, keepdims=True) + _EPS),
        [bfloat16],
    ),
    Case(
        "dnn.batch_norm_backward",
        "5×37×19×23",
        [(5, 37, 19, 23), (37,), (37,), (5, 37, 19, 23)],
        _batch_norm,
        _expected_batch_norm,
    ),
    Case(
        "dnn.group_norm",
        "2×40×19×23, channels last",
        [channels_last(2, 40, 19, 23)],
        partial(dnn.group_norm, groups=4),
        lambda x: _normalised(x.reshape(8, -1), np.zeros((1, 1)), (1,))[0].reshape(x.shape),
        [float16],
    ),
]
SOFTMAX = [
    Case("dnn.softmax", "517×197", [(517, 197)], dnn.softmax, softmax, (float32, float16, float64), is_quick=True),
    Case(
        "dnn.softmax_backward",
        "517×197",
        [lambda rng: softmax(rng.standard_normal((517, 197))), (517, 197)],
        dnn.softmax_backward,
        lambda output, grad: output * (grad - (grad * output).sum(1, keepdims=True)),
    ),
    Case(
        "dnn.cross_entropy_backward",
        "7×50,257",
        [(7, 50_257), integers(0, 50_257, 7), (7,)],
        lambda logits, target, grad: (
            dnn.cross_entropy(logits, target),
            dnn.cross_entropy_backward(logits, target, grad),
        ),
        _expected_cross_entropy,
    ),
]
TIMINGS = [Timing("dnn.softmax", dnn.softmax, lambda scale: [(64 * scale, 1024)])]
