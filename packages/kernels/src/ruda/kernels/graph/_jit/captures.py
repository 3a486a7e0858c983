"""Finds all that a function can read besides its tensor and number arguments, and writes a guard on it.

The walk goes from functions to the variables that they name, and from objects to the attributes that any function on
the way names. It does not ask which object an attribute is taken from, or whether a branch runs. Where it comes
to state that cannot be seen, it notes the lines that lead there, and the trace shows whether one of them runs.
"""

from __future__ import annotations

import builtins
import collections
import contextlib
import dataclasses
import enum
import functools
import itertools
import logging
import sys
import types
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from ruda.kernels._runtime.array import DeviceArray
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels.dsl._fingerprint import (
    COLLECTIONS,
    MOST_OBJECTS,
    OpaqueError,
    is_field,
    is_native,
    is_pure,
    is_value,
    slots_of,
)
from ruda.kernels.dsl._uses import Action, Use, uses
from ruda.kernels.graph._jit.arguments import is_foreign
from ruda.kernels.graph._jit.effects import Snapshot
from ruda.kernels.graph._jit.guard import MISSING, Guard, cell_contents
from ruda.kernels.graph._jit.libraries import (
    CONSTRUCTORS,
    MEMOIZED,
    WRAPPERS,
    has_library_base,
    is_bound,
    is_called_unnamed,
    is_installed,
    is_library_function,
    is_ours,
    is_reflective,
    may_be_users,
    package_of,
)
from ruda.kernels.graph._jit.tripwires import Line

# Host arrays are compared at each call.
_MOST_ARRAY_BYTES = 2**26
_TALLIES = (list, dict, collections.defaultdict, collections.Counter)
_READ = (Action.READ,)


class _Namespace(NamedTuple):
    """`pending` has the expression and the value of each attribute that has not been visited.

    `unseen` has the value of each that leads to state which cannot be seen, and what that is.
    """

    label: str
    pending: dict[str, tuple[str, Any]]
    unseen: dict[str, tuple[Any, str]]
    is_wanted: Callable[[str, Any], bool]


class Captures:
    """`guard` holds for as long as `roots` would steer a trace as now, and `snapshot` can undo what a call does.

    That is, if the trace comes to none of the `unseen` lines, which use state that cannot be seen, such as the clock's
    or an iterator's. It raises `OpaqueError` if no line answers for such state. The lines that are `asking_types`
    could tell a stand-in from a number.
    """

    def __init__(self, roots: Sequence[Any]) -> None:
        self.guard, self.snapshot = Guard(), Snapshot()
        self.unseen: dict[Line, str] = {}
        self.asking_types: set[Line] = set()
        self._package = package_of(getattr(roots[0], "__module__", None))
        self._seen: dict[int, tuple[str, Any]] = {}
        self._places: dict[str, None] = {}
        # What is done to the attributes of each name, and where.
        self._actions: collections.defaultdict[str, set[Action]] = collections.defaultdict(set)
        self._lines: collections.defaultdict[str, set[Line]] = collections.defaultdict(set)
        self._namespaces: list[_Namespace] = []
        self._constructed: set[type] = set()
        self._is_reflective = self._constructs_any = False
        self._visits = itertools.count()
        try:
            for at, root in enumerate(roots):
                self._visit(f"roots[{at}]", root, type(root).__name__)
            while self._visit_attributes():
                pass
            for namespace in self._namespaces:
                for name, (value, what) in namespace.unseen.items():
                    if namespace.is_wanted(name, value):
                        raise OpaqueError(what)
                    self.unseen |= dict.fromkeys(self._lines[name], what)
        except RecursionError:
            raise OpaqueError("too much to look through") from None
        finally:
            self._namespaces.clear()  # They refer to this, and a cycle would keep tensors alive.

    def has(self, value: Any) -> bool:
        """Whether this very object is one of the mutable ones that were found."""
        return id(value) in self._seen

    def _visit_attributes(self) -> bool:
        """Visit those that are named by now, and say whether that found anything."""
        before = len(self.guard), len(self._namespaces)
        for label, pending, unseen, is_wanted in self._namespaces:
            for name, (expression, value) in list(pending.items()):
                actions = _READ if is_wanted(name, value) else self._actions.get(name)
                if actions and not self._is_tally(expression, value, actions):
                    del pending[name]
                    if what := self._tried(self._visit, expression, value, f"{label}.{name}"):
                        unseen[name] = value, what
        return before != (len(self.guard), len(self._namespaces))

    def _tried(self, visit: Callable[..., None], *arguments: Any) -> str | None:
        """If the visit comes to state that cannot be seen, what that is. Any other way there must then find it too."""
        statements, namespaces, is_reflective = len(self.guard), len(self._namespaces), self._is_reflective
        seen, places = len(self._seen), len(self._places)
        try:
            visit(*arguments)
        except OpaqueError as error:
            self.guard.truncate(statements)
            del self._namespaces[namespaces:]
            while len(self._seen) > seen:
                self._seen.popitem()
            while len(self._places) > places:
                self._places.popitem()
            self._is_reflective = is_reflective
            return str(error)
        return None

    def _is_new(self, place: str) -> bool:
        is_new, self._places[place] = place not in self._places, None
        return is_new

    def _is_tally(self, expression: str, value: Any, actions: Collection[Action]) -> bool:
        """Whether the code only counts or logs its calls in `value`. If so, only its class is guarded."""
        (action, *others), cls = actions, type(value)
        if action is Action.COUNT_ITEM and cls in _TALLIES:
            is_tally = all(type(x) is int for x in (value if isinstance(value, list) else value.values()))
        else:
            is_tally = (action, cls) in ((Action.APPEND, list), (Action.COUNT, int))
        if others or not is_tally:
            return False
        if action is Action.APPEND:
            self.snapshot.add_log(value)
        elif action is Action.COUNT_ITEM:
            self.snapshot.add_container(value, list if isinstance(value, list) else dict)
        if self._is_new(present := f"type({expression})"):
            self.guard.require_object(present, cls, "a counter or a log")
        return True

    def _visit(self, expression: str, value: Any, label: str, action: Action = Action.READ) -> None:
        guard, cls = self.guard, type(value)
        if next(self._visits) > MOST_OBJECTS:
            raise RecursionError  # No one line answers for this.
        self._is_reflective |= is_reflective(value)
        self._constructs_any |= value is dataclasses.replace
        if issubclass(cls, DeviceArray):
            guard.require_tensor(expression, value, label)
        elif issubclass(cls, type | enum.Enum | types.ModuleType | Runtime | logging.Logger) or value is MISSING:
            guard.require_object(expression, value, label)
            if isinstance(value, types.ModuleType):
                self._module(value)
            elif isinstance(value, type | enum.Enum) and action is not Action.TEST:
                is_constructed = value is not cls and action in (Action.READ, Action.CLASS_OF)
                self._class(value if isinstance(value, type) else cls, label, is_constructed)
        elif is_value(value):
            guard.require_value(expression, value, label)
        elif is_library_function(value):
            guard.require_object(expression, value, label)
        elif id(value) in self._seen:
            guard.require(f"{expression} is {self._seen[id(value)][0]}", label)
        else:
            name = guard.variable(expression)
            self._seen[id(value)] = name, value
            guard.require_object(f"type({name})", cls, label)
            self._parts(name, value, label)

    def _parts(self, name: str, value: Any, label: str) -> None:
        cls = type(value)
        if cls is types.FunctionType:
            self._function(name, value)
        elif cls in WRAPPERS or issubclass(cls, functools.partial):
            self._constructs_any |= cls is classmethod
            for field in WRAPPERS.get(cls, WRAPPERS[functools.partial]):
                self._visit(f"{name}.{field}", getattr(value, field), label)
        elif cls is MEMOIZED:
            self.snapshot.add_memo(value, label)
            self._visit(f"{name}.__wrapped__", value.__wrapped__, label)
        elif cls is weakref.ref:
            self._visit(f"{name}()", value(), label)
        elif is_bound(value):
            self.guard.require_value(f"{name}.__name__", value.__name__, label)
            self._visit(f"{name}.__self__", value.__self__, label)
        elif cls in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            self._array(name, value, label)
        elif is_foreign(value):
            raise OpaqueError(f"{label}, another library's array (wrap it with asarray first)")
        else:
            self._instance(name, value, label)

    def _array(self, name: str, array: Any, label: str) -> None:
        self.guard.array_bytes += array.nbytes
        if self.guard.array_bytes > _MOST_ARRAY_BYTES:
            raise OpaqueError(f"{label}, which is too much host memory to compare (upload it with asarray first)")
        state = array.dtype, array.shape, array.strides, array.tobytes()
        self.snapshot.add_array(array, state[-1])
        present = f"({name}.dtype, {name}.shape, {name}.strides, {name}.tobytes())"
        self.guard.require(f"{present} == {self.guard.constant(state)}", label)

    def _function(self, name: str, function: types.FunctionType) -> None:
        guard, label, module = self.guard, function.__qualname__, function.__globals__.get("__name__")
        guard.require_object(f"{name}.__code__", function.__code__, label)
        cells = function.__closure__ or ()
        if is_pure(module, function.__name__):
            for at, cell in enumerate(cells):
                if may_be_users(cell_contents(cell)) or not is_ours(module):
                    self._visit(f"cell_contents({name}.__closure__[{at}])", cell_contents(cell), label)
            return
        if str(module).startswith("numpy."):
            raise OpaqueError(f"{module}.{label}")
        for field in ("__defaults__", "__kwdefaults__"):
            self._visit(f"{name}.{field}", getattr(function, field), f"a default of {label}")
        self._own_attributes(name, function, label, lambda *_: False)
        # One such line rules out the whole of another package's function, since the rest may be too much to guard.
        is_users = package_of(module) == self._package or not is_installed(function.__code__)
        for use, numbers in uses(function.__code__).items():
            lines = {(function.__code__.co_filename, number) for number in numbers}
            if what := self._tried(self._use, name, function, use, lines):
                if not is_users:
                    raise OpaqueError(what)
                self.unseen |= dict.fromkeys(lines, what)

    def _use(self, name: str, function: types.FunctionType, use: Use, lines: set[Line]) -> None:
        root = use.root
        if use.is_import:
            if root not in sys.modules:
                raise OpaqueError(f"an import in {function.__qualname__}")
            for module in (str(root), str(root).partition(".")[0]):
                self._module(sys.modules[module])
        elif isinstance(root, int):
            cell, label = (function.__closure__ or ())[root], function.__code__.co_freevars[root]
            self.snapshot.add_cell(cell)
            value = cell_contents(cell)
            place = f"{name}.__closure__[{root}]"
            expression = f"cell_contents({place})" if value is MISSING else f"{place}.cell_contents"
            self._follow(expression, value, label, use, lines)
        elif root is None:
            self._name(use.attributes, use.action, lines)
        else:
            self.snapshot.add_variable(function.__globals__, root)
            value = function.__globals__.get(root, default := vars(builtins).get(root, MISSING))
            self._follow(f"{name}.__globals__.get({root!r}, {self.guard.constant(default)})", value, root, use, lines)

    def _follow(self, expression: str, value: Any, label: str, use: Use, lines: set[Line]) -> None:
        """Visit what a variable holds. Of a module, that is only the attribute which is taken from it."""
        attributes = use.attributes
        while isinstance(value, types.ModuleType) and attributes:
            if self._is_new(expression):
                self.guard.require_object(expression, value, label)
            module, (name, *rest) = value, attributes
            value, label, attributes = getattr(module, name, MISSING), f"{label}.{name}", tuple(rest)
            self.snapshot.add_variable(vars(module), name)
            if module is sys and name in ("stdout", "stderr"):
                return
            is_constant = is_pure(module.__name__) and name not in vars(module)  # A lazy module is slow to ask.
            holder = self.guard.constant(value if is_constant else module)
            expression = holder if is_constant else f"getattr({holder}, {name!r}, missing)"
        self._name(attributes, use.action, lines)
        action = Action.DOT if attributes else use.action
        if value is type and action in (Action.READ, Action.CLASS_OF):
            self._constructs_any = True
            self.asking_types.update(lines if action is Action.READ else ())
        if not self._is_tally(expression, value, (action,)) and self._is_new(f"{expression} {action}"):
            self._visit(expression, value, label, action)

    def _name(self, attributes: Sequence[str], action: Action, lines: set[Line]) -> None:
        for at, name in enumerate(attributes, 1):
            self._lines[name] |= lines
            self._actions[name].add(action if at == len(attributes) else Action.DOT)
        self._is_reflective |= "__dict__" in attributes or "__getattribute__" in attributes
        if attributes and attributes[-1] == "__class__" and action is Action.READ:
            self._constructs_any = True
            self.asking_types |= lines

    def _module(self, module: types.ModuleType) -> None:
        """One that is used as a value, so that any attribute which the code names may be taken from it."""
        if id(module) not in self._seen:
            self._seen[id(module)] = name, _ = self.guard.constant(module), module
            is_users = not is_pure(module.__name__)
            if not is_users:
                getattr(module, "random", None)  # NumPy imports it when it is first asked for.
            self._own_attributes(name, module, module.__name__, self._any_name if is_users else lambda *_: False)

    def _any_name(self, name: str, _: Any) -> bool:
        return self._is_reflective and not name.startswith("__") and name != "_abc_impl"

    def _own_attributes(self, name: str, owner: Any, label: str, is_wanted: Callable[[str, Any], bool]) -> None:
        pending = {}
        if hasattr(owner, "__dict__"):
            names = self.guard.variable(f"{name}.__dict__")
            pending = {
                key: (f"{names}[{key!r}]", x) for key, x in vars(owner).items() if type(key) is str and not is_field(x)
            }
            is_library = (
                is_pure(owner.__name__) if isinstance(owner, types.ModuleType) else is_ours(type(owner).__module__)
            )
            # A library's caches come and go, but a user may add to what a decorator has made of a function.
            if not is_library or "__wrapped__" in pending:
                self.guard.require_values(f"(*{names},)", tuple(vars(owner)), f"the attributes of {label}")
                self.snapshot.add_attributes(owner)
        for slot in slots_of(type(owner)):
            pending[slot] = f"getattr({name}, {slot!r}, missing)", getattr(owner, slot, MISSING)
            self.snapshot.add_slot(owner, slot)
        self._namespaces.append(_Namespace(label, pending, {}, is_wanted))
        # At once, so that the line which has led here answers for them.
        for key in [key for key, (_, value) in pending.items() if is_wanted(key, value)]:
            self._visit(*pending.pop(key), f"{label}.{key}")

    def _class(self, cls: type, label: str, is_constructed: bool) -> None:
        for base in cls.__mro__:
            if is_pure(base.__module__, base.__name__):
                continue
            if is_native(base) or base.__module__.startswith("numpy."):
                raise OpaqueError(f"{label} ({base.__module__}.{base.__name__})")
            self._constructed.update([base] * is_constructed)
            if id(base) not in self._seen:
                self._seen[id(base)] = name, _ = self.guard.constant(base), base
                self._own_attributes(name, base, base.__name__, functools.partial(self._is_method_wanted, base, cls))
                self._class(type(base), label, is_constructed=False)

    def _is_method_wanted(self, base: type, cls: type, name: str, value: Any) -> bool:
        if name in CONSTRUCTORS:
            return self._constructs_any or base in self._constructed
        if name.startswith("__") and name.endswith("__"):
            return is_called_unnamed(base, name, value)
        return name != "_abc_impl" and (self._is_reflective or has_library_base(cls))

    def _instance(self, name: str, value: Any, label: str) -> None:
        cls = type(value)
        collection = next(
            (base for base in cls.__mro__ if base in COLLECTIONS or base is collections.OrderedDict), None
        )
        if collection is not None:
            self._members(name, value, label, collection)
        elif any(is_native(base) and base.__module__ not in ("typing", "types") for base in cls.__mro__[:-1]):
            raise OpaqueError(f"{label} ({cls.__module__}.{cls.__name__})")
        if is_ours(cls.__module__):
            self._own_attributes(name, value, label, lambda _, x: may_be_users(x))
        elif not is_native(cls) or cls is types.SimpleNamespace:
            is_open = has_library_base(cls)
            self._own_attributes(name, value, label, lambda key, x: is_open or self._any_name(key, x))
            self._class(cls, label, is_constructed=False)
        if isinstance(value, collections.defaultdict):
            self._visit(f"{name}.default_factory", value.default_factory, label)

    def _members(self, name: str, value: Any, label: str, collection: Any) -> None:
        """They are read as the built-in `collection` does it, whatever a subclass would make of them."""
        guard = self.guard
        with contextlib.suppress(AttributeError):
            self.snapshot.add_container(value, collection)
        for method in ("keys", "values") if hasattr(collection, "keys") else ("__iter__",):
            members = tuple(getattr(collection, method)(value))
            expression = f"(*{guard.constant(getattr(collection, method))}({name}),)"
            if all(is_value(x) and not isinstance(x, enum.Enum) for x in members):
                guard.require_values(expression, members, label)
                continue
            found = guard.variable(expression)
            guard.require(f"len({found}) == {len(members)}", label)
            keys = collection.keys(value) if method == "values" else range(len(members))
            for at, (key, member) in enumerate(zip(keys, members, strict=True)):
                self._visit(f"{found}[{at}]", member, f"{label}[{key if type(key) in (int, str) else at!r}]")
