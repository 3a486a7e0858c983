"""Powers of two that bring floats into range. Multiplying by one rounds nothing."""

import functools

import numpy as np

from ruda.core.dtypes import UNSIGNED
from ruda.kernels.dsl import Value, bitcast, where


def larger(a: Value, b: Value) -> Value:
    """One instruction, where `maximum` takes three to pass a NaN on."""
    return where(a > b, a, b)


def clamped(x: Value, low: float, high: float) -> Value:
    """A NaN becomes `low`."""
    return where(x > low, where(x < high, x, high), low)


def unit_of(*parts: Value) -> Value:
    """The power of two at or below the largest part, as far as it and its reciprocal are normal numbers."""
    dtype = parts[0].dtype
    info, bits = np.finfo(dtype), UNSIGNED[dtype.itemsize]
    powers = (bitcast(bitcast(part, bits) & ((2**info.nexp - 1) << info.nmant), dtype) for part in parts)
    return clamped(functools.reduce(larger, powers), float(info.tiny), 1 / float(info.tiny))


def reciprocal_of(unit: Value) -> Value:
    """`1 / unit` without a division, for a result of `unit_of`."""
    info = np.finfo(unit.dtype)
    return bitcast((2 * (info.maxexp - 1) << info.nmant) - bitcast(unit, UNSIGNED[unit.dtype.itemsize]), unit.dtype)
