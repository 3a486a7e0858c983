"""The convolution and the correlation of two sequences."""

from ruda import prim
from ruda.array._array import Array
from ruda.array._operands import ArrayLike, wrapped
from ruda.array._products import conjugated, factors
from ruda.core import ShapeError


def convolve(a: ArrayLike, v: ArrayLike, mode: str = "full") -> Array:
    """`out[i] = sum(a[j] * v[i - j])`, where they overlap at all ("full"), wholly ("valid"), or in the middle ("same").

    The sums are direct, as NumPy's are. For two long sequences a product of `fft`s is faster.
    """
    x, y = (each if each.ndim else each[None] for each in factors(a, v))
    return wrapped(prim.convolve(x, y, mode))


def correlate(a: ArrayLike, v: ArrayLike, mode: str = "valid") -> Array:
    """`out[i] = sum(a[i + j] * conj(v[j]))`, with the modes of `convolve`."""
    x, y = factors(a, v)
    if (x.ndim, y.ndim) != (1, 1):
        raise ShapeError(f"correlate: a and v must be vectors, got shapes {x.shape} and {y.shape}")
    if mode == "same" and x.size < y.size:
        # Where there are two middles, NumPy then takes the later.
        return convolve(x[::-1], conjugated(y), mode)[::-1]
    return convolve(x, conjugated(y)[::-1], mode)
