"""The launches of embedding bags and of their gradients."""

from dataclasses import replace

from ruda.core.dtypes import DType, int32, int64
from ruda.core.metadata import dense, is_dense, with_axis
from ruda.dnn._bags.kernels import Entries, Mode, Results, Table, check_bags, dot_rows, reduce_bags
from ruda.kernels.dsl import Value, where
from ruda.kernels.dsl.arguments import fixed, on_host, pointer, size
from ruda.kernels.plan import Builder, Ref, Scalar
from ruda.kernels.skeletons import axes, emit_search, emit_sort
from ruda.kernels.skeletons.axes import Divisor, ceil_div
from ruda.kernels.skeletons.map import Position, copied, emit_fill, emit_map, unchanged

NO_PADDING = -1
_CHECKED_TOGETHER = {"cpu": 2**14, "gpu": 1}


def _packed(plan: Builder, x: Ref, dtype: DType | None = None) -> Ref:
    """A vector without gaps: `x` itself, or a copy."""
    if is_dense(x) and (dtype is None or dtype == x.dtype):
        return x
    return copied(plan, x, dtype)


def entries_of(plan: Builder, starts: Ref, rows: Ref, padding: int = NO_PADDING, **optional: Ref | None) -> Entries:
    vectors = {"starts": starts, "rows": rows, **optional}
    pointers = {name: pointer(_packed(plan, x)) for name, x in vectors.items() if x is not None}
    return Entries(size(starts.size), size(rows.size), fixed(padding, int64), **pointers)


def _lanes(plan: Builder, table: Ref) -> int:
    lanes = axes.cpu_lanes(plan.runtime, table.dtype)
    return lanes if plan.runtime.schedule == "cpu" and table.shape[1] >= lanes else 1


def _grid(plan: Builder, items: int) -> tuple[int, int]:
    group = 1 if plan.runtime.schedule == "cpu" else axes.gpu_group(plan.runtime)
    return ceil_div(items, group), group


def emit_reduce(plan: Builder, table: Ref, entries: Entries, count: int, mode: Mode) -> tuple[Ref, Ref, Ref | None]:
    """For each of `count` bags: its result, or 0 if it is empty; its size; and for "max", each element's row."""
    _, width = shape = count, table.shape[1]
    out, sizes = plan.empty(dense(shape, table.dtype)), plan.empty(dense((count,), int64))
    argmax = plan.empty(dense(shape, int64)) if mode == "max" else None
    if not out.size:
        emit_fill(plan, sizes, 0)
        return out, sizes, argmax
    team = 1 if plan.runtime.schedule == "cpu" else width
    plan.launch(
        reduce_bags,
        *_grid(plan, count * team),
        100.0 * (on_host(entries.count) + count) * width,
        table=Table.of(table),
        entries=entries,
        results=Results(size(count), size(width), pointer(out), pointer(sizes), pointer(argmax) if argmax else None),
        team=Divisor.of(team),
        mode=mode,
        lanes=_lanes(plan, table),
    )
    return out, sizes, argmax


def emit_check(plan: Builder, entries: Entries, height: int, spoils: list[Ref]) -> None:
    """Make a bad index or offset an error, at the next read and at every read of the results in `spoils`."""
    bad_row, bad_start = (
        pointer(plan.check(f"{plan.name}: {message}", of_index=False, spoils=spoils))
        for message in (
            "indices must be at least 0 and less than {bound}",
            "offsets must start at 0, never decrease, and not exceed the number of indices, {bound}",
        )
    )
    count, share = max(on_host(entries.count), on_host(entries.start_count)), _CHECKED_TOGETHER[plan.runtime.schedule]
    plan.launch(
        check_bags,
        *_grid(plan, ceil_div(count, share)),
        100.0 * count,
        entries=replace(entries, weights=None),
        height=size(height),
        bad_row=bad_row,
        bad_start=bad_start,
        share=share,
    )


def emit_ranks(plan: Builder, sequence: Ref, count: int, dtype: DType, *, right: bool) -> Ref:
    """For each number below `count`, how many of a sorted `sequence` are less or, if `right`, no more."""
    numbers, out = plan.empty(dense((count,), dtype)), plan.empty(dense((count,), int64))
    emit_map(plan, unchanged, numbers, [Position((1,), dtype)])
    emit_search(plan, sequence, numbers, out, dtype, right=right)
    return out


def emit_transposed(plan: Builder, indices: Ref, owners: Ref, height: int, **weights: Ref | None) -> Entries:
    """For each of a table's `height` rows, a bag of the bags that it went into. `owners` has each entry's bag."""
    # Narrow indices are sorted in half the passes, and in far less memory.
    keys = _packed(plan, indices, int32 if height < 2**31 else indices.dtype)
    ascending, order = plan.empty_like(keys), plan.empty_like(keys, int64)
    emit_sort(plan, *(each._replace(shape=(1, keys.size), strides=(keys.size, 1)) for each in (keys, ascending, order)))
    starts = emit_ranks(plan, ascending, height, keys.dtype, right=False)
    return entries_of(plan, starts, owners, NO_PADDING, order=order, **weights)


def emit_shares(plan: Builder, sizes: Ref, dtype: DType) -> Ref:
    """The weight that each bag's mean gives to an entry."""
    shares = plan.empty_like(sizes, dtype)
    emit_map(plan, lambda count: 1 / count.astype(dtype), shares, [sizes])
    return shares


def _unless_empty(grad: Value, count: Value) -> Value:
    return where(count > 0, grad, 0)


def emit_max_terms(plan: Builder, grad: Ref, sizes: Ref) -> Ref:
    """`grad`, but 0 for an empty bag, whose `argmax` means nothing."""
    terms = plan.empty_like(grad)
    emit_map(plan, _unless_empty, terms, [grad, with_axis(sizes, 1)])
    return terms


def _unless_padding(row: Value, padding: Value) -> Value:
    return where(row == padding, NO_PADDING, row)


def emit_dots(plan: Builder, tables: tuple[Ref, Ref], rows: tuple[Ref, Ref], padding: int) -> Ref:
    """The dot product of a row of each table, for each entry. 0 if one is out of range, or the second `padding`."""
    first, second = _packed(plan, rows[0]), plan.empty_like(rows[1], int64)
    emit_map(plan, _unless_padding, second, [rows[1], Scalar.of(padding, int64)])
    out, width = plan.empty_like(second, tables[0].dtype), tables[0].shape[1]
    plan.launch(
        dot_rows,
        *_grid(plan, out.size),
        100.0 * out.size * (width + 1),
        tables=tuple(map(Table.of, tables)),
        rows=(pointer(first), pointer(second)),
        out=pointer(out),
        count=size(out.size),
        width=size(width),
        lanes=_lanes(plan, tables[0]),
    )
    return out
