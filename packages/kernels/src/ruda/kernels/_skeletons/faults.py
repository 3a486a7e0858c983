"""How a kernel reports a bad value, which becomes an IndexError at the runtime's next read or `synchronize`."""

from collections.abc import Sequence
from typing import Any

from ruda.kernels._runtime.fault import RECORD
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels._skeletons.steps import Step
from ruda.kernels.dsl import Pointer, Value
from ruda.kernels.dsl._arguments import array


def record(place: int) -> Pointer:
    """The kernel argument for the record that `reporting` puts at `place`."""
    return array(place, RECORD)


def report(record: Pointer, value: Value, bound: Value) -> None:
    """Any number of items may report at once. Whichever writes last is quoted."""
    record[0], record[1], record[2] = 1, value, bound


def reporting(runtime: Runtime, step: Step, *messages: str) -> Step:
    """`step` gets a record for each message after its arrays. A message may quote `{value}` and `{bound}`."""
    faults = [runtime._fault(message) for message in messages]

    def run(arrays: Sequence[Any]) -> None:
        step((*arrays, *faults))
        for fault in faults:
            runtime._suspect(fault)

    return run
