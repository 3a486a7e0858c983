"""Polynomials as vectors of coefficients, with the highest power first."""

from typing import Any

import numpy as np

import ruda.array as xp
from ruda.array._array import Array
from ruda.array._lapack import in_lapack
from ruda.array._operands import ArrayLike, arrays, wrapped


def polyfit(
    x: ArrayLike, y: ArrayLike, deg: int, rcond: Any = None, full: bool = False, w: ArrayLike = None, cov: Any = False
) -> Any:
    """The polynomial of degree `deg` that fits `y` at `x` by least squares. It runs in the host's LAPACK."""
    return in_lapack(np.polyfit, x, y, deg, rcond, full, w, cov)


def roots(p: ArrayLike) -> Array:
    """The roots of a polynomial, as eigenvalues from the host's LAPACK."""
    return wrapped(in_lapack(np.roots, p))


def polyval(p: ArrayLike, x: ArrayLike) -> Array:
    """The polynomial `p` at each `x`, by Horner's rule."""
    coefficients, points = arrays(p, x)
    total = xp.zeros_like(points)
    for coefficient in coefficients:
        total = total * points + coefficient
    return total
