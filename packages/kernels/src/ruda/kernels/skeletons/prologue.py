"""Inputs that a graph has not stored: the fold and the rows skeletons compute them as they read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ruda.core.metadata import through
from ruda.kernels.plan import Ref


@dataclass(frozen=True)
class Prologue:
    """Gives an input's element from the elements of `count` arrays. Without a formula it is the only one of those."""

    formula: Callable[..., Any] | None = None
    count: int = 1

    def __call__(self, elements: Sequence[Any]) -> Any:
        return elements[0] if self.formula is None else self.formula(*elements)


def _is_alike(view: Any, x: Ref) -> bool:
    return view.dtype == x.dtype and all(
        a == b for n, a, b in zip(x.shape, view.strides, x.strides, strict=True) if n > 1
    )


def expanded(x: Any, *, any_layout: bool = False) -> tuple[Prologue, list[Any]]:
    """How to compute an input, and from which views, of its shape.

    The first of them has its type and its strides, unless the skeleton can take `any_layout`.
    """
    if isinstance(x, Ref) and (computed := x.array.computed) is not None:
        views = [through(x, x.array.layout, each) for each in computed.inputs]
        if all(views) and (any_layout or _is_alike(views[0], x)):
            return Prologue(computed.formula, len(views)), views
    return Prologue(), [x]
