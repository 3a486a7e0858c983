"""How a kernel reports a bad value, which becomes an error at its thread's next read or `synchronize`."""

from ruda.kernels.dsl import Pointer, Value


def report(record: Pointer, value: Value, bound: Value) -> None:
    """Write a record from `Builder.check`. Any number of items may at once, and whichever is last is quoted."""
    record[0], record[1], record[2] = 1, value, bound
