"""Telling, without tracing again, whether anything that could steer a trace has changed."""

from __future__ import annotations

import builtins
import collections
import contextlib
import enum
import functools
import operator
import types
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import numpy as np

from ruda.kernels._ir import Address, Block, Node
from ruda.kernels._runtime.array import DeviceArray
from ruda.kernels.dsl._memory import Pointer, RegisterTile
from ruda.kernels.dsl._structs import members
from ruda.kernels.dsl._uses import Action, uses
from ruda.kernels.dsl._values import Value

# Beyond these, looking costs more than tracing.
MOST_OBJECTS, _MOST_DEPTH, _MOST_ARRAY_BYTES = 2**14, 100, 2**20

_BARE = frozenset((int, str, type(None)))
_IMMUTABLE = (
    *(int, str, bytes, range, enum.Enum, np.dtype, np.ufunc, types.EllipsisType, types.CodeType),
    *(types.GenericAlias, types.UnionType, types.MethodDescriptorType, types.WrapperDescriptorType),
    *(operator.attrgetter, operator.itemgetter),
)
_METHODS = (types.FunctionType, staticmethod, classmethod, property)
COLLECTIONS = (tuple, list, dict, set, frozenset, bytearray, collections.deque, types.MappingProxyType)
# Their functions depend only on what they are given, except for those of these names.
_PURE_PACKAGES = (
    *("ruda", "numpy", "ml_dtypes", "builtins", "math", "cmath", "operator", "functools", "itertools", "collections"),
    *("dataclasses", "enum", "abc", "typing", "numbers", "fractions", "contextlib", "copy", "heapq", "bisect"),
    *("string", "re", "logging", "warnings"),
)
_IMPURE_NAMES = frozenset(("eval", "exec", "globals", "locals", "input", "__import__", "open"))
_READS_FILES = frozenset(("load", "loadtxt", "genfromtxt", "fromfile", "fromregex", "memmap"))
# A class's bookkeeping, and the methods that only store, show or compare an instance.
_INERT = frozenset(("_abc_impl", "__repr__", "__eq__", "__hash__", "__setattr__", "__delattr__", "__annotate_func__"))
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_MISSING = object()


class OpaqueError(Exception):
    """Something may have changed in a way that only a trace would show."""


class _Same:
    """Keeps an object alive, and compares it by identity."""

    def __init__(self, target: Any) -> None:
        self.target = target

    def __hash__(self) -> int:
        return id(self.target)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.target is self.target


@functools.cache
def is_pure(module: str | None, name: str = "") -> bool:
    """Whether what a module defines under `name` depends only on what it is given, and does nothing but report."""
    package, *inner = str(module).lstrip("_").split(".")
    if package == "types":  # A class from `make_dataclass` claims this module too.
        return not name or name in types.__all__
    if package == "numpy":
        return "random" not in inner and name not in _READS_FILES
    return package in _PURE_PACKAGES and not (package == "builtins" and name in _IMPURE_NAMES)


def is_native(cls: type) -> bool:
    """Whether a class is written in C, and so may keep state where Python cannot see it."""
    is_mutable = cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
    return not is_mutable or isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)


def _is_native_constant(data: Any) -> bool:
    """Whether an object that is written in C cannot change: it hashes by value, or pickles as a global's name."""
    cls: Any = type(data)
    if is_native(cls) and not callable(data) and not isinstance(data, Iterator):
        with contextlib.suppress(Exception):
            hash(data)
            is_value = cls.__hash__ is not object.__hash__ and cls.__eq__ is not object.__eq__
            return is_value or isinstance(data.__reduce__(), str)
    return False


@functools.lru_cache(maxsize=4096)
def _reads(code: types.CodeType) -> list[tuple[int | str, Callable[[Any], Any] | None]]:
    """What a function reads: a cell by its position or a global by its name, and a getter of attributes."""
    found: dict[tuple[int | str, str], None] = {}
    for root, attributes, action, is_import in uses(code):
        if root is not None and action is not Action.STORE:
            found["__import__" if is_import else root, ".".join(attributes)] = None
    return [(root, operator.attrgetter(attributes) if attributes else None) for root, attributes in found]


def _captured(function: types.FunctionType, is_library: bool) -> list[Any]:
    """The present value of each name that a function reads. Of `config.slope` that is the slope, and not `config`."""
    found: list[Any] = [function.__defaults__, function.__kwdefaults__]
    cells, scope = function.__closure__ or (), function.__globals__
    for root, attributes in [(at, None) for at in range(len(cells))] if is_library else _reads(function.__code__):
        try:
            if isinstance(root, int):
                value = cells[root].cell_contents
            else:
                value = scope[root] if root in scope else getattr(builtins, root)
            found.append(value if attributes is None else attributes(value))
        except Exception:  # The function raises this too, if it gets there.
            found.append(_MISSING)
    if not is_library and function.__dict__:
        found.append(function.__dict__)
    return found


def _class_parts(cls: type) -> list[Any]:
    if is_native(cls):
        raise OpaqueError(f"the class {cls.__name__}")
    found = [*cls.__bases__, *_methods(cls)]
    for name, part in vars(cls).items():
        if not (name in _INERT or name.startswith("__") or isinstance(part, _METHODS) or is_field(part)):
            found += name, part
    return found


def _methods(cls: type) -> list[Any]:
    """The name and the function of each method and property that `cls` itself defines."""
    found: list[Any] = []
    for name, part in vars(cls).items():
        if isinstance(part, _METHODS) and name not in _INERT:
            found += name, part.fget if isinstance(part, property) else getattr(part, "__func__", part)
    return found


def is_field(part: Any) -> bool:
    """Whether a class's attribute only says where its instances keep one of theirs."""
    return hasattr(type(part), "__set__") and is_native(type(part)) and not isinstance(part, property)


def _attributes(data: Any) -> list[Any]:
    """All the state of an instance of a class that is written in Python."""
    found = [getattr(data, "__dict__", None)]
    for cls in type(data).__mro__[:-1]:
        if (is_native(cls) and cls is not types.SimpleNamespace and cls.__module__ != "typing") or cls is DeviceArray:
            raise OpaqueError(f"a {type(data).__name__}")
    return found + [getattr(data, name, _MISSING) for name in slots_of(type(data))]


def slots_of(cls: type) -> list[str]:
    """The names that `__slots__` has given a class and its bases."""
    declared = (vars(base) for base in cls.__mro__ if "__slots__" in vars(base))
    return [name for names in declared for name, part in names.items() if isinstance(part, types.MemberDescriptorType)]


def is_value(data: Any) -> bool:
    """Whether nothing in `data` can change."""
    cls = type(data)
    if cls in (tuple, frozenset):
        return all(map(is_value, data))
    if isinstance(data, COLLECTIONS):
        return False
    return (
        data is None
        or cls is object
        or isinstance(data, (*_IMMUTABLE, float, complex, np.generic))
        or _is_native_constant(data)
    )


class _Walk:
    """Unless it is `thorough`, it takes code, classes and whatever it cannot look into by their identity."""

    __slots__ = ("left", "path", "thorough")

    def __init__(self, thorough: bool) -> None:
        self.thorough, self.left = thorough, MOST_OBJECTS
        self.path: list[int] = []

    def snapshot(self, data: Any) -> Hashable:
        cls: Any = type(data)
        if cls is types.FunctionType and self.thorough:
            module = data.__globals__.get("__name__")
            is_library = is_pure(module, data.__name__)
            if is_library and not (data.__closure__ or data.__defaults__ or data.__kwdefaults__):
                return data.__code__, module
            return data.__code__, module, self._each(data, _captured(data, is_library))
        if cls is float:
            return cls, data.hex()
        if data is None or cls is object or isinstance(data, _IMMUTABLE):
            if self.thorough and isinstance(data, enum.Enum):
                written = (each for each in cls.__mro__ if not is_pure(each.__module__))
                return cls, data, self._each(data, [data.value, *(x for each in written for x in _methods(each))])
            return cls, data
        if isinstance(data, Value | Pointer):
            node = data._node
            return (node.type, node.nonnegative) if node.op == "argument" else node
        if isinstance(data, float | complex | np.generic):
            return cls, data.tobytes() if isinstance(data, np.generic) else repr(data)
        if isinstance(data, type):
            is_fixed = not self.thorough or is_pure(data.__module__, data.__name__) or issubclass(data, enum.Enum)
            return data if is_fixed else (data, self._each(data, _class_parts(data)))
        if isinstance(data, np.ndarray):
            if self.thorough and (data.nbytes > _MOST_ARRAY_BYTES or data.dtype.hasobject):
                raise OpaqueError("a large array, or one of objects")
            return data.dtype, data.shape, data.tobytes()
        if cls is not tuple and (ready := getattr(data, "__dict__", {}).get("_ruda_fingerprint")) is not None:
            return ready  # type: ignore[no-any-return]
        parts = self._parts(data)
        if parts is None:
            return (cls, data, repr(data)) if _is_native_constant(data) else _Same(data)
        return cls if is_pure(cls.__module__, cls.__name__) else self.snapshot(cls), self._each(data, parts)

    def _each(self, whole: Any, parts: Iterable[Any]) -> Hashable:
        path = self.path
        if id(whole) in path:
            return "cycle", path.index(id(whole)), _MISSING
        path.append(id(whole))
        found = []
        for part in parts:
            self.left -= 1
            if self.thorough and (self.left < 0 or len(path) > _MOST_DEPTH):
                raise OpaqueError("too much to look through")
            found.append(part if type(part) in _BARE else self.snapshot(part))
        path.pop()
        return tuple(found)

    def _parts(self, data: Any) -> Iterable[Any] | None:
        """What `data` is made of, or None if its identity or its value will do."""
        cls: Any = type(data)
        if isinstance(data, COLLECTIONS):
            items = data.items() if isinstance(data, dict | types.MappingProxyType) else data
            return items if is_pure(cls.__module__, cls.__name__) else (*items, getattr(data, "__dict__", None))
        if (fields := members(data)) is not None:
            is_users = self.thorough and not is_pure(
                cls.__module__, cls.__name__
            )  # Its `__post_init__` may set other attributes.
            return ((fields | getattr(data, "__dict__", {})) if is_users else fields).values()
        if isinstance(data, slice):
            return data.start, data.stop, data.step
        if isinstance(data, functools.partial):
            return data.func, data.args, data.keywords
        if isinstance(data, types.MethodType):
            return data.__func__, data.__self__
        if isinstance(data, types.ModuleType | types.FunctionType | RegisterTile):
            if self.thorough and isinstance(data, types.ModuleType) and not is_pure(data.__name__):
                raise OpaqueError(f"the module {data.__name__}")
            return None
        if not self.thorough:
            return (vars(data),) if hasattr(data, "__dict__") else None
        if callable(data) and is_native(cls):
            if not isinstance(owner := getattr(data, "__self__", None), types.ModuleType | None):
                return data.__name__, owner
            if hasattr(data, "__name__") and is_pure(getattr(data, "__module__", None), data.__name__):
                return None
        return None if _is_native_constant(data) else _attributes(data)


def fingerprint(data: Any) -> Hashable:
    """A hashable snapshot of everything in `data` that could steer a trace. 1, 1.0 and True all differ.

    A function stands for its code and the values that it reads, and an object for its class and its attributes. It
    raises `OpaqueError` where that is not enough, as for an iterator, a tensor or a call of the clock.
    """
    return _Walk(True).snapshot(data)


def is_fixed(data: Any) -> bool:
    """Whether `data` is all values and ruda's own code, so that what it computes cannot change."""
    cls: Any = type(data)
    if cls is types.FunctionType:
        is_library = is_pure(data.__globals__.get("__name__"), data.__name__)
        return is_library and all(x is data or is_fixed(x) for x in _captured(data, is_library))
    if data is None or isinstance(data, (*_IMMUTABLE, float, complex, np.generic, np.ndarray, slice)):
        return True
    if getattr(cls, "_ruda_is_fixed", False):
        return True
    if isinstance(data, type | types.BuiltinFunctionType):
        return is_pure(data.__module__, data.__name__)
    if not is_pure(cls.__module__, cls.__name__):
        return False
    if isinstance(data, functools.partial):
        return is_fixed((data.func, data.args, data.keywords))
    parts = data if isinstance(data, dict) else members(data)
    return parts is not None and all(map(is_fixed, parts.values()))


def contents(data: Any) -> Hashable:
    """A snapshot of the containers and objects in `data`, which shows whether one is changed in place."""
    return _Walk(False).snapshot(data)


def outline(*traced: Any) -> Hashable:
    """Equal for nodes and blocks, in tuples and lists, that compute the same in the same way."""
    numbers: dict[Any, int] = {}

    def describe(part: Any) -> Hashable:
        if isinstance(part, tuple | list):
            return tuple(map(describe, part))
        if isinstance(part, Address):
            return describe(part.parts)
        if isinstance(part, Node) and part.op == "constant":
            return part.type, repr(part.attr)
        if not isinstance(part, Node | Block) and not repr(part).endswith(f"at {id(part):#x}>"):
            return repr(part)
        if part in numbers:
            return numbers[part]
        numbers[part] = len(numbers)
        if isinstance(part, Node):
            return part.op, part.type, describe((part.attr, part.args, part.blocks))
        return describe(part.nodes) if isinstance(part, Block) else None

    return describe(traced)
