"""Takes a jitted function's arguments apart: into tensors, numbers, objects, and a key for how they were nested."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np

from ruda.core import DTypeError
from ruda.core.dtypes import as_dtype
from ruda.kernels._runtime import interop
from ruda.kernels._runtime.array import shared_runtime
from ruda.kernels._runtime.selection import runtime_in_use
from ruda.kernels._tensor.host import upload
from ruda.kernels._tensor.tensor import CLASSES, Tensor, tag_of
from ruda.kernels.dsl._fingerprint import is_native, slots_of
from ruda.kernels.graph._jit.libraries import is_ours
from ruda.kernels.graph._numbers import pinned

_FLOATS = frozenset((float, complex, np.float16, np.float32, np.float64, np.complex64, np.complex128))
_INTEGERS = frozenset((int, *(np.dtype(code).type for code in np.typecodes["AllInteger"])))
_VALUES = frozenset((type(None), bool, np.bool_, str, bytes))
MAPPINGS = (dict, OrderedDict)


@functools.lru_cache(maxsize=1024)
def is_tuple(cls: Any) -> bool:
    """Whether a class is `tuple`, or a named tuple with no other state."""
    return cls is tuple or (issubclass(cls, tuple) and hasattr(cls, "_make") and not cls.__dictoffset__)


def is_transparent(cls: Any) -> bool:
    """Whether all the state of an instance is in its attributes."""
    return not any(is_native(x) and x.__module__ != "typing" for x in cls.__mro__[:-1])


@functools.lru_cache(maxsize=1024)
def is_record(cls: Any) -> bool:
    """Whether a class is a user's dataclass that only holds data. One that can be called is a model."""
    is_active = any("__call__" in vars(x) or "__del__" in vars(x) for x in cls.__mro__)
    return dataclasses.is_dataclass(cls) and is_transparent(cls) and not (is_active or is_ours(cls.__module__))


@functools.lru_cache(maxsize=1024)
def _may_be_array(cls: Any) -> bool:
    """It asks the class, since an instance may make up any attribute."""
    protocols = ("__dlpack__", "__cuda_array_interface__")
    return any(hasattr(cls, name) for name in protocols) or any("pyopencl" in x.__module__ for x in cls.__mro__)


def is_foreign(value: Any) -> bool:
    """Whether it is another library's device array."""
    cls: Any = type(value)
    if not (_may_be_array(cls) or (cls.__dictoffset__ and "__cuda_array_interface__" in value.__dict__)):
        return False
    return not isinstance(value, type) and interop.backend_of(value) is not None


def _is_host_array(value: Any) -> bool:
    if not isinstance(value, np.ndarray):
        return hasattr(type(value), "__dlpack__")
    try:
        as_dtype(value.dtype)
    except DTypeError:
        return False
    return type(value) in (np.ndarray, np.memmap)


class Arguments:
    """The leaves of one call, in order. Calls with equal keys differ only in those.

    `numbers` are the floats. `given` has what the caller passed for each of `tensors`, of which those at `uploaded`
    were host arrays. `containers` are the lists, dicts and records. `objects` are the function itself, the classes of
    records and named tuples, and all the rest, which is passed as it is. That includes the records whose classes are
    kept `whole`, and without `uploads` the host arrays.
    """

    __slots__ = (
        *("args", "kwargs", "key", "given", "tensors", "storages", "offsets", "uploaded"),
        *("numbers", "integers", "objects", "containers", "uploads", "_whole", "_seen"),
    )

    def __init__(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], uploads: bool, whole: Collection[type]
    ) -> None:
        self.args, self.kwargs, self.uploads, self._whole = args, kwargs, uploads, whole
        self.given: list[Any] = []
        self.tensors: list[Tensor] = self.given
        self.storages: list[Any] = []
        self.offsets: list[int] = []
        self.uploaded: Collection[int] = ()
        self.numbers: list[Any] = []
        self.integers: list[Any] = []
        self.objects: list[Any] = [function]
        self.containers: list[Any] = []
        self._seen: dict[int, int] = {}
        key = [runtime_in_use(), len(args), *kwargs]
        self._add((*args, *kwargs.values()) if kwargs else args, key)
        if self.tensors is not self.given:
            self._take_in(key)
        self.key = tuple(key)

    def _add(self, values: Iterable[Any], key: list[Any]) -> None:
        seen = self._seen
        for value in values:
            cls: Any = type(value)
            if cls in CLASSES and id(value) not in seen:
                seen[id(value)] = len(key)
                key += cls, value._layout, value._runtime
                if not value._layout.shape:
                    key.append(tag_of(value))
                self.given.append(value)
                self.storages.append(value._storage)
                self.offsets.append(value._offset)
            elif cls in _FLOATS:
                key.append(cls)
                self.numbers.append(value)
            elif cls in _INTEGERS:
                key.append(cls)
                self.integers.append(value)
            elif cls in _VALUES:
                key += cls, value
            elif is_tuple(cls):
                key += cls, len(value)
                if cls is not tuple:
                    self._add_class(cls, key)
                self._add(value, key)
            elif id(value) in seen:
                key += id, seen[id(value)]
            elif (number := pinned(value)) is not value:
                self._add((number,), key)
            else:
                seen[id(value)] = len(key)
                self._add_mutable(value, key)

    def _add_class(self, cls: type, key: list[Any]) -> None:
        """The function may use its methods, and what those capture."""
        if id(cls) not in self._seen:
            self._seen[id(cls)] = -len(key)
            self.objects.append(cls)

    def _add_mutable(self, value: Any, key: list[Any]) -> None:
        cls: Any = type(value)
        if cls is list:
            key += cls, len(value)
            self.containers.append(value)
            self._add(value, key)
        elif cls in MAPPINGS:
            key += cls, tuple(value), tuple(map(type, value))
            self.containers.append(value)
            self._add(value.values(), key)
        elif is_foreign(value) or (self.uploads and _is_host_array(value)):
            key.append(cls)
            self.given.append(value)
            self.tensors = []
        elif is_record(cls) and cls not in self._whole:
            attributes = contents_of(value)
            key += cls, tuple(attributes)
            self.containers.append(value)
            self._add_class(cls, key)
            self._add(attributes.values(), key)
        else:
            key.append(object)
            self.objects.append(value)

    def _take_in(self, key: list[Any]) -> None:
        """Wrap other libraries' device arrays, and upload the host's."""
        given = Tensor._borrow("jit", self.given)
        self.uploaded = [at for at, x in enumerate(given) if not isinstance(x, Tensor)]
        runtime = shared_runtime("jit", given)
        self.tensors = [x if isinstance(x, Tensor) else upload(x, None, runtime, "jit", "an argument") for x in given]
        self.storages, self.offsets = [x._storage for x in self.tensors], [x._offset for x in self.tensors]
        key += runtime, *(x._layout for x in self.tensors)

    def replaced(
        self, tensors: list[Any], numbers: list[Any], varying: Collection[int]
    ) -> tuple[list[Any], dict[str, Any], list[Any]]:
        """The arguments and the keywords with other leaves, and the copy that they have of each of `containers`.

        `numbers` replace the floats, and after those the integers whose positions are in `varying`.
        """
        copies = {id(x): new for x, new in zip(self.given, tensors, strict=True)}
        copies |= {id(x): blank(type(x)) for x in self.containers}
        floats, integers, positions = iter(numbers), iter(numbers[len(self.numbers) :]), itertools.count()
        values = _replaced(
            (self.args, (*self.kwargs.values(),)),
            copies,
            set(map(id, self.containers)),
            lambda x: next(floats) if type(x) in _FLOATS else next(integers) if next(positions) in varying else x,
        )
        return values[0], dict(zip(self.kwargs, values[1], strict=True)), [copies[id(x)] for x in self.containers]


def _replaced(value: Any, copies: dict[int, Any], unfilled: set[int], number: Callable[[Any], Any]) -> Any:
    value = pinned(value)
    cls: Any = type(value)
    replace = functools.partial(_replaced, copies=copies, unfilled=unfilled, number=number)
    if cls in _FLOATS or cls in _INTEGERS:
        return number(value)
    if is_tuple(cls):
        return tuple.__new__(cls, map(replace, value))
    if id(value) in unfilled:
        unfilled.remove(id(value))
        refill(copies[id(value)], contents_of(value, replace))
    return copies.get(id(value), value)


def blank(cls: Any) -> Any:
    """An instance with no members or attributes."""
    return object.__new__(cls) if is_transparent(cls) else cls()


_slots_of = functools.lru_cache(maxsize=1024)(slots_of)


def contents_of(container: Any, change: Callable[[Any], Any] = lambda x: x) -> Any:
    """A list of a list's members, or a dict of a dict's or of an object's attributes, with `change` made to each."""
    cls: Any = type(container)
    if cls is list:
        return list(map(change, container))
    if cls not in MAPPINGS:
        slots = {name: getattr(container, name) for name in _slots_of(cls) if hasattr(container, name)}
        container = vars(container) | slots if cls.__dictoffset__ else slots
    return {name: change(value) for name, value in container.items()}


def refill(container: Any, contents: Any) -> Any:
    """`container`, now with these `contents_of`."""
    if type(container) is list:
        container[:] = contents
    elif type(container) in MAPPINGS:
        container.clear()
        container.update(contents)
    else:
        for name in contents_of(container).keys() - contents.keys():
            object.__delattr__(container, name)
        for name, value in contents.items():
            object.__setattr__(container, name, value)
    return container
