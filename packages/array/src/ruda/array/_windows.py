"""Tapering windows. They depend only on their length, so NumPy computes them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ruda.array._array import Array
from ruda.array._operands import downloaded, uploaded, wrapped


def _window(function: Callable[..., Any], *parameters: Any) -> Array:
    return wrapped(uploaded(function(*map(downloaded, parameters))))


def bartlett(M: int) -> Array:
    """The triangular window of `M` points."""
    return _window(np.bartlett, M)


def blackman(M: int) -> Array:
    """The Blackman window of `M` points."""
    return _window(np.blackman, M)


def hamming(M: int) -> Array:
    """The Hamming window of `M` points."""
    return _window(np.hamming, M)


def hanning(M: int) -> Array:
    """The Hann window of `M` points."""
    return _window(np.hanning, M)


def kaiser(M: int, beta: float) -> Array:
    """The Kaiser window of `M` points, which is narrower the larger `beta` is."""
    return _window(np.kaiser, M, beta)
