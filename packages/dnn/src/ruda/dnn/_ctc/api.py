"""The CTC loss, its lattice and its gradient."""

from typing import Any, NamedTuple

import numpy as np

from ruda.core import DTypeError, OptionError, ShapeError
from ruda.dnn._ctc.plan import CtcProblem, emit_alpha_beta, emit_gradient, emit_loss
from ruda.dnn._operands import as_flag, check_shape, float_type
from ruda.kernels import Tensor, TensorLike, operator, tensors
from ruda.kernels.plan import Builder, Ref

_NAMES = ("log_probs", "targets", "input_lengths", "target_lengths", "grad")


class AlphaBeta(NamedTuple):
    """Both include the emission of their own frame, and are `-inf` past a sample's frames and states."""

    log_alpha: Tensor
    log_beta: Tensor
    nll: Tensor


def ctc_loss(
    log_probs: TensorLike,
    targets: TensorLike,
    input_lengths: TensorLike,
    target_lengths: TensorLike,
    *,
    blank: int = 0,
    zero_infinity: bool = False,
) -> Tensor:
    """The negative log-likelihood of each sample's target, `[N]`, given `log_probs` `[T, N, C]`.

    `targets` is padded, `[N, S]`, or has all the targets one after another. The lengths are `[N]`. A target that no
    path gives has the loss `inf`, or 0 with `zero_infinity`.

    >>> thirds = np.full((3, 1, 3), np.log(1 / 3), np.float32)
    >>> round(ctc_loss(thirds, [[1, 1]], [3], [2]).item(), 4)
    3.2958
    """
    operands, longest = _taken_in("ctc_loss", log_probs, targets, input_lengths, target_lengths)
    return _ctc_loss(*operands, (longest, blank, zero_infinity))


@operator
def _ctc_loss(
    plan: Builder, log_probs: Ref, targets: Ref, input_lengths: Ref, target_lengths: Ref, options: tuple[Any, ...]
) -> Ref:
    return emit_loss(plan, _checked(plan.name, (log_probs, targets, input_lengths, target_lengths), None, *options))


def ctc_alpha_beta(
    log_probs: TensorLike, targets: TensorLike, input_lengths: TensorLike, target_lengths: TensorLike, *, blank: int = 0
) -> AlphaBeta:
    """The forward and backward log-probabilities, `[T, N, 2 * S + 1]`, and `ctc_loss`.

    Even states are blanks, and state `2 * i + 1` is label `i`. For joined targets, `S` is the longest one's length.
    """
    operands, longest = _taken_in("ctc_alpha_beta", log_probs, targets, input_lengths, target_lengths)
    return AlphaBeta(*_ctc_alpha_beta(*operands, (longest, blank, False)))


@operator
def _ctc_alpha_beta(
    plan: Builder, log_probs: Ref, targets: Ref, input_lengths: Ref, target_lengths: Ref, options: tuple[Any, ...]
) -> tuple[Ref, Ref, Ref]:
    problem = _checked(plan.name, (log_probs, targets, input_lengths, target_lengths), None, *options)
    return emit_alpha_beta(plan, problem)


def ctc_loss_backward(
    log_probs: TensorLike,
    targets: TensorLike,
    input_lengths: TensorLike,
    target_lengths: TensorLike,
    grad: TensorLike,
    *,
    blank: int = 0,
    zero_infinity: bool = False,
) -> Tensor:
    """PyTorch's gradient of `ctc_loss`, `(exp(log_probs) - posterior) * grad`, for a `grad` of shape `[N]`.

    It is zero past each input length, and for an impossible target whatever `zero_infinity` is.
    """
    operands, longest = _taken_in("ctc_loss_backward", log_probs, targets, input_lengths, target_lengths, grad)
    return _ctc_loss_backward(*operands, (longest, blank, zero_infinity))


@operator
def _ctc_loss_backward(
    plan: Builder,
    log_probs: Ref,
    targets: Ref,
    input_lengths: Ref,
    target_lengths: Ref,
    grad: Ref,
    options: tuple[Any, ...],
) -> Ref:
    problem = _checked(plan.name, (log_probs, targets, input_lengths, target_lengths), grad, *options)
    return emit_gradient(plan, problem, grad)


def _taken_in(name: str, *given: TensorLike) -> tuple[list[Tensor], int | None]:
    """The operands as tensors and, for joined targets, the longest one's length, on which the plan depends."""
    _, targets, _, lengths, *_ = operands = tensors(name, **dict(zip(_NAMES, given, strict=False)))
    if targets.ndim != 1 or lengths.dtype.kind not in "iu":
        return operands, None
    # Reading the tensor would wait for the device.
    on_host = given[3] if isinstance(given[3], list | tuple | np.ndarray) else lengths
    return operands, min(int(np.asarray(on_host).max(initial=0)), targets.size)


def _checked(
    name: str,
    operands: tuple[Ref, Ref, Ref, Ref],
    grad: Ref | None,
    longest: int | None,
    blank: Any,
    zero_infinity: Any,
) -> CtcProblem:
    log_probs, targets, input_lengths, target_lengths = operands
    lengths = {"input_lengths": input_lengths, "target_lengths": target_lengths}
    zero_infinity = as_flag(name, "zero_infinity", zero_infinity)
    float_type(name, log_probs=log_probs, grad=grad)
    if log_probs.ndim != 3:
        raise ShapeError(f"{name}: log_probs must have 3 axes, [T, N, C], but its shape is {log_probs.shape}")
    _, samples, classes = log_probs.shape
    if type(blank) is not int or not 0 <= blank < classes:
        raise OptionError(f"{name}: blank must be one of the {classes} classes of log_probs, got {blank!r}")
    for what, integers in {"targets": targets, **lengths}.items():
        if integers.dtype.kind not in "iu" and integers.size:
            raise DTypeError(f"{name}: {what} is {integers.dtype}; it must hold integers")
    if targets.ndim != 1 and (targets.ndim != 2 or targets.shape[0] != samples):
        raise ShapeError(
            f"{name}: targets must be padded, [{samples}, S], or joined along one axis, but its shape is "
            f"{targets.shape}"
        )
    for what, vector in {**lengths, "grad": grad}.items():
        if vector is not None:
            check_shape(name, what, vector, (samples,), f"the batch of log_probs {log_probs.shape}")
    return CtcProblem(*operands, targets.shape[-1] if longest is None else longest, blank, zero_infinity)
