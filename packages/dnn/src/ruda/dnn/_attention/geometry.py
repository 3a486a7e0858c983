"""The sizes of an attention problem, checked, and its arrays as batches of matrices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ruda.core import DTypeError, Metadata, ShapeError
from ruda.core.arguments import broadcast_shapes
from ruda.core.dtypes import FLOATS, DType, bool_, compute_type
from ruda.core.metadata import M, dense, expand, memory_order, select_axes
from ruda.dnn._operands import float_type

_MOST_HEAD_DIM = 1024


class Geometry(NamedTuple):
    """Each of `key_heads` serves a `group` of query heads. `rank` is that of the result."""

    batch: tuple[int, ...]
    key_heads: int
    group: int
    seqlen_q: int
    seqlen_k: int
    head_dim: int
    head_dim_v: int
    rank: int
    dtype: DType

    @property
    def batches(self) -> int:
        """The kernels count each key head as a batch."""
        return math.prod(self.batch) * self.key_heads

    @property
    def rows(self) -> int:
        """The queries of all the heads of a group."""
        return self.seqlen_q * self.group

    @property
    def head_dims(self) -> tuple[int, int]:
        return self.head_dim, self.head_dim_v

    @property
    def acc_dtype(self) -> DType:
        return compute_type(self.dtype)

    def query_shape(self, width: int) -> tuple[int, ...]:
        """That of an array with `width` elements for each query, and nothing broadcast."""
        return (*self.batch, self.key_heads * self.group, self.seqlen_q, width)[-self.rank :]

    def key_shape(self, width: int) -> tuple[int, ...]:
        return (*self.batch, self.key_heads, self.seqlen_k, width)[-self.rank :]

    def results(self) -> tuple[Metadata, Metadata]:
        """The shapes and the types of the output and of the statistics."""
        return dense(self.query_shape(self.head_dim_v), self.dtype), dense(self.query_shape(2), self.acc_dtype)

    def packed_queries(self, x: M, width: int | None = None) -> M:
        """`[..., heads, seqlen_q, width]` as `[*batch, key head, position, head in its group, width]`."""
        width = x.shape[-1] if width is None else width
        whole = expand(x, (*self.batch, self.key_heads * self.group, self.seqlen_q, width))
        *batch, head, position, element = whole.strides
        shape = (*self.batch, self.key_heads, self.seqlen_q, self.group, width)
        return whole._replace(shape=shape, strides=(*batch, head * self.group, position, head, element))

    def packed_keys(self, x: M) -> M:
        """`[..., key heads, seqlen_k, width]` in the same form, with one head in a group."""
        return self._replace(group=1, seqlen_q=self.seqlen_k).packed_queries(x)

    def unpacked(self, x: M, order: Sequence[int] | None) -> M:
        """A packed array with the heads of a group as one more batch axis, and the batch axes in `order`, if given."""
        if order is None:
            return x
        *batch, position, head, element = range(x.ndim)
        heads = expand(x, (*x.shape[:-2], self.group, x.shape[-1]))
        moved = select_axes(heads, [*([*batch, head][axis] for axis in order), position, head, element])
        return moved._replace(shape=(*moved.shape[:-2], 1, moved.shape[-1]))


def rows_like(x: Metadata, shape: tuple[int, ...]) -> Metadata:
    """A dense layout of `shape` with contiguous rows, which lie in the order that those of `x` do.

    So if `x` is `[batch, length, heads * width]` with its heads split off, joining them again needs no copy.
    """
    rows = expand(select_axes(x, range(x.ndim - 1)), shape[:-1])
    return dense(shape, x.dtype, (*memory_order(rows), len(shape) - 1))


def _check_broadcasts(operator: str, name: str, layout: Metadata, scores: tuple[int, ...]) -> None:
    pairs = zip(reversed(layout.shape), reversed(scores), strict=False)
    if layout.ndim > len(scores) or any(own not in (1, wanted) for own, wanted in pairs):
        raise ShapeError(
            f"{operator}: {name} has shape {layout.shape}, which does not broadcast to the scores' {scores}"
        )


def geometry_of(
    operator: str, query: Metadata, key: Metadata, value: Metadata, mask: Metadata | None, bias: Metadata | None
) -> Geometry:
    """The sizes of the problem with these operands. It raises if their shapes or types do not go together."""
    dtype, shapes = float_type(operator, query=query, key=key, value=value), (query.shape, key.shape, value.shape)
    listed = "query {}, key {}, value {}".format(*shapes)
    if min(map(len, shapes)) < 2:
        raise ShapeError(f"{operator}: operands must be [..., heads, length, width], but the shapes are {listed}")
    if query.shape[-1] != key.shape[-1]:
        raise ShapeError(f"{operator}: query and key must have one width, but the shapes are {listed}")
    if key.shape[-2] != value.shape[-2]:
        raise ShapeError(f"{operator}: key and value must have one length, but the shapes are {listed}")
    if max(key.shape[-1], value.shape[-1]) > _MOST_HEAD_DIM:
        raise ShapeError(f"{operator}: heads may be up to {_MOST_HEAD_DIM} wide, but the shapes are {listed}")
    batch = broadcast_shapes([shape[:-3] for shape in shapes], f"{operator}, in the batch axes")
    (key_heads,) = broadcast_shapes(
        [(1,), key.shape[-3:-2], value.shape[-3:-2]], f"{operator}, in the heads of key and value"
    )
    heads = math.prod(query.shape[-3:-2])
    heads = key_heads if heads == 1 else heads
    if heads % key_heads if key_heads else heads:
        raise ShapeError(
            f"{operator}: the query's {heads} heads must be a multiple of the key's {key_heads} ({listed})"
        )
    sizes = query.shape[-2], key.shape[-2], key.shape[-1], value.shape[-1]
    geometry = Geometry(batch, key_heads, heads // max(key_heads, 1), *sizes, rank=max(map(len, shapes)), dtype=dtype)

    if mask is not None and mask.dtype != bool_:
        raise DTypeError(f"{operator}: attn_mask must be bool, not {mask.dtype}; pass numbers to add as attn_bias")
    if bias is not None and bias.dtype not in (dtype, geometry.acc_dtype):
        fix = "cast it with astype" if bias.dtype in FLOATS else "pass bools as attn_mask"
        raise DTypeError(f"{operator}: attn_bias is {bias.dtype} but query is {dtype}; {fix}")
    for name, layout in (("attn_mask", mask), ("attn_bias", bias)):
        if layout is not None:
            _check_broadcasts(operator, name, layout, geometry.query_shape(geometry.seqlen_k))
    return geometry


def check_saved(operator: str, geometry: Geometry, grad: Metadata, output: Metadata, stats: Metadata) -> None:
    """Raise unless these have the shapes and the types of the forward pass's results."""
    of_output, of_stats = geometry.results()
    for name, x, wanted in (("grad", grad, of_output), ("output", output, of_output), ("stats", stats, of_stats)):
        if x.shape != wanted.shape:
            raise ShapeError(f"{operator}: {name} must have shape {wanted.shape} for these operands, got {x.shape}")
        if x.dtype != wanted.dtype:
            raise DTypeError(f"{operator}: {name} must be {wanted.dtype} for these operands, got {x.dtype}")
