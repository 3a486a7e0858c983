"""Polynomials as vectors of coefficients, with the highest power first."""

from typing import Any

import numpy as np

import ruda.array as xp
from ruda.array._array import Array
from ruda.array._lapack import in_lapack
from ruda.array._operands import ArrayLike, common_type, downloaded, runtime_of, stand_in, taken, wrapped
from ruda.array._promotion import Elementwise, one_type
from ruda.core import OptionError, ShapeError
from ruda.kernels import Tensor
from ruda.kernels.elementwise import ANY, OPERATIONS, Operation


def polyfit(
    x: ArrayLike, y: ArrayLike, deg: int, rcond: Any = None, full: bool = False, w: ArrayLike = None, cov: Any = False
) -> Any:
    """The polynomial of degree `deg` that fits `y` at `x` by least squares. It runs in the host's LAPACK."""
    return in_lapack(np.polyfit, x, y, deg, rcond, full, w, cov)


def roots(p: ArrayLike) -> Array:
    """The roots of a polynomial, as eigenvalues from the host's LAPACK."""
    return wrapped(in_lapack(np.roots, p))


def poly1d(c_or_r: ArrayLike, r: bool = False, variable: str | None = None) -> np.poly1d:
    """NumPy's polynomial, whose coefficients are read to the host. Called with an `Array`, it runs on the device."""
    return np.poly1d(downloaded(c_or_r), r, variable)


def polyder(p: ArrayLike, m: int = 1) -> Any:
    """The coefficients of the `m`th derivative, or of a `poly1d` that derivative itself."""
    if m < 0:
        raise OptionError(f"polyder: m must not be negative, got {m}")
    if isinstance(p, np.poly1d):
        return p.deriv(m)
    p = taken(p)
    for _ in range(m):
        p = p[:-1] * xp.arange(len(p) - 1, 0, -1, device=p.runtime)
    return p


def _multiply_add(y: Any, x: Any, coefficient: Any) -> Any:
    return OPERATIONS["add"].formula(OPERATIONS["mul"].formula(y, x), coefficient)


_HORNER = Elementwise(Operation("polyval", _multiply_add, ANY), one_type)


def polyval(p: ArrayLike, x: ArrayLike) -> Array:
    """The polynomial with the coefficients `p`, the highest power first, at `x`."""
    x, like = taken(x, None, runtime_of(x, p)), np.asarray(stand_in(p))
    if not like.ndim:
        raise ShapeError("polyval: p must be a sequence of coefficients, got one number")
    dtype = common_type(x, like.dtype)
    y: Array | int = 0
    for coefficient in p if isinstance(p, Tensor | list | tuple) else like:
        y = _HORNER._run((y, x, coefficient), dtype=dtype)
    return y if isinstance(y, Array) else xp.zeros_like(x)
