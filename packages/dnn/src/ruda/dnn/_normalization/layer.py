"""Layer norm and RMS norm, which span the trailing axes."""

from collections.abc import Sequence
from typing import Any, cast

from ruda.core.arguments import checked_needs
from ruda.dnn._normalization.planning import Call, backward_call, checked_eps, on_device, run
from ruda.dnn._normalization.results import NormGradients, NormResult, RMSNormGradients, RMSNormResult
from ruda.dnn._operands import hashable
from ruda.kernels import Tensor, TensorLike


def _forward(operator: str, kind: str, axis: int, eps: float, **operands: TensorLike | None) -> list[Any]:
    call = Call(operator, kind, hashable(axis), True, operator.endswith("stats"), checked_eps(operator, eps))
    return run(call, on_device(operator, **operands))


def layer_norm(
    x: TensorLike,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    *,
    axis: int = -1,
    eps: float = 1e-5,
) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, over `axis` and all the axes after it.

    `weight` and `bias` have the shape `x.shape[axis:]`, and may be float32 beside half data.

    >>> layer_norm([1.0, 3.0], eps=0).numpy()
    array([-1.,  1.], dtype=float32)
    """
    return cast(Tensor, _forward("layer_norm", "layer", axis, eps, x=x, weight=weight, bias=bias)[0])


def layer_norm_with_stats(
    x: TensorLike,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    *,
    axis: int = -1,
    eps: float = 1e-5,
) -> NormResult:
    """`layer_norm`, and the statistics that its backward needs. They have the shape `x.shape[:axis]`."""
    return NormResult(*_forward("layer_norm_with_stats", "layer", axis, eps, x=x, weight=weight, bias=bias))


def layer_norm_backward(
    x: TensorLike, weight: TensorLike | None, grad: TensorLike, mean: TensorLike, rstd: TensorLike, *, axis: int = -1,
    needs: Sequence[bool] = (True, True, True), bias_dtype: Any = None,
) -> NormGradients:  # fmt: skip
    """The gradients of `layer_norm` for `x`, the weight and the bias, from what `layer_norm_with_stats` gave."""
    operator = "layer_norm_backward"
    call = backward_call(operator, "layer", axis, needs, bias_dtype)
    return NormGradients(*run(call, on_device(operator, x=x, weight=weight, grad=grad, mean=mean, rstd=rstd)))


def rms_norm(x: TensorLike, weight: TensorLike | None = None, *, axis: int = -1, eps: float = 1e-6) -> Tensor:
    """`x / sqrt(mean(x ** 2) + eps) * weight`, over `axis` and all the axes after it.

    `weight` has the shape `x.shape[axis:]`, and may be float32 beside half data.
    """
    return cast(Tensor, _forward("rms_norm", "rms", axis, eps, x=x, weight=weight)[0])


def rms_norm_with_stats(
    x: TensorLike, weight: TensorLike | None = None, *, axis: int = -1, eps: float = 1e-6
) -> RMSNormResult:
    """`rms_norm`, and the `rstd` that its backward needs, which has the shape `x.shape[:axis]`."""
    output, _, rstd = _forward("rms_norm_with_stats", "rms", axis, eps, x=x, weight=weight)
    return RMSNormResult(output, rstd)


def rms_norm_backward(
    x: TensorLike, weight: TensorLike | None, grad: TensorLike, rstd: TensorLike, *, axis: int = -1,
    needs: Sequence[bool] = (True, True),
) -> RMSNormGradients:  # fmt: skip
    """The gradients of `rms_norm` for `x` and the weight, from what `rms_norm_with_stats` gave."""
    operator = "rms_norm_backward"
    call = Call(
        operator, "rms", hashable(axis), needs=(*checked_needs(operator, needs, RMSNormGradients._fields), False)
    )
    return RMSNormGradients(*run(call, on_device(operator, x=x, weight=weight, grad=grad, rstd=rstd))[:2])
