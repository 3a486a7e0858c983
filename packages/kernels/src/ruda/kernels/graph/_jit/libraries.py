"""What the walk through captures may assume of the code that it does not enter: Python's, NumPy's and ours."""

from __future__ import annotations

import dataclasses
import functools
import sysconfig
import types
import weakref
from typing import Any

from ruda.kernels._runtime.array import DeviceArray
from ruda.kernels.dsl._fingerprint import is_native, is_pure

# Objects that are no more than these attributes.
WRAPPERS: dict[Any, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
}
MEMOIZED = type(functools.cache(len))
CONSTRUCTORS = frozenset(("__new__", "__init__", "__post_init__"))

_REFLECTIVE = {
    "builtins": ("getattr", "setattr", "delattr", "hasattr", "vars", "dir"),
    "operator": ("attrgetter", "methodcaller"),
    "dataclasses": ("asdict", "astuple", "replace"),
    "copy": ("copy", "deepcopy", "replace"),
}
_CALLED_BY_NAME = CONSTRUCTORS | {"__eq__", "__repr__", "__del__", "__init_subclass__", "__getstate__", "__setstate__"}
_STANDARD_LIBRARY = "<frozen ", sysconfig.get_path("stdlib")
_PLAIN_BASES = ("builtins", "types", "typing", "abc", "enum")


def package_of(module: Any) -> str:
    return str(module).partition(".")[0]


def is_ours(module: Any) -> bool:
    return package_of(module) == "ruda"


def is_installed(code: types.CodeType) -> bool:
    """Whether it is Python's own, or part of an installed package."""
    return code.co_filename.startswith(_STANDARD_LIBRARY) or "-packages" in code.co_filename


def may_be_users(value: Any) -> bool:
    """Whether something that ruda's own code keeps may have come from a user. The rest is its caches."""
    return callable(value) or isinstance(value, tuple | DeviceArray) or dataclasses.is_dataclass(value)


def is_library_function(value: Any) -> bool:
    """Whether it is a function whose result depends on nothing but its arguments."""
    if isinstance(value, types.FunctionType):
        is_closed = not value.__closure__ or "_ruda_fingerprint" in vars(value)
        return is_closed and is_pure(value.__globals__.get("__name__"), value.__name__)
    if is_ours(type(value).__module__) and hasattr(value, "__dict__"):
        # An object that a module of ours exports as a function, such as a ufunc.
        return "_ruda_fingerprint" in vars(value) and is_ours(vars(value).get("__module__"))
    if not (callable(value) and is_native(type(value))) or type(value) in (*WRAPPERS, weakref.ref) or is_bound(value):
        return False
    return hasattr(value, "__name__") and is_pure(getattr(value, "__module__", None), value.__name__)


def is_bound(value: Any) -> bool:
    """Whether it is a built-in method of some object."""
    is_built_in = type(value) in (types.BuiltinMethodType, types.MethodWrapperType)
    return is_built_in and not isinstance(value.__self__, types.ModuleType | None)


def is_reflective(value: Any) -> bool:
    """Whether it is a function, or makes one, that reaches attributes which no code names."""
    named = value if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType) else type(value)
    return named.__name__ in _REFLECTIVE.get(str(named.__module__), ())


def is_called_unnamed(cls: Any, name: str, value: Any) -> bool:
    """Whether Python may call a class's special attribute, as it does `__call__`, though no code has its name."""
    if name in ("__setattr__", "__delattr__") and dataclasses.is_dataclass(cls):
        return not cls.__dataclass_params__.frozen  # type: ignore[union-attr]
    return name not in _CALLED_BY_NAME and callable(value) and not isinstance(value, type)


def has_library_base(cls: type) -> bool:
    """Whether a library's code may use any attribute of an instance."""
    return any(is_pure(base.__module__) and base.__module__ not in _PLAIN_BASES for base in cls.__mro__)
