"""The window skeleton: each output of an image combines a box of inputs from its own channel."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from ruda.core import Metadata
from ruda.core.dtypes import compute_type
from ruda.core.metadata import channels_last_order, dense, is_channels_last, is_dense
from ruda.kernels._runtime.array import DeviceArray
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels.skeletons.slicing import SPARE_BYTES
from ruda.kernels.skeletons.steps import Step, in_order
from ruda.kernels.skeletons.window import cpu, gpu
from ruda.kernels.skeletons.window.problem import Fold, State, Task
from ruda.kernels.skeletons.window.spans import UNCHANGED, Axis

__all__ = ["Fold", "State", "plan_separable", "plan_window"]

# Fewer adjacent elements than this are not worth a vector.
_LEAST_RUN = 8


def plan_window(
    runtime: Runtime, fold: Fold, inputs: Sequence[Metadata], outputs: Sequence[Metadata], axes: Sequence[Axis]
) -> Step:
    """The inputs have one shape, `[N, C, ...]`, and the outputs one dense layout. The step takes them in turn."""
    if not outputs[0].size:
        return in_order()
    return (cpu.plan if runtime.schedule == "cpu" else gpu.plan)(runtime, Task(fold, inputs, outputs, axes))


def _bytes(image: Metadata) -> int:
    return image.size * image.dtype.itemsize


def _passes(whole: Task, order: Sequence[int], turns: Sequence[int]) -> list[Task]:
    """A task for each of the axes in `turns`. The images are dense, and `order` lists their axes in memory."""
    (x,), (out,), shape, tasks = whole.inputs, whole.outputs, list(whole.inputs[0].shape), []
    between = compute_type(x.dtype)
    for turn in turns:
        place, axis = order.index(turn), whole.axes[turn - 2]
        outer, inner = (math.prod(shape[a] for a in part) for part in (order[:place], order[place + 1 :]))
        ends = (
            (shape[turn], x.dtype if turn == turns[0] else between),
            (out.shape[turn], out.dtype if turn == turns[-1] else between),
        )
        if inner >= _LEAST_RUN:
            before, after = (dense((outer, inner, n), dtype, (0, 2, 1)) for n, dtype in ends)
        else:
            before, after = (dense((1, outer, n, inner)[: 3 + (inner > 1)], dtype) for n, dtype in ends)
        before = before._replace(offset=x.offset * (turn == turns[0]))
        tasks.append(Task(whole.fold, [before], [after], [axis, UNCHANGED][: before.ndim - 2]))
        shape[turn] = out.shape[turn]
    return tasks


def plan_separable(runtime: Runtime, fold: Fold, x: Metadata, out: Metadata, axes: Sequence[Axis]) -> Step:
    """`plan_window` for a fold that may as well be done along one axis after another, if that is less work.

    The step takes `[x, out]`, and then any arrays of the windows.
    """
    schedule, whole = cpu if runtime.schedule == "cpu" else gpu, Task(fold, [x], [out], axes)
    order = channels_last_order(out.ndim) if is_channels_last(out) else range(out.ndim)
    changed = [2 + place for place, axis in enumerate(axes) if axis is not UNCHANGED]
    if not (out.size and x.size and changed and is_dense(x, order)):
        return plan_window(runtime, fold, [x], [out], axes)
    options = [[whole], *(_passes(whole, order, turns) for turns in itertools.permutations(changed))]
    room = _bytes(x) + _bytes(out) + SPARE_BYTES
    options = [tasks for tasks in options if sum(_bytes(task.outputs[0]) for task in tasks[:-1]) <= room]
    tasks = min(options, key=lambda tasks: sum(schedule.cost(runtime, task) + schedule.LAUNCH_COST for task in tasks))
    early = [(schedule.plan(runtime, task), task.outputs[0]) for task in tasks[:-1]]
    last: Step = schedule.plan(runtime, tasks[-1])

    def run(arrays: Sequence[Any]) -> None:
        source = arrays[0]
        for step, layout in early:
            target = DeviceArray._empty(runtime, layout)
            step((source, target, *arrays[2:]))
            source = target
        last((source, *arrays[1:]))

    return run if early else last
