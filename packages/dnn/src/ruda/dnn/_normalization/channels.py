"""Group norm and batch norm, which have a weight and a bias for each channel."""

from collections.abc import Sequence
from typing import Any, cast

from ruda.core import DTypeError, OptionError
from ruda.dnn._normalization.planning import Call, backward_call, checked_eps, on_device, run
from ruda.dnn._normalization.results import NormGradients, NormResult
from ruda.dnn._operands import as_flag, as_real, hashable
from ruda.dnn._saved import remember_options, require_options
from ruda.kernels import Tensor, TensorLike
from ruda.kernels._runtime.interop import backend_of
from ruda.kernels._tensor.copying import check_writable, may_collide


def _group_norm(operator: str, groups: int, eps: float, **operands: TensorLike | None) -> list[Any]:
    call = Call(operator, "group", hashable(groups), True, operator.endswith("stats"), checked_eps(operator, eps))
    return run(call, on_device(operator, **operands))


def group_norm(
    x: TensorLike, weight: TensorLike | None = None, bias: TensorLike | None = None, *, groups: int, eps: float = 1e-5
) -> Tensor:
    """Normalise each sample of `x`, `[N, C, ...]`, over each of `groups` groups of neighbouring channels.

    `weight` and `bias` are `[C]`, and may be float32 beside half data. With `groups=C` this is instance norm.
    """
    return cast(Tensor, _group_norm("group_norm", groups, eps, x=x, weight=weight, bias=bias)[0])


def group_norm_with_stats(
    x: TensorLike, weight: TensorLike | None = None, bias: TensorLike | None = None, *, groups: int, eps: float = 1e-5
) -> NormResult:
    """`group_norm`, and the statistics that its backward needs, which are `[N, groups]`."""
    return NormResult(*_group_norm("group_norm_with_stats", groups, eps, x=x, weight=weight, bias=bias))


def group_norm_backward(
    x: TensorLike, weight: TensorLike | None, grad: TensorLike, mean: TensorLike, rstd: TensorLike, *, groups: int,
    needs: Sequence[bool] = (True, True, True), bias_dtype: Any = None,
) -> NormGradients:  # fmt: skip
    """The gradients of `group_norm` for `x`, the weight and the bias, from what `group_norm_with_stats` gave."""
    operator = "group_norm_backward"
    call = backward_call(operator, "group", groups, needs, bias_dtype)
    return NormGradients(*run(call, on_device(operator, x=x, weight=weight, grad=grad, mean=mean, rstd=rstd)))


def _check_running(operator: str, given: dict[str, Any], operands: dict[str, Tensor]) -> None:
    names = [name for name in ("running_mean", "running_var") if name in operands]
    for name in names:
        if not isinstance(given[name], Tensor) and not backend_of(given[name]):
            raise DTypeError(
                f"{operator}: training updates {name} in place, so it must be a tensor or a device array, "
                f"not {type(given[name]).__name__}"
            )
        check_writable(operands[name], operator)
    if len(names) == 2 and may_collide(operands["running_mean"], operands["running_var"]):
        raise OptionError(f"{operator}: running_mean and running_var share memory; give each its own")


def _batch_norm(operator: str, training: bool, momentum: float, eps: float, **given: TensorLike | None) -> list[Any]:
    training, eps = as_flag(operator, "training", training), checked_eps(operator, eps)
    momentum = as_real(operator, "momentum", momentum, "a number from 0 to 1", 0, 1)
    operands = on_device(operator, **given)
    if training:
        _check_running(operator, given, operands)
    return run(Call(operator, "batch", None, training, operator.endswith("stats"), eps, momentum), operands)


def batch_norm(
    x: TensorLike, weight: TensorLike | None = None, bias: TensorLike | None = None, *,
    running_mean: TensorLike | None = None, running_var: TensorLike | None = None, training: bool = False,
    momentum: float = 0.1, eps: float = 1e-5,
) -> Tensor:  # fmt: skip
    """Normalise each channel of `x`, `[N, C, ...]`. The other operands are `[C]`, and may be float32 beside half data.

    With `training` the statistics are the batch's, and the running ones, if given, move `momentum` of the way to its
    mean and unbiased variance, **in place**. Otherwise the running ones are used, and must be given.

    >>> batch_norm([[1.0], [3.0]], training=True, eps=0).numpy()
    array([[-1.],
           [ 1.]], dtype=float32)
    """
    operands = {"x": x, "weight": weight, "bias": bias, "running_mean": running_mean, "running_var": running_var}
    return cast(Tensor, _batch_norm("batch_norm", training, momentum, eps, **operands)[0])


def batch_norm_with_stats(
    x: TensorLike, weight: TensorLike | None = None, bias: TensorLike | None = None, *,
    running_mean: TensorLike | None = None, running_var: TensorLike | None = None, training: bool = False,
    momentum: float = 0.1, eps: float = 1e-5,
) -> NormResult:  # fmt: skip
    """`batch_norm`, and the statistics that it used, which are `[C]`: the batch's, or those from the running ones."""
    operands = {"x": x, "weight": weight, "bias": bias, "running_mean": running_mean, "running_var": running_var}
    result = NormResult(*_batch_norm("batch_norm_with_stats", training, momentum, eps, **operands))
    remember_options(result.rstd, ["training"] if training else [])
    return result


def batch_norm_backward(
    x: TensorLike, weight: TensorLike | None, grad: TensorLike, mean: TensorLike, rstd: TensorLike, *,
    training: bool | None = None, needs: Sequence[bool] = (True, True, True), bias_dtype: Any = None,
) -> NormGradients:  # fmt: skip
    """The gradients of `batch_norm` for `x`, the weight and the bias, from what `batch_norm_with_stats` gave.

    `training` must be what it was there: it says whether the statistics depended on `x`. Left out, it is False, and
    statistics from training are refused.
    """
    operator = "batch_norm_backward"
    is_training = training is not None and as_flag(operator, "training", training)
    call = backward_call(operator, "batch", None, needs, bias_dtype)._replace(is_training=is_training)
    operands = on_device(operator, x=x, weight=weight, grad=grad, mean=mean, rstd=rstd)
    require_options(operator, operands["rstd"], [] if training is None else ["training"])
    return NormGradients(*run(call, operands))
