"""Getting images into the layouts that a kernel takes."""

from collections.abc import Sequence

from ruda.core.metadata import dense
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.map import emit_copy


def dense_copy(plan: Builder, x: Ref, order: Sequence[int] | None = None) -> Ref:
    """A copy without gaps, whose axes lie in memory in this order, from the slowest."""
    copy = plan.empty(dense(x.shape, x.dtype, order))
    emit_copy(plan, copy, x)
    return copy


def dense_view(x: Ref, shape: Sequence[int], order: Sequence[int] | None = None) -> Ref:
    """The memory of `x`, which has no gaps, as an array of another shape."""
    return x._replace(shape=tuple(shape), strides=dense(shape, x.dtype, order).strides)
