"""The rows skeleton: a short program that folds each row of some arrays, and may then rewrite the row."""

from collections.abc import Callable, Collection, Mapping, Sequence

from ruda.kernels._runtime.interface import Runtime
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.rows import cpu, gpu
from ruda.kernels.skeletons.rows.problem import Operands
from ruda.kernels.skeletons.rows.row import Elements, Row

__all__ = ["Elements", "Row", "can_tally", "emit_rows"]


def can_tally(runtime: Runtime, operands: Mapping[str, Ref | None], reduced: Sequence[int]) -> bool:
    """Whether `emit_rows` would take tallies among these operands, and they would pay."""
    simplified = Operands(operands, reduced)
    return runtime.schedule == "cpu" and simplified.lead.size > 0 and cpu.suits_tallies(runtime, simplified)


def emit_rows(
    plan: Builder,
    program: Callable[[Row], None],
    operands: Mapping[str, Ref | None],
    reduced: Sequence[int],
    *,
    tallies: Collection[str] = (),
    folds: int = 2,
) -> None:
    """Run `program` on each row, which spans the `reduced` axes.

    The operands broadcast to the shape of the first. The names of those that are written start with "out", and they
    share no memory with the others. `tallies` are dense outputs of one shape, which get the sum of all that is written
    to each of their elements. How many `folds` the program usually makes matters only for speed.
    """
    if plan.runtime.schedule == "gpu":
        gpu.emit(plan, program, Operands(operands, reduced), folds)
    else:
        sums = {name: x for name, x in operands.items() if name in tallies and x is not None}
        cpu.emit(plan, program, Operands(operands, reduced), sums, folds)
