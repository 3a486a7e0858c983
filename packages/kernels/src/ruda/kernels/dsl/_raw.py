"""Loads that leave halves as the bits they are in memory.

Converting a value waits for its load. So a GPU that fetches ahead converts only where it uses the value, and until
then keeps two halves to a register.
"""

from __future__ import annotations

from typing import NamedTuple

from ruda.core.dtypes import HALVES, DType, compute_type, float16, float32, uint16, uint32
from ruda.kernels._ir import Type
from ruda.kernels.dsl._functions import constant, vector
from ruda.kernels.dsl._memory import Pointer, recast, reinterpret
from ruda.kernels.dsl._trace import current
from ruda.kernels.dsl._values import Operand, Value


class Raw(NamedTuple):
    """The form in which an aligned vector of `lanes` elements of `dtype` is loaded."""

    dtype: DType
    lanes: int

    @property
    def _type(self) -> Type:
        if self.dtype not in HALVES:
            return Type(compute_type(self.dtype), self.lanes)
        return Type(uint16) if self.lanes == 1 else Type(uint32, self.lanes // 2)

    def zeros(self) -> Value:
        return constant(0, self._type.dtype, self._type.lanes)

    def load(self, data: Pointer, index: Operand) -> Value:
        word, words = self._type.dtype, self._type.lanes
        if self.dtype not in HALVES:
            return data.load(index, words, aligned=words > 1)
        return recast(data + index, word).load(0, words, aligned=words > 1)

    def converted(self, raw: Value) -> Value:
        """What `Pointer.load` would have given."""
        if self.dtype not in HALVES:
            return raw
        halves = [raw] if self.lanes == 1 else [raw[i // 2] >> i % 2 * 16 for i in range(self.lanes)]
        if self.dtype == float16:
            return vector([Value(current().emit("from_half", Type(float32), x.astype(uint16)._node)) for x in halves])
        return vector([reinterpret(x.astype(uint32) << 16, float32) for x in halves])
