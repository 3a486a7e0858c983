"""The steps of a CPU's products. A step takes one element of K or, where bfloat16s are multiplied in pairs, two.

The partner of an odd last element is a zero in both factors, so that nothing from beyond K reaches a sum.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from ruda.core.dtypes import DType, bfloat16, uint32
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels.dsl import Pointer, Value, bitcast, isnan, minimum, where
from ruda.kernels.dsl.intrinsics import dot_pairs, load_pairs
from ruda.kernels.skeletons.axes import Index

Length = TypeVar("Length", int, Value, Index)


def paired(first: Value, second: Value) -> Value:
    """Two floats that were loaded from bfloat16s, as a pair."""
    return bitcast(first, uint32) >> 16 | bitcast(second, uint32)


def rounded_pair(first: Value, second: Value) -> Value:
    """Any two floats as the nearest pair. Ties go away from zero, which takes the fewest instructions."""
    low, high = (where(isnan(x), bitcast(x, uint32), bitcast(x, uint32) + 0x8000) for x in (first, second))
    return low >> 16 | high & 0xFFFF0000


class Steps(NamedTuple):
    """Each takes `k` elements. The *factor* of a step is its element, or its pair."""

    k: int

    @staticmethod
    def of(runtime: Runtime, *dtypes: DType) -> Steps:
        """The fastest for factors of these types."""
        has_pairs = runtime.schedule == "cpu" and runtime.limits.bfloat16_pairs
        return PAIRS if has_pairs and all(dtype == bfloat16 for dtype in dtypes) else SINGLE

    @property
    def are_pairs(self) -> bool:
        return self.k == 2

    def dtype(self, sums: DType) -> DType:
        """The type in which factors are packed."""
        return uint32 if self.are_pairs else sums

    def covering(self, length: Length) -> Length:
        """How many take `length` elements."""
        return (length + 1) >> 1 if self.are_pairs else length

    def within(self, length: Length) -> Length:
        """How many have all their elements among the first `length`."""
        return length >> 1 if self.are_pairs else length

    def load(self, run: Pointer, k: Index, lanes: int = 1) -> Value:
        """The factors of `lanes` steps, from element `k` of a contiguous run on. Packed ones are counted in steps."""
        return load_pairs(run, k, lanes) if self.are_pairs and run.dtype == bfloat16 else run.load(k, lanes)

    def factor(self, element: Callable[[Any], Value], step: Index, length: Index | None = None) -> Value:
        """From the function that loads each `element`. With a `length`, there are only so many."""
        if not self.are_pairs:
            return element(step)
        if length is None:
            return paired(element(2 * step), element(2 * step + 1))
        second = element(minimum(2 * step + 1, length - 1))
        return paired(element(2 * step), where(2 * step + 1 < length, second, 0))

    def add(self, total: Value, a: Value, b: Value) -> Value:
        """`total` plus the product of two factors."""
        return dot_pairs(total, a, b) if self.are_pairs else total + a * b


SINGLE, PAIRS = Steps(1), Steps(2)
