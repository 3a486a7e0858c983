"""Puts together what a replay returns, in the form that the function gave it."""

from __future__ import annotations

import enum
import types
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ruda.kernels._runtime.interface import Runtime
from ruda.kernels._tensor.tensor import Tensor, tag_of, tagged
from ruda.kernels.dsl._fingerprint import is_value
from ruda.kernels.graph._jit.arguments import MAPPINGS, Arguments, blank, contents_of, is_transparent, is_tuple, refill
from ruda.kernels.graph._numbers import Numbers, Variable

# From a graph's results, the call's arguments and its table of numbers, to a value.
Make: TypeAlias = Callable[[list[Tensor], Arguments, Sequence[Any]], Any]


class Results:
    """Learns the form of values that a traced function has made. Their `tensors` become the results of the graph.

    `tensors`, `containers` and `objects` are what the function was passed, in the order of `Arguments`. `unknown`
    describes a value that only the traced call can give, which it does as it is.
    """

    def __init__(
        self,
        numbers: Numbers,
        is_captured: Callable[[Any], bool],
        tensors: list[Any],
        containers: list[Any],
        objects: list[Any],
    ) -> None:
        self._numbers, self._is_captured = numbers, is_captured
        self._known: dict[int, Make] = {}
        self._open: set[int] = set()
        for field, values in (("given", tensors), ("containers", containers), ("objects", objects)):
            self._known |= {id(x): _argument(field, at) for at, x in enumerate(values)}
        self.tensors: list[Tensor] = []
        self.has_numbers = False
        self.unknown: str | None = None

    def learn(self, value: Any) -> Make:
        cls: Any = type(value)
        if id(value) in self._known:
            return self._known[id(value)]
        if issubclass(cls, Tensor):
            at, tag = len(self.tensors), tag_of(value)
            self.tensors.append(value)
            if tag is not None:
                return self._known.setdefault(id(value), lambda results, _, __: tagged(results[at], tag))
            return self._known.setdefault(id(value), lambda results, _, __: results[at])
        if cls is Variable:
            self.has_numbers, source = True, self._numbers.source(value)
            return lambda _, __, numbers: numbers[source]
        if not is_tuple(cls) and (is_value(value) or isinstance(value, type | enum.Enum | Runtime)):
            return _constant(value)
        is_captured = self._is_captured(value) and not is_tuple(cls)
        if not (is_captured or id(value) in self._open):
            self._open.add(id(value))
            make = self._composite(value)
            self._open.remove(id(value))
            if make is not None:
                return make
        self.unknown = f"a {'captured ' * is_captured}{cls.__name__}"
        return _constant(value)

    def _composite(self, value: Any) -> Make | None:
        cls: Any = type(value)
        if cls is list or is_tuple(cls):
            parts, assemble = list(map(self.learn, value)), getattr(cls, "_make", cls)
            return lambda *call: assemble([make(*call) for make in parts])
        if cls in (*MAPPINGS, types.SimpleNamespace) or is_transparent(cls):
            items = [(self.learn(name), self.learn(x)) for name, x in contents_of(value).items()]
            return lambda *call: refill(blank(cls), {name(*call): make(*call) for name, make in items})
        if cls is np.ndarray and not value.dtype.hasobject:
            kept = value.copy("K")
            return lambda *_: kept.copy("K")
        return None


def _argument(field: str, at: int) -> Make:
    return lambda _, arguments, __: getattr(arguments, field)[at]


def _constant(value: Any) -> Make:
    return lambda *_: value
