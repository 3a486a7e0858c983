"""The order of every real type, as unsigned integers made from its bits."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ruda.core.dtypes import FLOATS, UNSIGNED, DType
from ruda.kernels.dsl import Value, where
from ruda.kernels.dsl.arguments import fixed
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
