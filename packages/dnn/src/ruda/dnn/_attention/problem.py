"""An attention problem as its kernels see it, and what becomes of one score.

The query heads that share a key head are folded into one sequence of *rows*, position by position. So keys are read
once for all of them, and the sum over them in a key's gradient is part of the sum over the rows.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from ruda.core import Metadata
from ruda.core.dtypes import DType, compute_type, int64, uint32, uint64
from ruda.dnn._floats import rounded_product
from ruda.kernels.dsl import Pointer, Value, constant, minimum, tanh, vector, where
from ruda.kernels.dsl.arguments import array, index
from ruda.kernels.dsl.intrinsics import as_value
from ruda.kernels.skeletons.axes import Axes, Divisor, Index, Shape, stride_of

# The places of the arrays. `ROW_TERMS` holds what the backward pass needs of each row.
QUERY, KEY, VALUE, MASK, BIAS, SEED, OUTPUT, STATS, GRAD, ROW_TERMS, QUERY_GRAD, KEY_GRAD, VALUE_GRAD, BIAS_GRAD = (
    range(14)
)
PLACES = 14


@dataclass(frozen=True)
class Lines:
    """Where each row or key starts, in a layout `[*batch, position, head in its group, element]`."""

    batch: Axes
    lines: Axes

    @staticmethod
    def of(layout: Metadata) -> Lines:
        count = 2 if layout.shape[-2] > 1 else 1
        lines = Axes(Shape.of(layout.shape[-3:][:count]), tuple(map(index, layout.strides[-3:][:count])))
        return Lines(Axes.coarse(layout.shape[:-3], layout.strides[:-3]), lines)

    def start(self, batch: Index, line: Index) -> Value:
        return as_value(self.batch.offset(batch) + self.lines.offset(line))


@dataclass(frozen=True)
class Matrix:
    """A batch of lines of `width` elements, `step` apart. That of a mask or a bias has no `width` compiled in."""

    data: Pointer
    at: Lines
    step: Index
    width: int

    @staticmethod
    def of(place: int, layout: Metadata, has_width: bool = True) -> Matrix:
        width, step = layout.shape[-1], layout.strides[-1]
        return Matrix(array(place, layout), Lines.of(layout), stride_of(step if width > 1 else 1), width * has_width)

    def line(self, batch: Index, line: Index) -> Pointer:
        return self.data + self.at.start(batch, line)

    def gather(self, start: Value, element: Index) -> Value:
        """Either argument may be a vector."""
        offsets = start + element * self.step
        return vector([self.data[offsets[lane]] for lane in range(offsets.lanes)])


def _mixed(bits: Value) -> Value:
    """A bijection in which each bit of the input changes about half of the output's (MurmurHash3's last step)."""
    bits = (bits ^ bits >> 16) * 0x85EBCA6B
    bits = (bits ^ bits >> 13) * 0xC2B2AE35
    return bits ^ bits >> 16


def _hashed(number: Value, salt: Value) -> Value:
    mixed = _mixed(number.astype(uint32) ^ salt)
    return mixed + (number >> 32).astype(uint32) if number.dtype == int64 else mixed


@dataclass(frozen=True)
class Dropout:
    """A weight's fate is a hash of the seed, its query's number among all queries, and its key's."""

    numbers: Lines
    seed: Value
    threshold: Value

    def _salt(self, half: int) -> Value:
        low, high = self.seed.astype(uint32), (self.seed >> constant(32, uint64)).astype(uint32)
        return _mixed(_mixed(low + (0x9E3779B9, 0x7F4A7C15)[half]) ^ high)

    def of_row(self, batch: Index, row: Value) -> Value:
        return _hashed(self.numbers.start(batch, row), self._salt(0))

    def keeps(self, of_row: Value, key: Value) -> Value:
        return _mixed(of_row + _hashed(key, self._salt(1))) >= self.threshold


class Row(NamedTuple):
    """`last_key` is the last that it may see, and `starts` are in the mask and the bias."""

    last_key: Value
    starts: list[Any]
    hashed: Value | None


@dataclass(frozen=True)
class Problem:
    """Position `p` sees the keys up to `p + shift`.

    Scores that need nothing but a positive scale get it only in `scaled`, which saves a pass over the tile. Both
    directions must find a score's very bits, since the last of a huge one is a large factor in its weight.
    """

    query: Matrix
    key: Matrix
    value: Matrix
    mask: Matrix | None
    bias: Matrix | None
    dropout: Dropout | None
    rows: Value
    keys: Value
    heads: Divisor | None
    shift: Value
    scale: Value
    softcap: Value | None
    scales_scores: bool
    boost: Value

    @property
    def dtype(self) -> DType:
        return compute_type(self.query.data.dtype)

    @property
    def changes_scores(self) -> bool:
        return self.scales_scores or self.mask is not None

    @property
    def has_masks(self) -> bool:
        """Whether a mask, or a bias of `-inf`, may hide any key."""
        return self.mask is not None or self.bias is not None

    def last_key(self, row: Index) -> Value:
        position = row if self.heads is None else self.heads.divmod(row)[0]
        return minimum(position + self.shift, self.keys - 1)

    def first_row(self, key: Value) -> Value:
        """The first that sees `key`, or a negative number."""
        return (key - self.shift) * (1 if self.heads is None else self.heads.size)

    def row(self, batch: Index, row: Value) -> Row:
        starts = [each and each.at.start(batch, row) for each in (self.mask, self.bias)]
        return Row(self.last_key(row), starts, None if self.dropout is None else self.dropout.of_row(batch, row))

    def score(self, product: Value, mask: Value | None, bias: Value | None) -> tuple[Value, Value | None]:
        """The score of a query and a key, and the slope of the soft cap there."""
        score, slope = product, None
        if self.softcap is not None:
            capped = tanh(product * (self.scale / self.softcap))
            score, slope = rounded_product(capped, self.softcap), 1 - capped * capped
        elif self.scales_scores:
            score = rounded_product(product, self.scale)
        score = score if bias is None else where(bias == -math.inf, bias, score + bias)
        return score if mask is None else where(mask, score, -math.inf), slope

    def scaled(self, score: Value) -> Value:
        """What enters the softmax, for a result of `score`."""
        return score if self.scales_scores else rounded_product(score, self.scale)

    def dropped(self, weight: Value, row: Row, key: Value) -> Value:
        """`weight`, or 0 if dropout takes it. Those that are left are yet to be multiplied by `boost`."""
        if self.dropout is None or row.hashed is None:
            return weight
        return where(self.dropout.keeps(row.hashed, key), weight, 0)
