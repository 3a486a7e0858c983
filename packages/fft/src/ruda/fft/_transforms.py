"""The transforms that NumPy has."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from ruda.fft._calls import along_one, along_several
from ruda.kernels import Tensor, TensorLike

Norm: TypeAlias = Literal["backward", "ortho", "forward"] | None
Sizes: TypeAlias = Sequence[int] | None


def fft(
    x: TensorLike, n: int | None = None, axis: int = -1, norm: Norm = None, *, out: TensorLike | None = None
) -> Tensor:
    """The discrete Fourier transform along `axis`: `[..., m, ...]` to complex `[..., n, ...]`.

    `x` is cropped or padded with zeros to `n`, which is `m` by default. Every length is exact. `norm` says which
    direction is divided by `n`: "backward" (the default) or "forward"; with "ortho" both are, by its root.
    Double precision stays double, and every other type gives complex64.

    >>> fft([1.0, 2.0, 3.0, 4.0]).numpy().tolist()
    [(10+0j), (-2+2j), (-2+0j), (-2-2j)]
    """
    return along_one("fft", x, n, axis, norm, out, inverse=False)


def ifft(
    x: TensorLike, n: int | None = None, axis: int = -1, norm: Norm = None, *, out: TensorLike | None = None
) -> Tensor:
    """The inverse of `fft`, with the same arguments: `[..., m, ...]` to complex `[..., n, ...]`."""
    return along_one("ifft", x, n, axis, norm, out, inverse=True)


def rfft(
    x: TensorLike, n: int | None = None, axis: int = -1, norm: Norm = None, *, out: TensorLike | None = None
) -> Tensor:
    """The bins of `fft` from 0 to `n // 2`, for real `x`: `[..., m, ...]` to complex `[..., n // 2 + 1, ...]`.

    >>> rfft([1.0, 2.0, 3.0, 4.0]).numpy().tolist()
    [(10+0j), (-2+2j), (-2+0j)]
    """
    return along_one("rfft", x, n, axis, norm, out, inverse=False, real=True)


def irfft(
    x: TensorLike, n: int | None = None, axis: int = -1, norm: Norm = None, *, out: TensorLike | None = None
) -> Tensor:
    """The inverse of `rfft`: `[..., m, ...]` to real `[..., n, ...]`, where `n` is `2 * (m - 1)` by default.

    `x` is cropped or padded to `n // 2 + 1` bins. The imaginary part of the first bin is ignored, and so is that
    of the last if `n` is even.
    """
    return along_one("irfft", x, n, axis, norm, out, inverse=True, real=True)


def fft2(
    x: TensorLike, s: Sizes = None, axes: Sizes = (-2, -1), norm: Norm = None, *, out: TensorLike | None = None
) -> Tensor:
    """`fftn`, by default over the last two axes: `[..., h, w]` to complex `[..., *s]`."""
    return along_several("fft2", x, s, axes, norm, out, inverse=False)


def ifft2(
    x: TensorLike, s: Sizes = None, axes: Sizes = (-2, -1), norm: Norm = None, *, out: TensorLike | None = None
) -> Tensor:
    """`ifftn`, by default over the last two axes: `[..., h, w]` to complex `[..., *s]`."""
    return along_several("ifft2", x, s, axes, norm, out, inverse=True)


def rfft2(
    x: TensorLike, s: Sizes = None, axes: Sizes = (-2, -1), norm: Norm = None, *, out: TensorLike | None = None
) -> Tensor:
    """`rfftn`, by default over the last two axes: real `[..., h, w]` to complex `[..., s[0], s[1] // 2 + 1]`."""
    return along_several("rfft2", x, s, axes, norm, out, inverse=False, real=True)


def irfft2(
    x: TensorLike, s: Sizes = None, axes: Sizes = (-2, -1), norm: Norm = None, *, out: TensorLike | None = None
) -> Tensor:
    """`irfftn`, by default over the last two axes: `[..., h, w]` to real `[..., *s]`."""
    return along_several("irfft2", x, s, axes, norm, out, inverse=True, real=True)


def fftn(
    x: TensorLike, s: Sizes = None, axes: Sizes = None, norm: Norm = None, *, out: TensorLike | None = None
) -> Tensor:
    """`fft` along each of `axes`, which get the lengths `s`. A length of -1 keeps that of `x`.

    By default `axes` are the last `len(s)`, or all of them.
    """
    return along_several("fftn", x, s, axes, norm, out, inverse=False)


def ifftn(
    x: TensorLike, s: Sizes = None, axes: Sizes = None, norm: Norm = None, *, out: TensorLike | None = None
) -> Tensor:
    """The inverse of `fftn`, with the same arguments and shapes."""
    return along_several("ifftn", x, s, axes, norm, out, inverse=True)


def rfftn(
    x: TensorLike, s: Sizes = None, axes: Sizes = None, norm: Norm = None, *, out: TensorLike | None = None
) -> Tensor:
    """`fftn` of real `x`, with only `s[-1] // 2 + 1` bins along the last of `axes`."""
    return along_several("rfftn", x, s, axes, norm, out, inverse=False, real=True)


def irfftn(
    x: TensorLike, s: Sizes = None, axes: Sizes = None, norm: Norm = None, *, out: TensorLike | None = None
) -> Tensor:
    """The inverse of `rfftn`: real, of lengths `s`. By default `m` bins on the last axis give `2 * (m - 1)`."""
    return along_several("irfftn", x, s, axes, norm, out, inverse=True, real=True)
