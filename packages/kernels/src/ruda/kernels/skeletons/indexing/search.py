"""Binary search of a sorted sequence for each element of an array."""

from dataclasses import dataclass

from ruda.core.dtypes import DType
from ruda.kernels.dsl import Pointer, Value, constant, group_id, group_size, isnan, kernel, local_id, minimum, unrolled
from ruda.kernels.dsl.arguments import pointer, size
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.axes import Axes, ceil_div

# Searches that an item does side by side, so that their cache misses overlap.
_SEARCHES = {"cpu": 16, "gpu": 2}


def _is_less(a: Value, b: Value) -> Value:
    return (a < b) | (isnan(b) & ~isnan(a)) if a.dtype.kind == "f" else a < b


@dataclass(frozen=True)
class _Elements:
    data: Pointer
    axes: Axes
    count: Value


@kernel(distinct_buffers=True)
def search(sequence: _Elements, sought: _Elements, out: Pointer, dtype: DType, right: bool, searches: int) -> None:
    own = [(group_id() * searches + e) * group_size() + local_id() for e in unrolled(searches)]
    values = [sought.data[sought.axes.offset(minimum(i, sought.count - 1))].astype(dtype) for i in own]

    def is_before(i: Value, value: Value) -> Value:
        element = sequence.data[sequence.axes.offset(i)].astype(dtype)
        return ~_is_less(value, element) if right else _is_less(element, value)

    lows, left = [constant(0, sequence.count.dtype)] * searches, sequence.count
    while left > 0:
        half = left - left // 2
        # As a mask: a compiler may turn a selection into a branch, which is mispredicted every other time.
        lows = [
            low + (half & -is_before(low + half - 1, value).astype(half.dtype))
            for low, value in zip(lows, values, strict=True)
        ]
        left -= half
    for i, low in zip(own, lows, strict=True):
        if i < sought.count:
            out[i] = low


def emit_search(plan: Builder, sequence: Ref, sought: Ref, out: Ref, dtype: DType, *, right: bool) -> None:
    """The contiguous `out` gets the index in the 1-D `sequence` of each element of `sought`, compared as `dtype`."""
    runtime = plan.runtime
    searches, group = _SEARCHES[runtime.schedule], 1 if runtime.schedule == "cpu" else axes.gpu_group(runtime)
    operands = {
        name: _Elements(pointer(x), Axes.coarse(x.shape, x.strides), size(x.size))
        for name, x in (("sequence", sequence), ("sought", sought))
    }
    grid = ceil_div(sought.size, searches * group), group, 1000.0 * sought.size
    plan.launch(search, *grid, **operands, out=pointer(out), dtype=dtype, right=right, searches=searches)
