"""One call of a jitted function, traced: from its arguments to a `Recorded` that can give the same again."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from ruda.kernels._tensor.tensor import Tensor, tagged
from ruda.kernels.graph._compiled import Compiled
from ruda.kernels.graph._jit.arguments import Arguments, contents_of, refill
from ruda.kernels.graph._jit.captures import Captures
from ruda.kernels.graph._jit.effects import become, differ, replace_variables, surviving_tensors
from ruda.kernels.graph._jit.results import Make, Results
from ruda.kernels.graph._jit.tripwires import call_unless_at
from ruda.kernels.graph._numbers import Numbers, pinned
from ruda.kernels.graph._trace import Trace

# What a call gives if it has done nothing, since the recording does not fit it.
UNFIT: Any = object()


class Recorded(NamedTuple):
    """`varying` are the positions of the integers that are variables, and `updates` what goes into the containers."""

    compiled: Compiled
    make: Make
    updates: list[tuple[int, Make]]
    varying: Sequence[int]
    # Only if the function returns one of them.
    numbers: Numbers | None

    def launch(self, call: Arguments) -> tuple[list[Tensor] | None, list[Any]]:
        given = call.numbers + [call.integers[at] for at in self.varying] if self.varying else call.numbers
        return self.compiled(call.storages, call.offsets, given), given

    def finish(self, call: Arguments, results: list[Tensor], given: list[Any]) -> Any:
        numbers = self.numbers.without_draws(given) if self.numbers else ()
        for at, make in self.updates:
            refill(call.containers[at], make(results, call, numbers))
        return self.make(results, call, numbers)


class Attempt:
    """Runs a function on stand-ins. Then it has an `error` that it raised, or else maybe an `obstacle` to replaying it.

    `varying` are the integers that become variables. With `is_literal`, the function sees every number itself.
    NumPy's arrays among the arguments are seen as tensors of `host_class`.
    It raises `Tripped`, with all undone, at a line that uses what cannot be seen or that could tell a stand-in.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        call: Arguments,
        captures: Captures,
        varying: Collection[int],
        is_literal: bool,
        host_class: type[Tensor],
    ) -> None:
        self.call, self.captures, self._varying = call, captures, sorted(varying)
        self.trace = trace = Trace()
        self.error: Exception | None = None
        self.obstacle: str | None = None
        tensors = list(map(trace.argument, call.tensors))
        for at in call.uploaded if host_class is not Tensor else ():
            if isinstance(call.given[at], np.ndarray):
                tensors[at] = tagged(tensors[at].as_subclass(host_class), None if tensors[at].shape else True)
        numbers = list(map(trace.variable, call.numbers + [call.integers[at] for at in self._varying]))
        numbers = list(map(pinned, numbers)) if is_literal else numbers
        lines = {*captures.unseen, *(captures.asking_types if numbers and not is_literal else ())}
        args, kwargs, containers = call.replaced(tensors, numbers, self._varying)
        before, returned = list(map(contents_of, containers)), None
        try:
            returned = trace.run(lambda: call_unless_at(lines, lambda: function(*args, **kwargs)))
            # Had it caught this, it would go another way than it does without `jit`.
            self.error = trace.refusal
        except Exception as error:
            self.error = error
        except BaseException:
            self.undo()
            raise
        results = Results(trace.numbers, captures.has, tensors, containers, call.objects)
        self._make = results.learn(returned)
        changed = [at for at, old in enumerate(before) if differ(contents_of(containers[at]), old)]
        self._updates = [(at, results.learn(contents_of(containers[at]))) for at in changed]
        self._has_numbers = results.has_numbers
        self.changed = captures.guard.compiled()
        if state := self.changed(call.objects) or captures.snapshot.unguarded_change():
            self.obstacle = f"it changes {state}"
        elif results.unknown:
            self.obstacle = f"it returns {results.unknown}, which a replay could not"
        # The function had a copy of these, where the plain one shares them with the caller.
        shared = call.containers if state else [call.containers[at] for at in changed]
        is_upload_written = any(trace.is_written(tensors[at]) for at in call.uploaded)
        self.needs_originals = is_upload_written or any(map(captures.has, shared))
        self._results, self._placeholders = trace.detach(results.tensors)

    def undo(self) -> None:
        """Put back what the function has changed in Python. Nothing has run on the device."""
        self.trace.numbers.is_open = False
        self.captures.snapshot.restore()

    @property
    def numpy_class(self) -> type[Tensor] | None:
        """A class that acts as NumPy's arrays do, if the function has used tensors of one."""
        classes = self.trace.classes | {type(x) for x in self._results}
        return next((cls for cls in classes if cls._is_like_numpy), None)

    def explain(self) -> str:
        return Compiled(self.trace, self._results).explain()

    @property
    def has_effects(self) -> bool:
        """Whether there is anything to do even if nobody takes the result."""
        return bool(self.obstacle or self._updates or self.trace.has_effects())

    def complete(self) -> tuple[Recorded, Any]:
        """Run the work, so that all the function did has happened. It gives UNFIT for a value if that cannot be."""
        kept, call, numbers = surviving_tensors(self._placeholders), self.call, self.trace.numbers
        compiled = Compiled(self.trace, self._results + kept)
        recorded = Recorded(compiled, self._make, self._updates, self._varying, numbers if self._has_numbers else None)
        results, given = recorded.launch(call)
        if results is None:
            return recorded, UNFIT
        for stand_in, real in zip(kept, itertools.islice(results, len(self._results), None), strict=True):
            become(stand_in, real)
        replace_variables(numbers.variables)
        return recorded, recorded.finish(call, results, given)
