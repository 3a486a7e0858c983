"""An attention problem as its kernels see it, and what becomes of one score.

The query heads that share a key head are packed into one sequence of query rows, position by position. So K and V are
read once for all of those heads, and the sum over them in dK and dV is part of the sum over the rows.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from ruda.core import Metadata
from ruda.core.dtypes import DType, bool_, compute_type, int64, uint32, uint64
from ruda.dnn._floats import rounded_product
from ruda.kernels.dsl import Pointer, Value, constant, device, minimum, tanh, vector, where
from ruda.kernels.dsl.arguments import index, pointer
from ruda.kernels.dsl.intrinsics import as_value
from ruda.kernels.plan import Ref
from ruda.kernels.skeletons.axes import Axes, Divisor, Index, Shape, is_unit, stride_of


@dataclass(frozen=True)
class RowOffsets:
    """Where each row starts, in a layout `[*batch, position, head in its group, element]`."""

    batch: Axes
    rows: Axes

    @staticmethod
    def of(layout: Metadata) -> RowOffsets:
        count = 2 if layout.shape[-2] > 1 else 1
        rows = Axes(Shape.of(layout.shape[-3:][:count]), tuple(map(index, layout.strides[-3:][:count])))
        return RowOffsets(Axes.coarse(layout.shape[:-3], layout.strides[:-3]), rows)

    def start(self, batch: Index, row: Index) -> Value:
        return as_value(self.batch.offset(batch) + self.rows.offset(row))


@dataclass(frozen=True)
class Matrix:
    """A batch of matrices whose rows have `width` elements, `stride` apart.

    A width is compiled in. So where it would be the number of keys, as for a mask or a bias, it is left at 0.
    """

    data: Pointer
    offsets: RowOffsets
    stride: Index
    width: int

    @staticmethod
    def of(x: Ref, has_width: bool = True) -> Matrix:
        width, stride = x.shape[-1], x.strides[-1]
        return Matrix(pointer(x), RowOffsets.of(x), stride_of(stride if width > 1 else 1), width * has_width)

    def row(self, batch: Index, row: Index) -> Pointer:
        return self.data + self.offsets.start(batch, row)

    def gather(self, start: Value, element: Index) -> Value:
        """An element of the row at offset `start`. Either argument may be a vector."""
        offsets = start + element * self.stride
        return vector([self.data[offsets[lane]] for lane in range(offsets.lanes)])

    @device
    def neighbours(self, start: Value, elements: Value, ahead: int = 0) -> Value:
        """`gather` of consecutive `elements`, of which the last may repeat. It prefetches so many rows `ahead`."""
        lanes = elements.lanes
        if start.lanes > 1 or lanes == 1 or not is_unit(self.stride):
            return self.gather(start, elements)
        first = self.data + (start + elements[0])
        if ahead:
            first.prefetch(ahead * self.offsets.rows.strides[0])
        return first.load(0, lanes) if elements[lanes - 1] - elements[0] == lanes - 1 else self.gather(start, elements)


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
    """A weight is kept if a hash of the seed, its query's number and its key's reaches `threshold`.

    `query_numbers` counts the queries of all batches and heads, so no tiling changes what is dropped.
    """

    query_numbers: RowOffsets
    seed: Value
    threshold: Value

    def _salt(self, half: int) -> Value:
        low, high = self.seed.astype(uint32), (self.seed >> constant(32, uint64)).astype(uint32)
        return _mixed(_mixed(low + (0x9E3779B9, 0x7F4A7C15)[half]) ^ high)

    def row_hash(self, batch: Index, row: Value) -> Value:
        return _hashed(self.query_numbers.start(batch, row), self._salt(0))

    def keeps(self, row_hash: Value, key: Value) -> Value:
        return _mixed(row_hash + _hashed(key, self._salt(1))) >= self.threshold


class QueryRow(NamedTuple):
    """The last key that a query may see, the offsets of its rows of the mask and the bias, and its hash for dropout."""

    last_key: Value
    starts: list[Any]
    row_hash: Value | None

    def has_other_masks(self, other: QueryRow) -> Value:
        """Whether its row of the mask or of the bias is not that of `other`."""
        differs = constant(False, bool_)
        for own, others in zip(self.starts, other.starts, strict=True):
            differs = differs if own is None else differs | (own != others)
        return differs


@dataclass(frozen=True)
class AttentionProblem:
    """`dropout(softmax(scores)) @ value`, for `rows` packed queries and `keys` keys in each batch.

    Each position has `group` rows, or one if that is None. Position `p` sees the keys up to `p + causal_offset`.
    `dropout_scale` is `1 / (1 - p)`.
    """

    query: Matrix
    key: Matrix
    value: Matrix
    mask: Matrix | None
    bias: Matrix | None
    dropout: Dropout | None
    rows: Value
    keys: Value
    group: Divisor | None
    causal_offset: Value
    scale: Value
    softcap: Value | None
    dropout_scale: Value

    @property
    def dtype(self) -> DType:
        """That of the scores and the accumulators."""
        return compute_type(self.query.data.dtype)

    @property
    def has_masks(self) -> bool:
        """Whether a mask, or a bias of `-inf`, may hide any key."""
        return self.mask is not None or self.bias is not None

    def last_key(self, row: Index) -> Value:
        """The last key that the causal mask lets `row` see."""
        position = row if self.group is None else self.group.divmod(row)[0]
        return minimum(position + self.causal_offset, self.keys - 1)

    def first_row(self, key: Value) -> Value:
        """The first row that the causal mask lets see `key`, or a negative number."""
        return (key - self.causal_offset) * (1 if self.group is None else self.group.size)

    def query_row(self, batch: Index, row: Value) -> QueryRow:
        starts = [each and each.offsets.start(batch, row) for each in (self.mask, self.bias)]
        return QueryRow(self.last_key(row), starts, None if self.dropout is None else self.dropout.row_hash(batch, row))

    def lets_see(self, query: QueryRow, key: Value) -> Value:
        """Whether neither the mask nor the bias hides `key` from `query`."""
        sees = constant(True, bool_) if self.mask is None else self.mask.gather(query.starts[0], key)
        return sees if self.bias is None else sees & (self.bias.gather(query.starts[1], key) != -math.inf)

    def score(
        self, qk: Value, mask: Value | None, bias: Value | None, with_scale: bool = True
    ) -> tuple[Value, Value | None]:
        """The dot product `qk` after the scale, the soft cap, the bias and the mask; and the soft cap's slope there.

        The forward and backward passes must find a score's very bits, since the last bit of a huge one is a large
        factor in its weight. So each product is rounded by itself.
        """
        score, slope = qk, None
        if self.softcap is not None:
            capped = tanh(qk * (self.scale / self.softcap))
            score, slope = rounded_product(capped, self.softcap), 1 - capped * capped
        elif with_scale:
            score = rounded_product(qk, self.scale)
        score = score if bias is None else where(bias == -math.inf, bias, score + bias)
        return score if mask is None else where(mask, score, -math.inf), slope

    def dropped(self, p: Value, query: QueryRow, key: Value) -> Value:
        """`p`, or 0 if dropout takes it. What is kept is yet to be multiplied by `dropout_scale`."""
        if self.dropout is None or query.row_hash is None:
            return p
        return where(self.dropout.keeps(query.row_hash, key), p, 0)


@dataclass(frozen=True)
class BackwardProblem(AttentionProblem):
    """`grad` is dO. `row_terms` is what `attention_preprocess` wrote."""

    grad: Matrix
    row_terms: Matrix


@dataclass(frozen=True)
class ForwardResult:
    """O, and for each row its `row_max` and the logarithm of its `row_sum`."""

    output: Matrix
    stats: Matrix


@dataclass(frozen=True)
class Grid:
    """A work-group for each batch, each of `splits` and each of `m_blocks`. It streams `split_size` columns."""

    shape: Shape
    splits: Value
    split_size: Value
    m_blocks: Value
