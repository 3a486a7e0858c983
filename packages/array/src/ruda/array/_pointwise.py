"""The functions of each element that are not ufuncs in NumPy."""

from typing import Any

from ruda import prim
from ruda.array._array import Array
from ruda.array._operands import ArrayLike, arrays, promoted, taken, wrapped


def where(condition: ArrayLike, x: ArrayLike, y: ArrayLike, /) -> Array:
    """`x` where `condition` holds, and else `y`."""
    return wrapped(prim.where(arrays(condition, x, y)[0], *promoted(x, y)))


def clip(a: ArrayLike, min: Any = None, max: Any = None) -> Array:
    """`minimum(maximum(a, min), max)`."""
    return wrapped(prim.clip(taken(a), min, max))


def round(a: ArrayLike, decimals: int = 0) -> Array:
    """`a` rounded to a multiple of `10 ** -decimals`, with ties to even."""
    return wrapped(prim.round(taken(a), decimals))


def real(val: ArrayLike) -> Array:
    """A view of the real parts."""
    return wrapped(taken(val).real)


def imag(val: ArrayLike) -> Array:
    """A view of the imaginary parts; for a real array, read-only zeros."""
    return wrapped(taken(val).imag)
