"""Sorts, selection by rank, searches and counts."""

import functools
import math
from typing import Any

import numpy as np

from ruda import prim
from ruda.core.dtypes import category, int32, int64, result_type
from ruda.kernels import Tensor, asarray, full, zeros
from ruda.kernels.dsl import Value, minimum, where
from ruda.torch._aten.indexing import unsigned
from ruda.torch._aten.reductions import axis_of, lifted
from ruda.torch._dispatch import native
from ruda.torch._layouts import like

_LARGEST_SINGLE = 2.0**127
# How many elements are worked on at a time, to bound the scratch memory.
_BATCH = 2**20
# A longer line is not sorted for its median, since that would take too much scratch memory.
_LONGEST_SORTED = 2**21


def _batches(x: Tensor, axis: int) -> list[tuple[slice, ...]]:
    count = max(_BATCH * x.shape[axis] // max(x.size, 1), 1)
    return [(*[slice(None)] * axis, slice(start, start + count)) for start in range(0, x.shape[axis], count)]


@native("sort.stable", like(0))
def sort(x: Tensor, stable: Any, dim: int, descending: bool) -> tuple[Tensor, Tensor]:
    axis = axis_of(x, dim)
    order = prim.argsort(lifted(x), axis, descending=descending)
    return prim.take_along_axis(lifted(x), order, axis).reshape(x.shape), order.reshape(x.shape)


@native("topk")
def topk(x: Tensor, k: int, dim: int, largest: bool, is_sorted: bool) -> tuple[Tensor, ...]:
    results = prim.topk(lifted(x), k, axis_of(x, dim), largest=largest)
    return tuple(each if x.ndim else each.reshape(()) for each in results)


def _index_of_rank(lines: Tensor, ranks: Tensor, axis: int) -> Tensor:
    """Many lines are sorted some at a time, since their order takes more memory than they do."""
    other = next((each for each, length in enumerate(lines.shape) if each != axis and length > 1), None)
    if lines.size > _LONGEST_SORTED and other is None:
        return prim.argkth(lines, ranks)
    if lines.size <= _BATCH or other is None:
        return prim.take_along_axis(prim.argsort(lines, axis), ranks, axis)
    ranks = ranks.expand((*lines.shape[:axis], 1, *lines.shape[axis + 1 :]))
    return prim.concatenate([_index_of_rank(lines[key], ranks[key], axis) for key in _batches(lines, other)], other)


def _ranked(x: Tensor, rank: Tensor | int, dim: int, keepdim: bool) -> tuple[Tensor, ...]:
    axis, line = axis_of(x, dim), lifted(x)
    ranks = full((1,) * line.ndim, rank, int64, runtime=x.runtime) if isinstance(rank, int) else rank
    index = _index_of_rank(line, ranks, axis)
    shape = index.shape if keepdim and x.ndim else index.shape[:axis] + index.shape[axis + 1 :]
    return prim.take_along_axis(line, index, axis).reshape(shape), index.reshape(shape)


@native("kthvalue")
def kthvalue(x: Tensor, k: int, dim: int, keepdim: bool) -> tuple[Tensor, ...]:
    if not 1 <= k <= lifted(x).shape[axis_of(x, dim)]:
        raise RuntimeError(f"kthvalue(): selected number k out of range for dimension {dim}")
    return _ranked(x, k - 1, dim, keepdim)


def _median(skips_nan: bool, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None and not x.size:
        return full((), math.nan, x.dtype, runtime=x.runtime)
    line, axis = (x.reshape(-1), 0) if dim is None else (lifted(x), axis_of(x, dim))
    numbers = prim.sum(line == line, axis, keepdims=True)
    middle = prim.maximum(numbers - 1, 0) // 2
    rank = middle if skips_nan else prim.where(numbers < line.shape[axis], numbers, middle)
    if dim is not None:
        return _ranked(x, rank, dim, keepdim)
    is_long = line.size > _LONGEST_SORTED
    return _ranked(line, rank, 0, False)[0] if is_long else prim.take(prim.sort(line), rank).reshape(())


native("median median.dim")(functools.partial(_median, False))
native("nanmedian nanmedian.dim")(functools.partial(_median, True))


def search_rows(rows: Tensor, values: Tensor, right: bool) -> Tensor:
    """A bisection of each sorted row for its own values."""
    if values.size > _BATCH and values.shape[-1] > 1:
        return prim.concatenate(
            [search_rows(rows, values[key], right) for key in _batches(values, values.ndim - 1)], -1
        )
    length, low = rows.shape[-1], zeros(values.shape, int64, runtime=rows.runtime)
    for bit in reversed(range(length.bit_length())):
        probe = low + (1 << bit)
        seen = prim.take_along_axis(rows, prim.minimum(probe, length) - 1, -1)
        low = prim.where((probe <= length) & ~(seen > values if right else seen >= values), probe, low)
    return low


@native("searchsorted.Tensor searchsorted.Scalar")
def searchsorted(rows: Tensor, values: Any, narrow: bool, right: bool, side: str | None, sorter: Any) -> Tensor:
    right, dtype = right or side == "right", result_type(rows, values)
    # As an array, a number is cast to the type whether or not it fits, as on the CPU.
    values = values if isinstance(values, Tensor) else np.asarray(values)
    rows, values = (asarray(each, dtype, runtime=rows.runtime) for each in (rows, values))
    rows = rows if sorter is None else prim.take_along_axis(rows, unsigned(sorter), -1)
    if rows.ndim == 1:
        places = prim.searchsorted(rows, values, "right" if right else "left")
    else:
        places = search_rows(rows, values, right)
    return places.astype(int32) if narrow else places


@native("bucketize.Tensor bucketize.Scalar")
def bucketize(values: Any, boundaries: Tensor, narrow: bool, right: bool) -> Tensor:
    return searchsorted(boundaries, values, narrow, right, None, None)


@native("bincount")
def bincount(x: Tensor, weights: Tensor | None, minlength: int) -> Tensor:
    if weights is not None and weights.dtype != "float32":
        weights = weights.astype("float64")
    return prim.bincount(x, weights, minlength)


@prim.elementwise
def _bin_of(x: Value, low: Value, high: Value, shrink: Value, width: Value, bins: Value) -> Value:
    """What lies outside the range goes to a bin after the last."""
    position = minimum((x * shrink - low * shrink) * bins / width, bins - 1)
    return where((x >= low) & (x <= high), position, bins).astype(int64)


@native("histc")
def histc(x: Tensor, bins: int, low: float, high: float) -> Tensor:
    if low == high and x.size:
        low, high = prim.min(x).item(), prim.max(x).item()
    low, high = (low - 1, high + 1) if low == high else (low, high)
    if not (math.isfinite(low) and math.isfinite(high) and low < high):
        raise RuntimeError(f"histc: the range [{low}, {high}] must be finite and not empty")
    if bins <= 0:
        raise RuntimeError(f"histc: bins must be positive, got {bins}")
    # Near the end of the type's range, the width of the histogram would overflow.
    shrink = 1.0 if (high - low) * bins < _LARGEST_SINGLE else 0.5 ** (bins.bit_length() + 1)
    x, counts = x.reshape(-1), zeros(bins + 1, int64, runtime=x.runtime)
    for key in _batches(x, 0):
        part = x[key] if category(x.dtype) == 2 else x[key].astype("float32")
        places = _bin_of(part, low, high, shrink, high * shrink - low * shrink, bins)
        prim.index_add(counts, places, 1, 0, out=counts)
    return counts[:bins].astype(x.dtype)
