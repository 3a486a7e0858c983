"""`numpy.fft`, which is also the standard's extension. Integers are transformed in double precision, as in NumPy."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from ruda import fft as _fft
from ruda import prim
from ruda.array._array import Array
from ruda.array._operands import ArrayLike, Device, chosen_type, default, taken, wrapped
from ruda.core import OptionError
from ruda.core.dtypes import float64
from ruda.kernels import Tensor, get_runtime

__all__ = [
    "fft",
    "fft2",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifft2",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfft2",
    "irfftn",
    "rfft",
    "rfft2",
    "rfftfreq",
    "rfftn",
]
__dir__ = __all__.copy

Norm: TypeAlias = Literal["backward", "ortho", "forward"] | None
Sizes: TypeAlias = Sequence[int] | None
Out: TypeAlias = Array | None

_OPPOSITE: dict[Norm, Norm] = {None: "forward", "backward": "forward", "ortho": "ortho", "forward": "backward"}


def _signal(a: ArrayLike) -> Array:
    x = a if type(a) is Array else taken(a)
    return taken(x, default(float64, x.runtime)) if x.dtype.kind in "biu" else x


def _transformed(transform: Callable[..., Any], a: ArrayLike, size: Any, axes: Any, norm: Norm, out: Out) -> Array:
    return wrapped(transform(_signal(a), size, axes, norm, out=out))


def fft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: Norm = None, out: Out = None) -> Array:
    """The discrete Fourier transform along `axis`, which is first cropped or padded with zeros to `n`."""
    return _transformed(_fft.fft, a, n, axis, norm, out)


def ifft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: Norm = None, out: Out = None) -> Array:
    """The inverse of `fft`."""
    return _transformed(_fft.ifft, a, n, axis, norm, out)


def rfft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: Norm = None, out: Out = None) -> Array:
    """The bins of `fft` from 0 to `n // 2`, for a real signal."""
    return _transformed(_fft.rfft, a, n, axis, norm, out)


def irfft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: Norm = None, out: Out = None) -> Array:
    """The inverse of `rfft`. By default `m` bins give `2 * (m - 1)` samples."""
    return _transformed(_fft.irfft, a, n, axis, norm, out)


def _opposite(name: str, norm: Any) -> Norm:
    if not isinstance(norm, str | None) or norm not in _OPPOSITE:
        raise OptionError(f'{name}: norm must be None, "backward", "ortho" or "forward", got {norm!r}')
    return _OPPOSITE[norm]


def hfft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: Norm = None, out: Out = None) -> Array:
    """The real spectrum of a signal with Hermitian symmetry, of which `a` is the first half."""
    return irfft(prim.conj(_signal(a)), n, axis, _opposite("hfft", norm), out)


def ihfft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: Norm = None, out: Out = None) -> Array:
    """The inverse of `hfft`: the first `n // 2 + 1` samples of the signal whose spectrum is the real `a`."""
    return wrapped(prim.conj(rfft(a, n, axis, _opposite("ihfft", norm), out), out=out))


def fft2(a: ArrayLike, s: Sizes = None, axes: Sizes = (-2, -1), norm: Norm = None, out: Out = None) -> Array:
    """`fftn`, by default over the last two axes."""
    return _transformed(_fft.fft2, a, s, axes, norm, out)


def ifft2(a: ArrayLike, s: Sizes = None, axes: Sizes = (-2, -1), norm: Norm = None, out: Out = None) -> Array:
    """`ifftn`, by default over the last two axes."""
    return _transformed(_fft.ifft2, a, s, axes, norm, out)


def rfft2(a: ArrayLike, s: Sizes = None, axes: Sizes = (-2, -1), norm: Norm = None, out: Out = None) -> Array:
    """`rfftn`, by default over the last two axes."""
    return _transformed(_fft.rfft2, a, s, axes, norm, out)


def irfft2(a: ArrayLike, s: Sizes = None, axes: Sizes = (-2, -1), norm: Norm = None, out: Out = None) -> Array:
    """`irfftn`, by default over the last two axes."""
    return _transformed(_fft.irfft2, a, s, axes, norm, out)


def fftn(a: ArrayLike, s: Sizes = None, axes: Sizes = None, norm: Norm = None, out: Out = None) -> Array:
    """`fft` along each of `axes`, which get the lengths `s`. By default they are the last `len(s)`, or all."""
    return _transformed(_fft.fftn, a, s, axes, norm, out)


def ifftn(a: ArrayLike, s: Sizes = None, axes: Sizes = None, norm: Norm = None, out: Out = None) -> Array:
    """The inverse of `fftn`."""
    return _transformed(_fft.ifftn, a, s, axes, norm, out)


def rfftn(a: ArrayLike, s: Sizes = None, axes: Sizes = None, norm: Norm = None, out: Out = None) -> Array:
    """`fftn` of a real signal, with only `s[-1] // 2 + 1` bins along the last of `axes`."""
    return _transformed(_fft.rfftn, a, s, axes, norm, out)


def irfftn(a: ArrayLike, s: Sizes = None, axes: Sizes = None, norm: Norm = None, out: Out = None) -> Array:
    """The inverse of `rfftn`. By default `m` bins on the last axis give `2 * (m - 1)` samples."""
    return _transformed(_fft.irfftn, a, s, axes, norm, out)


def _frequencies(function: Callable[..., Tensor], n: int, d: Any, device: Device, dtype: Any) -> Array:
    runtime = get_runtime(d.runtime if device is None and isinstance(d, Tensor) else device)
    dtype = chosen_type(dtype, runtime, "fftfreq")
    if isinstance(d, Tensor | np.ndarray):
        # A spacing such as `x[1] - x[0]` stays on the device.
        return wrapped(function(n, dtype=dtype, runtime=runtime) / taken(d, dtype, runtime))
    return wrapped(function(n, d, dtype=dtype, runtime=runtime))


def fftfreq(n: int, d: ArrayLike = 1.0, device: Device = None, *, dtype: Any = None) -> Array:
    """The frequency of each of the `n` bins of `fft`, for samples that are `d` apart."""
    return _frequencies(_fft.fftfreq, n, d, device, dtype)


def rfftfreq(n: int, d: ArrayLike = 1.0, device: Device = None, *, dtype: Any = None) -> Array:
    """The frequency of each of the `n // 2 + 1` bins of `rfft`, for samples that are `d` apart."""
    return _frequencies(_fft.rfftfreq, n, d, device, dtype)


def fftshift(x: ArrayLike, axes: int | Sequence[int] | None = None) -> Array:
    """`x` rolled along `axes`, all by default, so that frequency zero is in the middle."""
    return wrapped(_fft.fftshift(taken(x), axes))


def ifftshift(x: ArrayLike, axes: int | Sequence[int] | None = None) -> Array:
    """The inverse of `fftshift`, from which it differs for odd lengths."""
    return wrapped(_fft.ifftshift(taken(x), axes))
