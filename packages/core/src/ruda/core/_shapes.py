"""Checks on shapes and axes, and broadcasting."""

from collections.abc import Iterable, Sequence
from operator import index
from typing import Any

from ruda.core._errors import AxisError, ShapeError


def as_integers(values: Any, operator: str, name: str) -> tuple[int, ...]:
    """An int, or a sequence of them, as a tuple."""
    try:
        return tuple(map(index, values)) if isinstance(values, Iterable) else (index(values),)
    except TypeError:
        raise ShapeError(f"{operator}: {name} must be made of integers, got {values!r}") from None


def as_shape(shape: Any, operator: str) -> tuple[int, ...]:
    sizes = as_integers(shape, operator, "shape")
    if any(size < 0 for size in sizes):
        raise ShapeError(f"{operator}: shape {sizes} has a negative size")
    return sizes


def as_axis(axis: Any, rank: int, operator: str) -> int:
    """`axis` counted from the front."""
    try:
        number = index(axis)
    except TypeError:
        raise AxisError(f"{operator}: axis must be an integer, got {axis!r}") from None
    if not -rank <= number < rank:
        raise AxisError(f"{operator}: axis {number} is out of range for a tensor with {rank} axes")
    return number % rank


def broadcast_shapes(shapes: Sequence[tuple[int, ...]], operator: str) -> tuple[int, ...]:
    rank = max(map(len, shapes), default=0)
    result = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        distinct = set(sizes) - {1}
        if len(distinct) > 1:
            listed = " and ".join(map(str, shapes))
            raise ShapeError(f"{operator}: shapes {listed} do not broadcast; sizes must be equal or 1")
        result.append(distinct.pop() if distinct else 1)
    return tuple(result)
