"""`jit`: records a function's operators at the first call, and replays them afterwards."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

from ruda.kernels._runtime.selection import runtime_in_use
from ruda.kernels.graph._arguments import Arguments
from ruda.kernels.graph._compiled import Compiled
from ruda.kernels.graph._results import Results
from ruda.kernels.graph._trace import Trace

P = ParamSpec("P")
R = TypeVar("R")


class Jitted(Generic[P, R]):
    """What `jit` makes of a function."""

    def __init__(self, function: Callable[P, R]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._recordings: dict[Any, list[Any]] = {}

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if Trace.current():
            return self._function(*args, **kwargs)
        call = Arguments(args, kwargs, (), True)
        found = self._recordings.setdefault((runtime_in_use(), *call.key, *map(id, call.objects)), [])
        storages, offsets = [x._storage for x in call.tensors], [x._offset for x in call.tensors]
        for compiled, make, numbers, _ in found:
            if (results := compiled(storages, offsets, call.numbers)) is not None:
                return make(results, call, numbers and numbers.evaluate(call.numbers))
        found.append(self._record(call, args, kwargs))
        compiled, make, numbers, _ = found[-1]
        results = compiled(storages, offsets, call.numbers)
        if results is None:
            found.pop()
            return self._function(*args, **kwargs)
        return make(results, call, numbers and numbers.values)

    def _record(self, call: Arguments, args: Any, kwargs: Any) -> Any:
        trace = Trace()
        tensors, numbers = list(map(trace.argument, call.tensors)), list(map(trace.variable, call.numbers))
        values, containers = call.replaced((*args, *kwargs.values()), tensors, numbers)
        named = dict(zip(kwargs, values[len(args) :], strict=True))
        returned = trace.run(lambda: self._function(*values[: len(args)], **named))
        results = Results(trace.numbers, tensors, containers, call.objects)
        make = results.learn(returned)
        return Compiled(trace, results.tensors), make, results.has_numbers and trace.numbers, call.objects

    def explain(self, *args: P.args, **kwargs: P.kwargs) -> str:
        """The launches of a call with these arguments, what each has fused, and the scratch memory."""
        return self._record(Arguments(args, kwargs, (), True), args, kwargs)[0].explain()


def jit(function: Callable[P, R]) -> Jitted[P, R]:
    """`function`, recorded, fused and compiled at the first call with each set of layouts, and replayed afterwards."""
    return Jitted(function)
