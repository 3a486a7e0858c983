"""Elementwise operators as one kernel each, where PyTorch's decompositions would store several intermediates."""

import math
from collections.abc import Sequence
from typing import Any

from ruda import prim
from ruda.core import DTypeError, Metadata, OptionError, ShapeError
from ruda.core.dtypes import COMPLEX_PART, FLOATS, compute_type
from ruda.core.metadata import dense
from ruda.kernels import Tensor, empty_like
from ruda.kernels.dsl import Value, exp, isnan, log, log1p, maximum, minimum, tanh, where
from ruda.kernels.elementwise import ORDERED
from ruda.torch._aten.pointwise import formula, fused
from ruda.torch._aten.reductions import axis_of
from ruda.torch._aten.scalars import limits
from ruda.torch._dispatch import native, pointwise
from ruda.torch._layouts import ELEMENTWISE, Shape, densified, elementwise_order, empty_tensor, image, like


def softplus(x: Value) -> Value:
    return maximum(x, 0) + log1p(exp(-abs(x)))


def _times_log(x: Value, y: Value, logarithm: Value) -> Value:
    return where((x == 0) & ~isnan(y), 0, x * logarithm)


def _logarithm_order(shape: Shape, arguments: Sequence[Any]) -> Sequence[int]:
    """The logarithm of `y` leads, and is dense even if `y` repeats."""
    x, y = (each.layout if isinstance(each, Tensor) else Metadata((), ()) for each in arguments)
    return elementwise_order(shape, densified(y), x)


formula("softplus", lambda x, beta, threshold: where(x * beta > threshold, x, softplus(x * beta) / beta))
formula(
    "softplus_backward",
    lambda grad, x, beta, threshold: where(x * beta > threshold, grad, grad * prim.sigmoid(x * beta)),
    layout=like(1),
)
formula("mish", lambda x: x * tanh(softplus(x)))
formula("xlogy.Tensor", lambda x, y: _times_log(x, y, log(y)), layout=_logarithm_order, floats=True)
formula("special_xlog1py", lambda x, y: _times_log(x, y, log1p(y)), layout=_logarithm_order, floats=True)
formula("special_entr", lambda x: where(x < 0, -math.inf, where(x == 0, 0, -x * log(x))), floats=True)
formula("logaddexp2", prim.logaddexp2, layout=like(0))
formula("sinc", prim.sinc, floats=True, on_complex=prim.sinc)
formula("frac", lambda x: x - prim.trunc(x))

_softshrink = fused("softshrink", lambda x, width: where(abs(x) <= width, x * 0, x - prim.copysign(width, x)))


@pointwise("softshrink")
def softshrink(x: Tensor, width: float, out: Tensor | None = None) -> Any:
    if x.dtype in FLOATS and not 0 <= width <= limits(x.dtype)[1]:
        raise OptionError(f"lambda must be in range [0, {limits(x.dtype)[1]}] for {x.dtype}, but found {width}")
    return _softshrink(x, width, out=out)


_log_sigmoid = fused("log_sigmoid", lambda x: minimum(x, 0) - log1p(exp(-abs(x))))
_log_sigmoid_gradient = fused("log_sigmoid_backward", lambda grad, x: grad * prim.sigmoid(-x))
# The second result is room that the backward pass does not read.
native("log_sigmoid_forward", ELEMENTWISE)(lambda x: (_log_sigmoid(x), empty_like(x)))
native("log_sigmoid_backward", like(0, 1))(lambda grad, x, saved: _log_sigmoid_gradient(grad, x))


def _logit(x: Value, low: Value) -> Value:
    x = where(x < low, low, where(x > 1 - low, 1 - low, x))
    return log(x / (1 - x))


def _logit_gradient(grad: Value, x: Value, low: Value, outside: Value) -> Value:
    return where((x < low) | (x > 1 - low), outside, grad / abs(x * (1 - x)))


_LOGIT, _LOGIT_GRADIENT = fused("logit", _logit, floats=True), fused("logit_backward", _logit_gradient)


@pointwise("logit")
def logit(x: Tensor, eps: float | None, out: Tensor | None = None) -> Any:
    return _LOGIT(x, -1.0 if eps is None else eps, out=out)


@pointwise("logit_backward", like(1))
def logit_backward(grad: Tensor, x: Tensor, eps: float | None, out: Tensor | None = None) -> Any:
    return _LOGIT_GRADIENT(grad, x, *((0.0, math.nan) if eps is None or eps < 0 else (eps, 0.0)), out=out)


def _halves(x: Tensor, dim: int) -> list[Tensor]:
    axis = axis_of(x, dim)
    if not x.ndim or x.shape[axis] % 2:
        raise ShapeError(f"the halving dimension must be even, but it is dimension {dim} of shape {x.shape}")
    half = x.shape[axis] // 2
    return [x[(*[slice(None)] * axis, part)] for part in (slice(half), slice(half, None))]


_gated = fused("glu", lambda x, gate: x * prim.sigmoid(gate))
native("glu", None)(lambda x, dim: _gated(*_halves(x, dim)))


@prim.elementwise
def _gated_gradients(grad: Value, x: Value, gate: Any) -> tuple[Any, Any]:
    return grad * prim.sigmoid(gate), grad * prim.sigmoid(gate) * prim.sigmoid(-gate) * x


@native("glu_backward", None)
def glu_backward(grad: Tensor, x: Tensor, dim: int) -> Tensor:
    out = empty_tensor(dense(x.shape, x.dtype, image(0)(x.shape, [x])))
    _gated_gradients(grad, *_halves(x, dim), out=_halves(out, dim))
    return out


_heaviside = fused("heaviside", lambda x, value: prim.where(x == 0, value, (x > 0).astype(value.dtype)), ORDERED)


@pointwise("heaviside", like(0))
def heaviside(x: Tensor, values: Tensor, out: Tensor | None = None) -> Any:
    if x.dtype != values.dtype:
        raise DTypeError(f"input and values must have the same dtype, got {x.dtype} and {values.dtype}")
    return _heaviside(x, values, out=out)


_finite = fused(
    "nan_to_num",
    lambda x, nan, high, low: where(isnan(x), nan, where(x == math.inf, high, where(x == -math.inf, low, x))),
)


@native("nan_to_num", ELEMENTWISE)
def nan_to_num(x: Tensor, nan: float | None, high: float | None, low: float | None) -> Any:
    if x.dtype in COMPLEX_PART:
        return prim.complex(*(nan_to_num(part, nan, high, low) for part in (x.real, x.imag)))
    if x.dtype not in FLOATS:
        return x
    largest = limits(x.dtype)[1]
    numbers = nan or 0.0, largest if high is None else high, -largest if low is None else low
    return _finite(x, *(n if abs(n) <= limits(compute_type(x.dtype))[1] else n * math.inf for n in numbers))
