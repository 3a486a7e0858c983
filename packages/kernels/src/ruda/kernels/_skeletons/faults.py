"""How a kernel reports a bad value, which becomes an error at its thread's next read or `synchronize`."""

from collections.abc import Sequence
from typing import Any

from ruda.kernels._runtime.faults import RECORD, BadIndexError, DeferredError, joined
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


def pass_on(arrays: Sequence[Any]) -> None:
    """A step by which a report that has spoiled the first array spoils the others, though no kernel writes them."""
    for each in arrays[1:]:
        each._storage.faults = joined(arrays[0]._storage.faults, each._storage)


def reporting(runtime: Runtime, step: Step, *messages: str, kind: type[DeferredError] = BadIndexError) -> Step:
    """`step` gets a record for each message after its arrays. A message may quote `{value}` and `{bound}`.

    A report spoils what a kernel that is given the record writes, and all that is computed from that.
    """
    faults = runtime._faults

    def run(arrays: Sequence[Any]) -> None:
        records = []
        try:
            for message in messages:
                records.append(faults.open(message, kind))
            step((*arrays, *records))
        finally:
            for each in records:
                faults.queued(each)

    return run
