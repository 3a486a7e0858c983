"""The checks of attention's arguments, and its arrays as batches of rows or of keys."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from ruda.core import DTypeError, Metadata, OptionError, ShapeError
from ruda.core.arguments import broadcast_shapes
from ruda.core.dtypes import FLOATS, DType, bool_, compute_type
from ruda.core.metadata import expand, select_axes
from ruda.dnn._operands import as_flag, as_real, float_type

_MOST_WIDTH = 1024


class Options(NamedTuple):
    scale: float | None = None
    softcap: float | None = None
    corner: str | None = None
    dropout: float = 0.0


def options_of(operator: str, scale: Any, softcap: Any, is_causal: Any, causal_align: Any, dropout_p: Any) -> Options:
    largest = 3.4e38
    if not isinstance(causal_align, str) or causal_align not in ("top_left", "bottom_right"):
        raise OptionError(f'{operator}: causal_align must be "top_left" or "bottom_right", got {causal_align!r}')
    return Options(
        None if scale is None else as_real(operator, "scale", scale, "a finite number or None", -largest, largest),
        None if softcap is None else as_real(operator, "softcap", softcap, "a positive number or None", 1e-30, largest),
        causal_align if as_flag(operator, "is_causal", is_causal) else None,
        as_real(operator, "dropout_p", dropout_p, "a number from 0 to 1", 0, 1),
    )


class Geometry(NamedTuple):
    """`rank` is that of the result. Each of `key_heads` serves a `group` of query heads."""

    batch: tuple[int, ...]
    key_heads: int
    group: int
    queries: int
    keys: int
    width: int
    value_width: int
    rank: int
    dtype: DType

    @property
    def batches(self) -> int:
        return math.prod(self.batch) * self.key_heads

    @property
    def rows(self) -> int:
        return self.queries * self.group

    @property
    def sums(self) -> DType:
        return compute_type(self.dtype)

    def of_queries(self, width: int) -> tuple[int, ...]:
        return (*self.batch, self.key_heads * self.group, self.queries, width)[-self.rank :]

    def of_keys(self, width: int) -> tuple[int, ...]:
        return (*self.batch, self.key_heads, self.keys, width)[-self.rank :]

    def as_rows(self, layout: Metadata, width: int | None = None) -> Metadata:
        """`[..., heads, queries, width]` as `[*batch, key head, position, head in its group, width]`."""
        width = layout.shape[-1] if width is None else width
        whole = expand(layout, (*self.batch, self.key_heads * self.group, self.queries, width))
        *batch, head, position, step = whole.strides
        shape = (*self.batch, self.key_heads, self.queries, self.group, width)
        return whole._replace(shape=shape, strides=(*batch, head * self.group, position, head, step))

    def as_keys(self, layout: Metadata) -> Metadata:
        """In the same form, with one head in a group."""
        return self._replace(group=1, queries=self.keys).as_rows(layout)


def unfolded(layout: Metadata, group: int, order: list[int]) -> Metadata:
    """Rows or keys, with the heads of a group as one more batch axis, and then the batch axes in this `order`."""
    *batch, position, head, element = range(layout.ndim)
    heads = expand(layout, (*layout.shape[:-2], group, layout.shape[-1]))
    moved = select_axes(heads, [*([*batch, head][axis] for axis in order), position, head, element])
    return moved._replace(shape=(*moved.shape[:-2], 1, moved.shape[-1]))


def _check_broadcasts(operator: str, name: str, layout: Metadata, scores: tuple[int, ...]) -> None:
    pairs = zip(reversed(layout.shape), reversed(scores), strict=False)
    if layout.ndim > len(scores) or any(own not in (1, wanted) for own, wanted in pairs):
        raise ShapeError(
            f"{operator}: {name} has shape {layout.shape}, which does not broadcast to the scores' {scores}"
        )


def geometry_of(
    operator: str, query: Metadata, key: Metadata, value: Metadata, mask: Metadata | None, bias: Metadata | None
) -> Geometry:
    dtype, shapes = float_type(operator, query=query, key=key, value=value), (query.shape, key.shape, value.shape)
    listed = "query {}, key {}, value {}".format(*shapes)
    if min(map(len, shapes)) < 2:
        raise ShapeError(f"{operator}: operands must be [..., heads, length, width], but the shapes are {listed}")
    if query.shape[-1] != key.shape[-1]:
        raise ShapeError(f"{operator}: query and key must have one width, but the shapes are {listed}")
    if key.shape[-2] != value.shape[-2]:
        raise ShapeError(f"{operator}: key and value must have one length, but the shapes are {listed}")
    if max(key.shape[-1], value.shape[-1]) > _MOST_WIDTH:
        raise ShapeError(f"{operator}: heads may be up to {_MOST_WIDTH} wide, but the shapes are {listed}")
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
    geometry = Geometry(batch, key_heads, heads // max(key_heads, 1), *sizes, max(map(len, shapes)), dtype)

    if mask is not None and mask.dtype != bool_:
        raise DTypeError(f"{operator}: attn_mask must be bool, not {mask.dtype}; pass numbers to add as attn_bias")
    if bias is not None and bias.dtype not in (dtype, geometry.sums):
        fix = "cast it with astype" if bias.dtype in FLOATS else "pass bools as attn_mask"
        raise DTypeError(f"{operator}: attn_bias is {bias.dtype} but query is {dtype}; {fix}")
    for name, layout in (("attn_mask", mask), ("attn_bias", bias)):
        if layout is not None:
            _check_broadcasts(operator, name, layout, geometry.of_queries(geometry.keys))
    return geometry


def check_saved(operator: str, geometry: Geometry, grad: Metadata, output: Metadata, stats: Metadata) -> None:
    result = geometry.of_queries(geometry.value_width), geometry.dtype
    for name, layout, (shape, dtype) in (
        ("grad", grad, result), ("output", output, result), ("stats", stats, (geometry.of_queries(2), geometry.sums))
    ):  # fmt: skip
        if layout.shape != shape:
            raise ShapeError(f"{operator}: {name} must have shape {shape} for these operands, got {layout.shape}")
        if layout.dtype != dtype:
            raise DTypeError(f"{operator}: {name} must be {dtype} for these operands, got {layout.dtype}")
