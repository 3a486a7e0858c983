"""Activation functions and their gradients."""

from typing import Any

from ruda import prim
from ruda.core import OptionError
from ruda.core.dtypes import compute_type
from ruda.kernels import Tensor
from ruda.kernels.dsl import Value, exp, expm1, log1p, tanh, where
from ruda.kernels.elementwise import REAL
from ruda.torch._aten.memory import as_element
from ruda.torch._aten.pointwise import formula, fused, with_factors
from ruda.torch._dispatch import native, pointwise
from ruda.torch._layouts import like

for _name in ("relu", "silu"):
    pointwise(_name)(getattr(prim, _name))
with_factors("leaky_relu", prim.leaky_relu, 1)


def _clamped(x: Value, low: Any, high: Any) -> Any:
    # In this form it is a CPU's own maximum and minimum.
    raised = where(x < low, low, x)
    return where(raised > high, high, raised)


def _hardswish_gradient(grad: Value, x: Value) -> Value:
    return where(x <= -3, 0, where(x < 3, grad * (x / 3 + 0.5), grad))


def _mish_gradient(grad: Value, x: Value) -> Value:
    gate = tanh(log1p(exp(x)))
    return grad * (gate + x / (1 + exp(-x)) * (1 - gate * gate))


def _elu_gradient(grad: Value, alpha: Value, scale: Value, rate: Value, is_result: Value, x: Value) -> Value:
    below = where(is_result != 0, x + alpha * scale, alpha * scale * exp(x * rate))
    return grad * where(x <= 0, rate * below, scale)


formula("sigmoid", prim.sigmoid, floats=True, on_complex=lambda z: 1 / (1 + prim.exp(-z)))
formula("sigmoid_backward", lambda grad, y: grad * prim.conj((1 - y) * y), (2, 3))
formula("tanh_backward", lambda grad, y: grad * prim.conj(1 - y * y), (2, 3))
formula("silu_backward", lambda grad, x: prim.silu_backward(x, grad))
formula("mish_backward", _mish_gradient)
formula("threshold_backward", lambda grad, x, threshold: where(x <= threshold, 0, grad), REAL, layout=like(1))
formula("leaky_relu_backward", lambda grad, x, slope, is_result: where(x > 0, grad, grad * slope), layout=like(1))
formula("hardtanh_backward", lambda grad, x, low, high: where((x <= low) | (x >= high), 0, grad), layout=like(1))
formula("hardsigmoid", lambda x: _clamped(x + 3, 0, 6) / 6)
formula("hardsigmoid_backward", lambda grad, x: where((x > -3) & (x < 3), grad / 6, 0), layout=like(1))
formula("hardswish", lambda x: x * _clamped(x + 3, 0, 6) / 6)
formula("hardswish_backward", _hardswish_gradient, layout=like(1))
with_factors("elu", fused("elu", lambda x, alpha, scale, rate: scale * where(x > 0, x, alpha * expm1(x * rate))), 1)
formula("elu_backward", _elu_gradient, layout=like(5))


_threshold = fused("threshold", lambda x, threshold, value: where(x <= threshold, value, x), REAL)
_hardtanh = fused("hardtanh", _clamped, REAL)
_shrink = fused("hardshrink", lambda passed, x, width: where(abs(x) <= width, 0, passed))


@pointwise("threshold")
def threshold(x: Tensor, limit: Any, value: Any, out: Tensor | None = None) -> Any:
    return _threshold(x, as_element(limit, compute_type(x.dtype)), as_element(value, x.dtype), out=out)


@pointwise("hardtanh")
def hardtanh(x: Tensor, low: Any, high: Any, out: Tensor | None = None) -> Any:
    if x.dtype.kind == "u" and min(low, high) < 0:
        raise RuntimeError("cannot do hardtanh on an unsigned type with negative limits")
    return _hardtanh(x, as_element(low, x.dtype), as_element(high, x.dtype), out=out)


@pointwise("hardshrink_backward softshrink_backward", like(casts=False))
def shrink_backward(grad: Tensor, x: Tensor, width: float, out: Tensor | None = None) -> Any:
    """The CPU rounds `width` to the type of `x`."""
    return _shrink(grad, x, float(x.dtype.type(as_element(width, x.dtype))), out=out)


pointwise("hardshrink")(lambda x, width, out=None: shrink_backward(x, x, width, out))


@pointwise("gelu")
def gelu(x: Tensor, approximate: str, out: Tensor | None = None) -> Tensor:
    return prim.gelu(x, approximate=approximate, out=out)


_GELU_GRADIENTS = {
    name: fused("gelu_backward", lambda grad, x, name=name: prim.gelu_backward(x, grad, approximate=name))
    for name in ("none", "tanh")
}


@pointwise("gelu_backward")
def gelu_backward(grad: Tensor, x: Tensor, approximate: str, out: Tensor | None = None) -> Any:
    if approximate not in _GELU_GRADIENTS:
        raise OptionError(f"approximate must be 'none' or 'tanh', got {approximate!r}")
    return _GELU_GRADIENTS[approximate](grad, x, out=out)


@native("_prelu_kernel", like(0))
def prelu(x: Tensor, weight: Tensor) -> Tensor:
    return prim.prelu(x, weight.reshape(-1))


@prim.elementwise
def _prelu_gradients(x: Value, grad: Value, slope: Value) -> tuple[Value, Value]:
    return where(x > 0, grad, grad * slope), where(x > 0, 0, grad * x)


@native("_prelu_kernel_backward", like(1))
def prelu_backward(grad: Tensor, x: Tensor, weight: Tensor) -> Any:
    """The slopes get a gradient for each element, which autograd sums."""
    return _prelu_gradients(x, grad, weight)
