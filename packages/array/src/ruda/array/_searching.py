"""Finding elements: those that are set, and where one belongs in a sorted sequence."""

from ruda import prim
from ruda.array._array import Array
from ruda.array._operands import ArrayLike, arrays, common_type, taken, wrapped
from ruda.array._views import reshape


def nonzero(a: ArrayLike) -> tuple[Array, ...]:
    """For each axis, the indices of the elements that are not zero. It waits for their number."""
    return tuple(map(wrapped, prim.nonzero(taken(a))))


def flatnonzero(a: ArrayLike) -> Array:
    """The indices in the flattened `a` of the elements that are not zero. It waits for their number."""
    x = taken(a)
    return nonzero(reshape(x, x.size))[0]


def argwhere(a: ArrayLike) -> Array:
    """A row of indices for each element that is not zero. It waits for their number."""
    x = taken(a)
    return wrapped(prim.stack(nonzero(x), 1) if x.ndim else flatnonzero(x)[:, None][:, :0])


def searchsorted(a: ArrayLike, v: ArrayLike, side: str = "left", sorter: ArrayLike | None = None) -> Array:
    """The index at which each of `v` belongs in the sorted vector `a`: before its equals, or after them.

    `sorter` has the indices that sort `a`, if it is not sorted itself. Complex numbers are not supported.
    """
    sequence, sought = arrays(a, v)
    dtype = common_type(sequence, sought)
    # `prim` compares floats, and integers of one kind, in a type that holds both.
    if sequence.dtype.kind != sought.dtype.kind:
        sequence, sought = taken(sequence, dtype), taken(sought, dtype)
    return wrapped(prim.searchsorted(sequence, sought, side, sorter))
