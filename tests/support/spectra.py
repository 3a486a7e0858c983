"""Random signals, and comparison of a Fourier transform with NumPy's in double precision."""

import numpy as np

from ruda import fft
from ruda.core import float32, float64
from tests.support.arrays import normal, on_device

KINDS = ("fft", "ifft", "rfft", "irfft")


def signal(rng, name, *shape, dtype=float32):
    """An operand for the transform `name`: complex unless that takes only real numbers."""
    real = normal(rng, *shape, dtype=dtype)
    return real if name.startswith("rfft") else real + 1j * normal(rng, *shape, dtype=dtype)


def assert_agrees(tensor, expected, dtype=float32):
    """`dtype` is the precision. The bound is that for smooth lengths, which the others meet too."""
    expected = np.asarray(expected)
    wanted = np.result_type(dtype, np.complex64) if np.iscomplexobj(expected) else dtype
    assert (tensor.shape, tensor.dtype) == (expected.shape, wanted)
    error = np.linalg.norm(tensor.numpy() - expected)
    assert error <= (1e-14 if dtype == float64 else 1e-6) * np.linalg.norm(expected)


def check(name, host, *options, layout="contiguous"):
    dtype = float64 if host.real.dtype == float64 else float32
    expected = getattr(np.fft, name)(host.astype(np.complex128 if np.iscomplexobj(host) else float64), *options)
    assert_agrees(getattr(fft, name)(on_device(host, layout), *options), expected, dtype)
