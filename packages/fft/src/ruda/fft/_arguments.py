"""Checks of a transform's arguments, which turn them into axes, lengths and a scale."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

from ruda.core import DTypeError, Metadata, OptionError, ShapeError
from ruda.core.arguments import as_axis, as_integers
from ruda.core.dtypes import COMPLEX_PART

# The power of the length that divides a forward transform. The inverse takes what is left of 1.
_NORMS = {None: 0.0, "backward": 0.0, "ortho": 0.5, "forward": 1.0}


def check_real(operator: str, name: str, x: Metadata, advice: str = "") -> None:
    if x.dtype in COMPLEX_PART:
        raise DTypeError(f"{operator}: {name} must be real, got {x.dtype}; take its .real{advice}")


def as_length(operator: str, name: str, n: Any, least: int = 1) -> int:
    if isinstance(n, bool) or not isinstance(n, Integral):
        raise ShapeError(f"{operator}: {name} must be an integer, got {n!r}")
    if int(n) < least:
        raise ShapeError(f"{operator}: {name} must be at least {least}, got {n}")
    return int(n)


def _own_length(operator: str, name: str, shape: tuple[int, ...], axis: int, is_half: bool) -> int:
    n = 2 * (shape[axis] - 1) if is_half else shape[axis]
    if n < 1:
        raise ShapeError(
            f"{operator}: axis {axis} of shape {shape} gives a length of {max(n, 0)}; pass {name} to ask for at least 1"
        )
    return n


def one_axis(operator: str, shape: tuple[int, ...], n: Any, axis: Any, is_half: bool) -> tuple[tuple[int, int]]:
    """The axis and its length. `is_half` says that it holds half a spectrum."""
    axis = as_axis(axis, len(shape), operator)
    return ((axis, _own_length(operator, "n", shape, axis, is_half) if n is None else as_length(operator, "n", n)),)


def several_axes(operator: str, shape: tuple[int, ...], s: Any, axes: Any, is_half: bool) -> list[tuple[int, int]]:
    """Each axis with its length, in the caller's order. `is_half` is about the last."""
    sizes = None if s is None else as_integers(s, operator, "s")
    if axes is None:
        axes = range(-len(shape if sizes is None else sizes), 0)
    found = [as_axis(axis, len(shape), operator) for axis in as_integers(axes, operator, "axes")]
    if sizes is None:
        halves = [is_half and at == len(found) - 1 for at in range(len(found))]
        return [(axis, _own_length(operator, "s", shape, axis, half)) for axis, half in zip(found, halves, strict=True)]
    if len(sizes) != len(found):
        raise ShapeError(f"{operator}: s {sizes} needs one length for each of the axes {tuple(found)}")
    return [
        (axis, as_length(operator, "each length in s", shape[axis] if n == -1 else n))
        for axis, n in zip(found, sizes, strict=True)
    ]


def scale_of(operator: str, norm: Any, axes: Sequence[tuple[int, int]], inverse: bool) -> float:
    """The factor by which `norm` multiplies a transform over these axes and lengths."""
    if not (norm is None or isinstance(norm, str)) or norm not in _NORMS:
        raise OptionError(f'{operator}: norm must be None, "backward", "ortho" or "forward", got {norm!r}')
    power = 1 - _NORMS[norm] if inverse else _NORMS[norm]
    return math.pow(math.prod([n for _, n in axes]), -power)
