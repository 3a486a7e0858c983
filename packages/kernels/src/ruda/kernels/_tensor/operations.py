"""The formulas behind `Tensor`'s operators, with a defined result for every input."""

import math
import operator

import numpy as np

from ruda.core.dtypes import UNSIGNED
from ruda.kernels._tensor.signatures import ANY, BITS, INTEGER, NUMBERS, REAL, Operation
from ruda.kernels.dsl import Value, bitcast, constant, device, isnan, sqrt, where
from ruda.kernels.dsl.complex import Complex, exponential, is_finite, larger_part, logarithm
from ruda.kernels.dsl.intrinsics import call, known, wrapping

# NumPy's bound too. Up to here, a complex number's whole powers are products, so that 1j ** 2 is exactly -1.
_LARGEST_EXACT_EXPONENT = 100


_negate, _multiply = wrapping(operator.neg), wrapping(operator.mul)


def harmless(divisor: Value) -> Value:
    """Dividing by 0 traps on a CPU, and so does dividing the lowest integer by -1."""
    return where(divisor == 0 if divisor.dtype.kind == "u" else (divisor == 0) | (divisor == -1), 1, divisor)


def _floor_divide(a: Value, b: Value) -> Value:
    if a.dtype.kind == "f":
        return a // b
    quotient = where(b == 0, 0, a // harmless(b))
    return quotient if a.dtype.kind == "u" else where(b == -1, _negate(a), quotient)


def _remainder(a: Value, b: Value) -> Value:
    return a % (b if a.dtype.kind == "f" else harmless(b))


@device
def _power(base: Value, exponent: Value) -> Value:
    if base.dtype.kind == "f":
        return base**exponent
    lanes = max(base.lanes, exponent.lanes)
    result, square = constant(1, base.dtype, lanes), base
    for bit in range(8 * base.dtype.itemsize):
        result = where((exponent >> constant(bit, base.dtype)) & 1, _multiply(result, square), result)
        square = _multiply(square, square)
    if base.dtype.kind == "u":
        return result
    # As in PyTorch, a negative power truncates to 0 unless the base is 1 or -1.
    return where((exponent < 0) & (base != 1) & (base != -1), 0, result)


@device
def _power_by_cases(base: Value, exponent: Value) -> Value:
    """The usual exponents cost a branch, and no kernel of their own."""
    if exponent == 2:
        return base * base
    if exponent == 3:
        return base * base * base
    if exponent == 0.5:
        return sqrt(base)
    if exponent == -0.5:
        return 1 / sqrt(base)
    if exponent == -1:
        return 1 / base
    if exponent == -2:
        # The square could overflow where its reciprocal is a denormal.
        inverse = 1 / base
        return inverse * inverse
    return base**exponent


def _scalar_power(base: Value, exponent: Value) -> Value:
    if known(exponent) is None:
        return _power_by_cases(base, exponent)
    return base ** int(known(exponent)) if known(exponent) in (0, 1, 2, 3) else base**exponent


def _is_infinite(z: Complex) -> Value:
    return (abs(z.real) == math.inf) | (abs(z.imag) == math.inf)


def _product_as_in_c(a: Complex, b: Complex) -> Complex:
    """`a * b`, except that an infinite factor gives an infinity where both parts would be NaN."""

    def direction(z: Complex) -> Complex:
        is_infinite = _is_infinite(z)
        x, y = (where(is_infinite, call("copysign", abs(p) == math.inf, p), p) for p in (z.real, z.imag))
        return Complex(where(isnan(x), 0, x), where(isnan(y), 0, y))

    product = a * b
    is_lost = isnan(product.real) & isnan(product.imag) & (_is_infinite(a) | _is_infinite(b))
    return where(is_lost, direction(a) * direction(b) * math.inf, product)


def _whole_power(base: Complex, count: Value, is_negative: Value) -> Complex:
    """By NumPy's order of products, on which it depends where an infinite part makes a NaN."""
    one = Complex.of(constant(1, base.real.dtype), 0)
    product, square = where(count & 1, where(is_negative | (count > 3), one * base, base), one), base
    for bit in range(1, _LARGEST_EXACT_EXPONENT.bit_length()):
        square = square * square
        product = where(count >> bit & 1, where((count == 2) & ~is_negative, square, product * square), product)
    return product


def _complex_power(base: Complex, exponent: Complex) -> Complex:
    count = where(abs(exponent.real) < _LARGEST_EXACT_EXPONENT, abs(exponent.real), 0).astype("int32")
    is_whole, is_negative = (exponent.imag == 0) & (count == abs(exponent.real)), exponent.real < 0
    product = _whole_power(base, count, is_negative)
    general = exponential(_product_as_in_c(exponent, logarithm(base)))
    # The product may have left the range although its reciprocal is within it.
    size = larger_part(product.real, product.imag)
    in_range = is_finite(product.real) & is_finite(product.imag) & (size >= float(np.finfo(size.dtype).tiny))
    is_spoiled = is_negative & ~in_range & is_finite(base.real) & is_finite(base.imag) & ~_is_infinite(general)
    result = where(is_whole & ~is_spoiled, where(is_negative, 1 / product, product), general)
    at_zero = where(exponent.real > 0, 0.0, math.nan)
    return where((base == 0) & (exponent != 0), Complex(at_zero, at_zero), result)


def _in_range(count: Value) -> Value:
    return bitcast(count, UNSIGNED[count.dtype.itemsize]) < 8 * count.dtype.itemsize


def _left_shift(a: Value, count: Value) -> Value:
    return where(_in_range(count), wrapping(operator.lshift)(a, where(_in_range(count), count, 0)), 0)


def _right_shift(a: Value, count: Value) -> Value:
    shifted = a >> where(_in_range(count), count, 8 * a.dtype.itemsize - 1)
    return shifted if a.dtype.kind == "i" else where(_in_range(count), shifted, 0)


def _absolute(x: Value) -> Value:
    return where(x < 0, _negate(x), x) if x.dtype.kind == "i" else abs(x)


OPERATIONS = {
    "add": Operation("add", wrapping(operator.add), ANY),
    "sub": Operation("subtract", wrapping(operator.sub), NUMBERS),
    "mul": Operation("multiply", _multiply, ANY),
    "truediv": Operation("divide", operator.truediv, ANY, floats=True),
    "floordiv": Operation("floor_divide", _floor_divide, REAL),
    "mod": Operation("remainder", _remainder, REAL),
    "pow": Operation("power", _power, NUMBERS, on_complex=_complex_power, on_scalar=_scalar_power),
    "and": Operation("bitwise_and", operator.and_, BITS),
    "or": Operation("bitwise_or", operator.or_, BITS),
    "xor": Operation("bitwise_xor", operator.xor, BITS),
    "lshift": Operation("left_shift", _left_shift, INTEGER),
    "rshift": Operation("right_shift", _right_shift, INTEGER),
    "neg": Operation("negative", _negate, NUMBERS),
    "abs": Operation("abs", _absolute, ANY, gives="real"),
    "invert": Operation("invert", operator.invert, BITS),
    "lt": Operation("less", operator.lt, gives="bool"),
    "le": Operation("less_equal", operator.le, gives="bool"),
    "gt": Operation("greater", operator.gt, gives="bool"),
    "ge": Operation("greater_equal", operator.ge, gives="bool"),
    "eq": Operation("equal", operator.eq, ANY, gives="bool"),
    "ne": Operation("not_equal", operator.ne, ANY, gives="bool"),
}
