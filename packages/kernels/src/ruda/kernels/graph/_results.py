"""Puts together what a replay returns, in the form that the function gave it."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ruda.kernels._tensor.tensor import Tensor
from ruda.kernels.dsl._fingerprint import is_fixed
from ruda.kernels.graph._arguments import Arguments, is_named_tuple
from ruda.kernels.graph._numbers import Numbers, Variable

# From a graph's results, the call's arguments and its table of numbers, to a value.
Make: TypeAlias = Callable[[list[Tensor], Arguments, Sequence[Any]], Any]


class Results:
    """Learns the form of values that a traced function has made. Their `tensors` become the results of the graph.

    `tensors`, `containers` and `objects` are what the function was passed, in the order of `Arguments`. `unknown` names
    a class of which no replay could make another instance.
    """

    def __init__(self, numbers: Numbers, tensors: list[Any], containers: list[Any], objects: list[Any]) -> None:
        self._numbers = numbers
        self._known: dict[int, Make] = {}
        self._open: set[int] = set()
        for field, values in (("given", tensors), ("containers", containers), ("objects", objects)):
            self._known |= {id(x): _argument(field, at) for at, x in enumerate(values)}
        self.tensors: list[Tensor] = []
        self.has_numbers = False
        self.unknown: str | None = None

    def learn(self, value: Any) -> Make:
        if id(value) in self._known:
            return self._known[id(value)]
        cls: Any = type(value)
        if isinstance(value, Tensor):
            at = len(self.tensors)
            self.tensors.append(value)
            return self._known.setdefault(id(value), lambda results, *_: results[at])
        if cls is Variable:
            self.has_numbers, source = True, self._numbers.source(value)
            return lambda _, __, numbers: numbers[source]
        if cls is np.ndarray and not value.dtype.hasobject:
            kept = value.copy("K")
            return lambda *_: kept.copy("K")
        if id(value) not in self._open:
            self._open.add(id(value))
            make = self._composite(value)
            self._open.remove(id(value))
            if make is not None:
                return make
            if is_fixed(value) and cls.__hash__ is not None:
                return lambda *_: value
        self.unknown = cls.__name__
        return lambda *_: None

    def _composite(self, value: Any) -> Make | None:
        cls: Any = type(value)
        if cls in (tuple, list) or is_named_tuple(value):
            parts, assemble = list(map(self.learn, value)), getattr(cls, "_make", cls)
            return lambda *call: assemble([make(*call) for make in parts])
        if cls in (dict, OrderedDict):
            items = [(self.learn(name), self.learn(x)) for name, x in value.items()]
            return lambda *call: cls([(name(*call), make(*call)) for name, make in items])
        return None


def _argument(field: str, at: int) -> Make:
    return lambda _, arguments, __: getattr(arguments, field)[at]
