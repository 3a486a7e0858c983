"""The CTC loss, its lattice and its gradient."""

import functools
import math
from typing import Any, NamedTuple, cast

import numpy as np

from ruda.core import DTypeError, Metadata, OptionError, ShapeError
from ruda.core.dtypes import bool_, compute_type
from ruda.core.metadata import dense, memory_order, with_axis
from ruda.dnn._ctc.gradient import ctc_gradient
from ruda.dnn._ctc.lattice import History, Lattice, Strided
from ruda.dnn._ctc.recursion import Transcripts, Walk, ctc_recursion, ctc_unpack
from ruda.dnn._operands import PLANS, allocated, as_flag, check_shape, float_type, hashable, layout_of
from ruda.kernels import Runtime, Tensor, TensorLike, tensors
from ruda.kernels.dsl.arguments import array, fixed, size
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.axes import Divisor
from ruda.kernels.skeletons.faults import record, reporting
from ruda.kernels.skeletons.steps import Step, in_order, with_scratch

# The places of a step's arrays. The losses are a result or, beside a gradient, scratch.
_LOG_PROBS, _TARGETS, _INPUT_LENGTHS, _TARGET_LENGTHS, _GRAD, _LOSSES, _FIRST, _SECOND, _LATTICE = range(9)
_FAULTS = _LATTICE + 2
_LOSS, _ALPHA_BETA, _BACKWARD = "ctc_loss", "ctc_alpha_beta", "ctc_loss_backward"
_SMALL_GROUP, _LARGE_GROUP = 64, 256
_SCRATCH_BYTES = 56 * 2**20


class AlphaBeta(NamedTuple):
    """Both include the emission of their own frame, and are `-inf` past a sample's frames and states."""

    log_alpha: Tensor
    log_beta: Tensor
    nll: Tensor


def ctc_loss(
    log_probs: TensorLike, targets: TensorLike, input_lengths: TensorLike, target_lengths: TensorLike, *,
    blank: int = 0, zero_infinity: bool = False,
) -> Tensor:  # fmt: skip
    """The negative log-likelihood of each sample's target, `[N]`, given `log_probs` `[T, N, C]`.

    `targets` is padded, `[N, S]`, or has all the targets one after another. The lengths are `[N]`. A target that no
    path gives has the loss `inf`, or 0 with `zero_infinity`.

    >>> thirds = np.full((3, 1, 3), np.log(1 / 3), np.float32)
    >>> round(ctc_loss(thirds, [[1, 1]], [3], [2]).item(), 4)
    3.2958
    """
    return cast(Tensor, _run(_LOSS, blank, zero_infinity, log_probs, targets, input_lengths, target_lengths)[0])


def ctc_alpha_beta(
    log_probs: TensorLike, targets: TensorLike, input_lengths: TensorLike, target_lengths: TensorLike, *, blank: int = 0
) -> AlphaBeta:
    """The forward and backward log-probabilities, `[T, N, 2 * S + 1]`, and `ctc_loss`.

    Even states are blanks, and state `2 * i + 1` is label `i`. For joined targets, `S` is the longest one's length.
    """
    nll, alpha, beta = _run(_ALPHA_BETA, blank, False, log_probs, targets, input_lengths, target_lengths)
    return AlphaBeta(alpha, beta, nll)


def ctc_loss_backward(
    log_probs: TensorLike, targets: TensorLike, input_lengths: TensorLike, target_lengths: TensorLike,
    grad: TensorLike, *, blank: int = 0, zero_infinity: bool = False,
) -> Tensor:  # fmt: skip
    """PyTorch's gradient of `ctc_loss`, `(exp(log_probs) - posterior) * grad`, for a `grad` of shape `[N]`.

    It is zero past each input length, and for an impossible target whatever `zero_infinity` is.
    """
    operands = log_probs, targets, input_lengths, target_lengths, grad
    return cast(Tensor, _run(_BACKWARD, blank, zero_infinity, *operands)[1])


def _run(operator: str, blank: int, zero_infinity: bool, *given: TensorLike) -> list[Any]:
    """The losses, and the one or two other results."""
    names = ("log_probs", "targets", "input_lengths", "target_lengths", "grad")
    operands: list[Any] = [*tensors(operator, **dict(zip(names, given, strict=False))), None][: len(names)]
    runtime, targets, lengths = operands[_LOG_PROBS]._runtime, operands[_TARGETS], operands[_TARGET_LENGTHS]
    longest = None
    if targets.ndim == 1 and lengths.dtype.kind in "iu":
        on_host = given[_TARGET_LENGTHS] if isinstance(given[_TARGET_LENGTHS], list | tuple | np.ndarray) else lengths
        longest = min(int(np.asarray(on_host).max(initial=0)), targets.size)
    zeroes = as_flag(operator, "zero_infinity", zero_infinity) and operator == _LOSS
    layouts, step = _plan(runtime, operator, hashable(blank), zeroes, longest, *map(layout_of, operands))
    results = allocated(runtime, layouts)
    step((*operands, *results))
    return results


def _check(operator: str, blank: Any, log_probs: Metadata, grad: Metadata | None, **integers: Metadata) -> None:
    float_type(operator, log_probs=log_probs, grad=grad)
    if log_probs.ndim != 3:
        raise ShapeError(f"{operator}: log_probs must have 3 axes, [T, N, C], but its shape is {log_probs.shape}")
    _, samples, classes = log_probs.shape
    if type(blank) is not int or not 0 <= blank < classes:
        raise OptionError(f"{operator}: blank must be one of the {classes} classes of log_probs, got {blank!r}")
    for name, layout in integers.items():
        if layout.dtype.kind not in "iu" and layout.size:
            raise DTypeError(f"{operator}: {name} is {layout.dtype}; it must hold integers")
    targets = integers.pop("targets")
    if targets.ndim != 1 and (targets.ndim != 2 or targets.shape[0] != samples):
        raise ShapeError(
            f"{operator}: targets must be padded, [{samples}, S], or joined along one axis, but its shape is "
            f"{targets.shape}"
        )
    for name, each in {**integers, "grad": grad}.items():
        if each is not None:
            check_shape(operator, name, each, (samples,), f"the batch of log_probs {log_probs.shape}")


def _group(runtime: Runtime, items: int) -> int:
    if runtime.schedule == "cpu":
        return 1
    return axes.gpu_group(runtime, _SMALL_GROUP if items <= _SMALL_GROUP else _LARGE_GROUP)


@functools.lru_cache(maxsize=PLANS)
def _plan(
    runtime: Runtime, operator: str, blank: int, zero_infinity: bool, longest: int | None, log_probs: Metadata,
    targets: Metadata, input_lengths: Metadata, target_lengths: Metadata, grad: Metadata | None,
) -> tuple[list[Metadata | None], Step]:  # fmt: skip
    lengths = {"input_lengths": input_lengths, "target_lengths": target_lengths}
    _check(operator, blank, log_probs, grad, targets=targets, **lengths)
    (frames, samples, classes), dtype = log_probs.shape, compute_type(log_probs.dtype)
    labels = targets.shape[-1] if longest is None else longest
    lanes = axes.cpu_lanes(runtime, dtype) if runtime.schedule == "cpu" else 1
    ways, history = (1, History(2, 1)) if operator == _LOSS else (2, History.within(frames, frames + 1))
    lattice, scratch = Lattice.plan(_LATTICE, samples, ways, history, labels, lanes, dtype)
    if operator == _BACKWARD and samples:
        room = _SCRATCH_BYTES + 2 * log_probs.size * log_probs.dtype.itemsize
        history = History.within(frames, room * history.rows // (scratch[0].size * dtype.itemsize))
        lattice, scratch = Lattice.plan(_LATTICE, samples, ways, history, labels, lanes, dtype)
    runtime._check_size(operator, scratch[0])
    losses, emissions = dense((samples,), log_probs.dtype if grad is None else dtype), Strided.of(_LOG_PROBS, log_probs)
    transcripts = Transcripts(
        Strided.of(_TARGETS, targets if targets.ndim == 2 else with_axis(targets, 0)),
        Strided.of(_INPUT_LENGTHS, input_lengths), Strided.of(_TARGET_LENGTHS, target_lengths),
        fixed(targets.ndim == 1, bool_), size(targets.shape[-1]), size(frames), size(classes), size(blank),
        record(_FAULTS), record(_FAULTS + 1), record(_FAULTS + 2),
    )  # fmt: skip
    work = 200.0 * (frames + 1) * samples * (labels + classes)

    def walk(begin: int, end: int, ways: int) -> Step:
        return ctc_recursion._bind(
            runtime,
            samples * ways,
            _group(runtime, labels + 1),
            work,
            log_probs=emissions,
            given=transcripts,
            lattice=lattice,
            walk=Walk(size(begin), size(end), size(ways)),
            losses=array(_LOSSES, losses),
            impossible=fixed(0 if zero_infinity else math.inf, dtype),
        )

    in_stretches = history.checkpoints > 1
    steps, first, second = [walk(0, frames, 1 if in_stretches else ways)], None, None
    if operator == _ALPHA_BETA:
        first = second = dense((frames, samples, 2 * labels + 1), log_probs.dtype)
        steps.append(ctc_unpack._bind(
            runtime, frames * samples, _group(runtime, 0), work, lattice=lattice, alpha=array(_FIRST, first),
            beta=array(_SECOND, second), samples=size(samples), states=size(2 * labels + 1),
        ))  # fmt: skip
    if grad is not None:
        first = dense(log_probs.shape, log_probs.dtype, memory_order(log_probs))
        # Beta goes back through the stretches, and in each alpha is found again from its checkpoint.
        for begin in reversed(range(0, frames, 2**history.bits)):
            end = min(begin + 2**history.bits, frames)
            steps += [walk(begin, end, ways)] if in_stretches else []
            steps.append(
                ctc_gradient._bind(
                    runtime,
                    (end - begin) * samples,
                    _group(runtime, max(classes, labels) // 8),
                    work,
                    log_probs=Strided.of(_LOG_PROBS, log_probs, True),
                    lattice=lattice,
                    losses=array(_LOSSES, losses),
                    grad=Strided.of(_GRAD, grad),
                    out=Strided.of(_FIRST, first, True),
                    samples=Divisor.of(samples),
                    begin=size(begin),
                    classes=size(classes),
                    lanes=lanes if classes >= lanes else 1,
                )
            )
    step = reporting(
        runtime,
        in_order(*steps),
        f"{operator}: input_lengths holds {{value}}, but it must be from 0 to the {{bound}} frames of log_probs",
        f"{operator}: target_lengths holds {{value}}, but targets has room for 0 to {{bound}} labels there",
        f"{operator}: targets holds the label {{value}}, but log_probs has {{bound}} classes",
    )
    return [losses, first, second], with_scratch(runtime, step, *scratch)
