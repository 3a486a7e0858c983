"""Gathers, scatters, joining and padding."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ruda import prim
from ruda.core import DTypeError, ShapeError
from ruda.core._dtypes import UNSIGNED, bool_, category, int32, int64, promote, uint8
from ruda.core._metadata import channels_last_order, dense
from ruda.core._shapes import broadcast_shapes
from ruda.kernels import Tensor, arange, zeros
from ruda.kernels._tensor.creation import allocate
from ruda.torch._aten.memory import as_element
from ruda.torch._aten.reductions import axis_of, lifted
from ruda.torch._dispatch import native
from ruda.torch._tensors import as_image, is_torch_channels_last, reinterpreted

_REDUCTIONS = {
    "add": "add",
    "sum": "add",
    "mean": "add",
    "multiply": "mul",
    "prod": "mul",
    "amax": "max",
    "amin": "min",
}


def _unsigned(index: Tensor) -> Tensor:
    """Where PyTorch refuses a negative index, this makes it out of range."""
    if index.dtype not in (int32, int64) and index.size:
        raise DTypeError(f"an index must be int32 or int64, got {index.dtype}")
    return reinterpreted(lifted(index), UNSIGNED[index.dtype.itemsize])


def _cropped(x: Tensor, shape: Sequence[int], whole: int | None = None) -> Tensor:
    if x.ndim != len(shape) or any(n > x.shape[axis] for axis, n in enumerate(shape) if axis != whole):
        raise ShapeError(f"an index of shape {tuple(shape)} does not fit a tensor of shape {x.shape}")
    return x[tuple(slice(None if axis == whole else n) for axis, n in enumerate(shape))]


def _key(indices: list[Tensor | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if x is None else x.astype(bool_) if x.dtype == uint8 else x for x in indices)


@native("index.Tensor")
def index(x: Tensor, indices: list[Tensor | None]) -> Tensor:
    return prim.index(x, _key(indices))


@native("_index_put_impl_")
def index_put(x: Tensor, indices: list[Tensor | None], values: Any, accumulate: bool, unsafe: bool) -> None:
    prim.index_put(x, _key(indices), values, accumulate=accumulate)


@native("index_select")
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    if index.ndim > 1:
        raise ShapeError(f"the index must be a vector, but its shape is {index.shape}")
    taken = prim.take(lifted(x), _unsigned(index), axis_of(x, dim))
    return taken if x.ndim else taken.reshape(())


@native("take")
def take(x: Tensor, index: Tensor) -> Tensor:
    return prim.take(x, index)


@native("put_")
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> None:
    x[...] = prim.index_put(x.reshape(-1), index.reshape(-1), source.reshape(-1), accumulate=accumulate).reshape(
        x.shape
    )


@native("gather")
def gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool) -> Tensor:
    axis, places = axis_of(x, dim), _unsigned(index)
    if not index.size:
        return zeros(index.shape, x.dtype, runtime=x.runtime)
    return prim.take_along_axis(_cropped(lifted(x), places.shape, axis), places, axis).reshape(index.shape)


def _scatter_into(x: Tensor, dim: int, index: Tensor, source: Any, reduce: str) -> Tensor:
    axis, places = axis_of(x, dim), _unsigned(index)
    if index.size:
        target = _cropped(lifted(x), places.shape, axis)
        values = _cropped(lifted(source), places.shape) if isinstance(source, Tensor) else as_element(source, x.dtype)
        prim.scatter(target, places, values, axis, reduce=_REDUCTIONS.get(reduce, reduce), out=target)
    return x


@native("scatter.src scatter.value scatter.reduce scatter.value_reduce", "kept")
def scatter(x: Tensor, dim: int, index: Tensor, source: Any, reduce: str = "assign") -> Tensor:
    return _scatter_into(x.copy(), dim, index, source, reduce)


native("scatter_add", "kept")(functools.partial(scatter, reduce="add"))


def _identity(x: Tensor, reduce: str) -> Any:
    if reduce not in ("amax", "amin") or x.dtype == bool_:
        return reduce in ("prod", "amin")
    ends = (-math.inf, math.inf) if category(x.dtype) > 1 else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return ends[reduce == "amin"]


@native("scatter_reduce.two", "kept")
def scatter_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool) -> Tensor:
    result = x.copy() if include_self else scatter(x, dim, index, _identity(x, reduce))
    _scatter_into(result, dim, index, source, reduce)
    if reduce != "mean":
        return result
    counts = scatter(zeros(x.shape, int64, runtime=x.runtime), dim, index, 1, "add")
    counts = prim.maximum(counts + int(include_self), 1)
    return (prim.floor_divide if category(x.dtype) < 2 else prim.divide)(result, counts, out=result)


@native("index_reduce", "kept")
def index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool) -> Tensor:
    places = index.reshape(index.size, *[1] * (lifted(x).ndim - axis_of(x, dim) - 1)).expand(lifted(source).shape)
    return scatter_reduce(x, dim, places, source, reduce, include_self)


@native("index_add", "kept")
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Any) -> Tensor:
    source = source if alpha == 1 else source * as_element(alpha, x.dtype)
    return prim.index_add(lifted(x), _unsigned(index), lifted(source), axis_of(x, dim)).reshape(x.shape)


@native("embedding_dense_backward")
def embedding_backward(grad: Tensor, indices: Tensor, count: int, padding: int, by_frequency: bool) -> Tensor:
    table = zeros((count, grad.shape[-1]), grad.dtype, runtime=grad.runtime)
    prim.index_add(table, indices, grad, 0, out=table)
    if by_frequency:
        table /= prim.maximum(prim.bincount(indices.reshape(-1), None, count), 1)[:, None]
    if padding >= 0:
        table[padding] = 0
    return table


@native("nonzero")
def nonzero(x: Tensor) -> Tensor:
    return prim.stack(prim.nonzero(lifted(x)), 1)[:, : x.ndim]


@native("masked_select")
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    shape = broadcast_shapes([x.shape, mask.shape], "masked_select")
    return prim.compress(mask.expand(shape).reshape(-1), x.expand(shape))


@native("masked_scatter_")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> None:
    mask = lifted(mask.expand(x.shape))
    count = int(prim.sum(mask))
    if count > source.size:
        raise ShapeError(f"the mask selects {count} elements, but the source has {source.size}")
    prim.index_put(lifted(x), mask, source.reshape(-1)[:count])


@native("repeat_interleave.Tensor")
def repeat_interleave(repeats: Tensor, output_size: int | None) -> Tensor:
    total = int(prim.sum(repeats))
    if output_size not in (None, total) or (repeats.size and int(prim.min(repeats)) < 0):
        raise ShapeError("repeats cannot be negative, and must add up to output_size")
    return prim.searchsorted(prim.cumsum(repeats), arange(total, runtime=repeats.runtime), "right").astype(
        repeats.dtype
    )


@native("cat", "kept")
def cat(tensors: list[Tensor], dim: int) -> Tensor:
    dtype = functools.reduce(promote, (x.dtype for x in tensors))
    # An empty vector may stand beside any shape.
    parts = [x for x in tensors if x.shape != (0,)] or tensors[:1]
    axis = axis_of(parts[0], dim) if parts[0].shape != (0,) else 0
    if len({(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in parts}) > 1 or not parts[0].ndim:
        raise ShapeError(f"sizes must match except in dimension {dim}, got {[x.shape for x in parts]}")
    shape = [*parts[0].shape[:axis], sum(x.shape[axis] for x in parts), *parts[0].shape[axis + 1 :]]
    order = channels_last_order(len(shape)) if all(map(is_torch_channels_last, parts)) else None
    out, start = allocate(parts[0].runtime, dense(shape, dtype, order), "cat"), 0
    for x in parts:
        out[(*[slice(None)] * axis, slice(start, start + x.shape[axis]))] = x
        start += x.shape[axis]
    return out


@native("flip", "kept")
def flip(x: Tensor, dims: list[int]) -> Tensor:
    return prim.flip(x, tuple(dims)) if x.ndim else x


def _widths(mode: str, x: Tensor, padding: list[int]) -> list[tuple[int, int]]:
    pairs = [(0, 0)] * (x.ndim - len(padding) // 2) + list(zip(padding[-2::-2], padding[::-2], strict=True))
    if any(
        sum(pair) <= -n < 0 or (mode == "reflect" and max(pair) >= n > 0)
        for pair, n in zip(pairs, x.shape, strict=True)
    ):
        raise ShapeError(f"padding {padding} is too much for a tensor of shape {x.shape}")
    return pairs


def _pad(mode: str, x: Tensor, padding: list[int]) -> Tensor:
    """A negative width crops."""
    pairs = _widths(mode, x, padding)
    padded = prim.pad(as_image(x), [(max(a, 0), max(b, 0)) for a, b in pairs], mode)
    cropped = padded[tuple(slice(max(-a, 0), b if b < 0 else None) for a, b in pairs)]
    return cropped if is_torch_channels_last(x) and min(padding) >= 0 else cropped.contiguous()


def take_backward(grad: Tensor, sources: Tensor, axis: int, length: int) -> Tensor:
    """The gradient of taking `sources` from an axis of that `length`."""
    sums = zeros((*grad.shape[:axis], length, *grad.shape[axis + 1 :]), grad.dtype, runtime=grad.runtime)
    return prim.index_add(sums, sources, grad, axis, out=sums)


def _pad_backward(mode: str, grad: Tensor, x: Tensor, padding: list[int]) -> Tensor:
    for axis, (before, after) in enumerate(_widths(mode, x, padding)):
        if before or after:
            sources = _pad(mode, arange(x.shape[axis], runtime=x.runtime), [before, after])
            grad = take_backward(grad, sources, axis, x.shape[axis])
    return grad


for _name, _mode in {"reflection": "reflect", "replication": "edge"}.items():
    for _rank in (1, 2, 3):
        native(f"{_name}_pad{_rank}d", "kept")(functools.partial(_pad, _mode))
        native(f"{_name}_pad{_rank}d_backward")(functools.partial(_pad_backward, _mode))
