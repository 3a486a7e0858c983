"""Checks on an operator's arguments: shapes, axes and options. Their errors name the operator and the argument."""

from collections.abc import Iterable, Sequence
from operator import index
from typing import Any, TypeAlias

import numpy as np

from ruda.core._errors import AxisError, OptionError, ShapeError

PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | Sequence[int | Sequence[int]]

# Sums and small multiples of options must fit 64-bit indices.
_LARGEST = 2**48


def is_integer(value: Any) -> bool:
    """Whether it is one of Python's or NumPy's integers. A bool is not."""
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def is_basic_index(item: Any) -> bool:
    """Whether this entry of a subscript gives a view."""
    return item is None or item is Ellipsis or isinstance(item, slice) or is_integer(item)


def as_count(value: Any, least: int, operator: str, name: str) -> int:
    if not is_integer(value) or value < least:
        raise OptionError(f"{operator}: {name} must be an integer of at least {least}, got {value!r}")
    if value > _LARGEST:
        raise OptionError(f"{operator}: {name} must be at most 2**48, got {value!r}")
    return int(value)


def is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def spread(value: Any, rank: int, operator: str, name: str) -> tuple[Any, ...]:
    """One entry per axis, from either that or a single entry for all."""
    entries = tuple(value) if is_sequence(value) else (value,)
    if len(entries) not in (1, rank):
        raise OptionError(f"{operator}: {name} takes one value, or one for each of {rank} axes; got {value!r}")
    return entries * rank if len(entries) == 1 else entries


def per_axis(value: Any, rank: int, least: int, operator: str, name: str) -> tuple[int, ...]:
    return tuple(as_count(entry, least, operator, name) for entry in spread(value, rank, operator, name))


def padding_pair(entry: Any, operator: str) -> tuple[int, int]:
    """The padding before and after one axis."""
    sides = tuple(entry) if is_sequence(entry) else (entry, entry)
    if len(sides) != 2:
        raise OptionError(f"{operator}: padding for an axis is an int or (before, after), got {entry!r}")
    return as_count(sides[0], 0, operator, "padding"), as_count(sides[1], 0, operator, "padding")


def as_integers(values: Any, operator: str, name: str) -> tuple[int, ...]:
    """An int, or a sequence of them, as a tuple."""
    try:
        is_several = isinstance(values, Iterable) and getattr(values, "ndim", 1) != 0
        return tuple(map(index, values)) if is_several else (index(values),)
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
        number = index(None if isinstance(axis, bool) else axis)  # type: ignore[arg-type]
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


def checked_needs(operator: str, needs: Sequence[bool], names: Sequence[str]) -> tuple[bool, ...]:
    """Which of the gradients called `names` are wanted."""
    if isinstance(needs, tuple | list) and len(needs) == len(names) and {*map(type, needs)} <= {bool, np.bool_}:
        return tuple(needs)
    raise OptionError(f"{operator}: needs must be {len(names)} bools, for {', '.join(names)}; got {needs!r}")


def same_padding(kernel: int, dilation: int) -> tuple[int, int]:
    """The padding that keeps a size at stride 1. As in PyTorch, an odd element goes after."""
    total = dilation * (kernel - 1)
    return total // 2, total - total // 2
