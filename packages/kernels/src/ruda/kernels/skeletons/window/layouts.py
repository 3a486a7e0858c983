"""Getting images into the layouts that a kernel takes."""

from collections.abc import Sequence

from ruda.core.dtypes import DType
from ruda.core.metadata import channels_last_order, dense, is_dense
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.map import emit_copy


def as_dense(plan: Builder, x: Ref, order: Sequence[int] | None = None, dtype: DType | None = None) -> Ref:
    """`x` without gaps and with its axes in this order in memory, from the slowest. It is copied only if it must be."""
    dtype = x.dtype if dtype is None else dtype
    if dtype == x.dtype and is_dense(x, order):
        return x
    copy = plan.empty(dense(x.shape, dtype, order))
    emit_copy(plan, copy, x)
    return copy


def with_adjacent_channels(plan: Builder, x: Ref) -> Ref:
    """The image `x`, or a channels-last copy of it."""
    return x if x.strides[1] == 1 or x.shape[1] == 1 else as_dense(plan, x, channels_last_order(x.ndim))


def dense_view(x: Ref, shape: Sequence[int], order: Sequence[int] | None = None) -> Ref:
    """The memory of `x`, which has no gaps, as an array of another shape."""
    return x._replace(shape=tuple(shape), strides=dense(shape, x.dtype, order).strides)
