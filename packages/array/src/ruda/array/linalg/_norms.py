"""Norms. Only those made of singular values leave the device."""

import math
from typing import Any

import numpy as np

import ruda.array as xp
from ruda import prim
from ruda.array._array import Array
from ruda.array._lapack import in_lapack
from ruda.array._operands import ArrayLike, taken, wrapped
from ruda.array._reductions import mean_type, reduced_axes, reduced_shape
from ruda.core import OptionError, ShapeError
from ruda.core.dtypes import COMPLEX_PART


def vector_norm(x: ArrayLike, /, *, axis: Any = None, keepdims: bool = False, ord: float = 2) -> Array:
    """`sum(abs(x) ** ord) ** (1 / ord)` over `axis`. Unlike in NumPy, no power overflows unless the norm does.

    An infinite `ord` gives the largest or the smallest size, and 0 counts the elements that are not zero.
    """
    x = taken(x)
    dtype, axes = mean_type("vector_norm", x), reduced_axes("vector_norm", x, axis)
    if not all(x.shape[axis] for axis in axes) and (ord == math.inf or -math.inf < ord < 0):
        shape = reduced_shape(x, axes, keepdims)
        return xp.full(shape, 0 if ord > 0 else math.inf, COMPLEX_PART.get(dtype, dtype), device=x.runtime)
    return wrapped(prim.vector_norm(x, axes, ord=ord, dtype=dtype, keepdims=keepdims))


def _of_matrices(x: Array, ord: Any, axes: tuple[int, ...]) -> Array:
    """The norms, with the two `axes` kept."""
    if ord in (None, "fro", "f"):
        return vector_norm(x, axis=axes, keepdims=True)
    if ord in (2, -2, "nuc"):
        return wrapped(in_lapack(np.linalg.norm, x, ord, axes, keepdims=True))
    if ord not in (1, -1, math.inf, -math.inf):
        raise OptionError(f'norm: for matrices, ord must be "fro", "nuc", or 1, 2 or inf of either sign; got {ord!r}')
    summed, compared = axes if abs(ord) == 1 else axes[::-1]
    sums = vector_norm(x, axis=summed, keepdims=True, ord=1)
    return vector_norm(sums, axis=compared, keepdims=True, ord=math.copysign(math.inf, ord))


def matrix_norm(x: ArrayLike, /, *, keepdims: bool = False, ord: Any = "fro") -> Array:
    """The norm of each matrix `[..., M, N]`.

    | `ord` | The norm |
    |---|---|
    | "fro" | The root of the sum of squares |
    | 1, -1 | The largest and the smallest sum of sizes in a column |
    | inf, -inf | The same, in a row |
    | 2, -2, "nuc" | The largest singular value, the smallest, and their sum |
    """
    return norm(x, ord, (-2, -1), keepdims)


def norm(x: ArrayLike, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Array:
    """`vector_norm` over one axis or `matrix_norm` over two. With no `ord` and no `axis`, the 2-norm of all of `x`."""
    x = taken(x)
    axes = reduced_axes("norm", x, axis)
    if len(axes) == 1 or (axis is None and ord is None):
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=2 if ord is None else ord)
    if len(axes) != 2:
        raise ShapeError(f"norm: needs one axis or two, got axes {axes} of shape {x.shape}")
    return wrapped(_of_matrices(x, ord, axes).reshape(reduced_shape(x, axes, keepdims)))
