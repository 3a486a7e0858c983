"""The mathematical functions of complex device values, with NumPy's branch cuts."""

import math

from ruda.kernels.dsl import Value, cos, exp, expm1, log1p, sin, sqrt, tanh, where
from ruda.kernels.dsl._complex import Complex, logarithm, polar
from ruda.kernels.dsl._values import call


def _times_i(z: Complex) -> Complex:
    return Complex(-z.imag, z.real)


def _over_i(z: Complex) -> Complex:
    return Complex(z.imag, -z.real)


def _with_sign(size: Value, sign: Value) -> Value:
    return call("copysign", size, sign)


def sign(z: Complex) -> Complex:
    size = abs(z)
    return where(size == 0, 0, z / size)


def exponential(z: Complex) -> Complex:
    return polar(exp(z.real), z.imag)


def exponential_minus_one(z: Complex) -> Complex:
    return Complex(expm1(z.real) * cos(z.imag) - 2 * sin(0.5 * z.imag) ** 2, exponential(z).imag)


def logarithm_of_one_plus(z: Complex) -> Complex:
    general, near_zero = logarithm(Complex(1 + z.real, z.imag)), 0.5 * log1p(z.real * (2 + z.real) + z.imag**2)
    return Complex(where(abs(z.real) + abs(z.imag) < 0.5, near_zero, general.real), general.imag)


def square_root(z: Complex) -> Complex:
    """Only sums of positive terms are formed, and those at a quarter of their size if they could overflow."""
    scale = where(abs(z.real) + abs(z.imag) > 1, 0.25, 1.0)
    large = sqrt(0.5 * (abs(z.real * scale) + abs(z * scale))) * where(scale == 1, 1.0, 2.0)
    small = where(large == 0, 0, abs(z.imag) / (2 * large))
    root = Complex(where(z.real < 0, small, large), _with_sign(where(z.real < 0, large, small), z.imag))
    return where(abs(z.imag) == math.inf, Complex.of(math.inf, z.imag), root)


def _scaled(factor: Value, large: Value) -> Value:
    """Zero times an overflow is zero."""
    return where(factor == 0, factor * _with_sign(factor + 1, large), factor * large)


def hyperbolic_sine(z: Complex) -> Complex:
    return Complex(cos(z.imag) * call("sinh", z.real), _scaled(sin(z.imag), call("cosh", z.real)))


def hyperbolic_cosine(z: Complex) -> Complex:
    return Complex(cos(z.imag) * call("cosh", z.real), _scaled(sin(z.imag), call("sinh", z.real)))


def hyperbolic_tangent(z: Complex) -> Complex:
    """Numerator and denominator are divided by cosh^2 of the real part, which keeps them in range."""
    t, fade, c = tanh(z.real), 1 / call("cosh", z.real), cos(z.imag)
    size = t * t + (c * fade) ** 2
    return Complex(t / size, sin(z.imag) * c * fade * fade / size)


def sine(z: Complex) -> Complex:
    return _over_i(hyperbolic_sine(_times_i(z)))


def cosine(z: Complex) -> Complex:
    return hyperbolic_cosine(_times_i(z))


def tangent(z: Complex) -> Complex:
    return _over_i(hyperbolic_tangent(_times_i(z)))


def _roots_beside(z: Complex) -> tuple[Complex, Complex]:
    """The roots of 1 - z and 1 + z, with the signs of zero that put Kahan's formulas on the right side of a cut."""
    return square_root(Complex(1 - z.real, -z.imag)), square_root(Complex(1 + z.real, z.imag))


def arcsine(z: Complex) -> Complex:
    a, b = _roots_beside(z)
    return Complex(call("atan2", z.real, (a * b).real), call("asinh", (a.conj() * b).imag))


def arccosine(z: Complex) -> Complex:
    a, b = _roots_beside(z)
    return Complex(2 * call("atan2", a.real, b.real), call("asinh", (b.conj() * a).imag))


def hyperbolic_arcsine(z: Complex) -> Complex:
    return _over_i(arcsine(_times_i(z)))


def hyperbolic_arccosine(z: Complex) -> Complex:
    angle = arccosine(z)
    return Complex(abs(angle.imag), _with_sign(angle.real, z.imag))


def hyperbolic_arctangent(z: Complex) -> Complex:
    x, y = abs(z.real), z.imag
    real = 0.25 * log1p(4 * (x / ((1 - x) ** 2 + y * y)))
    return Complex(_with_sign(real, z.real), 0.5 * call("atan2", 2 * y, (1 - x) * (1 + x) - y * y))


def arctangent(z: Complex) -> Complex:
    return _over_i(hyperbolic_arctangent(_times_i(z)))
