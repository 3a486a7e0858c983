"""The mathematical functions of complex device values.

Branch cuts, infinities and NaNs are NumPy's, which are mostly those of C's Annex G. No step overflows unless the result
does.
"""

import math

import numpy as np

from ruda.kernels.dsl import Value, cos, exp, expm1, isnan, log, log1p, sin, sqrt, tanh, where
from ruda.kernels.dsl.complex import Complex, exp_limit, is_finite, larger_part, logarithm, range_factor, times_exp
from ruda.kernels.dsl.intrinsics import call


def _times_i(z: Complex) -> Complex:
    return Complex(-z.imag, z.real)


def _over_i(z: Complex) -> Complex:
    return Complex(z.imag, -z.real)


def _with_sign(size: Value | float, sign: Value) -> Value:
    return call("copysign", size, sign)


def _is_infinite(x: Value) -> Value:
    return abs(x) == math.inf


def _is_far(z: Complex) -> Value:
    """Whether 1 is lost beside `z`, so that a function has its asymptotic form."""
    bound = 1 / float(np.finfo(z.real.dtype).eps)
    return (abs(z.real) > bound) | (abs(z.imag) > bound)


def sign(z: Complex) -> Complex:
    scaled = z * range_factor(z.real, z.imag)
    x_is_infinite, y_is_infinite = _is_infinite(z.real), _is_infinite(z.imag)
    on_axis = where(x_is_infinite, Complex.of(_with_sign(1, z.real), 0), Complex.of(0, _with_sign(1, z.imag)))
    return where(z == 0, 0, where(x_is_infinite ^ y_is_infinite, on_axis, scaled / abs(scaled)))


def reciprocal(z: Complex) -> Complex:
    """Unlike `1 / z`, it is NaN at zero."""
    return where(z == 0, Complex.of(math.nan, math.nan), 1 / z)


def exponential_minus_one(z: Complex) -> Complex:
    x, c, s = z.real, cos(z.imag), sin(z.imag)
    real, imag = times_exp(x, c, s)
    near = expm1(x) * c - 2 * sin(0.5 * z.imag) ** 2
    return Complex(where(x > exp_limit(x), real, near), where(is_finite(x), imag, exp(x) * s))


def logarithm_of_one_plus(z: Complex) -> Complex:
    general, near_zero = logarithm(Complex(1 + z.real, z.imag)), 0.5 * log1p(z.real * (2 + z.real) + z.imag**2)
    return Complex(where(abs(z.real) + abs(z.imag) < 0.5, near_zero, general.real), general.imag)


def square_root(z: Complex) -> Complex:
    """Only sums of positive terms are formed."""
    factor = range_factor(z.real, z.imag)
    large = sqrt(0.5 * (abs(z.real * factor) + abs(z * factor))) / sqrt(factor)
    small = where(large == 0, 0, abs(z.imag) / (2 * large))
    root = Complex(where(z.real < 0, small, large), _with_sign(where(z.real < 0, large, small), z.imag))
    return where(_is_infinite(z.imag), Complex.of(math.inf, z.imag), root)


def _times_sinh_and_cosh(x: Value, of_sinh: Value, of_cosh: Value) -> tuple[Value, Value]:
    """`sinh(x)` and `cosh(x)`, each times a factor. A zero times an infinity or a NaN is zero."""
    is_large, sinh = ~(abs(x) < exp_limit(x)), call("sinh", x)
    odd, even = times_exp(abs(x), of_sinh * _with_sign(1, x), of_cosh, scale=0.5)
    near = where(x == 0, x * _with_sign(1, of_sinh), of_sinh * sinh)
    return where(is_large, odd, near), where(is_large, even, of_cosh * call("cosh", x))


def hyperbolic_sine(z: Complex) -> Complex:
    real, imag = _times_sinh_and_cosh(z.real, cos(z.imag), sin(z.imag))
    return Complex(where(_is_infinite(z.real) & ~is_finite(z.imag), math.inf, real), imag)


def hyperbolic_cosine(z: Complex) -> Complex:
    imag, real = _times_sinh_and_cosh(z.real, sin(z.imag), cos(z.imag))
    return Complex(where(_is_infinite(z.real) & ~is_finite(z.imag), math.inf, real), imag)


def hyperbolic_tangent(z: Complex) -> Complex:
    """Numerator and denominator are divided by cosh^2 of the real part, which keeps them in range."""
    x, y = z.real, z.imag
    t, fade, c = tanh(x), 1 / call("cosh", x), cos(y)
    size = t * t + (c * fade) ** 2
    real, imag = where(x == 0, x, t / size), where(y == 0, y, sin(y) * c * fade * fade / size)
    return where(_is_infinite(x) & ~is_finite(y), Complex(t, _with_sign(0, y)), Complex(real, imag))


def sine(z: Complex) -> Complex:
    """Where C leaves the sign of an infinity open, NumPy's is plus."""
    result = _over_i(hyperbolic_sine(_times_i(z)))
    return Complex(result.real, where(is_finite(z.real), result.imag, abs(result.imag)))


def cosine(z: Complex) -> Complex:
    return hyperbolic_cosine(_times_i(z))


def tangent(z: Complex) -> Complex:
    return _over_i(hyperbolic_tangent(_times_i(z)))


def _roots_beside(z: Complex) -> tuple[Complex, Complex]:
    """The roots of 1 - z and 1 + z, with the signs of zero that put Kahan's formulas on the right side of a cut."""
    return square_root(Complex(1 - z.real, -z.imag)), square_root(Complex(1 + z.real, z.imag))


def _height(z: Complex, sinh: Value) -> Value:
    """The imaginary part of `arcsin(z)`, given its hyperbolic sine, which may have overflowed far from zero."""
    size = where(_is_far(z), logarithm(z).real + math.log(2), call("asinh", sinh))
    return _with_sign(size, z.imag)


def arcsine(z: Complex) -> Complex:
    a, b = _roots_beside(z)
    real = call("atan2", z.real, where(_is_far(z), abs(z.imag), (a * b).real))
    is_tiny = larger_part(z.real, z.imag) < float(np.finfo(z.real.dtype).eps)
    result = Complex(where(z.real == 0, z.real, real), _height(z, (a.conj() * b).imag))
    return where(is_tiny & ~isnan(z.real), z, result)


def arccosine(z: Complex) -> Complex:
    a, b = _roots_beside(z)
    real = where(_is_far(z), call("atan2", abs(z.imag), z.real), 2 * call("atan2", a.real, b.real))
    return Complex(where(z.real == 0, math.pi / 2, real), -_height(z, (b.conj() * a).imag))


def hyperbolic_arcsine(z: Complex) -> Complex:
    return _over_i(arcsine(_times_i(z)))


def hyperbolic_arccosine(z: Complex) -> Complex:
    angle = arccosine(z)
    return Complex(abs(angle.imag), _with_sign(angle.real, z.imag))


def hyperbolic_arctangent(z: Complex) -> Complex:
    x, y, is_far = abs(z.real), z.imag, _is_far(z)
    real = 0.25 * log1p(4 * (x / ((1 - x) ** 2 + y * y)))
    # Beside the pole, the square of `y` may underflow.
    real = where((x == 1) & (abs(y) < float(np.finfo(y.dtype).eps)), 0.5 * (math.log(2) - log(abs(y))), real)
    real = where((x == 0) | _is_infinite(x) | _is_infinite(y), 0, where(is_far, (1 / z).real, real))
    imag = where(is_far & ~isnan(y), _with_sign(math.pi / 2, y), 0.5 * call("atan2", 2 * y, (1 - x) * (1 + x) - y * y))
    return Complex(_with_sign(real, z.real), where(isnan(x) & is_finite(y), math.nan, imag))


def arctangent(z: Complex) -> Complex:
    return _over_i(hyperbolic_arctangent(_times_i(z)))
