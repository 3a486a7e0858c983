"""Assembling on a GPU: neighbouring threads write neighbouring elements, and each finds the box that holds its own."""

import math
from collections.abc import Sequence

from ruda.core.dtypes import bool_, compute_type
from ruda.kernels.dsl import Value, constant, device, global_id, kernel
from ruda.kernels.dsl.arguments import fixed, size
from ruda.kernels.dsl.complex import Number, cast
from ruda.kernels.dsl.intrinsics import narrowed_for, rolled
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.assemble.problem import Assembly, AssemblyProblem, Piece, Placed
from ruda.kernels.skeletons.axes import Index, Shape, ceil_div, dot
from ruda.kernels.skeletons.streams import in_every_lane

# A thread that cannot take one aligned vector takes this many elements along one axis. They share the search for their
# box, and their loads are in flight together.
_SINGLES = 4
_WARP = 32


def _in_lanes(problem: AssemblyProblem, values: Sequence[Number | int], lanes: int) -> list[Number]:
    pairs = zip(values, (out.stream.dtype for out in problem.outputs), strict=True)
    return [in_every_lane(cast(narrowed_for(value, dtype), compute_type(dtype)), lanes) for value, dtype in pairs]


def _compute(
    piece: Piece, box: Placed, at: Sequence[Index], apart: Sequence[Index] | None, lanes: int
) -> Sequence[Number]:
    sources = box.sources(piece, at)

    def read(slot: int) -> Number:
        x = piece.operands[slot]
        step = x.step if apart is None else dot(apart, box.strides[x.walk])
        return x.stream.load(sources[slot], step, lanes, aligned=apart is None and lanes > 1)

    return piece.formula(read, lanes)


@device
def _write(problem: AssemblyProblem, at: Sequence[Index], apart: Sequence[Index] | None, lanes: int) -> Value:
    """Write `lanes` elements so far `apart` along each axis, or else an aligned vector, if one box has them all."""
    last = at if apart is None else [i + (lanes - 1) * step for i, step in zip(at, apart, strict=True)]
    values, is_found = _in_lanes(problem, [0] * len(problem.outputs), lanes), constant(False, bool_)
    for piece in problem.pieces:
        if ~is_found:
            # Threads that find different boxes of one case compute together again.
            number = constant(0, problem.reach.dtype)
            while number < piece.count and ~problem.box(piece, number).holds(at, last):
                number += 1
            is_found = number < piece.count
            if is_found:
                values = _in_lanes(problem, _compute(piece, problem.box(piece, number), at, apart, lanes), lanes)
    if is_found:
        for out, value in zip(problem.outputs, values, strict=True):
            step = 1 if apart is None else out.offset(apart)
            out.stream.store(out.offset(at), value, step, lanes, apart is None and lanes > 1)
    return is_found


@kernel
def assemble_gpu(
    problem: AssemblyProblem, shape: Shape, count: Value, apart: tuple[Value, ...], aligned: Value | bool, lanes: int
) -> None:
    """`count` threads make a `shape`. `apart` is a power of two along the axis of a thread's elements, and else 0."""
    if global_id() < count:
        thread = shape.coordinates(global_id())
        if aligned:
            _write(problem, [*thread[:-1], thread[-1] * lanes], None, lanes)
        else:
            at = [i + (_SINGLES - 1) * (i & -step) for i, step in zip(thread, apart, strict=True)]
            if ~_write(problem, at, apart, _SINGLES):
                for e in rolled(_SINGLES):
                    _write(problem, [i + e * step for i, step in zip(at, apart, strict=True)], None, 1)


def _is_aligned(assembly: Assembly, lanes: int) -> bool:
    """Whether every `lanes` elements of a row lie in one box, and are one aligned access in every array."""
    for case in assembly.cases:
        for views in zip(*(box.inputs for box in case.boxes if box.size), strict=True):
            used = [x for x in views if x is not None]
            if {x.strides[-1] for x in used} not in ({0}, {1}):
                return False
            if not all(axes.is_aligned(x, x.ndim - 1, lanes) for x in used if isinstance(x, Ref)):
                return False
    return assembly.rows_are_multiples_of(lanes)


def _spread(shape: Sequence[int]) -> tuple[list[int], list[int]]:
    """The shape of the threads, and how far apart the elements of each are, so that a warp's are consecutive.

    The axis is the outermost that leaves few threads idle, since a thread's elements then most often share a box.
    """

    def along(axis: int) -> tuple[list[int], list[int]]:
        threads, apart = list(shape), [0] * len(shape)
        apart[axis] = 1 << (ceil_div(_WARP, math.prod(shape[axis + 1 :])) - 1).bit_length()
        threads[axis] = ceil_div(shape[axis], _SINGLES * apart[axis]) * apart[axis]
        return threads, apart

    enough = math.prod(shape) // _SINGLES * 17 // 16
    return min(map(along, range(len(shape))), key=lambda each: max(math.prod(each[0]), enough))


def emit(plan: Builder, assembly: Assembly) -> None:
    lanes, group = axes.GPU_ACCESS_BYTES // assembly.widest_bytes, axes.gpu_group(plan.runtime)
    is_aligned, (threads, apart) = _is_aligned(assembly, lanes), _spread(assembly.shape)
    if is_aligned:
        threads = [*assembly.shape[:-1], ceil_div(assembly.shape[-1], lanes)]
    # Moves have both ways in one kernel, whatever their sizes. A longer formula is compiled only for the one it needs.
    aligned = fixed(is_aligned, bool_) if all(case.is_move for case in assembly.cases) else is_aligned
    count = math.prod(threads)
    plan.launch(
        assemble_gpu,
        ceil_div(count, group),
        group,
        assembly.work,
        problem=assembly.problem(plan),
        shape=Shape.of(threads),
        count=size(count),
        apart=tuple(map(size, apart)),
        aligned=aligned,
        lanes=lanes,
    )
