"""The diagonals and triangles of matrices."""

from operator import index

import numpy as np

import ruda.array as xp
from ruda import kernels, prim
from ruda.array._array import Array
from ruda.array._operands import ArrayLike, taken, wrapped
from ruda.array._taking import target_of
from ruda.array._views import distinct_axes, require_rank
from ruda.core import ShapeError
from ruda.kernels import Runtime


def _triangle(function: str, m: ArrayLike, k: int) -> Array:
    x = taken(m)
    require_rank(function, x, 1)
    x = x if x.ndim > 1 else xp.broadcast_to(x, x.shape * 2)
    (rows, columns), k = x.shape[-2:], index(k)
    # Each row's own number on diagonal k, against the columns' numbers.
    limits, numbers = kernels.arange(k, k + rows, runtime=x.runtime), kernels.arange(columns, runtime=x.runtime)
    keeps = prim.less_equal if function == "tril" else prim.greater_equal
    return wrapped(prim.where(keeps(numbers, limits[:, None]), x, False))


def tril(m: ArrayLike, k: int = 0) -> Array:
    """A copy of the matrices with zeros above diagonal `k`."""
    return _triangle("tril", m, k)


def triu(m: ArrayLike, k: int = 0) -> Array:
    """A copy of the matrices with zeros below diagonal `k`."""
    return _triangle("triu", m, k)


def diagonal(a: ArrayLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """A view of a diagonal of two axes, as the last axis. Unlike NumPy's, it can be written to."""
    x = taken(a)
    require_rank("diagonal", x, 2)
    x = xp.moveaxis(x, distinct_axes((axis1, axis2), x.ndim, "diagonal", "the pair"), (-2, -1))
    corner = x[..., max(-offset, 0) :, max(offset, 0) :]
    (*batch, rows, columns), (*strides, down, across) = corner.shape, corner.layout.strides
    return wrapped(corner.as_strided((*batch, min(rows, columns)), (*strides, down + across)))


def diagflat(v: ArrayLike, k: int = 0) -> Array:
    """A square matrix with the flattened `v` on diagonal `k`, and zeros elsewhere."""
    x = xp.ravel(v)
    out = wrapped(kernels.zeros((x.size + abs(k),) * 2, x.dtype, runtime=x.runtime))
    diagonal(out, k)[...] = x
    return out


def diag(v: ArrayLike, k: int = 0) -> Array:
    """Of a matrix, a view of diagonal `k`. Of a vector, a square matrix with it on that diagonal."""
    x = taken(v)
    if x.ndim not in (1, 2):
        raise ShapeError(f"diag: needs a vector or a matrix, but the shape is {x.shape}")
    return diagflat(x, k) if x.ndim == 1 else diagonal(x, k)


def _side(function: str, x: Array) -> int:
    require_rank(function, x, 2)
    if len(set(x.shape)) > 1:
        raise ShapeError(f"{function}: all axes must have one size, but the shape is {x.shape}")
    return x.shape[0]


def fill_diagonal(a: Array, val: ArrayLike, wrap: bool = False) -> None:
    """Write `val`, repeated if it is short, on the main diagonal. With `wrap`, it starts again down a tall matrix."""
    x = target_of("fill_diagonal", a)
    if x.ndim == 2 and wrap and x.shape[0] > x.shape[1]:
        xp.put(x, kernels.arange(0, x.size, x.shape[1] + 1, runtime=x.runtime), val)
        return
    line = diagonal(x) if x.ndim == 2 else x.as_strided([_side("fill_diagonal", x)], [sum(x.layout.strides)])
    if np.isscalar(val):
        line[...] = val
    elif (source := taken(val, x.dtype, x.runtime)).size:
        line[...] = xp.ravel(source) if source.size in (1, line.size) else xp.resize(source, line.shape)


def diag_indices(n: int, ndim: int = 2) -> tuple[Array, ...]:
    """The subscript of the main diagonal of an array with `ndim` axes of size `n`."""
    return (xp.arange(n),) * ndim


def diag_indices_from(arr: ArrayLike) -> tuple[Array, ...]:
    """`diag_indices` for the shape of `arr`."""
    x = taken(arr)
    return (xp.arange(_side("diag_indices_from", x), device=x.runtime),) * x.ndim


def _uploaded(indices: tuple[np.ndarray, ...], runtime: Runtime | None = None) -> tuple[Array, ...]:
    return tuple(taken(part, None, runtime) for part in indices)


def tril_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Array, ...]:
    """The rows and the columns of what `tril` keeps of a matrix of `n` by `m`."""
    return _uploaded(np.tril_indices(n, k, m))


def triu_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Array, ...]:
    """The rows and the columns of what `triu` keeps of a matrix of `n` by `m`."""
    return _uploaded(np.triu_indices(n, k, m))


def _matrix(function: str, arr: ArrayLike) -> Array:
    x = taken(arr)
    if x.ndim != 2:
        raise ShapeError(f"{function}: needs a matrix, but the shape is {x.shape}")
    return x


def tril_indices_from(arr: ArrayLike, k: int = 0) -> tuple[Array, ...]:
    """`tril_indices` for the shape of `arr`."""
    x = _matrix("tril_indices_from", arr)
    return _uploaded(np.tril_indices(x.shape[0], k, x.shape[1]), x.runtime)


def triu_indices_from(arr: ArrayLike, k: int = 0) -> tuple[Array, ...]:
    """`triu_indices` for the shape of `arr`."""
    x = _matrix("triu_indices_from", arr)
    return _uploaded(np.triu_indices(x.shape[0], k, x.shape[1]), x.runtime)
