"""Getting images into the layouts that a kernel takes."""

from collections.abc import Sequence

from ruda.core import Metadata
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels.skeletons.map import plan_map, unchanged
from ruda.kernels.skeletons.steps import Step, through_scratch


def in_layouts(
    runtime: Runtime, step: Step, given: Sequence[Metadata], wanted: Sequence[Metadata], written: int | None = None
) -> Step:
    """`step` gets copies of the arrays that are not as it wants them. That at `written` is copied out instead."""
    for place, (old, new) in enumerate(zip(given, wanted, strict=True)):
        if old != new and place == written:
            step = through_scratch(runtime, step, place, new, after=plan_map(runtime, unchanged, old, [new]))
        elif old != new:
            step = through_scratch(runtime, step, place, new, before=plan_map(runtime, unchanged, new, [old]))
    return step
