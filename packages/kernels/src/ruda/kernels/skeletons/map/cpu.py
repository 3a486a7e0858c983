"""Maps on a CPU: along rows, across short rows, or in transposed tiles."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ruda.core import Metadata
from ruda.core.dtypes import COMPLEX_PART, bool_, compute_type
from ruda.core.metadata import is_dense
from ruda.kernels.dsl import Pointer, Value, constant, device, group_id, kernel, local_array, minimum, unrolled, where
from ruda.kernels.dsl.arguments import fixed, size
from ruda.kernels.dsl.complex import Number, from_members, member_types, members
from ruda.kernels.plan import Builder
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.axes import Divisor, Index, Shape, ceil_div, round_up
from ruda.kernels.skeletons.map.problem import MapProblem, Operand, Operands
from ruda.kernels.skeletons.streams import LEAST_STREAMED_BYTES, LINE_BYTES, in_every_lane, is_worth_streaming

_LEAST_ELEMENTS = 2**14
# A strided operand is read in strips this wide, so that the rest of each cache line serves the next rows.
_STRIP = 64
_FLAT_BLOCK, _LONGEST_FLAT_ROW = 1024, 512
_FLAT_ELEMENTS = _FLAT_BLOCK + 2 * _LONGEST_FLAT_ROW + 16
_LEAST_NARROWED = 2**16
_TILE_ROWS, _TILE_COLUMNS = 128, 256


@dataclass(frozen=True)
class _Stores:
    """Streaming stores must be aligned. The first output starts `skew` elements after an aligned one.

    With `steps_back`, the last vector of a row computes some results a second time.
    """

    streaming: Value
    skew: Value
    steps_back: Value

    @staticmethod
    def of(operands: Operands, run: int) -> _Stores:
        """`run` is how many consecutive elements are written at a time."""
        out = operands.outputs[0]
        skew = axes.alignment(out)
        in_lines = is_dense(out) and not (run * out.dtype.itemsize % LINE_BYTES or skew)
        is_long = run * out.dtype.itemsize >= LEAST_STREAMED_BYTES
        # In place, the lines are in the cache already.
        is_large = is_worth_streaming(operands.layouts.values()) and not operands.in_place
        streaming = is_large and (in_lines or is_long)
        return _Stores(fixed(streaming, bool_), size(skew), fixed(not (streaming or operands.in_place), bool_))


@device
def _walk_row(
    problem: MapProblem,
    at: Sequence[Index],
    first: Index,
    last: Value,
    lanes: int,
    stores: _Stores,
    staged: Callable[[int, Index, int], Number] | None = None,
) -> None:
    starts = [x.offset(at) if isinstance(x, Operand) else 0 for x in problem.inputs]
    targets = [out.offset(at) for out in problem.outputs]

    def apply(column: Index, lanes: int) -> None:
        def read(slot: int, x: Operand) -> Number:
            if staged is not None and x.staged:
                return staged(slot, column - first, lanes)
            offset = starts[slot] + column * x.inner
            if staged is not None and lanes > 1 and axes.is_unit(x.inner):
                # A tile's rows are too short for the hardware to notice.
                x.stream.prefetch(offset + 2 * x.strides[-2])
            return x.stream.load(offset, x.inner, lanes)

        for target, (out, value) in zip(targets, problem.results(read), strict=True):
            out.stream.store(target + column * out.inner, value, out.inner, lanes, streaming=stores.streaming)

    # A line that takes both kinds of store is written several times over.
    unit = where(stores.streaming, max(lanes, LINE_BYTES // problem.outputs[0].stream.dtype.itemsize), lanes)
    head = where(stores.streaming, minimum(-(stores.skew + targets[0] + first) & (unit - 1), last - first), 0)
    tail = where(stores.steps_back & (last - first >= lanes), 0, (last - first - head) & (unit - 1))
    for column in range(first + head, last - tail, lanes):
        apply(minimum(column, last - lanes), lanes)
    for edge in range(head + tail):
        apply(where(edge < head, first + edge, last - tail - head + edge), 1)


@kernel
def map_cpu(
    problem: MapProblem,
    columns: Value,
    task_rows: Value,
    task_columns: Value,
    row_blocks: Divisor,
    stores: _Stores,
    lanes: int,
) -> None:
    column_block, row_block = row_blocks.divmod(group_id())
    first = column_block * task_columns
    last = minimum(first + task_columns, columns)
    for row in range(row_block * task_rows, minimum((row_block + 1) * task_rows, problem.count)):
        _walk_row(problem, problem.shape.coordinates(row), first, last, lanes, stores)


class _Access(enum.Enum):
    """How `map_flat_cpu` reads an input that is not flat."""

    GATHERED = enum.auto()
    ONE_ROW = enum.auto()
    ROWS = enum.auto()
    ROW_CONSTANTS = enum.auto()

    @staticmethod
    def of(x: Metadata | None, lanes: int) -> _Access | None:
        if x is None or is_dense(x):
            return None
        if not any(x.strides[:-1]):
            return _Access.ONE_ROW
        if not x.strides[-1]:
            return _Access.ROW_CONSTANTS
        return _Access.ROWS if x.shape[-1] >= lanes else _Access.GATHERED


@device
def _lay_out(
    x: Operand,
    access: _Access,
    held: Sequence[Pointer],
    rows: Shape,
    top: Index,
    count: Value,
    columns: Value,
    lanes: int,
) -> None:
    """Copy rows to local memory, without gaps. The last vector of a row steps back, or spills into the next row."""
    lanes = 1 if access is _Access.ONE_ROW else lanes
    row, inner = constant(0, count.dtype), rows.inner[-1] if rows.inner else None
    while row < count:
        # Only the first row of a stretch along the innermost axis takes divisions.
        at = rows.coordinates(top + row)
        start, stop = x.offset(at), count
        if isinstance(inner, Divisor):
            stop = minimum(row + inner.size - at[-1], count)
        for each in range(row, stop):
            for column in range(0, columns, lanes):
                first = minimum(column, columns - lanes) if access is _Access.ROWS else column
                values = x.stream.load(start + (each - row) * x.strides[-2] + first * x.inner, x.inner, lanes)
                for array, value in zip(held, members(in_every_lane(values, lanes)), strict=True):
                    array.store(each * columns + first, value)
        row = stop


@kernel
def map_flat_cpu(
    problem: MapProblem,
    columns: Divisor,
    count: Value,
    share: Value,
    accesses: tuple[_Access | None, ...],
    stores: _Stores,
    piece: int,
    lanes: int,
) -> None:
    """For short rows and flat outputs. Other inputs are made flat, a block at a time, so that vectors can span rows."""
    held = {
        slot: (x, access, [local_array(dtype, _FLAT_ELEMENTS) for dtype in member_types(x.stream.dtype)])
        for slot, (x, access) in enumerate(zip(problem.inputs, accesses, strict=True))
        if isinstance(x, Operand) and access is not None and access is not _Access.GATHERED
    }

    def apply(first: Index, in_block: Index, lanes: int) -> None:
        def read(slot: int, x: Operand) -> Number:
            if slot in held:
                return from_members([array.load(in_block, lanes) for array in held[slot][2]])
            if x.flat:
                return x.stream.load(first, 1, lanes)
            row, column = columns.divmod(first + axes.lane_numbers(lanes))
            return x.stream.gather(x.offset([*problem.shape.coordinates(row), column]))

        for out, value in problem.results(read):
            out.stream.store(first, value, 1, lanes, streaming=stores.streaming)

    begin, end = group_id() * share, minimum((group_id() + 1) * share, count)
    for first in range(begin, end, _FLAT_BLOCK):
        length, (top, skipped) = minimum(end - first, _FLAT_BLOCK), columns.divmod(first)
        for x, access, arrays in held.values():
            is_once = access is _Access.ONE_ROW
            if not is_once or first == begin:
                rows = columns.divmod(length - 1 + (columns.size - 1 if is_once else skipped))[0] + 1
                _lay_out(x, access, arrays, problem.shape, top, rows, columns.size, piece)
        whole = length - (length & (lanes - 1))
        for i in range(0, whole, lanes):
            apply(first + i, skipped + i, lanes)
        for i in range(whole, length):
            apply(first + i, skipped + i, 1)


@device
def _stage(source: Pointer, stride: Index, tile: Pointer, pitch: int, rows: Value, columns: Value, side: int) -> None:
    """Transpose into `tile`. A square at an edge steps back over its neighbour, or over the previous tile."""
    for column in range(0, columns, side):
        left = minimum(column, columns - side)
        for row in range(0, rows, side):
            top = minimum(row, rows - side)
            for ahead in unrolled(side):
                source.prefetch((left + 2 * side + ahead) * stride + top)
            square = axes.transpose([source.load((left + i) * stride + top, side) for i in unrolled(side)])
            for i in unrolled(side):
                tile.store((top + i) * pitch + left, square[i])


@kernel
def map_tiles_cpu(
    problem: MapProblem,
    tiles: Shape,
    rows: Value,
    columns: Value,
    height: int,
    width: int,
    side: int,
    stores: _Stores,
    lanes: int,
) -> None:
    plane, across, down = tiles.coordinates(group_id())
    at = problem.shape.coordinates(plane)
    top, left = down * height, across * width
    bottom, right = minimum(top + height, rows), minimum(left + width, columns)
    # The margins take the squares that step back, and keep a tile's rows from sharing a cache set.
    pitch = width + 2 * side
    held = {
        slot: local_array(compute_type(x.stream.dtype), (height + side) * pitch) + (side * pitch + side)
        for slot, x in enumerate(problem.inputs)
        if isinstance(x, Operand) and x.staged
    }
    for slot, tile in held.items():
        x = problem.inputs[slot]
        assert isinstance(x, Operand)
        assert x.stream.data is not None
        _stage(x.stream.data + x.offset([*at, top, left]), x.inner, tile, pitch, bottom - top, right - left, side)
    for row in range(top, bottom):
        start = (row - top) * pitch
        _walk_row(problem, [*at, row], left, right, lanes, stores, lambda p, i, n: held[p].load(start + i, n))


def _emit_tiles(plan: Builder, operands: Operands, lanes: int) -> bool:
    """False if no tile fits the device."""
    runtime = plan.runtime
    side, height, width = axes.cpu_lanes(runtime, *operands.dtypes), _TILE_ROWS, _TILE_COLUMNS
    while (height + side) * (width + 2 * side) * operands.staged_bytes > runtime.limits.local_bytes * 7 // 8:
        height, width = (height, width // 2) if width > height else (height // 2, width)
        if height < side:
            return False
    *_, rows, columns = operands.shape
    tiles = operands.size // (rows * columns), ceil_div(columns, width), ceil_div(rows, height)
    stores = _Stores.of(operands, math.gcd(width, columns))
    arguments = operands.in_tiles(tiles) | dict(height=height, width=width, side=side, stores=stores, lanes=lanes)
    plan.launch(map_tiles_cpu, math.prod(tiles), 1, operands.work, **arguments)
    return True


def _emit_flat(plan: Builder, operands: Operands, share: int, native: int, lanes: int) -> bool:
    """False unless the rows are short and the outputs dense."""
    columns, inputs = operands.shape[-1], operands.inputs
    needed = _FLAT_ELEMENTS * sum(compute_type(x.dtype).itemsize for x in inputs if x is not None and not is_dense(x))
    fits = columns <= _LONGEST_FLAT_ROW and needed <= plan.runtime.limits.local_bytes * 7 // 8
    if not (fits and all(map(is_dense, operands.outputs))):
        return False
    accesses, piece = tuple(_Access.of(x, native) for x in inputs), native
    # Rows of a few vectors are faster one at a time than laid out, unless each would end in single elements.
    has_tails = operands.in_place or is_worth_streaming(operands.layouts.values())
    if columns >= 2 * lanes and not has_tails and {_Access.ROWS, _Access.ROW_CONSTANTS} & set(accesses):
        return False
    # Narrower vectors are one more kernel to compile, which a small map is not worth.
    if _Access.GATHERED in accesses and columns >= 4 and operands.size >= _LEAST_NARROWED:
        piece = axes.power_of_two_below(columns)
        accesses = tuple(_Access.of(x, piece) for x in inputs)
    plan.launch(
        map_flat_cpu,
        ceil_div(operands.size, share),
        1,
        operands.work,
        problem=operands.problem(1, flattening=True),
        columns=Divisor.of(columns),
        count=size(operands.size),
        share=size(share),
        accesses=accesses,
        stores=_Stores.of(operands, share),
        piece=piece,
        lanes=native if _Access.GATHERED in accesses else lanes,
    )
    return True


def emit(plan: Builder, operands: Operands) -> None:
    runtime, (*outer, columns) = plan.runtime, operands.shape
    most = 8 if any(dtype in COMPLEX_PART for dtype in operands.dtypes) else 16
    native = min(axes.cpu_lanes(runtime, *operands.dtypes), most)
    in_runs = all(layout.strides[-1] in (0, 1) for layout in operands.layouts.values())
    # Two vectors at a time overlap the latencies of a long formula, unless they leave short rows a long tail.
    double = min(2 * native, most)
    lanes = double if in_runs and (not outer or columns % double == 0 or columns >= 16 * double) else native
    if operands.staged and _emit_tiles(plan, operands, native):
        return
    elements = round_up(axes.cpu_share(runtime, operands.size, _LEAST_ELEMENTS), 64)
    if outer and columns % double and _emit_flat(plan, operands, elements, native, double):
        return
    is_transposed = any(abs(x.strides[-1]) > 1 and 1 in x.strides for x in operands.layouts.values())
    task_columns = _STRIP * max(_STRIP // outer[-1], 1) if is_transposed and outer[-1] else elements
    task_rows = max(elements // max(min(task_columns, columns), 1), 1)
    row_blocks = ceil_div(operands.size // max(columns, 1), task_rows)
    plan.launch(
        map_cpu,
        row_blocks * ceil_div(columns, task_columns),
        1,
        operands.work,
        problem=operands.problem(1),
        columns=size(columns),
        task_rows=size(task_rows),
        task_columns=size(task_columns),
        row_blocks=Divisor.of(row_blocks),
        stores=_Stores.of(operands, min(task_columns, columns)),
        lanes=lanes,
    )
