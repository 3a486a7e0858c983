"""The gamma distribution by Marsaglia and Tsang's method, and counts by Hörmann's transformed rejection."""

import math

from ruda.core.dtypes import int64
from ruda.kernels.dsl import Value, constant, device, exp, floor, log, log1p, minimum, sqrt, where
from ruda.kernels.dsl.intrinsics import polynomial
from ruda.kernels.skeletons.random import Words, centred_uniform, standard_normal, unit_uniform
from ruda.prim.sampling._samplers import RejectionSampler, standard_exponential

# Below this mean a count is found by adding up the probabilities, and is as good as never above the second number.
_SMALL_MEAN, _LARGEST_SMALL_COUNT = 10, 64


def _log_gamma(first: Words, second: Words, shape: Value) -> tuple[Value, Value]:
    """The logarithm of a standard gamma variate, which for a small `shape` may be too small for a float itself."""
    z = standard_normal(first, shape.dtype)[0]
    test, boost = map(standard_exponential, centred_uniform(second, shape.dtype)[:2])
    d = where(shape < 1, shape + 1, shape) - 1 / 3
    t = z / sqrt(9 * d)
    log_v = 3 * log1p(t)
    is_rejected = (t <= -1) | (-test >= z * z / 2 + d * (log_v - t * (3 + t * (3 + t))))
    return log(d) + log_v - where(shape < 1, boost / shape, 0), ~is_rejected


def _log_poisson(excess: Value, k: Value, mean: Value) -> Value:
    """The log of the probability of `k`, which is `mean + excess`, in Loader's form, whose terms stay small."""
    stirling = polynomial(1 / (k * k), (-1 / 1680, 1 / 1260, -1 / 360, 1 / 12)) / k
    for n in (1, 2, 3):
        stirling = where(k == n, math.lgamma(n + 1) - math.log(math.tau * n) / 2 - n * math.log(n) + n, stirling)
    return where(k == 0, -mean, excess - k * log1p(excess / mean) - log(math.tau * k) / 2 - stirling)


@device
def _by_inversion(u: Value, probability: Value, rate: Value, decay: Value) -> Value:
    """0 has that `probability`, and that of `k + 1` is `(rate - decay * k) / (k + 1)` times that of `k`."""
    k = constant(0, u.dtype)
    while u >= probability and k <= _LARGEST_SMALL_COUNT:
        u, probability, k = u - probability, probability * (rate - decay * k) / (k + 1), k + 1
    return k


def _proposal(u: Value, a: Value, b: Value, mean: Value, shift: float) -> tuple[Value, Value, Value]:
    """A count, its excess over the `mean`, and the height of the hat there. A float need not hold the count."""
    margin, whole = 0.5 - abs(u - 0.5), floor(mean)
    step = floor((2 * a / margin + b) * (u - 0.5) + (mean - whole + shift))
    count = where(abs(step) < 2.0**62, whole.astype(int64) + step.astype(int64), -1)
    return count, step - (mean - whole), a / (margin * margin) + b


@device
def _poisson(first: Words, second: Words, mean: Value) -> tuple[Value, Value]:
    u, v = unit_uniform(first, mean.dtype)[:2]
    if mean < _SMALL_MEAN:
        k = _by_inversion(u, exp(-mean), mean, constant(0, mean.dtype)).astype(int64)
        is_accepted = k <= _LARGEST_SMALL_COUNT
    else:
        b = 0.931 + 2.53 * sqrt(mean)
        k, excess, hat = _proposal(u, -0.059 + 0.02483 * b, b, mean, 0.43)
        is_accepted = (abs(u - 0.5) <= 0.43) & (v <= 0.9277 - 3.6224 / (b - 2))
        if not is_accepted and k >= 0:
            height = v * (1.1239 + 1.1328 / (b - 3.4)) / hat
            is_accepted = log(height) <= _log_poisson(excess, k.astype(mean.dtype), mean)
    return k, is_accepted


@device
def _binomial(first: Words, second: Words, n: Value, chance: Value) -> tuple[Value, Value]:
    """It counts the rarer outcome."""
    (u, v), p, trials = unit_uniform(first, n.dtype)[:2], minimum(chance, 1 - chance), n.astype(int64)
    mean = n * p
    if mean < _SMALL_MEAN:
        k = _by_inversion(u, exp(n * log1p(-p)), mean / (1 - p), p / (1 - p)).astype(int64)
        is_accepted = k <= minimum(trials, _LARGEST_SMALL_COUNT)
    else:

        def log_weight(count: Value, excess: Value) -> Value:
            return _log_poisson(excess, count, mean) + _log_poisson(-excess, n - count, n - mean)

        deviation, mode = sqrt(mean * (1 - p)), floor(mean + p)
        b = 1.15 + 2.53 * deviation
        k, excess, hat = _proposal(u, -0.0873 + 0.0248 * b + 0.01 * p, b, mean, 0.5)
        is_accepted = (abs(u - 0.5) <= 0.43) & (v <= 0.92 - 4.2 / b)
        if not is_accepted and k >= 0 and k <= trials:
            height = v * (2.83 + 5.1 / b) * deviation / hat
            is_accepted = log(height) <= log_weight(k.astype(n.dtype), excess) - log_weight(mode, mode - mean)
    return where(chance > 0.5, trials - k, k), is_accepted


# Their parameters are the shape; the mean; and the number of trials and the chance of each.
LOG_GAMMA = RejectionSampler("gamma", _log_gamma, branches=False)
POISSON = RejectionSampler("poisson", _poisson)
BINOMIAL = RejectionSampler("binomial", _binomial)
