"""The plan that each operator caches, and options as the keys of that cache."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ruda.core import Metadata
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
