"""Control of rounding and of underflow in kernels."""

import math

import ml_dtypes

from ruda.core.dtypes import DType, float32, uint32
from ruda.kernels.dsl import Value, bitcast, constant, exp, group_size, where

LOG2_E = math.log2(math.e)
# Some CPUs are a hundred times slower on denormals. Powers of two below these are flushed, which leaves room for
# the products of those that are not.
LEAST_EXPONENT, _LEAST_DOUBLE_EXPONENT = -118, -900
# 2^x on [-0.5, 0.5], from the highest power down. Interpolated at Chebyshev's nodes; the error is under 1e-7.
_EXP2 = (1.5461444e-4, 1.3400428e-3, 9.6180567e-3, 5.5503272e-2, 2.4022651e-1, 6.9314721e-1, 1.0)
# Adding this rounds a float32 to a whole number, and leaves its distance from the least exponent in the low bits. As
# the bits of an exponent, those give 0 for the least, and otherwise a power that lacks the headroom.
_ROUNDER, _HEADROOM = 1.5 * 2**23 - LEAST_EXPONENT, 2.0 ** (127 + LEAST_EXPONENT)


def fraction_bits(dtype: DType) -> int:
    return int(ml_dtypes.finfo(dtype).nmant)  # type: ignore[no-untyped-call]


def rounded_product(a: Value, b: Value) -> Value:
    """`a * b` with the same rounding in every kernel, whether or not a compiler fuses it with a later sum.

    The zero is what it fuses with. No compiler may drop that, since adding it turns -0 into 0.
    """
    return a * b + 0.0


def flushed_exp2(x: Value, least: Value | int = LEAST_EXPONENT) -> Value:
    """`2 ** x` on a CPU, for `x` up to about 0. In float32 it is 0 below `least`, which is `LEAST_EXPONENT` or more."""
    if x.dtype != float32:
        return exp(where(x < _LEAST_DOUBLE_EXPONENT, -math.inf, x) * math.log(2))
    x = where(x < least, LEAST_EXPONENT, x)
    rounded = x + _ROUNDER
    rest, result = x - (rounded - _ROUNDER), constant(_EXP2[0] * _HEADROOM, float32)
    for coefficient in _EXP2[1:]:
        result = result * rest + coefficient * _HEADROOM
    return result * bitcast(bitcast(rounded, uint32) << 23, float32)


def exp_beside_one(x: Value) -> Value:
    """`exp(x)` as a term of a sum that also holds a 1, and no larger term."""
    return flushed_exp2(x * LOG2_E) if group_size() == 1 and x.dtype == float32 else exp(x)
