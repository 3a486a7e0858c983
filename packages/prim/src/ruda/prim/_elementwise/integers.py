"""Divisors, multiples and bits of integers."""

import operator
from dataclasses import dataclass

from ruda.core.dtypes import UNSIGNED, uint8
from ruda.kernels.dsl import Value, bitcast, constant, device, reduce_lanes, where
from ruda.kernels.elementwise import INTEGER, OPERATIONS, Described, Operation, Signature, harmless
from ruda.prim._elementwise.functions import binary, unary


def _magnitude(x: Value) -> Value:
    """It is unsigned, so even the lowest integer has one."""
    return bitcast(OPERATIONS["abs"].formula(x), UNSIGNED[x.dtype.itemsize])


@device
def _euclid(a: Value, b: Value) -> Value:
    lanes = max(a.lanes, b.lanes)
    a, b = constant(a, a.dtype, lanes), constant(b, b.dtype, lanes)
    while reduce_lanes(b != 0, operator.or_):
        a, b = where(b == 0, a, b), a % harmless(b)
    return a


def _gcd(a: Value, b: Value) -> Value:
    return bitcast(_euclid(_magnitude(a), _magnitude(b)), a.dtype)


def _lcm(a: Value, b: Value) -> Value:
    x, y = _magnitude(a), _magnitude(b)
    return bitcast(x // harmless(_euclid(x, y)) * y, a.dtype)


def _count_bits(x: Value) -> Value:
    """Sums of two bits, of four and of eight, and then of the bytes, which a product gathers in the highest."""
    size = max(x.dtype.itemsize, 4)
    bits = _magnitude(x).astype(UNSIGNED[size])
    ones: int = (256**size - 1) // 255
    bits = bits - (bits >> 1 & 0x55 * ones)
    bits = (bits & 0x33 * ones) + (bits >> 2 & 0x33 * ones)
    return ((bits + (bits >> 4)) & 0x0F * ones) * ones >> 8 * (size - 1)


@dataclass(frozen=True, eq=False)
class _Count(Operation):
    def signature(self, operands: Described) -> Signature:
        return super().signature(operands)._replace(outputs=(uint8,))


gcd = binary(Operation("gcd", _gcd, INTEGER), "The greatest common divisor of `abs(a)` and `abs(b)`.")
lcm = binary(Operation("lcm", _lcm, INTEGER), "The least common multiple of `abs(a)` and `abs(b)`.")
bitwise_count = unary(_Count("bitwise_count", _count_bits, INTEGER), "The number of ones in `abs(x)`, as uint8.")
