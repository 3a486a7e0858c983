"""Operands of a wide range, and a bound for each output that follows from its own terms."""

import numpy as np
import torch

from ruda.core import float16
from tests.fuzz.trial import agree, at_least_single, wide
from tests.support.arrays import exact

NONFINITE = (np.nan, np.inf, -np.inf)


def rough(trial, host, specials=NONFINITE):
    """`host` with a few `specials`, in the trials that have them. In some others, with outliers or a box of zeros."""
    if not host.size or not (trial.has_specials or trial.chance()):
        return host
    host = np.array(host)
    if trial.chance(0.3):
        starts = [trial.integer(0, n - 1) for n in host.shape[2:]]
        host[(slice(None),) * min(host.ndim, 2) + tuple(slice(start, start + 5) for start in starts)] = 0
    outliers = [1e3] if host.dtype == float16 else [1e3, -1e6, 1e20]
    values, count = specials if trial.has_specials and specials else outliers, trial.choice([1, 2, 1 + host.size // 50])
    host.flat[trial.rng.integers(host.size, size=count)] = trial.rng.choice(values, count).astype(host.dtype)
    return host


def _evaluated(function, operands, grad, by):
    leaves = [None if x is None else exact(x).requires_grad_() for x in operands]
    result = function(*leaves)
    return result.detach() if grad is None else torch.autograd.grad(result, leaves[by], exact(grad))[0]


def with_magnitudes(function, *operands, grad=None, by=0):
    """A sum of products in float64, or its gradient `by` one operand; and each output's sum of |terms|."""
    sizes = [None if x is None else abs(x) for x in (*operands, grad)]
    return _evaluated(function, operands, grad, by), abs(wide(_evaluated(function, sizes[:-1], sizes[-1], by)))


def agree_in_windows(tensor, expected, magnitudes, dtype, floor=1.0):
    """NaNs and infinities match. In float32 each output is within 1e-4 of its `magnitudes`, and as `agree` asks."""
    expected = wide(expected)
    largest = max(abs(expected[np.isfinite(expected)]).max(initial=0), floor)
    own = (magnitudes + abs(expected)) * (10 if dtype == at_least_single(dtype) else 1)
    # Outliers can cancel, and then the largest output says nothing of their rounding.
    agree(tensor, expected, dtype, np.minimum(own, np.where(magnitudes > 100 * floor, np.inf, largest)))
