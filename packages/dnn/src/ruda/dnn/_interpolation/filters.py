"""Which inputs each output of one axis reads, and their weights. They follow from the sizes, and are in float64."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

# 21 / 2.1 is meant to be 10, whichever way 2.1 was rounded.
_NUDGE = 1 + 2**-51


class Band(NamedTuple):
    """Output `i` gives `weights[i, k]` to input `starts[i] + k`, for those before `stops[i]`.

    Without `stops` every weight counts, and an input outside the image stands for its edge.
    """

    starts: Integers
    stops: Integers | None
    weights: Floats


def cubic_near(distance: Any, a: float) -> Any:
    """Keys' cubic, up to a distance of 1."""
    return ((a + 2) * distance - (a + 3)) * distance * distance + 1


def cubic_far(distance: Any, a: float) -> Any:
    """Keys' cubic, from a distance of 1 to 2."""
    return a * (distance - 1) * (distance - 2) * (distance - 2)


def _cubic(a: float) -> Callable[[Floats], Floats]:
    return lambda distance: np.where(distance < 1, cubic_near(distance, a), cubic_far(distance, a))


def _tent(distance: Floats) -> Floats:
    return 1 - distance


def _lanczos(distance: Floats) -> Floats:
    return np.sinc(distance) * np.sinc(distance / 3)


class Resize(NamedTuple):
    """One axis, from `length` elements to `outputs`. `scale` is the caller's factor, if there was one."""

    mode: str
    length: int
    outputs: int
    scale: float | None
    align_corners: bool
    antialias: bool

    def _to_source(self, positions: Floats) -> Floats:
        """Multiplying first keeps a quotient of integers exact."""
        if self.align_corners:
            return positions * (self.length - 1) / (self.outputs - 1) if self.outputs > 1 else positions * 0
        return positions * self.length / self.outputs if self.scale is None else positions / self.scale

    @property
    def is_identity(self) -> bool:
        """As in PyTorch, most modes ignore a factor that leaves the size as it is."""
        ignores_scale = self.antialias or self.mode not in ("nearest-exact", "bicubic", "lanczos3")
        return self.length == self.outputs and (ignores_scale or self.align_corners or self.scale in (None, 1))

    def band(self) -> Band:
        positions = np.arange(self.outputs, dtype=np.float64)
        if self.mode.startswith("nearest"):
            source = self._to_source(positions + 0.5 * (self.mode == "nearest-exact"))
            nearest = (source if self.scale is None else source * _NUDGE).astype(np.int64)
            return Band(np.minimum(nearest, self.length - 1), None, np.ones((self.outputs, 1)))
        centres = self._to_source(positions) if self.align_corners else self._to_source(positions + 0.5) - 0.5
        if self.mode == "lanczos3":
            return self._normalised(centres, _lanczos, 3)
        radius, shape = (2, _cubic(-0.5 if self.antialias else -0.75)) if self.mode == "bicubic" else (1, _tent)
        if self.antialias:
            # PyTorch places these filters by the centres of pixels even with align_corners.
            return self._normalised(self._to_source(positions + 0.5) - 0.5, shape, radius)
        centres = np.maximum(centres, 0) if radius == 1 else centres
        starts = np.floor(centres).astype(np.int64) + (1 - radius)
        return Band(starts, None, shape(abs(starts[:, None] + np.arange(2 * radius) - centres[:, None])))

    def _normalised(self, centres: Floats, shape: Callable[[Floats], Floats], radius: int) -> Band:
        """Taps outside the image are dropped, and the rest add up to 1."""
        widening = max(float(self._to_source(np.ones(1))[0]), 1) if self.antialias else 1
        starts, stops = (np.floor(centres + side * radius * widening).astype(np.int64) + 1 for side in (-1, 1))
        starts, stops = np.clip(starts, 0, self.length - 1), np.minimum(stops, self.length)
        sources = starts[:, None] + np.arange((stops - starts).max())
        distances = abs(sources - centres[:, None]) / widening
        weights = np.where((sources < stops[:, None]) & (distances < radius), shape(distances), 0)
        totals = weights.sum(1, keepdims=True)
        return Band(starts, stops, weights / np.where(totals == 0, math.inf, totals))


def transposed(band: Band, length: int) -> Band:
    """The adjoint of a band over `length` inputs."""
    (count, taps), inputs = band.weights.shape, np.arange(length)
    sources = band.starts[:, None] + np.arange(taps)
    counts = np.ones(sources.shape, bool) if band.stops is None else sources < band.stops[:, None]
    sources = np.clip(sources, 0, length - 1)
    lasts = sources[:, -1] if band.stops is None else band.stops - 1
    starts, stops = np.searchsorted(lasts, inputs), np.searchsorted(sources[:, 0], inputs, "right")
    pitch = max(int((stops - starts).max()), 1)
    slots = sources * pitch + (np.arange(count)[:, None] - starts[sources])
    weights = np.bincount(slots[counts], band.weights[counts], length * pitch).astype(np.float64)
    return Band(starts, stops, weights.reshape(length, pitch))
