"""The order of every real type, as unsigned integers made from its bits."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ruda.core.dtypes import FLOATS, UNSIGNED, DType, int32
from ruda.kernels.dsl import Pointer, Value, bitcast, constant, device, minimum, where
from ruda.kernels.dsl.arguments import fixed
from ruda.kernels.dsl.intrinsics import as_value, first_true
from ruda.kernels.plan import Ref


class Sort(NamedTuple):
    """A matrix whose rows are to be sorted, and the results that are wanted."""

    x: Ref
    values: Ref | None
    indices: Ref | None
    descending: bool


def key_type(dtype: DType) -> DType:
    return UNSIGNED[max(dtype.itemsize, 4)]


@dataclass(frozen=True)
class Order:
    """The two zeros have one key, and so have all NaNs. All the types of one size share their kernels.

    `negative` is the bit that marks a negative float, and `bias` the one that moves zero to the middle.
    """

    sign: int
    negative: Value
    bias: Value
    infinity: Value
    flip: Value

    @staticmethod
    def of(dtype: DType, descending: bool) -> Order:
        sign, is_float = 1 << (8 * dtype.itemsize - 1), dtype in FLOATS
        infinity = np.array(np.inf, dtype).view(UNSIGNED[dtype.itemsize]).item() if is_float else sign
        numbers = sign * is_float, sign * (is_float or dtype.kind == "i"), infinity, (2 * sign - 1) * descending
        return Order(sign, *(fixed(number, key_type(dtype)) for number in numbers))

    def key(self, bits: Value) -> Value:
        bits = bits.astype(self.flip.dtype)
        magnitude = bits & (self.sign - 1)
        number = where((bits & self.negative) != 0, self.sign - magnitude, bits ^ self.bias)
        return where(magnitude > self.infinity, 2 * self.sign - 1, number) ^ self.flip

    def bits(self, key: Value) -> Value:
        """The inverse of `key`, except where `is_lossy`."""
        key = key ^ self.flip
        return where((~key & self.negative) != 0, (self.sign - key) | self.sign, key ^ self.bias)

    def is_lossy(self, bits: Value) -> Value:
        """Whether this is a NaN or the negative zero."""
        bits = bits.astype(self.flip.dtype)
        return ((bits & (self.sign - 1)) > self.infinity) | ((bits == self.sign) & (self.negative != 0))


@device
def _count_before(values: Pointer, length: Value, is_before: Callable[[Value], Value]) -> Value:
    low, count = constant(0, length.dtype), length
    while count > 1:
        half = count >> 1
        low, count = where(is_before(values[low + half]), low + half, low), count - half
    return low + is_before(values[low]).astype(int32)


@device
def _restore(order: Order, tie: Value, x: Pointer, values: Pointer, length: Value, lanes: int, has_bits: bool) -> None:
    def key(bits: Value) -> Value:
        return order.key(bitcast(bits, UNSIGNED[bits.dtype.itemsize]))

    if tie < key(values[0]) or key(values[length - 1]) < tie:
        return
    slot = _count_before(values, length, lambda bits: key(bits) < tie)
    if key(values[slot]) != tie:
        return
    end = _count_before(values, length, lambda bits: key(bits) <= tie)
    if has_bits and values[slot] == values[end - 1]:
        return
    for first in range(0, length, lanes):
        if first + lanes > length or first_true([key(x.load(first, lanes)) == tie]) < lanes:
            for i in range(first, minimum(first + lanes, length)):
                values[slot] = x[i]
                slot += (key(x[i]) == tie).astype(int32)
                if slot == end:
                    return


@device
def restore_ties(order: Order, x: Pointer, values: Pointer, length: Value, lanes: int, *, has_bits: bool) -> None:
    """Copy the zeros and the NaNs of `x` to their slots in its sorted `values`, in the order in which they came.

    With `has_bits`, those slots hold them in the order of their bits, which shows if they are all alike.
    """
    for is_nan in range(2):
        tie = order.key(as_value(is_nan).astype(order.flip.dtype) * (order.sign - 1))
        _restore(order, tie, x, values, length, lanes, has_bits)
