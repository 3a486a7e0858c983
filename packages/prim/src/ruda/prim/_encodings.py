"""Forms in which reductions and scans hold floats, so that a partial result stays in range if the whole one does.

Each is a monoid on tuples of floats, with a way in from a number's members and a way back.
"""

import math
from dataclasses import dataclass

import numpy as np

from ruda.core.dtypes import UNSIGNED, DType, float32, int32
from ruda.kernels import Runtime
from ruda.kernels.dsl import Value, bitcast, exp, log1p, where
from ruda.kernels.dsl.arguments import fixed
from ruda.kernels.dsl.complex import from_members, members
from ruda.kernels.dsl.teams import Element, either
from ruda.kernels.skeletons.scaling import clamped, reciprocal_of, unit_of
from ruda.kernels.skeletons.scan import Encoding
from ruda.prim._elementwise.representation import two_to


def widens_cheaply(runtime: Runtime, dtype: DType) -> bool:
    """Whether float64 is the fastest way to more range for `dtype`. Most GPUs compute it very slowly."""
    return dtype == float32 and runtime.schedule == "cpu" and runtime.limits.float64


def _exponent_of(unit: Value) -> Value:
    info = np.finfo(unit.dtype)
    biased = (bitcast(unit, UNSIGNED[unit.dtype.itemsize]) >> info.nmant).astype(int32)
    return (biased - (info.maxexp - 1)).astype(unit.dtype)


@dataclass(frozen=True)
class GuardedSum(Encoding):
    """The plain sum, and beside it one of shrunken terms, which stands in if the first overflows."""

    shrink: Value
    grow: Value

    @staticmethod
    def of(dtype: DType, count: int) -> "GuardedSum":
        """It shrinks no more than `count` terms need, since a CPU is slow to make denormals."""
        grow = 2.0 ** (count.bit_length() + 1)
        return GuardedSum(fixed(1 / grow, dtype), fixed(grow, dtype))

    def encode(self, number: Element) -> Element:
        return *number, *(part * self.shrink for part in number)

    def __call__(self, a: Element, b: Element) -> Element:
        return tuple(x + y for x, y in zip(a, b, strict=True))

    def divided(self, state: Element, divisor: Value | None) -> Element:
        state = state if divisor is None else tuple(part / divisor for part in state)
        half = len(state) // 2
        pairs = zip(state[:half], state[half:], strict=True)
        return tuple(where(abs(plain) < math.inf, plain, shrunken * self.grow) for plain, shrunken in pairs)

    def decode(self, state: Element) -> Element:
        return self.divided(state, None)


@dataclass(frozen=True)
class ScaledProduct(Encoding):
    """A significand, which may be complex, and an exponent. About 80 normalised ones may be joined at once."""

    def encode(self, number: Element) -> Element:
        # The first scaling cannot bring a denormal, or one of the very largest numbers, all the way.
        return self.normalized(self.normalized((*number, 0)))  # type: ignore[arg-type]

    def __call__(self, a: Element, b: Element) -> Element:
        return *members(from_members(a[:-1]) * from_members(b[:-1])), a[-1] + b[-1]

    def normalized(self, state: Element) -> Element:
        *significand, exponent = state
        unit = unit_of(*significand)
        return *(part * reciprocal_of(unit) for part in significand), exponent + _exponent_of(unit)

    def decode(self, state: Element) -> Element:
        *significand, exponent = state
        most = -2 * np.finfo(exponent.dtype).minexp
        whole = clamped(exponent, -most, most).astype(int32)
        first, second = (two_to(each, exponent.dtype) for each in (whole >> 1, whole - (whole >> 1)))
        return tuple(part * first * second for part in significand)


@dataclass(frozen=True)
class LogSumExp(Encoding):
    """The largest element, and the sum of the others' exponentials relative to it. `dtype` is that of the functions."""

    dtype: DType

    def encode(self, number: Element) -> Element:
        return number[0], where(number[0] == number[0], 0, number[0])

    def __call__(self, a: Element, b: Element) -> Element:
        (high, rest), (low, others) = either(a[0] > b[0], a, b), either(a[0] > b[0], b, a)
        return high, rest + (1 + others) * exp(where(low == high, 0, low - high).astype(self.dtype))

    def decode(self, state: Element) -> Element:
        return (state[0].astype(self.dtype) + log1p(state[1].astype(self.dtype)),)
