"""Tapering windows. They depend only on their length, so NumPy computes them."""

import numpy as np

from ruda.array._array import Array
from ruda.array._operands import default, taken
from ruda.kernels import get_runtime


def _uploaded(window: np.ndarray) -> Array:
    return taken(window, default(window.dtype, get_runtime()))


def bartlett(M: int) -> Array:
    """The triangular window of `M` points."""
    return _uploaded(np.bartlett(M))


def blackman(M: int) -> Array:
    """The Blackman window of `M` points."""
    return _uploaded(np.blackman(M))


def hamming(M: int) -> Array:
    """The Hamming window of `M` points."""
    return _uploaded(np.hamming(M))


def hanning(M: int) -> Array:
    """The Hann window of `M` points."""
    return _uploaded(np.hanning(M))


def kaiser(M: int, beta: float) -> Array:
    """The Kaiser window of `M` points, which is narrower the larger `beta` is."""
    return _uploaded(np.kaiser(M, beta))
