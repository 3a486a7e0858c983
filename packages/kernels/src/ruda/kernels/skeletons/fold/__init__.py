"""The fold skeleton: one result for all the positions along some axes, in stages and in a fixed order.

No stage adds more than about a hundred terms one after another, so rounding errors grow very slowly.
"""

import operator
from collections.abc import Sequence

from ruda.core.dtypes import compute_type
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.fold import cpu, gpu
from ruda.kernels.skeletons.fold.problem import Stage
from ruda.kernels.skeletons.fold.reducer import Dot, Moments, Monoid, Reducer, State, pairwise
from ruda.kernels.skeletons.streams import Position

__all__ = ["Dot", "Moments", "Monoid", "Reducer", "State", "emit_fold", "emit_sum", "pairwise"]


def emit_fold(
    plan: Builder,
    reducer: Reducer,
    inputs: Sequence[Ref | Position],
    out: Ref | Sequence[Ref],
    reduced: Sequence[int],
    *,
    beside: Ref | None = None,
) -> None:
    """The inputs have one shape, and `out` has those of their axes that are not `reduced`.

    A reducer that finishes with a tuple has several outputs, which differ only in their types and arrays. `beside` gets
    what the reducer's method of that name gives for each position.
    """
    stage = Stage(reducer, inputs, beside, [out] if isinstance(out, Ref) else out, reduced)
    while True:
        cut = (cpu if plan.runtime.schedule == "cpu" else gpu).cut(plan.runtime, stage)
        if plan.runtime.schedule == "cpu" and not cut.along:
            cpu.transpose_reused(plan, stage)
        partials = [plan.empty(layout) for layout in stage.partials(cut)] if cut.parts > 1 else []
        plan.launch(cut.kernel, cut.grid, cut.group, stage.work, problem=stage.problem(cut, partials), **cut.arguments)
        if not partials:
            return
        stage = stage.following(partials)


def emit_sum(plan: Builder, x: Ref, out: Ref, reduced: Sequence[int]) -> None:
    """`out` has the axes of `x`, a float array, that are not `reduced`."""
    dtype = compute_type(x.dtype)
    emit_fold(plan, Monoid((dtype,), (0,), operator.add, dtype), [x], out, reduced)
