"""Maps on a GPU: 16 bytes for each thread, or tiles that are transposed in local memory."""

from __future__ import annotations

import math

from ruda.core import Metadata
from ruda.core.dtypes import bool_, compute_type
from ruda.core.metadata import is_dense
from ruda.kernels.dsl import (
    Value,
    barrier,
    device,
    group_id,
    group_size,
    kernel,
    local_array,
    local_id,
    minimum,
    unrolled,
    vector,
    where,
)
from ruda.kernels.dsl.arguments import fixed
from ruda.kernels.dsl.complex import Number, as_number
from ruda.kernels.dsl.intrinsics import as_value
from ruda.kernels.plan import Builder
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.axes import Index, Shape, ceil_div
from ruda.kernels.skeletons.map.problem import MapProblem, Operand, Operands
from ruda.kernels.skeletons.streams import lane_of

_TILE_SIDES = (64, 32)
_MOST_LANES = 8


@device
def _scatter(out: Operand, offsets: Index, value: Number, valid: Value) -> None:
    for lane in unrolled(valid.lanes):
        if valid[lane]:
            out.stream.store(as_value(offsets)[lane], lane_of(as_number(value), lane))


@kernel
def map_gpu(problem: MapProblem, aligned: Value | bool, in_runs: tuple[bool, ...], lanes: int) -> None:
    """`in_runs` says which inputs have each thread's consecutive positions in one vector, or in one element."""
    start = group_id() * (group_size() * lanes)
    if aligned and start + group_size() * lanes <= problem.count:
        first = start + local_id() * lanes
        at, each = (problem.shape.coordinates(first + steps) for steps in (0, axes.lane_numbers(lanes)))

        def read(slot: int, x: Operand) -> Number:
            if x.flat:
                return x.stream.load(first, 1, lanes, True)
            return (
                x.stream.load(x.offset(at), x.inner, lanes, True) if in_runs[slot] else x.stream.gather(x.offset(each))
            )

        for out, value in problem.results(read):
            out.stream.store(first if out.flat else out.offset(at), value, 1, lanes, True)
    elif start + local_id() < problem.count:
        # Neighbouring threads take neighbouring elements, so that single accesses are coalesced too.
        wanted = start + local_id() + axes.lane_numbers(lanes) * group_size()
        indices = where(wanted < problem.count, wanted, wanted[0])
        each = problem.shape.coordinates(indices)
        for out, value in problem.results(lambda _, x: x.stream.gather(indices if x.flat else x.offset(each))):
            _scatter(out, indices if out.flat else out.offset(each), value, wanted < problem.count)


@kernel
def map_tiles_gpu(problem: MapProblem, tiles: Shape, rows: Value, columns: Value, side: int, lanes: int) -> None:
    """A thread takes `lanes` elements at a time, in as many lines of the tile."""
    plane, down, across = tiles.coordinates(group_id())
    at = problem.shape.coordinates(plane)
    top, left = down * side, across * side
    line, within = divmod(local_id(), side)
    apart = group_size() // side
    lines = line + axes.lane_numbers(lanes) * apart
    # An odd pitch spreads a column of the tile over the banks.
    pitch = side + 1
    held = {
        slot: local_array(compute_type(x.stream.dtype), side * pitch)
        for slot, x in enumerate(problem.inputs)
        if isinstance(x, Operand) and x.staged
    }
    for slot, tile in held.items():
        x = problem.inputs[slot]
        assert isinstance(x, Operand)
        start = x.offset(at) + minimum(top + within, rows - 1)
        steps = unrolled(0, side, apart * lanes)
        loaded = [x.stream.gather(start + minimum(left + step + lines, columns - 1) * x.inner) for step in steps]
        for step, values in zip(steps, loaded, strict=True):
            assert isinstance(values, Value)
            for lane in unrolled(lanes):
                tile[within * pitch + step + line + lane * apart] = values[lane]
    barrier()
    for step in range(0, where(left + within < columns, minimum(side, rows - top) - line, 0), apart * lanes):
        wanted = top + step + lines
        each = [*at, where(wanted < rows, wanted, wanted[0]), left + within]

        def read(slot: int, x: Operand) -> Number:
            if x.staged:
                return vector([held[slot][(step + line + i * apart) * pitch + within] for i in unrolled(lanes)])
            return x.stream.gather(x.offset(each))

        for out, value in problem.results(read):
            _scatter(out, out.offset(each), value, wanted < rows)


def _emit_tiles(plan: Builder, operands: Operands) -> bool:
    """False if no tile fits the device."""
    group, (*_, rows, columns) = axes.gpu_group(plan.runtime), operands.shape
    for side in _TILE_SIDES:
        fits = side * (side + 2) * operands.staged_bytes <= axes.gpu_local_bytes(plan.runtime) and side <= group
        if fits and (side == _TILE_SIDES[-1] or min(rows, columns) > side * 3 // 4):
            tiles = operands.size // (rows * columns), ceil_div(rows, side), ceil_div(columns, side)
            arguments = operands.in_tiles(tiles) | dict(side=side, lanes=min(side * side // group, _MOST_LANES))
            plan.launch(map_tiles_gpu, math.prod(tiles), group, operands.work, **arguments)
            return True
    return False


def emit(plan: Builder, operands: Operands) -> None:
    if operands.staged and operands.size and _emit_tiles(plan, operands):
        return
    lanes = max(axes.GPU_ACCESS_BYTES // max(dtype.itemsize for dtype in operands.dtypes), 2)

    def in_runs(x: Metadata) -> bool:
        whole = x.ndim == 1 or x.shape[-1] % lanes == 0
        return is_dense(x) or (whole and axes.is_aligned(x._replace(offset=0), x.ndim - 1, lanes))

    aligned: Value | bool = all(map(in_runs, operands.outputs))
    vectors = [x for x in operands.layouts.values() if in_runs(x) and x.strides[-1]]
    if aligned:
        aligned = fixed(all(x.offset % lanes == 0 for x in vectors), bool_)
    problem, group = operands.problem(0, flattening=True), axes.gpu_group(plan.runtime)
    groups = ceil_div(operands.size, group * lanes)
    runs = tuple(x is not None and in_runs(x) for x in operands.inputs)
    plan.launch(map_gpu, groups, group, operands.work, problem=problem, aligned=aligned, lanes=lanes, in_runs=runs)
