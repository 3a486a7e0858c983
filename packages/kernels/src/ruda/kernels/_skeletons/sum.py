"""Sums over any axes, on the reduce skeleton. Few long sums take two stages, in a fixed order."""

import math
import operator
from collections.abc import Sequence

from ruda.core import Metadata
from ruda.core._dtypes import compute_type
from ruda.core._metadata import dense, memory_order, merge_axes, select_axes
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels._skeletons.axes import ceil_div, round_up
from ruda.kernels._skeletons.reduce import Row, plan_reduce
from ruda.kernels._skeletons.steps import Step, in_order, picking, with_scratch

_LEAST_TERMS = 256
# A CPU takes a few columns of a part at a time, so the part should stay in its cache for the others.
_CPU_PART_ELEMENTS = 2**14
_GPU_ROWS_PER_UNIT = 2**11


def _total(row: Row) -> None:
    row.write(row.reduce(operator.add, 0))


def plan_sum(runtime: Runtime, x: Metadata, out: Metadata, reduced: Sequence[int]) -> Step:
    """`out` has the axes of `x` that are not `reduced`. The step takes `[x, out]`."""
    terms = select_axes(x, [axis for axis in memory_order(x) if axis in reduced])
    kept = select_axes(x, [axis for axis in range(x.ndim) if axis not in reduced])
    sizes, (strides,) = merge_axes(terms.shape, [terms.strides])
    sizes, strides, count = sizes or (1,), strides or (1,), max(len(sizes), 1)
    x = x._replace(shape=sizes + kept.shape, strides=strides + kept.strides)
    sums = out._replace(shape=(1,) * count + out.shape, strides=(0,) * count + out.strides)
    if math.prod(sizes) <= _LEAST_TERMS or not out.size:
        return plan_reduce(runtime, _total, x, sums, range(count))

    axis = sizes.index(max(sizes))
    if abs(strides[axis]) == 1:
        part = _CPU_PART_ELEMENTS
    elif runtime.schedule == "cpu":
        part = max(_CPU_PART_ELEMENTS // max(abs(strides[axis]), 1), 32)
    else:
        part = max(min(x.size // (_GPU_ROWS_PER_UNIT * runtime.limits.compute_units), _LEAST_TERMS), 32)
    part = min(round_up(part, 16), sizes[axis])
    shape = (*sizes[:axis], ceil_div(sizes[axis], part), *sizes[axis + 1 :], *out.shape)
    partials = dense(shape, compute_type(x.dtype), [*range(count), *(count + a for a in memory_order(kept))])
    first = plan_reduce(runtime, _total, x, partials, [axis], part)
    rest = plan_sum(runtime, partials, out, range(count))
    return with_scratch(runtime, in_order(picking(first, 0, 2), picking(rest, 2, 1)), partials)
