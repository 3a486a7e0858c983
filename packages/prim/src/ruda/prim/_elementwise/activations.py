"""Activation functions and their gradients, as formulas that other kernels can fuse and as operators."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ruda.core import DTypeError, Metadata, OptionError, ShapeError
from ruda.core.dtypes import FLOATS, SCALARS, compute_type, float32, float64, uint32
from ruda.kernels import Tensor, TensorLike, dsl
from ruda.kernels.dsl import Value, exp, expm1, where
from ruda.kernels.dsl.intrinsics import polynomial
from ruda.kernels.elementwise import FLOAT, REAL, Described, Operation, Rule, Signature, apply, check_category, promoted

# A minimax fit of erfc(x / sqrt(2)) * exp(x * x / 2) / (2 * t) in t = 1 / (1 + 0.3 * x), highest power first. Its
# relative error is below 2e-7 for as long as the tail is a float32.
_TAIL_FIT = (0.035423715, -0.15615836, 0.20455666, -0.05203391, 0.12769172, 0.10017596, 0.12071213, 0.119632006)
# 2 ** f for |f| <= 1/2, to 1e-7.
_POWER_FIT = (0.0013264727, 0.009671513, 0.055507336, 0.24022242, 0.693147, 1.0)
# Adding this rounds to a whole number, and leaves the exponent field of that power of two in the low bits.
_ROUNDER = 1.5 * 2**23 + 127
_TANH_SCALE, _TANH_CUBIC = math.sqrt(8 / math.pi), 0.044715


def _relu(x: Value) -> Value:
    return where(x < 0, 0, x)


def _sigmoid(x: Value) -> Value:
    # `exp(-x)` would overflow while the result is still above zero. From 40 on, the result is 1 in any type.
    odds = exp(where(x > 40, 40, x))
    return odds / (1 + odds)


def _silu(x: Value) -> Value:
    return x * _sigmoid(x)


def scale_negatives(x: Value, slope: Value) -> Value:
    return where(x < 0, x * slope, x)


def _elu(x: Value, alpha: Value) -> Value:
    return where(x > 0, x, alpha * expm1(x))


def _bell(x: Value) -> Value:
    """`exp(-x * x / 2)` in float32, or 0 where that is denormal. It takes half the instructions of `exp`."""
    square, rate = x * x, -0.5 * math.log2(math.e)
    square = where(square > -127 / rate, -127 / rate, square)
    shifted = square * rate + _ROUNDER
    fraction = square * rate - (shifted - _ROUNDER)
    return polynomial(fraction, _POWER_FIT) * dsl.bitcast(dsl.bitcast(shifted, uint32) << 23, float32)


def _normal_distribution(x: Value) -> tuple[Value, Value]:
    """The distribution function, and `exp(-x * x / 2)`."""
    if x.dtype == float64:
        return 0.5 * dsl.erfc(x * -math.sqrt(0.5)), exp(-0.5 * x * x)
    # The built-in error function takes four times as long as an exponential on a CPU.
    t, bell = 1 / (1 + 0.3 * abs(x)), _bell(x)
    tail = t * polynomial(t, _TAIL_FIT) * bell
    return where(x < 0, tail, 1 - tail), bell


def _gelu(x: Value) -> Value:
    return x * _normal_distribution(x)[0]


def _gelu_tanh(x: Value) -> Value:
    # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel for negative u.
    return x * _sigmoid(_TANH_SCALE * (x + _TANH_CUBIC * x * x * x))


def _sigmoid_and_slope(x: Value) -> tuple[Value, Value]:
    """The slope is not `s * (1 - s)`, which cancels for large `x`."""
    small = exp(-abs(x))
    share = 1 / (1 + small)
    return where(x < 0, small * share, share), small * share * share


def _gated_slope(gate: Value, gate_slope: Value) -> Value:
    """The slope of `x * sigmoid(gate)`, where `gate_slope` is `x` times the slope of `gate`."""
    value, slope = _sigmoid_and_slope(gate)
    return value + where(slope == 0, 0, gate_slope * slope)


def _gelu_slope(x: Value) -> Value:
    below, bell = _normal_distribution(x)
    return below + x * (bell * (1 / math.sqrt(2 * math.pi)))


def _gelu_tanh_slope(x: Value) -> Value:
    cubic = _TANH_CUBIC * x * x * x
    return _gated_slope(_TANH_SCALE * (x + cubic), _TANH_SCALE * (x + 3 * cubic))


@dataclass(frozen=True, eq=False)
class _Gradient:
    """`formula` takes `x`, `grad` and the options. The result has the type and the shape of `x`."""

    name: str
    formula: Callable[..., Value]

    def signature(self, operands: Described) -> Signature:
        x, grad = (promoted(self.name, [operand]) for operand in operands[:2])
        for name, dtype in (("x", x), ("grad", grad)):
            if dtype not in FLOATS:
                raise DTypeError(f"{self.name}: {name} is {dtype}; cast it to one of {', '.join(map(str, FLOATS))}")
        wanted, got = (operand.shape if isinstance(operand, Metadata) else None for operand in operands[:2])
        if got is not None and got != (wanted or ()):
            raise ShapeError(f"{self.name}: grad must have the shape of x, {wanted or ()}, but it has {got}")
        dtype = promoted(self.name, operands)
        check_category(self.name, dtype, FLOAT)
        return Signature(self.formula, (compute_type(dtype),) * len(operands), (x,))


def _on_floats(name: str, formula: Callable[..., Value]) -> Operation:
    return Operation(name, formula, FLOAT, floats=True)


ACTIVATIONS = {
    "relu": Operation("relu", _relu, REAL),
    "gelu": _on_floats("gelu", _gelu),
    "gelu_tanh": _on_floats("gelu", _gelu_tanh),
    "silu": _on_floats("silu", _silu),
    "sigmoid": _on_floats("sigmoid", _sigmoid),
    "tanh": _on_floats("tanh", dsl.tanh),
}
_LEAKY_RELU, _ELU = _on_floats("leaky_relu", scale_negatives), _on_floats("elu", _elu)
_GRADIENTS = {
    "relu": _Gradient("relu_backward", lambda x, grad: where(x <= 0, 0, grad)),
    "leaky_relu": _Gradient("leaky_relu_backward", lambda x, grad, slope: where(x > 0, grad, grad * slope)),
    "elu": _Gradient("elu_backward", lambda x, grad, alpha: where(x <= 0, grad * alpha * exp(x), grad)),
    "gelu": _Gradient("gelu_backward", lambda x, grad: grad * _gelu_slope(x)),
    "gelu_tanh": _Gradient("gelu_backward", lambda x, grad: grad * _gelu_tanh_slope(x)),
    "silu": _Gradient("silu_backward", lambda x, grad: grad * _gated_slope(x, x)),
    "sigmoid": _Gradient("sigmoid_backward", lambda x, grad: grad * _sigmoid_and_slope(x)[1]),
    "tanh": _Gradient("tanh_backward", lambda x, grad: grad * (4 * _sigmoid_and_slope(2 * x)[1])),
}


def _run(rule: Rule, out: TensorLike | None, *operands: Any) -> Tensor:
    result: Tensor = apply(rule, operands, out)
    return result


def _gelu_form(operator: str, approximate: str) -> str:
    if approximate not in ("none", "tanh"):
        raise OptionError(f'{operator}: approximate must be "none" or "tanh", got {approximate!r}')
    return "gelu" if approximate == "none" else "gelu_tanh"


def _real_option(operator: str, name: str, number: Any) -> Any:
    if not isinstance(number, (*SCALARS, Value)) or isinstance(number, complex | np.complexfloating):
        raise OptionError(f"{operator}: {name} must be a real number, got {number!r}")
    return number


def relu(x: TensorLike, *, out: TensorLike | None = None) -> Tensor:
    """`x` with its negative elements set to zero. NaN stays NaN."""
    return _run(ACTIVATIONS["relu"], out, x)


def relu_backward(x: TensorLike, grad: TensorLike, *, out: TensorLike | None = None) -> Tensor:
    """The gradient of `relu` at `x`: 0 where `x <= 0`, else `grad`, which has the shape of `x`."""
    return _run(_GRADIENTS["relu"], out, x, grad)


def leaky_relu(x: TensorLike, negative_slope: float = 0.01, *, out: TensorLike | None = None) -> Tensor:
    """`x` with its negative elements multiplied by `negative_slope`."""
    return _run(_LEAKY_RELU, out, x, _real_option("leaky_relu", "negative_slope", negative_slope))


def leaky_relu_backward(
    x: TensorLike, grad: TensorLike, negative_slope: float = 0.01, *, out: TensorLike | None = None
) -> Tensor:
    """The gradient of `leaky_relu` at `x`. As in PyTorch, `negative_slope` applies at zero."""
    slope = _real_option("leaky_relu_backward", "negative_slope", negative_slope)
    return _run(_GRADIENTS["leaky_relu"], out, x, grad, slope)


def elu(x: TensorLike, alpha: float = 1.0, *, out: TensorLike | None = None) -> Tensor:
    """`x` where it is positive, else `alpha * (exp(x) - 1)`."""
    return _run(_ELU, out, x, _real_option("elu", "alpha", alpha))


def elu_backward(x: TensorLike, grad: TensorLike, alpha: float = 1.0, *, out: TensorLike | None = None) -> Tensor:
    """The gradient of `elu` at `x`, given the gradient `grad` of its result."""
    return _run(_GRADIENTS["elu"], out, x, grad, _real_option("elu_backward", "alpha", alpha))


def gelu(x: TensorLike, *, approximate: str = "none", out: TensorLike | None = None) -> Tensor:
    """`x` times the normal distribution function of `x`, exactly or with `approximate="tanh"`."""
    return _run(ACTIVATIONS[_gelu_form("gelu", approximate)], out, x)


def gelu_backward(
    x: TensorLike, grad: TensorLike, *, approximate: str = "none", out: TensorLike | None = None
) -> Tensor:
    """The gradient of `gelu` at `x`, given the gradient `grad` of its result."""
    return _run(_GRADIENTS[_gelu_form("gelu_backward", approximate)], out, x, grad)


def silu(x: TensorLike, *, out: TensorLike | None = None) -> Tensor:
    """`x * sigmoid(x)` for each element."""
    return _run(ACTIVATIONS["silu"], out, x)


def silu_backward(x: TensorLike, grad: TensorLike, *, out: TensorLike | None = None) -> Tensor:
    """The gradient of `silu` at `x`, given the gradient `grad` of its result."""
    return _run(_GRADIENTS["silu"], out, x, grad)


def sigmoid(x: TensorLike, *, out: TensorLike | None = None) -> Tensor:
    """`1 / (1 + exp(-x))` for each element."""
    return _run(ACTIVATIONS["sigmoid"], out, x)


def sigmoid_backward(x: TensorLike, grad: TensorLike, *, out: TensorLike | None = None) -> Tensor:
    """The gradient of `sigmoid` at `x`, which is its input and not its result."""
    return _run(_GRADIENTS["sigmoid"], out, x, grad)


def tanh_backward(x: TensorLike, grad: TensorLike, *, out: TensorLike | None = None) -> Tensor:
    """The gradient of `tanh` at `x`, which is its input and not its result."""
    return _run(_GRADIENTS["tanh"], out, x, grad)
