"""Validated spatial options, for any number of axes."""

from dataclasses import dataclass
from typing import Any, Self

from ruda.core._errors import OptionError
from ruda.core.arguments import Padding, PerAxis, as_count, is_sequence, padding_pair, per_axis, spread


def _rank(*options: Any) -> int:
    return max((len(option) for option in options if is_sequence(option)), default=1) or 1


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
    def for_rank(cls, rank: int, operator: str, stride: Any, padding: Any, dilation: Any, groups: Any) -> Self:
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
    def for_rank(cls, rank: int, operator: str, *geometry: Any) -> Self:
        """Options for exactly `rank` axes, whose errors name `operator`."""
        options = object.__new__(cls)
        options._set(rank, operator, *geometry)
        return options
