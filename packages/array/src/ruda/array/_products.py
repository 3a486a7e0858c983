"""Products of vectors, matrices and tensors. Those with a sum are each one call of `ruda.dnn.matmul`."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

import ruda.array as xp
from ruda import dnn, prim
from ruda.array._array import Array
from ruda.array._operands import ArrayLike, arrays, chosen_type, promoted, stored, taken, wrapped
from ruda.core import DTypeError, OptionError, ShapeError
from ruda.core.arguments import as_axis, as_integers
from ruda.kernels import Tensor


def delivered(name: str, result: Tensor, out: Any, casting: Any = "same_kind") -> Array:
    """`stored`, if the rule `casting` allows it. As for a ufunc, `out` may be in a tuple."""
    (out,) = out if isinstance(out, tuple) else (out,)
    if isinstance(out, Tensor) and not np.can_cast(result.dtype, out.dtype, casting):
        raise DTypeError(f"{name}: cannot cast the result from {result.dtype} to {out.dtype}, the type of out")
    return stored(name, result, out)


def factors(a: ArrayLike, b: ArrayLike, name: str = "", dtype: Any = None) -> Sequence[Array]:
    """Arrays of one type. As in NumPy's products, a Python number counts with its default type."""
    if dtype is None:
        return (a, b) if type(a) is type(b) is Array and a.dtype == b.dtype else promoted(*arrays(a, b))
    given = arrays(a, b)
    wanted = chosen_type(dtype, given[0].runtime, name)
    if not all(np.can_cast(x.dtype, wanted, "same_kind") for x in given):
        raise DTypeError(f"{name}: cannot compute in {wanted} on {given[0].dtype} and {given[1].dtype}")
    return [taken(x, wanted) for x in given]


def conjugated(x: Tensor) -> Tensor:
    return prim.conj(x) if x.dtype.kind == "c" else x


def _check_ranks(name: str, a: Tensor, b: Tensor, least: tuple[int, int]) -> None:
    if a.ndim < least[0] or b.ndim < least[1]:
        raise ShapeError(f"{name}: needs at least {least[0]} and {least[1]} axes, got shapes {a.shape} and {b.shape}")


def matmul(x1: ArrayLike, x2: ArrayLike, /, out: Any = None, *, dtype: Any = None) -> Array:
    """`x1 @ x2`: `[..., M, K] @ [..., K, N]`, with the leading axes broadcast. A vector's axis is dropped."""
    return delivered("matmul", dnn.matmul(*factors(x1, x2, "matmul", dtype)), out)


def matvec(x1: ArrayLike, x2: ArrayLike, /, out: Any = None, *, dtype: Any = None) -> Array:
    """Matrices `[..., M, K]` times vectors `[..., K]`."""
    a, b = factors(x1, x2, "matvec", dtype)
    _check_ranks("matvec", a, b, (2, 1))
    return delivered("matvec", dnn.matmul(a, b[..., None])[..., 0], out)


def vecmat(x1: ArrayLike, x2: ArrayLike, /, out: Any = None, *, dtype: Any = None) -> Array:
    """The conjugates of vectors `[..., K]` times matrices `[..., K, N]`."""
    a, b = factors(x1, x2, "vecmat", dtype)
    _check_ranks("vecmat", a, b, (1, 2))
    return delivered("vecmat", dnn.matmul(conjugated(a)[..., None, :], b)[..., 0, :], out)


def _moved_last(name: str, x: Tensor, axis: int) -> Tensor:
    axis = as_axis(axis, x.ndim, name)
    return x.permute(*range(axis), *range(axis + 1, x.ndim), axis)


def vecdot(
    x1: ArrayLike, x2: ArrayLike, /, out: Any = None, *, axis: int = -1, keepdims: bool = False, dtype: Any = None
) -> Array:
    """`sum(conj(x1) * x2, axis)`. The other axes broadcast."""
    a, b = (_moved_last("vecdot", x, axis) for x in factors(x1, x2, "vecdot", dtype))
    if a.shape[-1] != b.shape[-1]:
        raise ShapeError(f"vecdot: x1 has {a.shape[-1]} elements along axis {axis}, but x2 has {b.shape[-1]}")
    sums = dnn.matmul(conjugated(a)[..., None, :], b[..., None])
    sums = sums.reshape(sums.shape[:-2])
    return delivered("vecdot", xp.expand_dims(sums, axis) if keepdims else sums, out)


def _contracted(name: str, a: Array, b: Array, of_a: Iterable[int], of_b: Iterable[int]) -> Array:
    left, right = ([as_axis(axis, x.ndim, name) for axis in axes] for x, axes in ((a, of_a), (b, of_b)))
    if len({*left}) < len(left) or len({*right}) < len(right):
        raise ShapeError(f"{name}: the axes to sum, {left} and {right}, must each be named once")
    summed = [a.shape[axis] for axis in left]
    if summed != [b.shape[axis] for axis in right]:
        raise ShapeError(f"{name}: axes {left} of shape {a.shape} do not match axes {right} of shape {b.shape}")
    rows, columns = ([axis for axis in range(x.ndim) if axis not in axes] for x, axes in ((a, left), (b, right)))
    heights, widths, k = [a.shape[axis] for axis in rows], [b.shape[axis] for axis in columns], math.prod(summed)
    first = a.permute(rows + left).reshape(math.prod(heights), k)
    second = b.permute(right + columns).reshape(k, math.prod(widths))
    return wrapped((dnn.matmul(first, second) if left else first * second).reshape(heights + widths))


def tensordot(a: ArrayLike, b: ArrayLike, axes: Any = 2) -> Array:
    """The sum of products over the last `axes` axes of `a` and the first of `b`, or over two sequences of axes."""
    x, y = factors(a, b)
    if isinstance(axes, Iterable):
        pair = [as_integers(each, "tensordot", "axes") for each in axes]
        if len(pair) != 2:
            raise OptionError(f"tensordot: axes must be a number, or those of a and those of b; got {axes!r}")
        return _contracted("tensordot", x, y, pair[0], pair[1])
    (count,) = as_integers(axes, "tensordot", "axes")
    if count < 0:
        raise OptionError(f"tensordot: axes must not be negative, got {count}")
    return _contracted("tensordot", x, y, range(-count, 0), range(count))


def dot(a: ArrayLike, b: ArrayLike, out: Any = None) -> Array:
    """The sum of products over the last axis of `a` and the last but one of `b`, or its only one."""
    x, y = factors(a, b)
    if not (x.ndim and y.ndim):
        return delivered("dot", x * y, out, "no")
    return delivered("dot", dnn.matmul(x, y) if y.ndim < 3 else _contracted("dot", x, y, [-1], [-2]), out, "no")


def vdot(a: ArrayLike, b: ArrayLike, /) -> Array:
    """`sum(conj(a) * b)`, of both as flat vectors."""
    x, y = factors(a, b)
    if x.size != y.size:
        raise ShapeError(f"vdot: a has {x.size} elements, but b has {y.size}")
    return wrapped(dnn.matmul(conjugated(x).reshape(-1), y.reshape(-1)))


def inner(a: ArrayLike, b: ArrayLike, /) -> Array:
    """The sum of products over the last axes, for each pair of vectors. Nothing is conjugated."""
    x, y = factors(a, b)
    return _contracted("inner", x, y, [-1], [-1]) if x.ndim and y.ndim else wrapped(x * y)


def outer(a: ArrayLike, b: ArrayLike, out: Any = None) -> Array:
    """The matrix of `a[i] * b[j]`, of both as flat vectors."""
    x, y = arrays(a, b)
    return wrapped(xp.multiply(x.reshape(x.size, 1), y.reshape(y.size), out=out))


def kron(a: ArrayLike, b: ArrayLike) -> Array:
    """The Kronecker product: a block of `b` for each element of `a`, times that element."""
    x, y = arrays(a, b)
    rank = max(x.ndim, y.ndim)
    blocks, within = ((1,) * (rank - each.ndim) + each.shape for each in (x, y))
    products = x.reshape([n for size in blocks for n in (size, 1)]) * y.reshape([n for m in within for n in (1, m)])
    return wrapped(products.reshape([m * n for m, n in zip(blocks, within, strict=True)]))


def cross(
    a: ArrayLike, b: ArrayLike, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Array:
    """The cross products of the vectors along `axisa` and `axisb`, which lie along `axisc`. `axis` sets all three.

    A vector of two elements has a third that is 0, and two such give only the third element of their product.
    """
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    x, y = (_moved_last("cross", each, at) for each, at in zip(factors(a, b), (axisa, axisb), strict=True))
    if not {x.shape[-1], y.shape[-1]} <= {2, 3}:
        raise ShapeError(f"cross: the vectors must have 2 or 3 elements, got {x.shape[-1]} and {y.shape[-1]}")

    def minor(i: int, j: int) -> Tensor:
        if i >= x.shape[-1] or j >= y.shape[-1]:
            return -(x[..., j] * y[..., i])
        if j >= x.shape[-1] or i >= y.shape[-1]:
            return x[..., i] * y[..., j]
        return x[..., i] * y[..., j] - x[..., j] * y[..., i]

    if x.shape[-1] == y.shape[-1] == 2:
        return wrapped(minor(0, 1))
    return xp.stack([minor(1, 2), minor(2, 0), minor(0, 1)], axis=axisc)


def trace(a: ArrayLike, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: Any = None) -> Array:
    """The sum along a diagonal of two axes, `offset` above the main one."""
    return xp.sum(xp.diagonal(a, offset, axis1, axis2), -1, dtype=dtype, out=out)
