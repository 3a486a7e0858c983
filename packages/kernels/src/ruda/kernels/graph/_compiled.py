"""A trace, optimised and ready to run on other tensors."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

from ruda.core import NumberOverflowError
from ruda.kernels._runtime.pool import Storage
from ruda.kernels._tensor.tensor import Tensor
from ruda.kernels.graph._inputs import Inputs
from ruda.kernels.graph._lowering import lowered
from ruda.kernels.graph._passes import optimized
from ruda.kernels.graph._preparation import Preparation, Prepared, hoistable
from ruda.kernels.graph._records import sharing_records
from ruda.kernels.graph._trace import Trace
from ruda.kernels.graph._views import nbytes
from ruda.kernels.plan import Replay


class Compiled:
    """The work that `trace` has listed, as far as `results` and the tensors that it wrote depend on it.

    The first call must be the one that was traced. The results at the positions `loose` may come with other strides
    than they were traced with. `names` has the operators behind each launch of `executor`.

    The memory of the arguments at the positions `donated` is reused during a call, if the caller lets go of it.
    """

    def __init__(
        self, trace: Trace, results: Sequence[Tensor], *, loose: Collection[int] = (), donated: Collection[int] = ()
    ) -> None:
        graph = optimized(dataclasses.replace(trace.finish(results), loose=frozenset(loose)))
        whole, names = lowered(graph, trace.numbers)
        self._numbers, self._inputs = trace.numbers, Inputs(trace, whole)
        self._classes = [type(x) for x in results]
        trace.numbers.is_open = False

        groups = hoistable(whole, graph.steady)
        hoisted = {at for group in groups for at in group}
        calls = sharing_records([call for at, call in enumerate(whole.calls) if at not in hoisted])
        needed = {x.array for x in (*whole.results, *(x for call in calls for x in call.refs))}
        slots = self._inputs.slots
        self._preparations = [Preparation(whole, [whole.calls[at] for at in each], slots, needed) for each in groups]
        self._sources = sorted({slot for each in self._preparations for slot in each.slots})
        # What the sources were at the last call, and what was then prepared.
        self._last: tuple[Any, list[weakref.ref[Prepared]]] = None, []
        self._kept = tuple(array for each in self._preparations for array in each.kept)

        self.names = [each for at, each in enumerate(names) if at not in hoisted]
        self._prepared_names = [names[at] for at in sorted(hoisted)]
        plan = whole._replace(inputs=whole.inputs + self._kept, calls=calls)
        self.executor = Replay(plan, {slots[trace.arguments[at].array] for at in donated})

    def __call__(
        self,
        storages: list[Storage],
        offsets: list[int],
        numbers: Sequence[Any] = (),
        let_go: Callable[[], object] | None = None,
    ) -> list[Tensor] | None:
        """Queue the work and give the results, or else do nothing and give None: this call needs a trace of its own.

        The lists have an entry for each `Trace.argument`, and `numbers` one of the same type for each `Trace.variable`.
        The caller answers for the runtime, and for the arguments' layouts up to a multiple of 16 in the offset.
        Once the work is sure to be queued, `let_go` is called to drop the caller's references to donated arguments.
        """
        bound = self._inputs.bound(storages, offsets)
        values = None if bound is None else self._numbers.evaluate(numbers)
        if bound is None or values is None:
            return None
        executor, (inputs, starts) = self.executor, bound
        try:
            converted = executor.convert(values)
        except NumberOverflowError:
            if values is self._numbers.values:
                raise
            return None
        if self._inputs.overwritten:
            self._inputs.mend(inputs)
        if self._preparations:
            inputs += self._prepared(inputs, starts)
            starts = starts and starts + [0] * len(self._kept)
        if let_go is not None:
            let_go()
        storages, results = executor.run(inputs, starts, converted), []
        for cls, at in zip(self._classes, executor.results, strict=True):
            has_moved = starts is not None and at.slot < len(starts)
            view = at.view._replace(offset=at.offset(starts)) if starts and has_moved else at.view
            results.append(cls._over(executor.runtime, storages[at.slot], view))
        return results

    def _prepared(self, inputs: list[Storage], starts: list[int] | None) -> list[Storage]:
        """The storages of the prepared arrays, each up to date."""
        sources = [inputs[slot] for slot in self._sources]
        state = [x.version for x in sources if x.loan is None], starts and [starts[slot] for slot in self._sources]
        last, references = self._last
        found = [reference() for reference in references]
        storages = [storage for each in found if each for storage in each.storages]
        is_unchanged = state == last and len(state[0]) == len(sources) and None not in found
        if is_unchanged and not self.executor.runtime._has_lost(storages):
            return storages
        refreshed = [each.refreshed(inputs, starts or [0] * len(inputs)) for each in self._preparations]
        self._last = state, list(map(weakref.ref, refreshed))
        return [storage for each in refreshed for storage in each.storages]

    def explain(self) -> str:
        """The launches of a warm call, with the operators that each does, and the memory that they take."""
        plan = self.executor.plan
        lines = [f"{len(plan.calls)} launch{'es' * (len(plan.calls) != 1)}"]
        for number, (call, names) in enumerate(zip(plan.calls, self.names, strict=True), 1):
            lines.append(f"{number:5}  {call.kernel.name:28} {' + '.join(names)}")
        lines.append(f"scratch: {self.executor.scratch_bytes:,} bytes")
        if self._preparations:
            names = tuple(dict.fromkeys(name for each in self._prepared_names for name in each))
            size = sum(nbytes(array.layout) for array in self._kept)
            lines.append(f"prepared: {size:,} bytes, by {len(self._prepared_names)} more launches ({', '.join(names)})")
        return "\n".join(lines)
