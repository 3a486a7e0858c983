"""Assembling on a GPU: neighbouring threads write neighbouring elements, and each finds the box that holds its own."""

from collections.abc import Sequence

from ruda.core.dtypes import bool_, compute_type
from ruda.kernels.dsl import Value, constant, device, group_id, group_size, kernel, local_id, unrolled, where
from ruda.kernels.dsl.arguments import fixed, size
from ruda.kernels.dsl.complex import Number, cast
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.assemble.problem import Assembly, AssemblyProblem
from ruda.kernels.skeletons.axes import Index, Shape, ceil_div
from ruda.kernels.skeletons.streams import in_every_lane

# A thread that cannot take one aligned vector takes this many elements, so that their loads are in flight together.
_SINGLES = 4


@device
def _fetch(problem: AssemblyProblem, at: Sequence[Index], lanes: int) -> Number:
    dtype = compute_type(problem.out.dtype)
    found, is_copied = in_every_lane(cast(0, dtype), lanes), constant(False, bool_)
    for piece in problem.copies:
        is_inside = piece.holds(at)
        is_copied |= is_inside
        if is_inside:
            found = in_every_lane(cast(piece.load(piece.offset(at), lanes, aligned=lanes > 1), dtype), lanes)
    if problem.fills and ~is_copied:
        for piece in problem.fills:
            if piece.holds(at):
                found = in_every_lane(piece.load(0, lanes), lanes)
    return found


@device
def _move(problem: AssemblyProblem, shape: Shape, count: Value, packs: int, lanes: int) -> None:
    firsts = [((group_id() * packs + e) * group_size() + local_id()) * lanes for e in unrolled(packs)]
    positions = [shape.coordinates(where(first < count, first, 0)) for first in firsts]
    values = [_fetch(problem, at, lanes) for at in positions]
    for first, at, value in zip(firsts, positions, values, strict=True):
        if first < count:
            problem.out.store(problem.offset(at), value, 1, lanes, lanes > 1)


@kernel(distinct_buffers=True)
def assemble_gpu(problem: AssemblyProblem, shape: Shape, count: Value, aligned: Value, lanes: int) -> None:
    if aligned:
        _move(problem, shape, count, 1, lanes)
    else:
        _move(problem, shape, count, _SINGLES, 1)


def _is_aligned(assembly: Assembly, lanes: int) -> bool:
    """Whether every `lanes` elements of a row lie in one box, and are one aligned access in both arrays."""
    *outer, columns = assembly.axes
    for number, x in enumerate(assembly.sources):
        steps = [axis.steps[number] for axis in outer if len(axis.spans[number]) > 1]
        if isinstance(x, Ref) and (columns.steps[number] != 1 or any(n % lanes for n in (x.offset, *steps))):
            return False
    return assembly.rows_are_multiples_of(lanes)


def emit(plan: Builder, assembly: Assembly) -> None:
    lanes, group = axes.GPU_ACCESS_BYTES // assembly.widest_bytes, axes.gpu_group(plan.runtime)
    count, aligned = assembly.out.size, _is_aligned(assembly, lanes)
    groups = ceil_div(count, group * (lanes if aligned else _SINGLES))
    arguments = dict(shape=Shape.of(assembly.shape), count=size(count), aligned=fixed(aligned, bool_), lanes=lanes)
    plan.launch(assemble_gpu, groups, group, assembly.work, problem=assembly.problem(), **arguments)
