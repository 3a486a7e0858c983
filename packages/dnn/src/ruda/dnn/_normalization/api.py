"""The four norms and their gradients."""

from collections.abc import Sequence
from typing import Any

from ruda.dnn._normalization.operators import batch_norm_of, norm_backward, norm_of, rms_backward
from ruda.dnn._normalization.results import NormGradients, NormResult, RMSNormGradients, RMSNormResult
from ruda.dnn._operands import as_flag
from ruda.dnn._saved import remember_options, require_options
from ruda.kernels import Tensor, TensorLike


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
    return norm_of("layer_norm", (x, weight, bias), "layer", axis, eps)[0]


def layer_norm_with_stats(
    x: TensorLike,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    *,
    axis: int = -1,
    eps: float = 1e-5,
) -> NormResult:
    """`layer_norm`, and the statistics that its backward needs. They have the shape `x.shape[:axis]`."""
    return NormResult(*norm_of("layer_norm_with_stats", (x, weight, bias), "layer", axis, eps))


def layer_norm_backward(
    x: TensorLike,
    weight: TensorLike | None,
    grad: TensorLike,
    mean: TensorLike,
    rstd: TensorLike,
    *,
    axis: int = -1,
    needs: Sequence[bool] = (True, True, True),
    bias_dtype: Any = None,
) -> NormGradients:
    """The gradients of `layer_norm` for `x`, the weight and the bias, from what `layer_norm_with_stats` gave."""
    options = "layer", axis, needs, bias_dtype
    return NormGradients(*norm_backward.named("layer_norm_backward")(x, weight, grad, mean, rstd, options))


def rms_norm(x: TensorLike, weight: TensorLike | None = None, *, axis: int = -1, eps: float = 1e-6) -> Tensor:
    """`x / sqrt(mean(x ** 2) + eps) * weight`, over `axis` and all the axes after it.

    `weight` has the shape `x.shape[axis:]`, and may be float32 beside half data.
    """
    return norm_of("rms_norm", (x, weight, None), "rms", axis, eps)[0]


def rms_norm_with_stats(
    x: TensorLike, weight: TensorLike | None = None, *, axis: int = -1, eps: float = 1e-6
) -> RMSNormResult:
    """`rms_norm`, and the `rstd` that its backward needs, which has the shape `x.shape[:axis]`."""
    return RMSNormResult(*norm_of("rms_norm_with_stats", (x, weight, None), "rms", axis, eps))


def rms_norm_backward(
    x: TensorLike,
    weight: TensorLike | None,
    grad: TensorLike,
    rstd: TensorLike,
    *,
    axis: int = -1,
    needs: Sequence[bool] = (True, True),
) -> RMSNormGradients:
    """The gradients of `rms_norm` for `x` and the weight, from what `rms_norm_with_stats` gave."""
    return RMSNormGradients(*rms_backward(x, weight, grad, rstd, axis, needs))


def group_norm(
    x: TensorLike, weight: TensorLike | None = None, bias: TensorLike | None = None, *, groups: int, eps: float = 1e-5
) -> Tensor:
    """Normalise each sample of `x`, `[N, C, ...]`, over each of `groups` groups of neighbouring channels.

    `weight` and `bias` are `[C]`, and may be float32 beside half data. With `groups=C` this is instance norm.
    """
    return norm_of("group_norm", (x, weight, bias), "group", groups, eps)[0]


def group_norm_with_stats(
    x: TensorLike, weight: TensorLike | None = None, bias: TensorLike | None = None, *, groups: int, eps: float = 1e-5
) -> NormResult:
    """`group_norm`, and the statistics that its backward needs, which are `[N, groups]`."""
    return NormResult(*norm_of("group_norm_with_stats", (x, weight, bias), "group", groups, eps))


def group_norm_backward(
    x: TensorLike,
    weight: TensorLike | None,
    grad: TensorLike,
    mean: TensorLike,
    rstd: TensorLike,
    *,
    groups: int,
    needs: Sequence[bool] = (True, True, True),
    bias_dtype: Any = None,
) -> NormGradients:
    """The gradients of `group_norm` for `x`, the weight and the bias, from what `group_norm_with_stats` gave."""
    options = "group", groups, needs, bias_dtype
    return NormGradients(*norm_backward.named("group_norm_backward")(x, weight, grad, mean, rstd, options))


def batch_norm(
    x: TensorLike,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    *,
    running_mean: TensorLike | None = None,
    running_var: TensorLike | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each channel of `x`, `[N, C, ...]`. The other operands are `[C]`, and may be float32 beside half data.

    With `training` the statistics are the batch's, and the running ones, if given, move `momentum` of the way to its
    mean and unbiased variance, **in place**. Otherwise the running ones are used, and must be given.

    >>> batch_norm([[1.0], [3.0]], training=True, eps=0).numpy()
    array([[-1.],
           [ 1.]], dtype=float32)
    """
    return batch_norm_of("batch_norm", (x, weight, bias, running_mean, running_var), training, momentum, eps)[0]


def batch_norm_with_stats(
    x: TensorLike,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    *,
    running_mean: TensorLike | None = None,
    running_var: TensorLike | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> NormResult:
    """`batch_norm`, and the statistics that it used, which are `[C]`: the batch's, or those from the running ones."""
    operands = x, weight, bias, running_mean, running_var
    result = NormResult(*batch_norm_of("batch_norm_with_stats", operands, training, momentum, eps))
    remember_options(result.rstd, ["training"] if training else [])
    return result


def batch_norm_backward(
    x: TensorLike,
    weight: TensorLike | None,
    grad: TensorLike,
    mean: TensorLike,
    rstd: TensorLike,
    *,
    training: bool | None = None,
    needs: Sequence[bool] = (True, True, True),
    bias_dtype: Any = None,
) -> NormGradients:
    """The gradients of `batch_norm` for `x`, the weight and the bias, from what `batch_norm_with_stats` gave.

    `training` must be what it was there: it says whether the statistics depended on `x`. Left out, it is False, and
    statistics from training are refused.
    """
    name = "batch_norm_backward"
    options = "batch", training is not None and as_flag(name, "training", training), needs, bias_dtype
    require_options(name, rstd, [] if training is None else ["training"])
    return NormGradients(*norm_backward.named(name)(x, weight, grad, mean, rstd, options))
