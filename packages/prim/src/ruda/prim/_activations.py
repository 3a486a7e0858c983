"""Activation functions, as formulas that other kernels can fuse and as operators of their own."""

import math

from ruda.core import OptionError
from ruda.core._dtypes import float64
from ruda.kernels import Tensor, dsl
from ruda.kernels._tensor.creation import TensorLike
from ruda.kernels._tensor.elementwise import Operation, apply
from ruda.kernels.dsl import Value, exp, where

# A least-squares fit of log(erfc(z) / t) + z**2 in t = 1 / (1 + z / 2), highest power first. The relative
# error of erfc is below 4e-7 for every z >= 0.
_ERFC_FIT = (
    0.178659384, -0.857571747, 1.55608571, -1.20535052, 0.321869756,
    -0.202083727, 0.100150206, 0.373711078, 1.00004255, -1.26551247,
)  # fmt: skip


def _relu(x: Value) -> Value:
    return where(x < 0, 0, x)


def _sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def _silu(x: Value) -> Value:
    return x / (1 + exp(-x))


def _gelu(x: Value) -> Value:
    if x.dtype == float64:
        return 0.5 * x * dsl.erfc(x * -math.sqrt(0.5))
    # The built-in error function takes four times as long as an exponential on a CPU.
    z = abs(x) * math.sqrt(0.5)
    t = 1 / (1 + 0.5 * z)
    fit = _ERFC_FIT[0] * t + _ERFC_FIT[1]
    for coefficient in _ERFC_FIT[2:]:
        fit = fit * t + coefficient
    tail = 0.5 * t * exp(fit - z * z)
    return x * where(x < 0, tail, 1 - tail)


def _gelu_tanh(x: Value) -> Value:
    # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel for negative u.
    return x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))


ACTIVATIONS = {
    "relu": Operation("relu", _relu, takes=(1, 2)),
    "gelu": Operation("gelu", _gelu, "float"),
    "gelu_tanh": Operation("gelu", _gelu_tanh, "float"),
    "silu": Operation("silu", _silu, "float"),
    "sigmoid": Operation("sigmoid", _sigmoid, "float"),
    "tanh": Operation("tanh", dsl.tanh, "float"),
}


def relu(x: TensorLike, *, out: TensorLike | None = None) -> Tensor:
    """`x` with its negative elements set to zero. NaN stays NaN."""
    return apply(ACTIVATIONS["relu"], (x,), out)


def gelu(x: TensorLike, *, approximate: str = "none", out: TensorLike | None = None) -> Tensor:
    """`x` times the normal distribution function of `x`, exactly or with `approximate="tanh"`."""
    if approximate not in ("none", "tanh"):
        raise OptionError(f'gelu: approximate must be "none" or "tanh", got {approximate!r}')
    return apply(ACTIVATIONS["gelu" if approximate == "none" else "gelu_tanh"], (x,), out)


def silu(x: TensorLike, *, out: TensorLike | None = None) -> Tensor:
    """`x * sigmoid(x)` for each element."""
    return apply(ACTIVATIONS["silu"], (x,), out)


def sigmoid(x: TensorLike, *, out: TensorLike | None = None) -> Tensor:
    """`1 / (1 + exp(-x))` for each element."""
    return apply(ACTIVATIONS["sigmoid"], (x,), out)


def tanh(x: TensorLike, *, out: TensorLike | None = None) -> Tensor:
    """The hyperbolic tangent of each element."""
    return apply(ACTIVATIONS["tanh"], (x,), out)
