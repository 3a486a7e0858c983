"""Binary search of a sorted sequence for each element of an array."""

from ruda.core import Metadata
from ruda.core.dtypes import DType, int64
from ruda.core.metadata import dense
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels.dsl import Pointer, Value, constant, group_id, group_size, isnan, kernel, local_id, minimum, unrolled
from ruda.kernels.dsl.arguments import array, index, size
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.axes import Axes, ceil_div
from ruda.kernels.skeletons.steps import Step, in_order

# Searches that an item does side by side, so that their cache misses overlap.
_SEARCHES = {"cpu": 16, "gpu": 2}


def _is_less(a: Value, b: Value) -> Value:
    return (a < b) | (isnan(b) & ~isnan(a)) if a.dtype.kind == "f" else a < b


@kernel(distinct_buffers=True)
def search(
    sequence: Pointer, length: Value, step: Value, sought: Pointer, places: Axes, count: Value, out: Pointer,
    dtype: DType, right: bool, searches: int,
) -> None:  # fmt: skip
    own = [(group_id() * searches + e) * group_size() + local_id() for e in unrolled(searches)]
    values = [sought[places.offset(minimum(i, count - 1))].astype(dtype) for i in own]

    def is_before(place: Value, value: Value) -> Value:
        element = sequence[place * step].astype(dtype)
        return ~_is_less(value, element) if right else _is_less(element, value)

    lows, left = [constant(0, length.dtype)] * searches, length
    while left > 0:
        half = left - left // 2
        # As a mask: a compiler may turn a selection into a branch, which is mispredicted every other time.
        lows = [
            low + (half & -is_before(low + half - 1, value).astype(half.dtype))
            for low, value in zip(lows, values, strict=True)
        ]
        left -= half
    for i, low in zip(own, lows, strict=True):
        if i < count:
            out[i] = low


def plan_search(runtime: Runtime, sequence: Metadata, sought: Metadata, dtype: DType, right: bool) -> Step:
    """Elements are compared as `dtype`. The step takes `[sequence, sought, out]`, and `out` is contiguous int64."""
    if not sought.size:
        return in_order()
    searches, group = _SEARCHES[runtime.schedule], 1 if runtime.schedule == "cpu" else axes.gpu_group(runtime)
    return search._bind(
        runtime, ceil_div(sought.size, searches * group), group, 1000.0 * sought.size,
        sequence=array(0, sequence), length=size(sequence.size), step=index(sequence.strides[0]),
        sought=array(1, sought), places=Axes.coarse(sought.shape, sought.strides), count=size(sought.size),
        out=array(2, dense(sought.shape, int64)), dtype=dtype, right=right, searches=searches,
    )  # fmt: skip
