"""The products of `linalg`. Those that the main namespace also has differ here in their arguments."""

import functools
from collections.abc import Sequence
from operator import index
from typing import Any

from numpy.linalg import LinAlgError

import ruda.array as xp
from ruda.array import _operands
from ruda.array._array import Array
from ruda.array._operands import ArrayLike, taken, wrapped
from ruda.array._products import delivered
from ruda.array.linalg._factorizations import inv
from ruda.core import ShapeError
from ruda.core.arguments import as_axis


def cross(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> Array:
    """The cross products of the vectors of three elements along `axis`."""
    a, b = _operands.arrays(x1, x2)
    if any(x.shape[as_axis(axis, x.ndim, "cross")] != 3 for x in (a, b)):
        raise ShapeError(f"cross: axis {axis} must have 3 elements, but the shapes are {a.shape} and {b.shape}")
    return xp.cross(a, b, axis=axis)


def diagonal(x: ArrayLike, /, *, offset: int = 0) -> Array:
    """A view of a diagonal of each matrix `[..., M, N]`, `offset` above the main one."""
    return xp.diagonal(x, offset, -2, -1)


def outer(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The matrix of `x1[i] * x2[j]`, for two vectors."""
    a, b = _operands.arrays(x1, x2)
    if (a.ndim, b.ndim) != (1, 1):
        raise ShapeError(f"outer: x1 and x2 must be vectors, but their shapes are {a.shape} and {b.shape}")
    return xp.outer(a, b)


def tensordot(x1: ArrayLike, x2: ArrayLike, /, *, axes: Any = 2) -> Array:
    """The sum of products over the last `axes` axes of `x1` and the first of `x2`, or over two sequences of axes."""
    return xp.tensordot(x1, x2, axes)


def trace(x: ArrayLike, /, *, offset: int = 0, dtype: Any = None) -> Array:
    """The sum along a diagonal of each matrix `[..., M, N]`."""
    return xp.trace(x, offset, -2, -1, dtype)


def matrix_power(a: ArrayLike, n: int) -> Array:
    """Square matrices to an integer power, by repeated squaring. A negative one needs `inv`."""
    base, n = taken(a), index(n)
    if base.ndim < 2 or base.shape[-1] != base.shape[-2]:
        raise LinAlgError(f"matrix_power: needs square matrices, but the shape is {base.shape}")
    if n == 0:
        return xp.broadcast_to(xp.eye(base.shape[-1], dtype=base.dtype, device=base.runtime), base.shape).copy()
    result = base = inv(base) if n < 0 else base
    for bit in f"{abs(n):b}"[1:]:
        result = xp.matmul(result, result)
        result = xp.matmul(result, base) if bit == "1" else result
    return result


def multi_dot(arrays: Sequence[ArrayLike], *, out: Any = None) -> Array:
    """The product of matrices, in the order that takes the fewest operations. The first and last may be vectors."""
    if len(arrays) < 2:
        raise ShapeError(f"multi_dot: needs at least two arrays, got {len(arrays)}")
    if len(arrays) == 2:
        return xp.dot(arrays[0], arrays[1], out)
    first, *middle, last = given = _operands.arrays(*arrays)
    chain = [first[None] if first.ndim == 1 else first, *middle, last[:, None] if last.ndim == 1 else last]
    if any(x.ndim != 2 for x in chain):
        raise LinAlgError(f"multi_dot: needs matrices, but the shapes are {', '.join(str(x.shape) for x in given)}")
    sizes = [len(chain[0]), *(x.shape[1] for x in chain)]

    @functools.cache
    def best(start: int, stop: int) -> tuple[int, int]:
        """The cost of a part of the chain, and where it is best cut."""
        cuts = range(start + 1, stop)
        costs = (best(start, cut)[0] + best(cut, stop)[0] + sizes[start] * sizes[cut] * sizes[stop] for cut in cuts)
        return min(zip(costs, cuts, strict=True), default=(0, stop))

    def product(start: int, stop: int) -> Array:
        cut = best(start, stop)[1]
        return wrapped(chain[start]) if cut == stop else xp.matmul(product(start, cut), product(cut, stop))

    return delivered("multi_dot", product(0, len(chain)).reshape(first.shape[:-1] + last.shape[1:]), out, "no")
