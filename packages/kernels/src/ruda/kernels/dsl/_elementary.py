"""The common float32 functions for CPUs, whose OpenCL built-ins take several times as long as memory does.

Each is within 3 units in the last place, or 5 for `tan` and `pow`, denormals and special values included. The
polynomials are minimax fits, with the highest power first.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

from ruda.core.dtypes import float32, int32, uint32
from ruda.kernels.dsl._functions import bitcast, reduce_lanes, where
from ruda.kernels.dsl._rewrite import device
from ruda.kernels.dsl._trace import current
from ruda.kernels.dsl._values import ON_CPU, Value, as_value, builtin

# (exp(r) - 1 - r) / r^2, for |r| <= log(2) / 2. The second keeps the relative error of exp(r) - 1 small too.
_EXP = (0.0013814467, 0.008368781, 0.041668393, 0.1666652, 0.49999994)
_EXPM1 = (0.00019914302, 0.0013941103, 0.008333273, 0.041666355, 0.16666667, 0.5)
# (log(1 + f) - f) / f^2, for 1 + f within a factor of sqrt(2) of 1.
_LOG = (-0.078233816, 0.13004833, -0.13208795, 0.14163469, -0.1661115, 0.20003016, -0.25001523, 0.33333308, -0.49999988)
# In s^2: (2 atanh(s) - 2s) / s^3, for |s| <= 0.172; and (sin(s) - s) / s^3, for |s| <= pi / 2.
_ATANH = (0.29872152, 0.39977527, 0.66666776)
_SIN = (2.60836e-06, -0.00019810876, 0.008333085, -0.1666666)
# erf(x) / x - 1 in x^2, up to 1; and log(erfc(x)) in x - 1, up to 4.
_ERF_NEAR = (7.889123e-05, -0.0008020842, 0.0051895357, -0.026854444, 0.112836, -0.37612626, 0.12837917)
_ERF_FAR = (0.00018557403, -0.0018261633, 0.009890892, -0.041500688, -0.8431183, -2.6389668, -1.8496056)

# Sums whose leading terms are so short that their products with a small integer are exact.
_LOG_2 = (0.69317626953125, -2.9088971132296138e-05)
_HALF_PI = (1.57080078125, -4.453584551811218e-06, -8.706138032721356e-10, 6.223371969669989e-14)
_LARGEST_ANGLE = 4096.0
# Adding this rounds to a whole number, which then stands in the low bits of the sum.
_ROUNDER, _ROUNDER_BITS = 12582912.0, 0x4B400000
_SQRT_HALF_BITS = 0x3F3504F3
_UNDERFLOW, _OVERFLOW = -104.0, 89.0

_fma, _copysign = partial(builtin, "fma"), partial(builtin, "copysign")


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Estrin's scheme. Horner's rule is one long chain, on whose latency a CPU would wait."""
    terms: list[Any] = list(reversed(coefficients))
    while len(terms) > 1:
        terms = [low if high is None else high * x + low for low, high in zip_longest(terms[::2], terms[1::2])]
        x = x * x
    return as_value(terms[0])


def _exp_near_zero(r: Value) -> Value:
    return 1 + (r * r * polynomial(r, _EXP) + r)


def at_most(x: Value, bound: float) -> Value:
    return where(x > bound, bound, x)


def _nearest(x: Value) -> tuple[Value, Value]:
    """The nearest whole number, as a float and as an integer."""
    shifted = x + _ROUNDER
    return shifted - _ROUNDER, bitcast(bitcast(shifted, uint32) - _ROUNDER_BITS, int32)


def _two_to(power: Value) -> Value:
    return bitcast((bitcast(power, uint32) + 127) << 23, float32)


def _scaled(x: Value, n: Value, power: Value) -> Value:
    """`x * 2 ** power` in two steps, since the factor alone may be out of range. `n` is `power` as a float."""
    half = power >> 1
    product = x * _two_to(half) * _two_to(power - half)
    return Value(current().emit("scale", x._node.type, x._node, n._node, product._node))


def _exp(x: Value) -> Value:
    # Computing a result that underflows would take a slow path of the CPU.
    vanishes = x < _UNDERFLOW
    x = at_most(where(vanishes, 0, x), _OVERFLOW)
    n, power = _nearest(x * math.log2(math.e))
    r = x - n * _LOG_2[0] - n * _LOG_2[1]
    return where(vanishes, 0, _scaled(_exp_near_zero(r), n, power))


def _expm1_in_range(x: Value) -> Value:
    n, power = _nearest(x * math.log2(math.e))
    r = x - n * _LOG_2[0] - n * _LOG_2[1]
    half = _two_to(power - 1)
    return 2 * (half * (r * r * polynomial(r, _EXPM1) + r) + (half - 0.5))


def _expm1(x: Value) -> Value:
    return where(abs(x) < 2.0**-25, x, _expm1_in_range(at_most(where(x < -20, -20, x), _OVERFLOW)))


def _tanh(x: Value) -> Value:
    grown = _expm1_in_range(at_most(2 * abs(x), 20))
    return where(abs(x) < 2.0**-13, x, _copysign(grown / (grown + 2), x))


def _split(x: Value) -> tuple[Value, Value]:
    """`e` and a small `f` such that a positive, finite `x` is `2 ** e * (1 + f)`."""
    denormal = x < 2.0**-126
    bits = bitcast(where(denormal, x * 2.0**23, x), uint32)
    power = bitcast(bits - _SQRT_HALF_BITS, int32) >> 23
    near_one = bitcast(bits - (bitcast(power, uint32) << 23), float32)
    return power.astype(float32) - where(denormal, 23.0, 0.0), near_one - 1


def _where_regular(x: Value, logarithm: Value) -> Value:
    # The square root is NaN or infinite just where the logarithm is, and runs on an idle unit.
    return where((x > 0) & (x < math.inf), logarithm, where(x == 0, -math.inf, builtin("sqrt", x)))


def _log(x: Value, correction: Value | None = None) -> Value:
    e, f = _split(x)
    small = e * _LOG_2[1] if correction is None else e * _LOG_2[1] + correction
    return _where_regular(x, e * _LOG_2[0] + (f + (f * f * polynomial(f, _LOG) + small)))


def _log1p(x: Value) -> Value:
    rounded = 1 + x
    return where(rounded == 1, x, _log(rounded, (x - (rounded - 1)) / rounded))


def _log2(x: Value) -> Value:
    e, f = _split(x)
    return _where_regular(x, (f * f * polynomial(f, _LOG) + f) * math.log2(math.e) + e)


def _long_log(x: Value) -> tuple[Value, Value]:
    """The logarithm of a positive `x` as a sum of two floats."""
    e, f = _split(x)
    scale = 1 / (2 + f)
    s = f * scale
    s_low = _fma(-s, f, f - 2 * s) * scale
    rough = e * _LOG_2[0] + 2 * s
    rest = (e * _LOG_2[0] - rough + 2 * s) + (s * s * s * polynomial(s * s, _ATANH) + (e * _LOG_2[1] + 2 * s_low))
    high = rough + rest
    return high, rough - high + rest


def _pow(x: Value, y: Value) -> Value:
    high, low = _long_log(abs(x))
    high = _where_regular(abs(x), high)
    product = y * high
    in_range = (product > _UNDERFLOW) & (product < _OVERFLOW)
    t, t_low = where(in_range, product, 0), where(in_range, _fma(y, high, -product) + y * low, 0)
    n, power = _nearest(t * math.log2(math.e))
    r_high, r_low = t - n * _LOG_2[0], t_low - n * _LOG_2[1]
    r, rough = r_high + r_low, 1 + r_high
    size = _scaled(rough + ((1 - rough + r_high) + (r * r * polynomial(r, _EXPM1) + r_low)), n, power)
    size = where(in_range, size, where(product < 0, 0, product * math.inf))
    return signed_power(x, y, size)


def signed_power(x: Value, y: Value, size: Value) -> Value:
    """`x ** y` with C's special cases, given `abs(x) ** y`."""
    is_whole, is_even = builtin("rint", y) == y, builtin("rint", 0.5 * y) == 0.5 * y
    signed = where(is_whole, where(is_even, size, _copysign(size, x)), where((x < 0) & (x > -math.inf), math.nan, size))
    return where((y == 0) | (x == 1) | ((x == -1) & is_whole & is_even), 1, signed)


def _sine_after(x: Value, quarters: Value, flips: Value) -> Value:
    """The sine of `x` less some quarter turns, negated if `flips` is odd."""
    for term in _HALF_PI:
        x = x - quarters * term
    sine = x * x * polynomial(x * x, _SIN) * x + x
    return bitcast(bitcast(sine, uint32) ^ (bitcast(flips, uint32) << 31), float32)


def _sin(x: Value) -> Value:
    n, flips = _nearest(x * (1 / math.pi))
    return where(x == 0, x, _sine_after(x, 2 * n, flips))


def _cos(x: Value) -> Value:
    n, flips = _nearest(x * (1 / math.pi) - 0.5)
    return _sine_after(x, 2 * n + 1, ~flips)


@device
def periodic(name: str, for_small_angles: Callable[[Value], Value], largest: float, x: Value) -> Value:
    result, is_large = for_small_angles(x), abs(x) > largest
    if reduce_lanes(is_large, lambda a, b: a | b):
        result = where(is_large, builtin(name, x), result)
    return result


def _erf(x: Value) -> Value:
    size = at_most(abs(x), 4)
    exponent = polynomial(size - 1, _ERF_FAR)
    n, power = _nearest(exponent * math.log2(math.e))
    far = 1 - _exp_near_zero(exponent - n * math.log(2)) * _two_to(power)
    return where(size < 1, x * polynomial(size * size, _ERF_NEAR) + x, _copysign(far, x))


ON_CPU[float32] = dict(
    exp=_exp,
    expm1=_expm1,
    tanh=_tanh,
    log=_log,
    log1p=_log1p,
    log2=_log2,
    pow=_pow,
    erf=_erf,
    sin=partial(periodic, "sin", _sin, _LARGEST_ANGLE),
    cos=partial(periodic, "cos", _cos, _LARGEST_ANGLE),
    tan=partial(periodic, "tan", lambda x: _sin(x) / _cos(x), _LARGEST_ANGLE),
)
