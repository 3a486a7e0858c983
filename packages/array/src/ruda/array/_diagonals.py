"""The diagonals and triangles of matrices."""

from ruda import kernels, prim
from ruda.array._array import Array
from ruda.array._operands import ArrayLike, taken, wrapped
from ruda.array._views import broadcast_to, require_rank


def _triangle(function: str, m: ArrayLike, k: int) -> Array:
    x = taken(m)
    require_rank(function, x, 1)
    x = x if x.ndim > 1 else broadcast_to(x, x.shape * 2)
    rows, columns = (kernels.arange(n, runtime=x.runtime) for n in x.shape[-2:])
    kept = rows[:, None] + k >= columns if function == "tril" else rows[:, None] + k <= columns
    return wrapped(prim.where(kept, x, False))


def tril(m: ArrayLike, k: int = 0) -> Array:
    """A copy of the matrices with zeros above diagonal `k`."""
    return _triangle("tril", m, k)


def triu(m: ArrayLike, k: int = 0) -> Array:
    """A copy of the matrices with zeros below diagonal `k`."""
    return _triangle("triu", m, k)
