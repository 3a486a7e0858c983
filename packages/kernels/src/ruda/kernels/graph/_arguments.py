"""Takes a jitted function's arguments apart: into tensors, numbers, objects, and a key that says how they were nested."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np

from ruda.core import DTypeError
from ruda.core.dtypes import as_dtype
from ruda.kernels._runtime import interop
from ruda.kernels._runtime.array import shared_runtime
from ruda.kernels._tensor.host import upload
from ruda.kernels._tensor.tensor import Tensor
from ruda.kernels.graph._numbers import pinned

_FLOATS = frozenset((float, complex, np.float16, np.float32, np.float64, np.complex64, np.complex128))
_INTEGERS = frozenset((int, *(np.dtype(code).type for code in np.typecodes["AllInteger"])))
_VALUES = frozenset((type(None), bool, np.bool_, str, bytes))
_MAPPINGS = (dict, OrderedDict)


def is_named_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_make") and not hasattr(value, "__dict__")


def _is_host_array(value: Any) -> bool:
    if not (
        type(value) in (np.ndarray, np.memmap)
        or (hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray | type))
    ):
        return False
    try:
        return not isinstance(value, np.ndarray) or as_dtype(value.dtype, "jit") is not None
    except DTypeError:
        return False


class Arguments:
    """The leaves of one call, in order. Calls with equal keys differ only in those.

    An integer is among the `numbers` if its position in `integers` is one of `varying`, and else is part of the key.
    `given` has what the caller passed for each tensor, and `containers` the lists and dicts, which may be changed.
    """

    __slots__ = (
        "_seen",
        "_uploads",
        "_varying",
        "containers",
        "given",
        "integers",
        "key",
        "numbers",
        "objects",
        "tensors",
        "uploaded",
    )

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], varying: Collection[int], uploads: bool) -> None:
        self._varying, self._uploads = varying, uploads
        self.key: list[Any] = [len(args), *kwargs]
        self.given: list[Any] = []
        self.numbers: list[Any] = []
        self.integers: list[Any] = []
        self.objects: list[Any] = []
        self.containers: list[Any] = []
        self.uploaded: list[int] = []
        self._seen: dict[int, int] = {}
        self.tensors: list[Tensor] = self.given
        self._add((*args, *kwargs.values()) if kwargs else args)
        if self.tensors is not self.given:
            self._take_in()

    def _add(self, values: Iterable[Any]) -> None:
        key, seen = self.key, self._seen
        for value in values:
            cls = type(value)
            if cls is Tensor and id(value) not in seen:
                seen[id(value)] = len(key)
                key += value._layout, value._runtime
                self.given.append(value)
            elif cls in _FLOATS:
                key.append(cls)
                self.numbers.append(value)
            elif cls in _VALUES:
                key += cls, value
            elif cls in _INTEGERS:
                is_varying = len(self.integers) in self._varying
                key += cls, ... if is_varying else value
                self.integers.append(value)
                if is_varying:
                    self.numbers.append(value)
            elif cls is tuple or is_named_tuple(value):
                key += cls, len(value)
                self._add(value)
            elif id(value) in seen:
                key += id, seen[id(value)]
            elif (number := pinned(value)) is not value:
                self._add((number,))
            else:
                seen[id(value)] = len(key)
                self._add_mutable(value)

    def _add_mutable(self, value: Any) -> None:
        cls = type(value)
        if cls is list:
            self.key += cls, len(value)
            self.containers.append(value)
            self._add(value)
        elif cls in _MAPPINGS:
            self.key += cls, tuple(value), tuple(map(type, value))
            self.containers.append(value)
            self._add(value.values())
        elif isinstance(value, Tensor) or interop.backend_of(value) or (self._uploads and _is_host_array(value)):
            self.key.append(cls)
            self.given.append(value)
            self.tensors = []
        else:
            self.key.append(object)
            self.objects.append(value)

    def _take_in(self) -> None:
        """Wrap other libraries' device arrays, and upload the host's."""
        given = Tensor._borrow("jit", self.given)
        self.uploaded = [at for at, x in enumerate(given) if not isinstance(x, Tensor)]
        runtime = shared_runtime("jit", given)
        self.tensors = [x if isinstance(x, Tensor) else upload(x, None, runtime, "jit", "an argument") for x in given]
        for x in self.tensors:
            self.key += x._layout, x._runtime

    def replaced(self, values: Iterable[Any], tensors: list[Any], numbers: list[Any]) -> tuple[list[Any], list[Any]]:
        """The call's values with other tensors and numbers, and the copy that they have of each of `containers`."""
        copies = {id(x): new for x, new in zip(self.given, tensors, strict=True)}
        copies |= {id(x): type(x)() for x in self.containers}
        unfilled, others, positions = set(map(id, self.containers)), iter(numbers), iter(range(len(self.integers)))

        def visit(value: Any) -> Any:
            value = pinned(value)
            cls = type(value)
            if cls in _FLOATS or (cls in _INTEGERS and next(positions) in self._varying):
                return next(others)
            if cls is tuple or is_named_tuple(value):
                return tuple.__new__(cls, map(visit, value))
            if id(value) in unfilled:
                unfilled.remove(id(value))
                refill(copies[id(value)], contents_of(value, visit))
            return copies.get(id(value), value)

        return list(map(visit, values)), [copies[id(x)] for x in self.containers]


def contents_of(container: Any, change: Callable[[Any], Any] = lambda x: x) -> Any:
    """A shallow copy of a list or a dict, with `change(member)` for each member."""
    if isinstance(container, list):
        return list(map(change, container))
    return {name: change(value) for name, value in container.items()}


def refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(contents)
