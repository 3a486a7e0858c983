"""The launches of the CTC loss, its lattice and its gradient."""

import math
from dataclasses import dataclass

from ruda.core.dtypes import DType, bool_, compute_type
from ruda.core.metadata import dense, with_axis
from ruda.dnn._ctc.gradient import Gradient, ctc_gradient
from ruda.dnn._ctc.lattice import History, Lattice, Strided, lanes_and_width
from ruda.dnn._ctc.recursion import Transcripts, Walk, ctc_recursion, ctc_unpack
from ruda.kernels.dsl import Pointer
from ruda.kernels.dsl.arguments import fixed, pointer, size
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.axes import Divisor

_SMALL_GROUP, _LARGE_GROUP = 64, 256
_SCRATCH_BYTES = 56 * 2**20


@dataclass(frozen=True)
class CtcProblem:
    """Operands that have been checked. No target has more than so many `labels`."""

    log_probs: Ref
    targets: Ref
    input_lengths: Ref
    target_lengths: Ref
    labels: int
    blank: int

    @property
    def dtype(self) -> DType:
        return compute_type(self.log_probs.dtype)

    @property
    def work(self) -> float:
        frames, samples, classes = self.log_probs.shape
        return 200.0 * (frames + 1) * samples * (self.labels + classes)


def _group(plan: Builder, items: int) -> int:
    if plan.runtime.schedule == "cpu":
        return 1
    return axes.gpu_group(plan.runtime, _SMALL_GROUP if items <= _SMALL_GROUP else _LARGE_GROUP)


def _transcripts(plan: Builder, problem: CtcProblem) -> Transcripts:
    def record(message: str) -> Pointer:
        return pointer(plan.check(f"{plan.name}: {message}"))

    (frames, _, classes), targets = problem.log_probs.shape, problem.targets
    return Transcripts(
        targets=Strided.of(targets if targets.ndim == 2 else with_axis(targets, 0)),
        input_lengths=Strided.of(problem.input_lengths),
        target_lengths=Strided.of(problem.target_lengths),
        is_joined=fixed(targets.ndim == 1, bool_),
        room=size(targets.shape[-1]),
        frames=size(frames),
        classes=size(classes),
        blank=size(problem.blank),
        bad_frames=record("input_lengths holds {value}, but it must be from 0 to the {bound} frames of log_probs"),
        bad_length=record("target_lengths holds {value}, but targets has room for 0 to {bound} labels there"),
        bad_label=record("targets holds the label {value}, but log_probs has {bound} classes"),
    )


class _Recursion:
    """A lattice for alpha and, with two `ways`, for beta; and the `losses` that filling it gives."""

    def __init__(self, plan: Builder, problem: CtcProblem, ways: int, history: History, loss_dtype: DType) -> None:
        self._plan, self._problem, self._given = plan, problem, _transcripts(plan, problem)
        self._samples = problem.log_probs.shape[1]
        self.lattice = Lattice.of(plan, self._samples, ways, history, problem.labels, problem.dtype)
        self.losses = plan.empty(dense((self._samples,), loss_dtype))

    def emit(self, frames: range, ways: int, impossible: float = math.inf) -> None:
        """Walk these frames in the first `ways` directions. `impossible` is the loss of a target without a path."""
        plan, problem = self._plan, self._problem
        plan.launch(
            ctc_recursion,
            self._samples * ways,
            _group(plan, problem.labels + 1),
            problem.work,
            log_probs=Strided.of(problem.log_probs),
            given=self._given,
            lattice=self.lattice,
            walk=Walk(size(frames.start), size(frames.stop), size(ways)),
            losses=pointer(self.losses),
            impossible=fixed(impossible, problem.dtype),
        )


def emit_loss(plan: Builder, problem: CtcProblem, zero_infinity: bool) -> Ref:
    """Each sample's loss. It keeps only two rows of alpha."""
    recursion = _Recursion(plan, problem, 1, History(2, 1), problem.log_probs.dtype)
    recursion.emit(range(problem.log_probs.shape[0]), 1, 0 if zero_infinity else math.inf)
    return recursion.losses


def emit_alpha_beta(plan: Builder, problem: CtcProblem) -> tuple[Ref, Ref, Ref]:
    """Alpha and beta, `[T, N, 2 * S + 1]`, and the losses."""
    (frames, samples, _), dtype, states = problem.log_probs.shape, problem.log_probs.dtype, 2 * problem.labels + 1
    recursion = _Recursion(plan, problem, 2, History.within(frames, frames + 1), dtype)
    recursion.emit(range(frames), 2)
    alpha, beta = (plan.empty(dense((frames, samples, states), dtype)) for _ in range(2))
    plan.launch(
        ctc_unpack,
        frames * samples,
        _group(plan, 0),
        problem.work,
        lattice=recursion.lattice,
        alpha=pointer(alpha),
        beta=pointer(beta),
        samples=size(samples),
        states=size(states),
    )
    return alpha, beta, recursion.losses


def emit_gradient(plan: Builder, problem: CtcProblem, grad: Ref) -> Ref:
    """The gradient for the log-probabilities.

    If the whole lattice does not fit, a first walk leaves checkpoints of alpha. Beta then goes back a stretch of frames
    at a time, and in each stretch alpha is found again.
    """
    log_probs, dtype = problem.log_probs, problem.dtype
    (frames, samples, classes), (lanes, width) = log_probs.shape, lanes_and_width(plan, problem.labels, dtype)
    room = _SCRATCH_BYTES + 2 * log_probs.size * log_probs.dtype.itemsize
    row_bytes = 2 * samples * (2 * width + 1) * dtype.itemsize
    history = History.within(frames, room // row_bytes if samples else frames + 1)
    recursion, in_stretches = _Recursion(plan, problem, 2, history, dtype), history.checkpoints > 1
    recursion.emit(range(frames), 1 if in_stretches else 2)
    out, lanes = plan.empty_like(log_probs), lanes if classes >= lanes else 1
    gradient = Gradient(pointer(recursion.losses), Strided.of(grad), Strided.of(out, True), size(classes), lanes)
    for begin in reversed(range(0, frames, 2**history.bits)):
        stretch = range(begin, min(begin + 2**history.bits, frames))
        if in_stretches:
            recursion.emit(stretch, 2)
        plan.launch(
            ctc_gradient,
            len(stretch) * samples,
            _group(plan, max(classes, problem.labels) // 8),
            problem.work,
            log_probs=Strided.of(log_probs, True),
            lattice=recursion.lattice,
            gradient=gradient,
            samples=Divisor.of(samples),
            begin=size(begin),
        )
    return out
