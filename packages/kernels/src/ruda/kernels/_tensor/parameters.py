"""What an operator's annotations say of its parameters, and its options as keys of the plan cache."""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
import operator
import types
import typing
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ruda.core import Metadata, OptionError
from ruda.kernels._runtime.array import DeviceArray
from ruda.kernels._tensor.tensor import CLASSES, Tensor
from ruda.kernels.dsl._fingerprint import fingerprint
from ruda.kernels.plan import InOut, Out, Ref, Scalar
from ruda.kernels.skeletons.map import FusedMap

# The classes whose instances are their own keys. `_key_function` adds to it.
_SELF_KEYED: set[type] = {int, str, type(None), Metadata}


class Role(enum.IntEnum):
    READ = 0
    UPDATED = 1
    OVERWRITTEN = 2


@dataclass(frozen=True, slots=True)
class Parameter:
    """If it `is_sequence`, the fields before that one are about each member.

    A warm call knows a tensor that is only read by `usual_tensors`, and a value that is its own key by
    `self_keyed`.
    """

    name: str
    takes_tensors: bool
    takes_numbers: bool
    is_option: bool
    is_optional: bool
    role: Role
    is_sequence: bool = False
    usual_tensors: Collection[type] = ()
    self_keyed: Collection[type] = ()


def _parameter(name: str, annotation: Any) -> Parameter:
    if typing.get_origin(annotation) in (Sequence, list) and (inner := typing.get_args(annotation)):
        member = _parameter(name, inner[0])
        return (
            member
            if member.is_option
            else dataclasses.replace(member, is_sequence=True, usual_tensors=(), self_keyed=())
        )
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    choices = typing.get_args(annotation) if is_union else (annotation,)
    if any(_parameter(name, each).is_sequence for each in choices if is_union):
        raise OptionError(f"{name}: a sequence of operands cannot be joined with another type; let it be empty")
    role = Role.OVERWRITTEN if Out in choices else Role.UPDATED if InOut in choices else Role.READ
    tensors, numbers = bool(role) or Ref in choices, Scalar in choices
    is_option, is_optional = not (tensors or numbers), type(None) in choices
    found = Parameter(name, tensors, numbers, is_option, is_optional, role)
    self_keyed = _SELF_KEYED if is_option else {type(None)} if is_optional else ()
    return dataclasses.replace(found, usual_tensors=CLASSES if tensors and not role else (), self_keyed=self_keyed)


@functools.cache
def parameters_of(emit: Callable[..., Any]) -> dict[str, Parameter]:
    """Those after the builder."""
    _, *declared = inspect.signature(emit).parameters.values()
    if any(each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY) for each in declared):
        raise OptionError(f"{emit.__name__}: each parameter of an operator needs a name; use a Sequence for *args")
    hints = typing.get_type_hints(emit, include_extras=True)
    found = {each.name: _parameter(each.name, hints.get(each.name)) for each in declared}
    for each in declared:
        if not found[each.name].is_option and each.default not in (each.empty, None, ()):
            raise OptionError(f"{emit.__name__}: {each.name} is an operand, so its default can only be None")
    return found


@functools.cache
def epilogue_parameter(emit: Callable[..., Any]) -> str | None:
    """The name of the one that is annotated `FusedMap | None`."""
    return next((name for name, hint in typing.get_type_hints(emit).items() if FusedMap in typing.get_args(hint)), None)


def plain(option: Any) -> Any:
    """With tuples for lists and arrays, and Python's numbers for NumPy's."""
    if type(option) in (tuple, list, range):
        return tuple(map(plain, option))
    if isinstance(option, np.longdouble | np.clongdouble):  # Their `tolist` gives them back.
        return float(option) if isinstance(option, np.longdouble) else complex(option)
    is_array = hasattr(option, "tolist") and not isinstance(option, type | DeviceArray)
    return plain(option.tolist()) if is_array or stands_for_numbers(option) else option


def stands_for_numbers(option: Any) -> bool:
    """Whether it is, or holds, a tensor where NumPy has a scalar or a few integers, as in `fft(x, n.max())`."""
    if type(option) in (tuple, list):
        return any(map(stands_for_numbers, option))
    return isinstance(option, Tensor) and option._is_like_numpy and option.ndim <= (option.dtype.kind in "iu")


def option_key(option: Any) -> Any:
    """Equal for options that give the same plan. 1, 1.0 and True all differ, since only some may be valid.

    It raises `OpaqueError` for an option that may have changed unseen, and `OptionError` for a tensor.
    """
    cls: Any = type(option)
    if cls is tuple or cls is list:
        entries = []
        for entry in option:
            entries.append(entry if type(entry) in _SELF_KEYED else option_key(entry))
        return tuple(entries)
    if cls is bool:
        return cls, option
    if cls is float:
        return cls, option.hex()
    return option if cls in _SELF_KEYED else _key_function(cls)(option)


@functools.lru_cache(maxsize=1024)
def _key_function(cls: Any) -> Callable[[Any], Any]:
    if issubclass(cls, DeviceArray):
        raise OptionError("cannot be a tensor, since the host needs its value; read it with item() or tolist()")
    is_ours = cls.__module__.startswith("ruda.")
    parameters: Any = getattr(cls, "__dataclass_params__", None)
    is_frozen = parameters is not None and parameters.frozen
    if is_ours and is_frozen and cls.__eq__ is object.__eq__:
        _SELF_KEYED.add(cls)
        return lambda option: option
    if is_ours and is_frozen and parameters.eq:
        names = [field.name for field in dataclasses.fields(cls) if field.compare]
        fields = operator.attrgetter(*names or ["__class__"])
        return lambda option: (cls, option_key(fields(option)))
    if is_ours and issubclass(cls, tuple):
        return lambda option: (cls, option_key(tuple(option)))
    if issubclass(cls, np.dtype) or (is_ours and cls.__hash__ not in (None, object.__hash__)):
        return lambda option: (cls, option)
    if hasattr(cls, "tolist"):
        return lambda option: option_key(plain(option))
    return fingerprint
