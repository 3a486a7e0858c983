"""What an operator's annotations say of its parameters, and its options as keys of the plan cache."""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
import types
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ruda.core import Metadata, OptionError
from ruda.kernels._runtime.array import DeviceArray
from ruda.kernels.dsl._structs import fingerprint
from ruda.kernels.plan import InOut, Out, Ref, Scalar


class Role(enum.IntEnum):
    READ = 0
    UPDATED = 1
    OVERWRITTEN = 2


@dataclass(frozen=True, slots=True)
class Parameter:
    """If it `is_sequence`, the other fields are about each `member`."""

    name: str
    takes_tensors: bool
    takes_numbers: bool
    is_option: bool
    is_optional: bool
    role: Role
    is_sequence: bool = False
    member: Any = None


def _parameter(name: str, annotation: Any) -> Parameter:
    if typing.get_origin(annotation) in (Sequence, list) and (inner := typing.get_args(annotation)):
        member = _parameter(name, inner[0])
        return member if member.is_option else dataclasses.replace(member, is_sequence=True, member=member)
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    choices = typing.get_args(annotation) if is_union else (annotation,)
    if any(_parameter(name, each).is_sequence for each in choices if is_union):
        raise OptionError(f"{name}: a sequence of operands cannot be joined with another type; let it be empty")
    role = Role.OVERWRITTEN if Out in choices else Role.UPDATED if InOut in choices else Role.READ
    tensors, numbers = bool(role) or Ref in choices, Scalar in choices
    return Parameter(name, tensors, numbers, not (tensors or numbers), type(None) in choices, role)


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


def plain(option: Any) -> Any:
    """With tuples for lists and arrays, and Python's numbers for NumPy's."""
    if type(option) in (tuple, list, range):
        return tuple(map(plain, option))
    return plain(option.tolist()) if hasattr(option, "tolist") and not isinstance(option, type) else option


def option_key(option: Any) -> Any:
    """Equal for options that give the same plan. 1, 1.0 and True all differ, since only some may be valid."""
    cls: Any = type(option)
    if cls is tuple or cls is list:
        return tuple([entry if type(entry) is int else option_key(entry) for entry in option])
    if cls is int or cls is str or option is None or cls is Metadata:
        return option
    if cls is bool or isinstance(option, _BY_EQUALITY):
        return cls, option
    if cls is float:
        return cls, option.hex()
    if cls is types.FunctionType and option.__closure__ is None and option.__module__.startswith("ruda."):
        return option
    if isinstance(option, tuple):
        return cls, option_key(tuple(option))
    if isinstance(option, DeviceArray):
        return object()  # Its contents may change.
    if hasattr(option, "tolist"):
        return option_key(option.tolist())
    return (cls, option) if _is_ours_and_frozen(cls) else fingerprint(option)


_BY_EQUALITY = (np.dtype, type, enum.Enum)


@functools.cache
def _is_ours_and_frozen(cls: Any) -> bool:
    """Whether the class's own equality can be trusted. Any other object stands for all that it holds and captures."""
    is_frozen = dataclasses.is_dataclass(cls) and cls.__dataclass_params__.frozen
    return bool(cls.__module__.startswith("ruda.") and (is_frozen or cls.__hash__ not in (None, object.__hash__)))
