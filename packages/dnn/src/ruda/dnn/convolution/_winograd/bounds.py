"""Decides which outputs of a tile are accurate, so that the others can be computed directly.

The transforms mix all of a tile's inputs, so an output's rounding error follows the tile's largest products and not
those of its own window. An output is kept only if its window's sum of |x·w| is known to reach a *limit*, 1e4 times
that error in float32. Either of two lower bounds on the sum will do: the output's own magnitude, or the *floor* of its
*quad*, a block of 2×2 outputs. The floor is the sum, over any of the channels, of the filter's smallest tap times
the four inputs that all the quad's windows hold.

The error is estimated from the sums' spectrum, and from the *peak*, a bound on the tile's largest product. A limit that
is infinite or NaN is never reached, which covers overflow in the transforms too.
"""

import math
from collections.abc import Sequence

import numpy as np

from ruda.core.dtypes import DType
from ruda.kernels.dsl import Value, where
from ruda.kernels.dsl.arguments import fixed
from ruda.kernels.skeletons.fold import pairwise

# The spectrum's share of the limit, over the root of the number of roundings.
_SPECTRUM_SHARE = 3.5e-4
# The transforms round about as much as a sum of this many channels.
_TRANSFORM_ROUNDINGS = 16
# The peak matters only where outliers cancel between channels, and so leave the spectrum small.
_PEAK_SHARE = 5e-3
# Equal terms round alike, so their errors add up faster than the root. They are also where the lower bounds come
# near the sum, which on other data they are far below. So a bound that may be that near counts for this share only.
_TIGHT_SHARE = 1 / 6
# That is enough for so many roundings. With more, the limit grows as their number does, and not as its root.
_TIGHT_ROUNDINGS = 150
# Denormals are rounded as coarsely as a factor of this many times the least normal number.
_DENORMAL_SCALE = 16


def largest(magnitudes: Sequence[Value]) -> Value:
    """The maximum. It may pass over a NaN, which the spectrum shows anyway."""
    return pairwise(magnitudes, lambda a, b: where(a > b, a, b))


def floor_factor(taps: Sequence[Value], most: Value) -> Value:
    """The smallest of the magnitudes of one channel's taps, of which `most` is the largest, as it enters a floor."""
    return pairwise([*taps, _TIGHT_SHARE * most], lambda a, b: where(a < b, a, b))


def own_floor(output: Value) -> Value:
    """The lower bound that an output gives on its own terms."""
    return _TIGHT_SHARE * abs(output)


def peak_factor(most: Value) -> Value:
    """The largest magnitude among some inputs, or some taps, as it enters the peak."""
    least = _DENORMAL_SCALE * float(np.finfo(most.dtype).tiny)
    return where((most > 0) & (most < least), least, most)


def spectrum_share(terms: int, dtype: DType) -> Value:
    """On the host: the argument of `limit`, for sums that add `terms` channels in a row."""
    roundings = terms + _TRANSFORM_ROUNDINGS
    return fixed(_SPECTRUM_SHARE * (roundings * max(roundings / _TIGHT_ROUNDINGS, 1)) ** 0.5, dtype)


def limit(spectrum: Value, peak: Value, share: Value) -> Value:
    """`spectrum` is what `Transform.to_bounds` makes of the sums' magnitudes, for one quad."""
    return share * spectrum + _PEAK_SHARE * peak


def floor_terms(terms: int) -> int:
    """How many of a window's terms a floor that counts in full may take."""
    return math.ceil(_TIGHT_SHARE * terms)


def tight_limit(limit: Value) -> Value:
    """What a floor of more terms than that must reach, in place of the `limit`."""
    return limit * (1 / _TIGHT_SHARE)


def reaches(lower_bound: Value, limit: Value) -> Value:
    """`lower_bound >= limit`, as a difference, because two infinities compare equal."""
    return lower_bound - limit >= 0
