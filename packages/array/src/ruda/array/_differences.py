"""Differences of neighbours, and the derivatives and integrals that are made of them."""

from operator import index

import ruda.array as xp
from ruda.array._array import Array
from ruda.array._operands import ArrayLike, arrays
from ruda.array._views import along
from ruda.core import OptionError
from ruda.core.arguments import as_axis

_LATER, _EARLIER = slice(1, None), slice(None, -1)


def diff(
    a: ArrayLike, n: int = 1, axis: int = -1, prepend: ArrayLike | None = None, append: ArrayLike | None = None
) -> Array:
    """The `n`th differences along `axis`, after `prepend` and `append` are joined to its ends."""
    if index(n) < 0:
        raise OptionError(f"diff: n must not be negative, got {n}")
    parts = arrays(*(part for part in (prepend, a, append) if part is not None))
    x = parts[prepend is not None]
    if not n:
        return x
    axis = as_axis(axis, x.ndim, "diff")
    if len(parts) > 1:
        end = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        x = xp.concatenate([part if part.ndim else xp.broadcast_to(part, end) for part in parts], axis)
    difference = xp.not_equal if x.dtype.kind == "b" else xp.subtract
    for _ in range(n):
        x = difference(along(x, axis, _LATER), along(x, axis, _EARLIER))
    return x
