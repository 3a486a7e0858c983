"""Running sums of floats that do not stall when the total has grown far beyond the terms."""

from ruda.kernels.dsl import Value, where

# Of the two zeros, only the negative one leaves both as they are when it is added.
NEUTRAL_ZERO = -0.0


def compensated_add(total: Value, lost: Value, term: Value) -> tuple[Value, Value]:
    """One step of Kahan's summation: the new total, and what rounding has dropped from it."""
    added = term + lost
    result = total + added
    dropped = added - (result - total)
    return result, where(dropped - dropped == 0, dropped, 0)
