"""Scientists' programs, written once for any NumPy-like namespace. Each gives one step, and its arguments."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Library(NamedTuple):
    """`assign(x, key, value)` gives `x` with that part replaced, since JAX's arrays cannot be written."""

    xp: Any
    fft: Any
    assign: Callable[[Any, Any, Any], Any]


Program = tuple[Callable[..., Any], list[Any]]


def _random(library: Library, dtype: str, *shape: int) -> Any:
    return library.xp.asarray(np.random.default_rng(shape).random(shape).astype(dtype))


def navier_stokes(library: Library, dtype: str, n: int) -> Program:
    """A fourth-order Runge-Kutta step of the vorticity's spectrum, with the two-thirds rule."""
    xp, fft, _ = library
    kx, ky = (xp.asarray(k.astype(dtype)) for k in (np.fft.fftfreq(n, 1 / n)[:, None], np.fft.rfftfreq(n, 1 / n)))
    k2 = kx**2 + ky**2
    inverse, kept = 1 / xp.where(k2 == 0, 1, k2), (abs(kx) < n / 3) & (ky < n / 3)
    viscosity, dt = 1e-4, 1e-3

    def slope(w: Any) -> Any:
        psi = w * inverse
        u, v = fft.irfft2(1j * ky * psi), fft.irfft2(-1j * kx * psi)
        wx, wy = fft.irfft2(1j * kx * w), fft.irfft2(1j * ky * w)
        return -fft.rfft2(u * wx + v * wy) * kept - viscosity * k2 * w

    def step(w: Any) -> Any:
        a = slope(w)
        b = slope(w + dt / 2 * a)
        c = slope(w + dt / 2 * b)
        return w + dt / 6 * (a + 2 * b + 2 * c + slope(w + dt * c))

    return step, [fft.rfft2(_random(library, dtype, n, n) - 0.5) * kept]


def richardson_lucy(library: Library, dtype: str, height: int, width: int) -> Program:
    """One iteration of deconvolution, with a Gaussian blur."""
    xp, fft, _ = library
    y, x = (np.fft.fftfreq(n, 1 / n) for n in (height, width))
    blur = np.exp(-(y[:, None] ** 2 + x**2) / 18)
    transfer, image = fft.rfft2(xp.asarray((blur / blur.sum()).astype(dtype))), _random(library, dtype, height, width)

    def step(estimate: Any) -> Any:
        blurred = fft.irfft2(fft.rfft2(estimate) * transfer, s=image.shape)
        return estimate * fft.irfft2(fft.rfft2(image / (blurred + 1e-12)) * xp.conj(transfer), s=image.shape)

    return step, [image + 0.5]


def k_means(library: Library, dtype: str, count: int, features: int, clusters: int) -> Program:
    """One of Lloyd's iterations. The points are multiples of 1/64, so no rounding decides the nearest centre."""
    xp = library.xp
    points = xp.floor(_random(library, dtype, count, features) * 64) / 64

    def step(points: Any, centres: Any) -> Any:
        nearest = xp.argmin(((points[:, None, :] - centres[None, :, :]) ** 2).sum(axis=-1), axis=1)
        members = (nearest[:, None] == xp.arange(clusters)).astype(points.dtype)
        return members.T @ points / members.sum(axis=0)[:, None]

    return step, [points, points[:clusters].copy()]


def heat_by_slices(library: Library, dtype: str, n: int) -> Program:
    """A 5-point stencil with fixed edges."""

    def step(u: Any) -> Any:
        around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
        return library.assign(u.copy(), np.s_[1:-1, 1:-1], u[1:-1, 1:-1] + 0.2 * (around - 4 * u[1:-1, 1:-1]))

    return step, [_random(library, dtype, n, n)]


def heat_by_rolls(library: Library, dtype: str, n: int) -> Program:
    """A periodic 5-point stencil."""
    xp = library.xp

    def step(u: Any) -> Any:
        return u + 0.2 * (xp.roll(u, 1, 0) + xp.roll(u, -1, 0) + xp.roll(u, 1, 1) + xp.roll(u, -1, 1) - 4 * u)

    return step, [_random(library, dtype, n, n)]
