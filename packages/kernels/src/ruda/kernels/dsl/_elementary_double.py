"""The common float64 functions for CPUs, whose OpenCL built-ins take up to five times as long as NumPy's.

Each is within 2 units in the last place, denormals and special values included. The polynomials are Chebyshev fits,
with the highest power first. A pair of `high` and `low` is a sum that is more precise than one double.
"""

import math
from functools import partial

from ruda.core.dtypes import float64, uint64
from ruda.kernels.dsl._elementary import at_most, periodic, polynomial, signed_power
from ruda.kernels.dsl._functions import bitcast, constant, where
from ruda.kernels.dsl._values import ON_CPU, Value, builtin

# (exp(r) - 1 - r) / r^2, for |r| <= log(2) / 2.
_EXP = (
    *(2.0914686968086876e-09, 2.5105217004720745e-08, 2.75572736431103e-07, 2.7557255400206422e-06),
    *(2.4801587325547743e-05, 0.00019841269874820627, 0.0013888888888883748, 0.008333333333326136),
    *(0.04166666666666667, 0.1666666666666667, 0.5),
)
# In s^2, for |s| <= 0.172: (2 atanh(s) - 2s) / s^3, and (2 atanh(s) - 2s - 2s^3 / 3) / s^5.
_ATANH = (
    *(0.14617807153417325, 0.15331611722055008, 0.1818289243253687, 0.22222211089379496),
    *(0.28571428626253836, 0.3999999999989889, 0.666666666666667),
)
_ATANH_TAIL = (
    *(0.11724327060846747, 0.11706126464563398, 0.1333480879881234, 0.1538459488700718),
    *(0.18181818336099848, 0.22222222221652765, 0.2857142857142937, 0.4),
)
# In r^2, for |r| <= pi / 4: (sin(r) - r) / r^3, and (cos(r) - 1 + r^2 / 2) / r^4.
_SIN = (
    *(1.5917988979397435e-10, -2.5051129896450185e-08, 2.7557316093198404e-06),
    *(-0.00019841269836740532, 0.008333333333330936, -0.16666666666666666),
)
_COS = (
    *(-1.138254464534925e-11, 2.087614504941318e-09, -2.755731726587808e-07),
    *(2.48015872987544e-05, -0.0013888888888887389, 0.041666666666666664),
)

# Sums. The first term of log(2) is so short that its product with an exponent is exact.
_LOG_2 = (0.6931471805598903, 5.497923018708371e-14)
_HALF_PI = (1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33)
_TWO_THIRDS = (0.6666666666666666, 3.700743415417188e-17)
_LOG2_E, _LOG10_E = (1.4426950408889634, 2.0355273740931033e-17), (0.4342944819032518, 1.098319650216765e-17)
_LARGEST_ANGLE = 2.0**30
# Adding this rounds to a whole number, which then stands in the low bits of the sum.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2.0**52, 0x4338000000000000
_ONE_BITS, _SQRT_HALF_BITS = 0x3FF0000000000000, 0x3FE6A09E667F3BCD
_UNDERFLOW, _OVERFLOW = -746.0, 710.0

_fma, _copysign = partial(builtin, "fma"), partial(builtin, "copysign")


def _nearest(x: Value) -> Value:
    return (x + _ROUNDER) - _ROUNDER


def _two_to(n: Value) -> Value:
    return bitcast(bitcast(n + (_ROUNDER + 1023), uint64) << 52, float64)


def _scaled(x: Value, n: Value) -> Value:
    """`x * 2 ** n` in two steps, since the factor alone may be out of range."""
    half = _nearest(0.5 * n)
    return x * _two_to(half) * _two_to(n - half)


def _sum(large: Value | float, small: Value) -> tuple[Value, Value]:
    high = large + small
    return high, (large - high) + small


def _reduced(x: Value, x_low: Value | None = None) -> tuple[Value, Value, Value]:
    """`n`, `high` and `low` such that `exp(x + x_low)` is `2 ** n * (1 + high + low)`."""
    n = _nearest(x * _LOG2_E[0])
    high, low = x - n * _LOG_2[0], n * -_LOG_2[1] if x_low is None else x_low - n * _LOG_2[1]
    r = high + low
    return n, high, r * r * polynomial(r, _EXP) + low


def _exp(x: Value) -> Value:
    # Computing a result that underflows would take a slow path of the CPU.
    vanishes = x < _UNDERFLOW
    n, high, low = _reduced(at_most(where(vanishes, 0, x), _OVERFLOW))
    return where(vanishes, 0, _scaled(1 + (high + low), n))


def _half_expm1(x: Value) -> tuple[Value, Value]:
    n, high, low = _reduced(x)
    half = _two_to(n - 1)
    rough, rest = _sum(half - 0.5, half * high)
    return rough, half * low + rest


def _expm1(x: Value) -> Value:
    high, low = _half_expm1(at_most(where(x < -40, -40, x), _OVERFLOW))
    return where(abs(x) < 2.0**-54, x, 2 * (high + low))


def _tanh(x: Value) -> Value:
    high, low = _sum(*_half_expm1(at_most(2 * abs(x), 40)))
    below, below_low = _sum(1, high)
    inverse = 1 / below
    rough = high * inverse
    rest = _fma(-rough, below, high) + (low - rough * (below_low + low))
    return where(abs(x) < 2.0**-27, x, _copysign(rest * inverse + rough, x))


def _split(x: Value) -> tuple[Value, Value]:
    """`e` and a small `f` such that a positive, finite `x` is `2 ** e * (1 + f)`."""
    denormal = x < 2.0**-1022
    bits = bitcast(where(denormal, x * 2.0**52, x), uint64) + (_ONE_BITS - _SQRT_HALF_BITS)
    e = bitcast(bits >> 52 | _ROUNDER_BITS, float64) - (_ROUNDER + 1023)
    return where(denormal, e - 52, e), bitcast((bits & 2**52 - 1) + _SQRT_HALF_BITS, float64) - 1


def _where_regular(x: Value, logarithm: Value) -> Value:
    return where((x > 0) & (x < math.inf), logarithm, where(x == 0, -math.inf, where(x < 0, math.nan, x)))


def _log(x: Value, correction: Value | None = None) -> Value:
    e, f = _split(x)
    s, half_square = f / (2 + f), 0.5 * f * f
    small = e * _LOG_2[1] if correction is None else e * _LOG_2[1] + correction
    small = s * (s * s * polynomial(s * s, _ATANH) + half_square) + small
    return _where_regular(x, e * _LOG_2[0] + (f - (half_square - small)))


def _log1p(x: Value) -> Value:
    rounded = 1 + x
    return where(rounded == 1, x, _log(rounded, (x - (rounded - 1)) / rounded))


def _long_log(x: Value) -> tuple[Value, Value]:
    """The logarithm of a positive `x`, to 64 bits."""
    e, f = _split(x)
    scale = 1 / (2 + f)
    s = f * scale
    s_low, square = _fma(-s, f, f - 2 * s) * scale, s * s
    cube = square * s
    cube_low = _fma(square, s, -cube) + _fma(s, s, -square) * s
    term = cube * _TWO_THIRDS[0]
    term_low = _fma(cube, _TWO_THIRDS[0], -term) + (cube * _TWO_THIRDS[1] + cube_low * _TWO_THIRDS[0])
    first, first_low = _sum(e * _LOG_2[0], 2 * s)
    second, second_low = _sum(first, term)
    small = (first_low + second_low) + (term_low + e * _LOG_2[1]) + 2 * s_low * (1 + square * (1 + square))
    return _sum(second, cube * square * polynomial(square, _ATANH_TAIL) + small)


def _scaled_log(factor: tuple[float, float], x: Value) -> Value:
    high, low = _long_log(x)
    return _where_regular(x, _fma(high, factor[0], high * factor[1] + low * factor[0]))


def _pow(x: Value, y: Value) -> Value:
    high, low = _long_log(abs(x))
    high = _where_regular(abs(x), high)
    product = y * high
    in_range = (product > _UNDERFLOW) & (product < _OVERFLOW)
    n, high, low = _reduced(where(in_range, product, 0), where(in_range, _fma(y, high, -product) + y * low, 0))
    rough, rest = _sum(1, high)
    size = where(in_range, _scaled(rough + (rest + low), n), where(product < 0, 0, product * math.inf))
    return signed_power(x, y, size)


def _quarter_turns(x: Value) -> tuple[Value, Value, Value]:
    """How many are nearest to `x`, in the low bits of an integer, and the sine and cosine of the rest."""
    r, shifted = x, x * (2 / math.pi) + _ROUNDER
    for term in _HALF_PI:
        r = _fma(shifted - _ROUNDER, -term, r)
    square = r * r
    sine, cosine = square * polynomial(square, _SIN) * r + r, (square * polynomial(square, _COS) - 0.5) * square + 1
    return bitcast(shifted, uint64), sine, cosine


def _tan(x: Value) -> Value:
    turns, sine, cosine = _quarter_turns(x)
    is_odd = turns & 1 != 0
    return where(x == 0, x, where(is_odd, -cosine, sine) / where(is_odd, sine, cosine))


def _sine(quarters: int, x: Value) -> Value:
    """Of `x` and so many more quarter turns."""
    turns, sine, cosine = _quarter_turns(x)
    quadrant = turns + quarters
    result = bitcast(bitcast(where(quadrant & 1 != 0, cosine, sine), uint64) ^ (quadrant >> 1 << 63), float64)
    return result if quarters else where(x == 0, x, result)


def _hypot(x: Value, y: Value) -> Value:
    x, y = abs(x), abs(y)
    is_large, is_small = x + y > 2.0**500, x + y < 2.0**-500

    def scaled(z: Value, factor: float) -> Value:
        return z * where(is_large, constant(1 / factor, float64), where(is_small, constant(factor, float64), 1))

    a, b = scaled(x, 2.0**600), scaled(y, 2.0**600)
    return where((x == math.inf) | (y == math.inf), math.inf, scaled(builtin("sqrt", a * a + b * b), 2.0**-600))


ON_CPU[float64] = {
    "exp": _exp,
    "expm1": _expm1,
    "tanh": _tanh,
    "log": _log,
    "log1p": _log1p,
    "log2": partial(_scaled_log, _LOG2_E),
    "log10": partial(_scaled_log, _LOG10_E),
    "pow": _pow,
    "sin": partial(periodic, "sin", partial(_sine, 0), _LARGEST_ANGLE),
    "cos": partial(periodic, "cos", partial(_sine, 1), _LARGEST_ANGLE),
    "tan": partial(periodic, "tan", _tan, _LARGEST_ANGLE),
    "hypot": _hypot,
}
