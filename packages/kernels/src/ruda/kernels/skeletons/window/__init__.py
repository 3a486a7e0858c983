"""The window skeleton: each output of an image combines a box of inputs from its own channel."""

import itertools
import math
from collections.abc import Sequence

from ruda.core.dtypes import compute_type
from ruda.core.metadata import channels_last_order, dense, is_channels_last, is_dense
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.slicing import scratch_allowance
from ruda.kernels.skeletons.window import cpu, gpu
from ruda.kernels.skeletons.window.layouts import as_dense, dense_view, with_adjacent_channels
from ruda.kernels.skeletons.window.problem import Fold, State, WindowProblem
from ruda.kernels.skeletons.window.spans import (
    UNCHANGED,
    Adaptive,
    Axis,
    Counted,
    Covering,
    Slide,
    Sliding,
    Span,
    Window,
    clamped_taps,
)

__all__ = [
    "UNCHANGED",
    "Adaptive",
    "Axis",
    "Counted",
    "Covering",
    "Fold",
    "Slide",
    "Sliding",
    "Span",
    "State",
    "Window",
    "as_dense",
    "clamped_taps",
    "dense_view",
    "emit_separable",
    "emit_window",
    "with_adjacent_channels",
]

# Fewer adjacent elements than this are not worth a vector.
_LEAST_RUN = 8
# Passes are other kernels to compile, so they must cut the cost to this share.
_WORTH_PASSES = 0.85


def emit_window(plan: Builder, fold: Fold, inputs: Sequence[Ref], outputs: Sequence[Ref], axes: Sequence[Axis]) -> None:
    """Fold the windows that `axes` give for each spatial axis.

    The inputs have one shape, `[N, C, ...]`, and the outputs one dense layout.
    """
    if outputs[0].size:
        (cpu if plan.runtime.schedule == "cpu" else gpu).emit(plan, WindowProblem(fold, inputs, outputs, axes))


def _passes(whole: WindowProblem, order: Sequence[int], turns: Sequence[int]) -> list[WindowProblem]:
    """A pass along each of the axes in `turns`. The images are dense, and `order` lists their axes in memory."""
    (source,), (out,), shape, passes = whole.inputs, whole.outputs, list(whole.inputs[0].shape), []
    for turn in turns:
        level, lengths = order.index(turn), (shape[turn], out.shape[turn])
        outer, inner = (math.prod(shape[a] for a in part) for part in (order[:level], order[level + 1 :]))
        shape[turn] = out.shape[turn]
        target = out if turn == turns[-1] else Ref.new(dense(shape, compute_type(whole.inputs[0].dtype), order))
        ends = zip((source, target), lengths, strict=True)
        if inner >= _LEAST_RUN:
            before, after = (dense_view(image, (outer, inner, n), (0, 2, 1)) for image, n in ends)
        else:
            before, after = (dense_view(image, (1, outer, n, inner)[: 3 + (inner > 1)]) for image, n in ends)
        axes = [whole.axes[turn - 2], UNCHANGED][: before.ndim - 2]
        passes.append(WindowProblem(whole.fold, [before], [after], axes))
        source = target
    return passes


def emit_separable(plan: Builder, fold: Fold, x: Ref, out: Ref, axes: Sequence[Axis]) -> None:
    """`emit_window` for a fold that may as well be done along one axis after another, if that is less work."""
    runtime, whole = plan.runtime, WindowProblem(fold, [x], [out], axes)
    schedule = cpu if runtime.schedule == "cpu" else gpu
    order = channels_last_order(out.ndim) if is_channels_last(out) else range(out.ndim)
    changed = [number for number, axis in enumerate(axes, 2) if axis is not UNCHANGED]
    if not (out.size and x.size and changed and is_dense(x, order)):
        emit_window(plan, fold, [x], [out], axes)
        return
    options = [[whole], *(_passes(whole, order, turns) for turns in itertools.permutations(changed))]
    room = scratch_allowance(x, out) // compute_type(x.dtype).itemsize
    options = [passes for passes in options if sum(each.outputs[0].size for each in passes[:-1]) <= room]
    costs = [sum(schedule.cost(runtime, each) + schedule.LAUNCH_COST for each in passes) for passes in options]
    for each in options[costs.index(min(costs)) if min(costs) < _WORTH_PASSES * costs[0] else 0]:
        schedule.emit(plan, each)
