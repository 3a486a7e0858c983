"""A CPU's first attempts at running sums and products of floats, without the range that their monoids have."""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import dataclass, fields

import numpy as np

from ruda.core.dtypes import DType
from ruda.kernels.dsl import Value, constant, where
from ruda.kernels.dsl.teams import Element
from ruda.kernels.skeletons.axes import Index
from ruda.kernels.skeletons.scan.encoding import Encoding
from ruda.kernels.skeletons.scan.walk import Carry, Lines, ScanProblem, Spread, within_lanes
from ruda.kernels.skeletons.summation import NEUTRAL_ZERO, all_lanes_finite, two_sum


@dataclass(frozen=True)
class Shortcut(ScanProblem):
    """Walks along a line in `dtype`, with the same seeds and totals as the problem that it stands for.

    The last member of a carry's `lost` has `lanes` alarms, which stay finite while the results are right.
    """

    dtype: DType
    lanes: int

    @classmethod
    def of(cls, problem: ScanProblem, dtype: DType, lanes: int) -> Shortcut:
        shared = {field.name: getattr(problem, field.name) for field in fields(problem)}
        return cls(**shared, dtype=dtype, lanes=lanes)

    def was_right(self, carry: Carry) -> Value:
        return all_lanes_finite(functools.reduce(operator.add, carry.lost))

    def store(self, out: Lines, i: Index, result: Element, spread: Spread) -> None:
        out.store(i, result, spread)

    def load(self, x: Lines, i: Index, spread: Spread) -> Element:
        return (x.load(i, spread)[0].astype(self.dtype),)


@dataclass(frozen=True)
class PlainSums(Shortcut):
    """Every sum continues from the one before it, so terms of one sign give monotonic results."""

    def first_carry(self, line: list[Index], chunk: Index, spread: Spread) -> Carry:
        seed = super().first_carry(line, chunk, spread).total[0]
        total = seed.astype(self.dtype)
        return Carry((total,), (-(total - seed).astype(self.dtype), constant(0, self.dtype, self.lanes)))

    def finish(self, out: Lines, chunk: Index, carry: Carry, spread: Spread) -> None:
        parts: list[Element] = [(part.astype(self.identity[0].dtype),) for part in (carry.total[0], carry.lost[0])]
        if isinstance(self.op, Encoding):
            parts = [self.op.encode(part) for part in parts]
        super().finish(out, chunk, Carry(self.op(*parts), ()), spread)

    def scanned(self, elements: list[Element], carry: Carry, spread: Spread) -> tuple[list[Element], Carry]:
        (total,), (lost, alarm) = carry
        nothing, sums = (constant(NEUTRAL_ZERO, self.dtype, spread.lanes),), list[Value]()
        for element in elements:
            (own,) = within_lanes(element, lambda a, b: (a[0] + b[0],), nothing)
            sums.append(sums[-1][-1] + own if sums else own)
        results = [total + (lost + each) for each in sums]
        for result in () if self.only_totals else results:
            alarm = alarm + result * 0
        total, lost = two_sum(total, lost + sums[-1][-1])
        return [(result,) for result in results], Carry((total,), (lost, alarm))


@dataclass(frozen=True)
class PlainProducts(Shortcut):
    """Right while the running product is a normal number, and no vector of factors can underflow by itself."""

    def _watched(self, alarm: Value, x: Value, factors: int = 1) -> Value:
        """The alarm goes off unless this many `factors` like `x` have a normal product."""
        return where(abs(x) > float(np.finfo(self.dtype).tiny) ** (1 / factors), alarm, math.inf)

    def first_carry(self, line: list[Index], chunk: Index, spread: Spread) -> Carry:
        assert isinstance(self.op, Encoding)
        (total,) = self.op.decode(super().first_carry(line, chunk, spread).total)
        return Carry((total,), (self._watched(constant(0, self.dtype, self.lanes), total),))

    def finish(self, out: Lines, chunk: Index, carry: Carry, spread: Spread) -> None:
        assert isinstance(self.op, Encoding)
        super().finish(out, chunk, Carry(self.op.encode(carry.total), ()), spread)

    def scanned(self, elements: list[Element], carry: Carry, spread: Spread) -> tuple[list[Element], Carry]:
        (total,), (alarm,) = carry
        results: list[Element] = []
        for (x,) in elements:
            (own,) = within_lanes((x,), lambda a, b: (a[0] * b[0],), (constant(1, self.dtype, spread.lanes),))
            result, total = total * own, total * own[-1]
            alarm = self._watched(self._watched(alarm + result * 0, result), x, self.lanes)
            results.append((result,))
        return results, Carry((total,), (alarm,))
