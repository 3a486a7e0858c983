"""Whether a call's tensors lie in memory as those did with which a graph was traced."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ruda.core.metadata import extent
from ruda.kernels._runtime.array import ALIGNMENT_CLASSES
from ruda.kernels._runtime.pool import NO_FAULTS, Storage
from ruda.kernels.graph._trace import Trace
from ruda.kernels.graph._views import nbytes
from ruda.kernels.plan import Array, Plan, Ref


def _span(views: Sequence[Ref]) -> tuple[int, int, int]:
    """The first byte that some views reach, one past the last, and the size of their widest element."""
    ends = [end * x.dtype.itemsize for x in views if x.size for end in extent(x)]
    return min(ends, default=0), max(ends, default=0), max((x.dtype.itemsize for x in views), default=1)


class Inputs:
    """Each storage among the arguments, and each captured one, has a *slot*: its position in the plan's inputs."""

    def __init__(self, trace: Trace, plan: Plan) -> None:
        self._runtime = plan.runtime
        self.slots = {array: slot for slot, array in enumerate(plan.inputs)}
        self._captured: list[Any] = [trace.captured.get(array) for array in plan.inputs]
        self._arguments = [(self.slots[x.array], x.offset, x.dtype.itemsize) for x in trace.arguments]
        self._offsets = [x.offset for x in trace.arguments]
        count, written = len(self._arguments), {x.array for call in plan.calls for x in call.writes}
        is_in_order = [slot for slot, *_ in self._arguments] == list(range(count))
        self._is_one_each = is_in_order and not any(self._captured[:count])
        self._written = [slot for array, slot in self.slots.items() if array in written]
        given: dict[Array, list[Ref]] = {}
        for x in trace.arguments:
            given.setdefault(x.array, []).append(x)
        used: dict[Array, list[Ref]] = {array: views.copy() for array, views in given.items()}
        # Not the launches' views, which may claim more than their kernels read.
        for x in (*plan.results, *(x for node in trace.nodes for x in (*node.reads, *node.writes))):
            used.get(x.array, []).append(x)
        # Where the function looks beyond an argument's elements, or at wider ones, its layout does not say enough.
        self._unusual = [(self.slots[x], *_span(views)) for x, views in used.items() if _span(views) != _span(given[x])]
        # The slots that the function begins by overwriting, and with how many bytes.
        self.overwritten: list[tuple[int, int]] = []
        unused = set(plan.inputs)
        for node in trace.nodes:
            unused.difference_update(x.array for x in node.reads)
            self.overwritten += [(self.slots[x.array], nbytes(x)) for x in node.writes if x.array in unused]
            unused.difference_update(x.array for x in node.writes)

    def mend(self, inputs: list[Storage]) -> None:
        """As in an assignment, a bad value no longer matters in a storage that is about to be overwritten whole."""
        for slot, size in self.overwritten:
            if inputs[slot].faults and inputs[slot].nbytes == size:
                inputs[slot].faults = NO_FAULTS

    def bound(self, storages: list[Storage], offsets: list[int]) -> tuple[list[Storage], list[int] | None] | None:
        """The storage of each slot, and the bytes by which the arguments have moved in them, if any has."""
        if self._is_one_each and offsets == self._offsets:
            inputs, starts = storages + self._captured[len(storages) :], None
        else:
            inputs, starts = self._captured.copy(), [0] * len(self._captured)
            for storage, offset, (slot, traced, itemsize) in zip(storages, offsets, self._arguments, strict=True):
                start = (offset - traced) * itemsize
                if inputs[slot] is not None and (inputs[slot] is not storage or starts[slot] != start):
                    return None
                inputs[slot], starts[slot] = storage, start
        for slot, low, high, itemsize in self._unusual:
            start = starts[slot] if starts else 0
            if start % (ALIGNMENT_CLASSES * itemsize) or low + start < 0 or high + start > inputs[slot].nbytes:
                return None
        if self._written and self._may_collide(inputs):
            return None
        return inputs, starts if starts and any(starts) else None

    def _may_collide(self, inputs: list[Storage]) -> bool:
        """Whether a storage that is written is read-only, or shares memory with that of another slot."""
        if len(set(inputs)) < len(inputs) and any(inputs.count(inputs[slot]) > 1 for slot in self._written):
            return True
        if not (borrowed := [x for x in inputs if x.loan is not None]):
            return False
        for written in (inputs[slot] for slot in self._written):
            if written.loan is not None and written.loan.read_only:
                return True
            space, start = self._runtime._locate(written.buffer)
            for other in borrowed if written.loan is None else inputs:
                other_space, other_start = self._runtime._locate(other.buffer)
                if (
                    other is not written
                    and space == other_space
                    and -other.nbytes < other_start - start < written.nbytes
                ):
                    return True
        return False
