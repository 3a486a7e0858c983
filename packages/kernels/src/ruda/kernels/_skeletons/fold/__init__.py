"""The fold skeleton: one result for all the positions along some axes, in stages and in a fixed order.

No stage adds more than about a hundred terms one after another, so rounding errors grow very slowly.
"""

from collections.abc import Sequence
from typing import Any

from ruda.core import Metadata
from ruda.kernels._runtime.array import DeviceArray
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels._skeletons.fold import cpu, gpu
from ruda.kernels._skeletons.fold.problem import Stage
from ruda.kernels._skeletons.fold.reducer import Moments, Monoid, Reducer, State, pairwise
from ruda.kernels._skeletons.steps import Step
from ruda.kernels._skeletons.streams import Position, with_complex_parts

__all__ = ["Moments", "Monoid", "Reducer", "State", "pairwise", "plan_fold", "plan_folds"]


def plan_fold(
    runtime: Runtime, reducer: Reducer, inputs: Sequence[Metadata | Position], out: Metadata, reduced: Sequence[int],
    beside: Metadata | None = None,
) -> Step:  # fmt: skip
    """The inputs have one shape, and `out` has those of their axes that are not `reduced`.

    The step takes the inputs, with anything in the place of a `Position`; then `beside`, if there is one; then `out`.
    """
    return _plan_stage(runtime, Stage(reducer, inputs, beside, [out], reduced, is_first=True))


def plan_folds(
    runtime: Runtime, reducer: Reducer, inputs: Sequence[Metadata], outs: Sequence[Metadata], reduced: Sequence[int]
) -> Step:
    """`plan_fold` for a reducer that finishes with a tuple. The `outs` differ only in their types."""
    return _plan_stage(runtime, Stage(reducer, inputs, None, outs, reduced, is_first=True))


def _plan_stage(runtime: Runtime, stage: Stage) -> Step:
    cut = (cpu if runtime.schedule == "cpu" else gpu).cut(runtime, stage)
    launch = cut.bind(stage.problem(cut))
    if cut.parts == 1:
        return with_complex_parts(launch, (*stage.layouts, *stage.outs))
    first, partials = with_complex_parts(launch, stage.layouts), stage.partials(cut)
    later = Stage(stage.reducer, partials, None, stage.results_alone(), [len(stage.kept)], is_first=False)
    later.ascending = stage.ascending
    rest, count = _plan_stage(runtime, later), len(stage.outs)

    def run(arrays: Sequence[Any]) -> None:
        scratch = [DeviceArray._empty(runtime, layout) for layout in partials]
        first((*arrays[:-count], *scratch))
        rest((*scratch, *arrays[-count:]))

    return run
