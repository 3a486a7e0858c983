"""Running sums of floats that do not stall when the total has grown far beyond the terms."""

import operator

from ruda.kernels.dsl import Value, reduce_lanes, where

# Of the two zeros, only the negative one leaves both as they are when it is added.
NEUTRAL_ZERO = -0.0


def compensated_add(total: Value, lost: Value, term: Value) -> tuple[Value, Value]:
    """One step of Kahan's summation: the new total, and what rounding has dropped from it."""
    added = term + lost
    result = total + added
    dropped = added - (result - total)
    return result, where(dropped - dropped == 0, dropped, 0)


def two_sum(a: Value, b: Value) -> tuple[Value, Value]:
    """Knuth's: the rounded sum, and exactly what rounding has dropped from it. No error is a `NEUTRAL_ZERO`."""
    result = a + b
    from_b = result - a
    return result, -((result - from_b - a) + (from_b - b))


def all_lanes_finite(x: Value) -> Value:
    return reduce_lanes(x - x, operator.add) == 0
