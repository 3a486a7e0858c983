"""The rows skeleton: a short program that folds each row of some arrays, and may then rewrite the row."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from ruda.core import Metadata
from ruda.core._dtypes import compute_type
from ruda.core._metadata import dense
from ruda.kernels._runtime.array import DeviceArray
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels._skeletons.rows import cpu, gpu
from ruda.kernels._skeletons.rows.problem import Operands
from ruda.kernels._skeletons.rows.row import Elements, Row
from ruda.kernels._skeletons.steps import Step
from ruda.kernels._skeletons.sum import plan_sum

__all__ = ["Elements", "Row", "can_tally", "plan_rows"]


def can_tally(runtime: Runtime, operands: Mapping[str, Metadata | None], reduced: Sequence[int]) -> bool:
    """Whether `plan_rows` would take tallies among these operands."""
    simplified = Operands(operands, reduced)
    return runtime.schedule == "cpu" and simplified.lead.size > 0 and cpu.lies_along(runtime, simplified)


def plan_rows(
    runtime: Runtime, program: Callable[[Row], None], operands: Mapping[str, Metadata | None], reduced: Sequence[int],
    tallies: Collection[str] = (), folds: int = 2,
) -> Step:  # fmt: skip
    """Run `program` on each row, which spans the `reduced` axes. The step takes the operands in their order.

    They broadcast to the shape of the first. The names of those that are written start with "out", and they share no
    memory with the others. `tallies` are dense outputs of one shape, which get the sum of all that is written to each
    of their elements. How many `folds` the program makes matters only for speed.
    """
    if runtime.schedule == "gpu":
        return gpu.plan(runtime, program, Operands(operands, reduced))
    sums = {name: x for name, x in operands.items() if name in tallies and x is not None}
    dtype = compute_type(next(x for x in operands.values() if x is not None).dtype)
    count = max((x.size for x in sums.values()), default=0)
    widened = {name: x._replace(dtype=dtype) for name, x in sums.items()}
    launch, copies = cpu.plan(runtime, program, Operands({**operands, **widened}, reduced), sums, count, folds)
    if not sums:
        return launch
    partials = dense((copies, count), dtype)
    places = [list(operands).index(name) for name in sums]
    merges = [plan_sum(runtime, partials, dense((count,), x.dtype), [0]) for x in sums.values()]

    def run(arrays: Sequence[Any]) -> None:
        replaced = list(arrays)
        for place in places:
            replaced[place] = DeviceArray._empty(runtime, partials)
        launch(replaced)
        for place, merge in zip(places, merges, strict=True):
            merge((replaced[place], arrays[place]))

    return run
