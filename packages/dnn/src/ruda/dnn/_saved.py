"""Remembers which options made a forward pass's statistics, so that its backward pass can refuse to go without them."""

import functools
import weakref
from collections.abc import Collection

from ruda.core import OptionError
from ruda.kernels import Tensor

_options: dict[int, tuple[weakref.ref[Tensor], Collection[str]]] = {}


def remember_options(statistics: Tensor, names: Collection[str]) -> None:
    """They are forgotten with this very tensor. The callback runs no Python, which would swallow a Ctrl-C."""
    key = id(statistics)
    _options[key] = weakref.ref(statistics, functools.partial(_options.pop, key)), names


def require_options(operator: str, statistics: object, given: Collection[str]) -> None:
    """Refuse a backward pass that was not `given` an option which is remembered for these statistics."""
    _, names = _options.get(id(statistics), (None, ()))
    if missing := [name for name in names if name not in given]:
        raise OptionError(f"{operator}: the forward pass was given {' and '.join(missing)}; pass the same here")
