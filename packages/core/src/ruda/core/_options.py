"""Validated spatial options, for any number of axes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np

from ruda.core._errors import OptionError

PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | Sequence[int | Sequence[int]]

# Sums and small multiples of options must fit 64-bit indices.
_LARGEST = 2**48


def as_count(value: Any, least: int, operator: str, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise OptionError(f"{operator}: {name} must be an integer of at least {least}, got {value!r}")
    if value > _LARGEST:
        raise OptionError(f"{operator}: {name} must be at most 2**48, got {value!r}")
    return int(value)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def spread(value: Any, rank: int, operator: str, name: str) -> tuple[Any, ...]:
    """One entry per axis, from either that or a single entry for all."""
    entries = tuple(value) if _is_sequence(value) else (value,)
    if len(entries) not in (1, rank):
        raise OptionError(f"{operator}: {name} takes one value, or one for each of {rank} axes; got {value!r}")
    return entries * rank if len(entries) == 1 else entries


def per_axis(value: Any, rank: int, least: int, operator: str, name: str) -> tuple[int, ...]:
    return tuple(as_count(entry, least, operator, name) for entry in spread(value, rank, operator, name))


def padding_pair(entry: Any, operator: str) -> tuple[int, int]:
    """The padding before and after one axis."""
    sides = tuple(entry) if _is_sequence(entry) else (entry, entry)
    if len(sides) != 2:
        raise OptionError(f"{operator}: padding for an axis is an int or (before, after), got {entry!r}")
    return as_count(sides[0], 0, operator, "padding"), as_count(sides[1], 0, operator, "padding")


def _rank(*options: Any) -> int:
    return max((len(option) for option in options if _is_sequence(option)), default=1) or 1


def _geometry(rank: int, name: str, stride: Any, padding: Any, dilation: Any, groups: Any) -> dict[str, Any]:
    return {
        "stride": per_axis(stride, rank, 1, name, "stride"),
        "padding": tuple(padding_pair(entry, name) for entry in spread(padding, rank, name, "padding")),
        "dilation": per_axis(dilation, rank, 1, name, "dilation"),
        "groups": as_count(groups, 1, name, "groups"),
    }


@dataclass(frozen=True, init=False)
class ConvOptions:
    """The geometry of a convolution.

    Each spatial option is an int or has an entry per axis, and is stored as a tuple. An entry of
    `padding` may be a pair `(before, after)`, and is stored as one. Options with a single entry serve a
    convolution of any rank.

    >>> ConvOptions(stride=(2, 1), padding=1).padding
    ((1, 1), (1, 1))
    """

    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    groups: int

    def __init__(self, stride: PerAxis = 1, padding: Padding = 0, dilation: PerAxis = 1, groups: int = 1):
        rank = _rank(stride, padding, dilation)
        vars(self).update(_geometry(rank, "ConvOptions", stride, padding, dilation, groups))

    @classmethod
    def _checked(cls, rank: int, operator: str, stride: Any, padding: Any, dilation: Any, groups: Any) -> Self:
        """Options for exactly `rank` axes, whose errors name `operator`."""
        return cls(**_geometry(rank, operator, stride, padding, dilation, groups))


@dataclass(frozen=True, init=False)
class ConvTransposeOptions:
    """The geometry of a transposed convolution: `ConvOptions`, and what to add to the end of each axis."""

    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    output_padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    def __init__(
        self,
        stride: PerAxis = 1,
        padding: Padding = 0,
        output_padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
    ):
        rank = _rank(stride, padding, output_padding, dilation)
        self._set(rank, "ConvTransposeOptions", stride, padding, output_padding, dilation, groups)

    def _set(self, rank: int, name: str, stride: Any, padding: Any, extra: Any, dilation: Any, groups: Any) -> None:
        vars(self).update(
            _geometry(rank, name, stride, padding, dilation, groups),
            output_padding=per_axis(extra, rank, 0, name, "output_padding"),
        )
        limits = map(max, self.stride, self.dilation)
        if any(extra >= limit for extra, limit in zip(self.output_padding, limits, strict=True)):
            raise OptionError(
                f"{name}: output_padding {self.output_padding} must be smaller than either "
                f"stride {self.stride} or dilation {self.dilation} on each axis"
            )

    @classmethod
    def _checked(cls, rank: int, operator: str, *geometry: Any) -> Self:
        """Options for exactly `rank` axes, whose errors name `operator`."""
        options = object.__new__(cls)
        options._set(rank, operator, *geometry)
        return options
