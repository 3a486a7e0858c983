"""The sort skeleton: stable sorts of the rows of a matrix, and the first few results of one.

Rows that fit local memory go through a sorting network, and longer ones through a radix sort. A CPU merges values
that need no indices.
"""

from ruda.core.dtypes import DType
from ruda.core.metadata import dense
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.axes import ceil_div
from ruda.kernels.skeletons.map import emit_copy
from ruda.kernels.skeletons.sort import merge
from ruda.kernels.skeletons.sort.order import Order, Sort
from ruda.kernels.skeletons.sort.radix import emit_radix
from ruda.kernels.skeletons.sort.short import emit_short, longest, sifted_part

__all__ = ["Order", "emit_sort", "scratch_per_element"]

_USUAL_PART = {"cpu": 2**10, "gpu": 2**11}


def emit_sort(
    plan: Builder, x: Ref, values: Ref | None, indices: Ref | None, *, descending: bool = False, bits: int | None = None
) -> None:
    """Sort each row of the matrix `x` into `values` and the int64 `indices`. One of the two may be None.

    The elements of a row of `x` are consecutive, and the results are contiguous. If their rows are shorter, they get
    the first results, and both must be wanted. With `bits`, `x` is unsigned and below `2**bits`.
    """
    results, sort = values or indices, Sort(x, values, indices, descending)
    assert results is not None
    length, kept, most = x.shape[1], results.shape[1], longest(plan.runtime, x.dtype)
    if not results.size:
        return
    if kept < length and 4 * kept <= most:
        _emit_selection(plan, sort, kept, None)
    elif indices is None and merge.takes(plan.runtime, x):
        merge.emit_merge(plan, sort)
    elif length <= most:
        emit_short(plan, sort, length, kept)
    elif kept == length:
        emit_radix(plan, sort, bits or 8 * x.dtype.itemsize)
    else:
        outs = [out for out in (values, indices) if out is not None]
        wholes = [plan.empty(dense(x.shape, out.dtype)) for out in outs]
        emit_sort(plan, x, wholes[0], wholes[1], descending=descending)
        for out, whole in zip(outs, wholes, strict=True):
            emit_copy(plan, out, whole._replace(shape=out.shape))


def scratch_per_element(runtime: Runtime, dtype: DType, length: int, kept: int, has_indices: bool) -> float:
    """About how many bytes of scratch memory `emit_sort` takes for each element."""
    most, entry = longest(runtime, dtype), dtype.itemsize + 8
    if length <= most:
        return 0
    if kept < length and 4 * kept <= most:
        return entry * min(2 * kept / _USUAL_PART[runtime.schedule], 1 / 3)
    return (2 * dtype.itemsize + 4 if has_indices else dtype.itemsize) + entry * (kept < length)


def _emit_selection(plan: Builder, sort: Sort, kept: int, origins: Ref | None) -> None:
    """Each round keeps the best of each part of a row. They stay in the order of the parts, so ties still resolve."""
    runtime, x = plan.runtime, sort.x
    rows, length = x.shape
    part = min(max(_USUAL_PART[runtime.schedule], 4 << (kept - 1).bit_length()), longest(runtime, x.dtype))
    parts = ceil_div(length, sifted_part(runtime, x, kept) or part)
    if parts == 1:
        emit_short(plan, sort, length, kept, origins)
        return
    assert sort.indices is not None
    part = ceil_div(length, parts)
    best, positions = (plan.empty(dense((rows, parts * kept), each.dtype)) for each in (x, sort.indices))
    emit_short(plan, sort._replace(values=best, indices=positions), part, kept, origins)
    left = (parts - 1) * kept + min(length - (parts - 1) * part, kept)
    _emit_selection(plan, sort._replace(x=best._replace(shape=(rows, left))), kept, positions)
