"""The CTC loss, its lattice and its gradient."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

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

    Targets and lengths may have any integer type, a length may be 0, and padding is not read. A label or a length out
    of range raises IndexError at the next read. With joined targets the call waits to read `target_lengths`. In float16
    a loss ends at 65504.

    >>> thirds = np.full((3, 1, 3), np.log(1 / 3), np.float32)
    >>> round(ctc_loss(thirds, [[1, 1]], [3], [2]).item(), 4)
    3.2958
    """
    return cast(Tensor, _run("ctc_loss", (log_probs, targets, input_lengths, target_lengths), blank, zero_infinity))


def ctc_alpha_beta(
    log_probs: TensorLike, targets: TensorLike, input_lengths: TensorLike, target_lengths: TensorLike, *, blank: int = 0
) -> AlphaBeta:
    """The forward and backward log-probabilities, `[T, N, 2 * S + 1]`, and `ctc_loss`.

    Even states are blanks, and state `2 * i + 1` is label `i`. For joined targets, `S` is the longest one's length.
    """
    return AlphaBeta(*_run("ctc_alpha_beta", (log_probs, targets, input_lengths, target_lengths), blank, False))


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

    That is the gradient for the logits under a `log_softmax`, and `log_softmax_backward` leaves it unchanged. It is
    zero where a log-probability is `-inf`. PyTorch gives NaN there, and for an impossible target.
    """
    operands = log_probs, targets, input_lengths, target_lengths, grad
    return cast(Tensor, _run("ctc_loss_backward", operands, blank, zero_infinity))


def _run(name: str, given: tuple[TensorLike, ...], blank: int, zero_infinity: bool) -> Any:
    """For joined targets, the plan depends on the longest one's length."""
    _, targets, _, lengths, *_ = operands = tensors(name, **dict(zip(_NAMES, given, strict=False)))
    longest = None
    if targets.ndim == 1 and lengths.dtype.kind in "iu":
        # Reading the tensor would wait for the device.
        on_host = given[3] if isinstance(given[3], list | tuple | np.ndarray) else lengths
        longest = min(int(np.asarray(on_host).max(initial=0)), targets.size)
    return _ctc.named(name)(operands, longest, blank, zero_infinity)


@operator
def _ctc(plan: Builder, operands: Sequence[Ref], longest: int | None, blank: int, zero_infinity: bool) -> Any:
    """The operator's name says which of the three this is."""
    log_probs, targets, input_lengths, target_lengths, *rest = operands
    name, grad = plan.name, rest[0] if rest else None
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
    labels = targets.shape[-1] if longest is None else longest
    problem = CtcProblem(log_probs, targets, input_lengths, target_lengths, labels, blank)
    if grad is not None:
        return emit_gradient(plan, problem, grad)
    return emit_loss(plan, problem, zero_infinity) if name == "ctc_loss" else emit_alpha_beta(plan, problem)
