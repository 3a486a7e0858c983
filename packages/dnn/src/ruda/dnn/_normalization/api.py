"""The four norms and their gradients."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from ruda.core import OptionError, ShapeError
from ruda.core.arguments import checked_needs
from ruda.core.dtypes import as_dtype
from ruda.core.metadata import dense
from ruda.dnn._normalization.plan import emit_backward, emit_forward, emit_inference, emit_training
from ruda.dnn._normalization.problem import Backward, Forward, NormProblem
from ruda.dnn._operands import as_flag, as_real, float_type
from ruda.dnn._saved import remember_options, require_options
from ruda.kernels import Tensor, TensorLike, operator
from ruda.kernels.plan import Builder, InOut, Ref, Scalar


class NormResult(NamedTuple):
    """`rstd` is `1 / sqrt(variance + eps)`. The statistics are at least float32."""

    output: Tensor
    mean: Tensor
    rstd: Tensor


class RMSNormResult(NamedTuple):
    """`rstd` is `1 / sqrt(mean(x ** 2) + eps)`, and at least float32."""

    output: Tensor
    rstd: Tensor


class NormGradients(NamedTuple):
    """Each is None if it was not needed, as that of an absent weight is.

    That of the bias has the type `bias_dtype`, by default that of the weight, or else of `x`.
    """

    x: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


class RMSNormGradients(NamedTuple):
    """Each is None if it was not needed, or its input is absent."""

    x: Tensor | None
    weight: Tensor | None


@operator
def _forward(
    plan: Builder,
    x: Ref,
    weight: Ref | None,
    bias: Ref | None,
    eps: Scalar,
    kind: str,
    option: Any,
    running_mean: Ref | None = None,
    running_var: Ref | None = None,
    momentum: Scalar | None = None,
) -> list[Ref]:
    """The output and, if the operator's name says so, the statistics. `NormProblem.of` takes `kind` and `option`."""
    name, norm = plan.name, NormProblem.of(plan.name, kind, x, option)
    norm.check(name, x=x, weight=weight, bias=bias, running_mean=running_mean, running_var=running_var)
    running = [each for each in (running_mean, running_var) if each is not None]
    if len(running) < 2 and (running or not norm.is_training):
        raise OptionError(f"{name}: give both running_mean and running_var or, with training=True, neither")
    if kind == "batch" and norm.is_training and x.size and norm.count(norm.reduced) == 1:
        raise ShapeError(f"{name}: training needs more than one value for each channel, but x has shape {x.shape}")
    rstd = plan.empty(norm.statistic) if name.endswith("_with_stats") else None
    mean = plan.empty(norm.statistic) if rstd and norm.is_centred else None
    operands = Forward(x, weight, bias, plan.empty(norm.result(x)), mean, rstd)
    if not norm.is_training:
        emit_inference(plan, norm, operands, running, eps)
    elif running and momentum is not None and x.size:
        emit_training(plan, norm, operands, running, eps, momentum)
    else:
        emit_forward(plan, norm, operands, eps)
    return [each for each in (operands.out, mean, rstd) if each is not None]


@operator
def _training(
    plan: Builder,
    x: Ref,
    weight: Ref | None,
    bias: Ref | None,
    running_mean: InOut | None,
    running_var: InOut | None,
    eps: Scalar,
    momentum: Scalar,
) -> Any:
    """Batch norm as it trains, which is the only norm that writes to operands."""
    return _forward.emit(plan, x, weight, bias, eps, "batch", True, running_mean, running_var, momentum)


@operator
def _backward(
    plan: Builder, x: Ref, weight: Ref | None, grad: Ref, mean: Ref, rstd: Ref, options: tuple[Any, ...]
) -> list[Ref | None]:
    """The gradients of layer, group or batch norm."""
    kind, option, needs, bias_dtype = options
    needs = checked_needs(plan.name, needs, NormGradients._fields)
    bias_dtype = (weight or x).dtype if bias_dtype is None else as_dtype(bias_dtype, plan.name)
    norm = NormProblem.of(plan.name, kind, x, option)
    norm.check(plan.name, x=x, weight=weight, grad=grad, mean=mean, rstd=rstd)
    float_type(plan.name, ["bias_dtype"], x=x, bias_dtype=dense((), bias_dtype))
    return emit_backward(plan, norm, Backward(x, grad, weight, mean, rstd), needs, bias_dtype)


@operator
def _rms_norm_backward(plan: Builder, x: Ref, weight: Ref | None, grad: Ref, rstd: Ref, axis: int, needs: Any) -> Any:
    needs = checked_needs(plan.name, needs, RMSNormGradients._fields)
    norm = NormProblem.of(plan.name, "rms", x, axis)
    norm.check(plan.name, x=x, weight=weight, grad=grad, rstd=rstd)
    return emit_backward(plan, norm, Backward(x, grad, weight, None, rstd), (*needs, False), x.dtype)[:2]


def _checked_eps(name: str, eps: Any) -> float:
    """It is checked at each call, since no plan depends on it."""
    return as_real(name, "eps", eps, "a finite number that is not negative", 0, 3.4e38)


def _norm(name: str, operands: tuple[Any, ...], kind: str, option: Any, eps: float) -> list[Tensor]:
    return cast("list[Tensor]", _forward.named(name)(*operands, _checked_eps(name, eps), kind, option))


def _batch_norm(name: str, operands: tuple[Any, ...], training: bool, momentum: float, eps: float) -> list[Tensor]:
    training, eps = as_flag(name, "training", training), _checked_eps(name, eps)
    momentum = as_real(name, "momentum", momentum, "a number from 0 to 1", 0, 1)
    if training:
        return cast("list[Tensor]", _training.named(name)(*operands, eps, momentum))
    return cast("list[Tensor]", _forward.named(name)(*operands[:3], eps, "batch", False, *operands[3:]))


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

    In every norm, a mean far beyond the spread costs no digits, and data whose squares are out of range is scaled
    first. A row is never split among work-groups, so one very long row uses one core.

    >>> layer_norm([1.0, 3.0], eps=0).numpy()
    array([-1.,  1.], dtype=float32)
    """
    return _norm("layer_norm", (x, weight, bias), "layer", axis, eps)[0]


def layer_norm_with_stats(
    x: TensorLike,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    *,
    axis: int = -1,
    eps: float = 1e-5,
) -> NormResult:
    """`layer_norm`, and the statistics that its backward needs. They have the shape `x.shape[:axis]`."""
    return NormResult(*_norm("layer_norm_with_stats", (x, weight, bias), "layer", axis, eps))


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
    return NormGradients(*_backward.named("layer_norm_backward")(x, weight, grad, mean, rstd, options))


def rms_norm(x: TensorLike, weight: TensorLike | None = None, *, axis: int = -1, eps: float = 1e-6) -> Tensor:
    """`x / sqrt(mean(x ** 2) + eps) * weight`, over `axis` and all the axes after it.

    `weight` has the shape `x.shape[axis:]`, and may be float32 beside half data.
    """
    return _norm("rms_norm", (x, weight, None), "rms", axis, eps)[0]


def rms_norm_with_stats(
    x: TensorLike, weight: TensorLike | None = None, *, axis: int = -1, eps: float = 1e-6
) -> RMSNormResult:
    """`rms_norm`, and the `rstd` that its backward needs, which has the shape `x.shape[:axis]`."""
    return RMSNormResult(*_norm("rms_norm_with_stats", (x, weight, None), "rms", axis, eps))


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
    return RMSNormGradients(*_rms_norm_backward(x, weight, grad, rstd, axis, needs))


def group_norm(
    x: TensorLike, weight: TensorLike | None = None, bias: TensorLike | None = None, *, groups: int, eps: float = 1e-5
) -> Tensor:
    """Normalise each sample of `x`, `[N, C, ...]`, over each of `groups` groups of neighbouring channels.

    `weight` and `bias` are `[C]`, and may be float32 beside half data. With `groups=C` this is instance norm.
    """
    return _norm("group_norm", (x, weight, bias), "group", groups, eps)[0]


def group_norm_with_stats(
    x: TensorLike, weight: TensorLike | None = None, bias: TensorLike | None = None, *, groups: int, eps: float = 1e-5
) -> NormResult:
    """`group_norm`, and the statistics that its backward needs, which are `[N, groups]`."""
    return NormResult(*_norm("group_norm_with_stats", (x, weight, bias), "group", groups, eps))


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
    return NormGradients(*_backward.named("group_norm_backward")(x, weight, grad, mean, rstd, options))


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

    Training needs more than one value for each channel, and an empty batch leaves the running statistics alone. Those
    must be on the device already, and must not overlap. `momentum` and `eps` may change at every call, at no cost.

    >>> batch_norm([[1.0], [3.0]], training=True, eps=0).numpy()
    array([[-1.],
           [ 1.]], dtype=float32)
    """
    return _batch_norm("batch_norm", (x, weight, bias, running_mean, running_var), training, momentum, eps)[0]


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
    result = NormResult(*_batch_norm("batch_norm_with_stats", operands, training, momentum, eps))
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
    return NormGradients(*_backward.named(name)(x, weight, grad, mean, rstd, options))
