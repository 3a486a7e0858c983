"""The plan that each operator caches, its results, and options as the keys of that cache."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ruda.core import Metadata, OptionError
from ruda.kernels import Runtime, Tensor

# How many problems each operator remembers. A plan is small: its kernels are shared.
PLANS = 2048


class Plan(NamedTuple):
    """Everything about a call but its data. `launch` takes the operands, then the result."""

    runtime: Runtime
    layout: Metadata
    launch: Callable[[Sequence[Any]], None]

    def __call__(self, *operands: Tensor | None) -> Tensor:
        runtime, layout, launch = self
        out = Tensor._empty(runtime, layout)
        launch((*operands, out))
        return out


def hashable(option: Any) -> Any:
    """An option as a cache key. What could not be valid becomes a value that equals no valid one."""
    kind = type(option)
    if kind is int or kind is str or option is None:
        return option
    if kind is tuple or kind is list:
        return tuple([entry if type(entry) is int else hashable(entry) for entry in option])
    if hasattr(option, "tolist"):
        return hashable(option.tolist())
    if isinstance(option, int | str) and kind is not bool:
        return int(option) if isinstance(option, int) else str(option)
    return hashable(list(option)) if isinstance(option, Sequence) else _Invalid(repr(option))


class _Invalid:
    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text


def checked_needs(operator: str, needs: Sequence[bool], names: Sequence[str]) -> tuple[bool, ...]:
    if isinstance(needs, tuple | list) and len(needs) == len(names) and {*map(type, needs)} <= {bool, np.bool_}:
        return tuple(needs)
    raise OptionError(f"{operator}: needs must be {len(names)} bools, for {', '.join(names)}; got {needs!r}")


def allocated(runtime: Runtime, layouts: Iterable[Metadata | None]) -> list[Any]:
    """A new tensor for each result that is wanted."""
    return [layout and Tensor._empty(runtime, layout) for layout in layouts]
