"""Reading elements by index."""

from typing import Any

from ruda.core.metadata import dense
from ruda.kernels import Tensor, TensorLike, operator
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons import Selection, emit_gather, reshaped
from ruda.prim._indexing.selections import Select, along_axis, as_indices, of_slices


def emit_reading(plan: Builder, selection: Selection, *, reports: bool = True) -> Ref:
    """A new contiguous array of the selected elements."""
    out = plan.empty(dense(selection.shape, selection.array.dtype))
    emit_gather(plan, selection, out, reports=reports)
    return out


@operator
def gather(plan: Builder, select: Select, x: Ref, indices: Ref, axis: Any) -> Ref:
    if axis is None and x.ndim != 1:
        x = reshaped(plan, x, (x.size,))
    return emit_reading(plan, select(plan.name, x, axis, indices))


def take(x: TensorLike, indices: TensorLike, axis: int | None = None) -> Tensor:
    """The slices of `x` at `indices` along `axis`, or the elements of the flattened `x`.

    The result has the shape `x.shape[:axis] + indices.shape + x.shape[axis + 1:]`. Negative indices count from the
    end. One out of range raises IndexError at the next read or `synchronize`.

    After `clear_errors`, the result has zero for a bad index.

    >>> take([[1, 2], [3, 4], [5, 6]], [2, 0, -1], axis=0).numpy().tolist()
    [[5, 6], [1, 2], [5, 6]]
    """
    return gather.named("take")(of_slices, x, as_indices(indices), axis)


def take_along_axis(x: TensorLike, indices: TensorLike, axis: int | None = -1) -> Tensor:
    """Each line of `x` along `axis`, read at the matching line of `indices`. The other axes broadcast.

    >>> take_along_axis([[1, 2], [3, 4]], [[1], [0]], axis=1).numpy().tolist()
    [[2], [3]]
    """
    return gather.named("take_along_axis")(along_axis, x, as_indices(indices), axis)
