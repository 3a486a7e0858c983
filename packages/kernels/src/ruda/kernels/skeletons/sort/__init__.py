"""The sort skeleton: stable sorts of the rows of a matrix, and the first few results of one.

Rows that fit local memory go through a sorting network, and longer ones through a radix sort.
"""

from ruda.core import Metadata
from ruda.core.dtypes import DType
from ruda.core.metadata import dense
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels.skeletons.axes import ceil_div
from ruda.kernels.skeletons.map import plan_map, unchanged
from ruda.kernels.skeletons.sort.radix import plan_radix
from ruda.kernels.skeletons.sort.short import longest, plan_short, sifted_part
from ruda.kernels.skeletons.steps import Step, in_order, picking, with_scratch
from ruda.kernels.skeletons.streams import as_bits

_USUAL_PART = {"cpu": 2**10, "gpu": 2**11}


def plan_sort(
    runtime: Runtime, x: Metadata, values: Metadata | None, indices: Metadata | None, *,
    descending: bool = False, bits: int | None = None,
) -> Step:  # fmt: skip
    """The step takes `[x, values, indices]`, with None for a result that is not wanted.

    The elements of a row of `x` are consecutive, and the results are contiguous. If their rows are shorter, they get
    the first results, and both must be wanted. With `bits`, `x` is unsigned and below `2**bits`.
    """
    results = values or indices
    assert results is not None
    (rows, length), kept, most = x.shape, results.shape[1], longest(runtime, x.dtype)
    if not results.size:
        return in_order()
    if kept < length and 4 * kept <= most:
        assert values is not None
        assert indices is not None
        return _plan_selection(runtime, x, values, indices, descending, None)
    if length <= most:
        return plan_short(runtime, x, descending, values, indices, length, kept)
    if kept == length:
        return plan_radix(runtime, x, descending, values, indices, bits or 8 * x.dtype.itemsize)
    assert values is not None
    assert indices is not None
    wholes = dense(x.shape, x.dtype), dense(x.shape, indices.dtype)
    cuts = (
        picking(plan_map(runtime, unchanged, as_bits(out), [as_bits(whole._replace(shape=(rows, kept)))]), 1 + n, 3 + n)
        for n, (out, whole) in enumerate(zip((values, indices), wholes, strict=True))
    )
    sort = picking(plan_sort(runtime, x, *wholes, descending=descending), 0, 3, 4)
    return with_scratch(runtime, in_order(sort, *cuts), *wholes)


def scratch_per_element(runtime: Runtime, dtype: DType, length: int, kept: int, has_indices: bool) -> float:
    """About how many bytes of scratch memory `plan_sort` takes for each element."""
    most, entry = longest(runtime, dtype), dtype.itemsize + 8
    if length <= most:
        return 0
    if kept < length and 4 * kept <= most:
        return entry * min(2 * kept / _USUAL_PART[runtime.schedule], 1 / 3)
    return (2 * dtype.itemsize + 4 if has_indices else dtype.itemsize) + entry * (kept < length)


def _plan_selection(
    runtime: Runtime, x: Metadata, values: Metadata, indices: Metadata, descending: bool, origins: Metadata | None
) -> Step:
    """Each round keeps the best of each part of a row. They stay in the order of the parts, so ties still resolve."""
    (rows, length), kept = x.shape, values.shape[1]
    part = min(max(_USUAL_PART[runtime.schedule], 4 << (kept - 1).bit_length()), longest(runtime, x.dtype))
    part = sifted_part(runtime, x, kept) or part
    parts = ceil_div(length, part)
    if parts == 1:
        return plan_short(runtime, x, descending, values, indices, length, kept, origins)
    part = ceil_div(length, parts)
    best, places = dense((rows, parts * kept), x.dtype), dense((rows, parts * kept), indices.dtype)
    left = rows, (parts - 1) * kept + min(length - (parts - 1) * part, kept)
    first = plan_short(runtime, x, descending, best, places, part, kept, origins)
    rest = _plan_selection(runtime, best._replace(shape=left), values, indices, descending, places)
    scratch = 3 if origins is None else 4
    steps = picking(first, 0, scratch, scratch + 1, 3), picking(rest, scratch, 1, 2, scratch + 1)
    return with_scratch(runtime, in_order(*steps), best, places)
