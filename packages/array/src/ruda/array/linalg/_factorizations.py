"""What needs a factorisation. Matrices are `[..., M, N]`, and the leading axes are a batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from ruda.array._array import Array
from ruda.array._lapack import in_lapack
from ruda.array._operands import ArrayLike, common_type, taken


class EigResult(NamedTuple):
    """The eigenvalues of matrices, and their eigenvectors as columns."""

    eigenvalues: Array
    eigenvectors: Array


class EighResult(NamedTuple):
    """The eigenvalues of Hermitian matrices in ascending order, and their eigenvectors as columns."""

    eigenvalues: Array
    eigenvectors: Array


class QRResult(NamedTuple):
    """`Q` has orthonormal columns, and `R` is upper triangular."""

    Q: Array
    R: Array


class SlogdetResult(NamedTuple):
    """A determinant is `sign * exp(logabsdet)`."""

    sign: Array
    logabsdet: Array


class SVDResult(NamedTuple):
    """A matrix is `U * S @ Vh`, with `S` in descending order."""

    U: Array
    S: Array
    Vh: Array


def _one(function: Any, *arguments: Any, **options: Any) -> Array:
    return cast(Array, in_lapack(function, *arguments, **options))


def _complex(x: Array) -> Array:
    return taken(x, common_type(x, 1j))


def cholesky(a: ArrayLike, /, *, upper: bool = False) -> Array:
    """The lower triangular `L` for which `L @ conj(L).mT` is `a`, or with `upper` its conjugate transpose."""
    return _one(np.linalg.cholesky, a, upper=upper)


def cond(x: ArrayLike, p: Any = None) -> Array:
    """The condition number in the norm `p`. By default it is the largest singular value over the smallest."""
    return _one(np.linalg.cond, x, p)


def det(a: ArrayLike) -> Array:
    """The determinant."""
    return _one(np.linalg.det, a)


def eig(a: ArrayLike) -> EigResult:
    """The eigenvalues and the right eigenvectors. They are always complex, as in the standard and from NumPy 2.5 on."""
    return EigResult(*map(_complex, in_lapack(np.linalg.eig, a)))


def eigh(a: ArrayLike, UPLO: str = "L") -> EighResult:
    """The eigenvalues and eigenvectors of a Hermitian matrix, of which the triangle "L" or "U" is read."""
    return EighResult(*in_lapack(np.linalg.eigh, a, UPLO))


def eigvals(a: ArrayLike) -> Array:
    """The eigenvalues of `eig`, which are always complex."""
    return _complex(in_lapack(np.linalg.eigvals, a))


def eigvalsh(a: ArrayLike, UPLO: str = "L") -> Array:
    """The eigenvalues of `eigh`."""
    return _one(np.linalg.eigvalsh, a, UPLO)


def inv(a: ArrayLike) -> Array:
    """The inverse. A singular matrix is a `LinAlgError`."""
    return _one(np.linalg.inv, a)


def lstsq(a: ArrayLike, b: ArrayLike, rcond: float | None = None) -> tuple[Array, Array, Array, Array]:
    """The `x` that brings `a @ x` nearest to `b`, the sums of squared residuals, and the rank and `svdvals` of `a`."""
    x, residuals, rank, values = in_lapack(np.linalg.lstsq, a, b, rcond)
    return x, residuals, rank, values


def matrix_rank(A: ArrayLike, tol: ArrayLike = None, hermitian: bool = False, *, rtol: ArrayLike = None) -> Array:
    """How many singular values exceed `tol`, or `rtol` times the largest."""
    return _one(np.linalg.matrix_rank, A, tol, hermitian, rtol=rtol)


def pinv(a: ArrayLike, rcond: ArrayLike = None, hermitian: bool = False, *, rtol: ArrayLike = ...) -> Array:
    """The pseudo-inverse, without the singular values up to `rcond` or `rtol` times the largest.

    As in NumPy that factor is 1e-15, unless `rtol=None` asks for the standard's: `max(M, N)` times the type's epsilon.
    """
    return _one(np.linalg.pinv, a, rcond, hermitian, **({} if rtol is ... else {"rtol": rtol}))


def qr(a: ArrayLike, mode: str = "reduced") -> Any:
    """A `QRResult` with `min(M, N)` columns in `Q`, or `M` if `mode` is "complete". "r" and "raw" are as in NumPy."""
    found = in_lapack(np.linalg.qr, a, mode)
    return QRResult(*found) if mode in ("reduced", "complete") else found


def slogdet(a: ArrayLike) -> SlogdetResult:
    """The sign of the determinant and the logarithm of its size, which do not overflow."""
    return SlogdetResult(*in_lapack(np.linalg.slogdet, a))


def solve(a: ArrayLike, b: ArrayLike) -> Array:
    """The `x` for which `a @ x` is `b`, which is one vector `[M]` or matrices `[..., M, K]`."""
    return _one(np.linalg.solve, a, b)


def svd(a: ArrayLike, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    """An `SVDResult`, whose `U` and `Vh` are square if `full_matrices`. Without `compute_uv`, only its `S`."""
    found = in_lapack(np.linalg.svd, a, full_matrices, compute_uv, hermitian)
    return SVDResult(*found) if compute_uv else found


def svdvals(x: ArrayLike, /) -> Array:
    """The singular values, in descending order."""
    return _one(np.linalg.svdvals, x)


def tensorinv(a: ArrayLike, ind: int = 2) -> Array:
    """The inverse of `a` under `tensordot` over `ind` axes."""
    return _one(np.linalg.tensorinv, a, ind)


def tensorsolve(a: ArrayLike, b: ArrayLike, axes: Sequence[int] | None = None) -> Array:
    """The `x` for which `tensordot(a, x, x.ndim)` is `b`, after `axes` of `a` have moved to the end."""
    return _one(np.linalg.tensorsolve, a, b, axes)
