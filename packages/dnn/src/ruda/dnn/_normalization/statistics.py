"""A row's mean and variance, also where the mean is far beyond the spread or the squares are out of range."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ruda.core.dtypes import float16
from ruda.kernels.dsl import Value, constant, device, maximum, sqrt, where
from ruda.kernels.dsl.complex import is_finite
from ruda.kernels.skeletons import Row


class Statistics(NamedTuple):
    """Those of `x * gain`, whose mean is `rough + residue`."""

    gain: Value
    rough: Value
    residue: Value
    variance: Value


def about_mean(row: Row, gain: Value) -> Statistics:
    rough = row.sum(lambda at: at.x * gain) / row.length
    # The second pass also finds the first one's rounding error, which beside a large mean is not small.
    left, squares = row.sums(2, lambda at: (at.x * gain - rough, (at.x * gain - rough) ** 2))
    residue = left / row.length
    return Statistics(gain, rough, residue, maximum(squares / row.length - residue * residue, 0))


def about_zero(row: Row, gain: Value) -> Statistics:
    zero = constant(0, gain.dtype, gain.lanes)
    return Statistics(gain, zero, zero, row.sum(lambda at: (at.x * gain) ** 2) / row.length)


def gain_for(mean: Value, variance: Value, eps: Value) -> Value:
    """1, or the power of two that mends squares which overflowed or underflowed: for float32, 2^-88 or 2^88."""
    widest = np.finfo(eps.dtype).maxexp
    step, least = 2.0 ** (widest * 11 // 16), 2.0 ** -(widest * 3 // 4)
    one, is_tiny = constant(1, eps.dtype, variance.lanes), (variance + eps < least) & (abs(mean) < 1)
    return where(is_finite(variance), where(is_tiny, step, one), 1 / step)


@device
def within_range(row: Row, eps: Value, measure: Callable[[Row, Value], Statistics]) -> Statistics:
    """`measure` with a gain of 1 and, if that will not do, with another."""
    gain, rough, residue, variance = measure(row, constant(1, eps.dtype, row.abreast))
    if row.problem.operands[0].data.dtype != float16:
        wanted = gain_for(rough, variance, eps)
        if row.anywhere(wanted != 1):
            gain, rough, residue, variance = measure(row.seldom, wanted)
    return Statistics(gain, rough, residue, variance)


def reciprocal_spread(variance: Value, eps: Value, gain: Value) -> Value:
    """`1 / sqrt(variance + eps)` for data that has been multiplied by `gain`, which `eps` has not."""
    return 1 / where(variance == 0, sqrt(eps) * gain, sqrt(variance + eps * gain * gain))


def mean_error(offset: Value, mean: Value, rstd: Value) -> Value:
    """What rounding took from a saved `mean`, given the average `offset` of `(x - mean) * rstd`, and in its units."""
    return where(abs(offset) <= 2 * float(np.finfo(mean.dtype).eps) * abs(mean) * rstd, offset, 0)
