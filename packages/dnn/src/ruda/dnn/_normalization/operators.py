"""The operators behind the norms' public functions, with their checks."""

from typing import Any, cast

import numpy as np

from ruda.core import DTypeError, OptionError, ShapeError
from ruda.core.arguments import checked_needs
from ruda.core.dtypes import as_dtype
from ruda.core.metadata import dense
from ruda.dnn._normalization.plan import emit_backward, emit_forward, emit_inference, emit_training
from ruda.dnn._normalization.problem import Backward, Forward, NormProblem
from ruda.dnn._normalization.results import NormGradients, RMSNormGradients
from ruda.dnn._operands import as_flag, as_real, float_type
from ruda.kernels import Tensor, operator
from ruda.kernels.plan import Builder, InOut, Ref, Scalar


def _checked_eps(name: str, eps: Any) -> float:
    """It is checked at each call, since no plan depends on it."""
    return as_real(name, "eps", eps, "a finite number that is not negative", 0, 3.4e38)


def _with_results(plan: Builder, problem: NormProblem, x: Ref, weight: Ref | None, bias: Ref | None) -> Forward:
    """The operands, and room for the output and, if the operator's name says so, for the statistics."""
    out, with_stats = plan.empty(problem.result(x)), plan.name.endswith("_with_stats")
    mean = plan.empty(problem.statistic) if with_stats and problem.is_centred else None
    return Forward(x, weight, bias, out, mean, plan.empty(problem.statistic) if with_stats else None)


def _results(operands: Forward) -> list[Ref]:
    return [each for each in (operands.out, operands.out_mean, operands.out_rstd) if each is not None]


@operator
def _norm(
    plan: Builder, x: Ref, weight: Ref | None, bias: Ref | None, eps: Scalar, kind: str, option: Any
) -> list[Ref]:
    problem = NormProblem.of(plan.name, kind, x, option)
    problem.check(plan.name, x=x, weight=weight, bias=bias)
    operands = _with_results(plan, problem, x, weight, bias)
    emit_forward(plan, problem, operands, eps)
    return _results(operands)


def norm_of(name: str, operands: tuple[Any, ...], kind: str, option: Any, eps: float) -> list[Tensor]:
    """The output and any statistics, of `x`, the weight and the bias. `NormProblem.of` takes `kind` and `option`."""
    return cast("list[Tensor]", _norm.named(name)(*operands, _checked_eps(name, eps), kind, option))


def _checked_batch(
    plan: Builder, x: Ref, weight: Ref | None, bias: Ref | None, mean: Ref | None, variance: Ref | None, training: bool
) -> tuple[NormProblem, Forward]:
    problem = NormProblem.of(plan.name, "batch", x, training)
    problem.check(plan.name, x=x, weight=weight, bias=bias, running_mean=mean, running_var=variance)
    if not (mean and variance) and (mean or variance or not training):
        raise OptionError(f"{plan.name}: give both running_mean and running_var or, with training=True, neither")
    if training and x.size and problem.count(problem.reduced) == 1:
        raise ShapeError(f"{plan.name}: training needs more than one value for each channel, but x has shape {x.shape}")
    return problem, _with_results(plan, problem, x, weight, bias)


@operator
def _inference(
    plan: Builder,
    x: Ref,
    weight: Ref | None,
    bias: Ref | None,
    running_mean: Ref | None,
    running_var: Ref | None,
    eps: Scalar,
) -> list[Ref]:
    problem, operands = _checked_batch(plan, x, weight, bias, running_mean, running_var, training=False)
    assert running_mean is not None
    assert running_var is not None
    emit_inference(plan, problem, operands, (running_mean, running_var), eps)
    return _results(operands)


@operator
def _training(
    plan: Builder,
    x: Ref,
    weight: Ref | None,
    bias: Ref | None,
    running_mean: InOut | None,
    running_var: InOut | None,
    *,
    eps: Scalar,
    momentum: Scalar,
) -> list[Ref]:
    problem, operands = _checked_batch(plan, x, weight, bias, running_mean, running_var, training=True)
    if running_mean is not None and running_var is not None and x.size:
        emit_training(plan, problem, operands, (running_mean, running_var), eps, momentum)
    else:
        emit_forward(plan, problem, operands, eps)
    return _results(operands)


def batch_norm_of(name: str, operands: tuple[Any, ...], training: bool, momentum: float, eps: float) -> list[Tensor]:
    """The output and any statistics, of `x`, the weight, the bias and the running mean and variance.

    There are two operators, because only training writes the last two.
    """
    training, eps = as_flag(name, "training", training), _checked_eps(name, eps)
    momentum = as_real(name, "momentum", momentum, "a number from 0 to 1", 0, 1)
    if not training:
        return cast("list[Tensor]", _inference.named(name)(*operands, eps))
    for what, given in zip(("running_mean", "running_var"), operands[3:], strict=True):
        if isinstance(given, np.ndarray | list | tuple):
            raise DTypeError(
                f"{name}: training updates {what} in place, so it must be a tensor or a device array, "
                f"not {type(given).__name__}"
            )
    try:
        return cast("list[Tensor]", _training.named(name)(*operands, eps=eps, momentum=momentum))
    except ShapeError as error:
        if "outputs overlap" not in str(error):
            raise
        # To the caller, these two are not outputs.
        raise OptionError(f"{name}: running_mean and running_var share memory; give each its own") from None


@operator
def norm_backward(
    plan: Builder, x: Ref, weight: Ref | None, grad: Ref, mean: Ref, rstd: Ref, options: tuple[Any, ...]
) -> list[Ref | None]:
    """The gradients of layer, group or batch norm. `options` are `kind`, `option`, `needs` and `bias_dtype`."""
    kind, option, needs, bias_dtype = options
    needs = checked_needs(plan.name, needs, NormGradients._fields)
    bias_dtype = (weight or x).dtype if bias_dtype is None else as_dtype(bias_dtype, plan.name)
    problem = NormProblem.of(plan.name, kind, x, option)
    problem.check(plan.name, x=x, weight=weight, grad=grad, mean=mean, rstd=rstd)
    float_type(plan.name, ["bias_dtype"], x=x, bias_dtype=dense((), bias_dtype))
    return emit_backward(plan, problem, Backward(x, grad, weight, mean, rstd), needs, bias_dtype)


@operator(name="rms_norm_backward")
def rms_backward(
    plan: Builder, x: Ref, weight: Ref | None, grad: Ref, rstd: Ref, axis: int, needs: Any
) -> list[Ref | None]:
    needs = checked_needs(plan.name, needs, RMSNormGradients._fields)
    problem = NormProblem.of(plan.name, "rms", x, axis)
    problem.check(plan.name, x=x, weight=weight, grad=grad, rstd=rstd)
    return emit_backward(plan, problem, Backward(x, grad, weight, None, rstd), (*needs, False), x.dtype)[:2]
