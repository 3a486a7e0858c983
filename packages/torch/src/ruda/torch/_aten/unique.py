"""The distinct elements or slices of a tensor. Their number is the result's size, so each operator waits for it."""

import functools
from typing import Any

from ruda import prim
from ruda.core.dtypes import bool_, int64
from ruda.kernels import Tensor, arange, empty, full, zeros
from ruda.torch._aten.reductions import axis_of
from ruda.torch._dispatch import native

# How many elements are ranked at a time, to bound the scratch memory.
_BATCH = 2**19
_FIRST_COLUMNS = 8


def _starts(differs: Tensor, length: int) -> Tensor:
    """Which of `length` places start a run, given where each after the first `differs` from the one before."""
    starts = zeros((*differs.shape[:-1], length), bool_, runtime=differs.runtime)
    starts[..., :1], starts[..., 1:] = True, differs
    return starts


def _run_numbers(starts: Tensor) -> Tensor:
    numbers = prim.cumsum(starts, -1)
    return prim.subtract(numbers, 1, out=numbers)


def _unsorted_run_numbers(starts: Tensor, order: Tensor) -> Tensor:
    """Each element's run, from the `starts` of the runs in the sorted `order` of one line."""
    numbers, before = empty(order.shape, int64, runtime=order.runtime), full(1, -1, int64, runtime=order.runtime)
    for first in range(0, order.size, 4 * _BATCH):
        part = slice(first, first + 4 * _BATCH)
        found = prim.cumsum(starts[part])
        before = prim.add(found, before, out=found)[-1:].copy()
        prim.scatter(numbers, order[part], found, 0, out=numbers)
    return numbers


def _ranks(lines: Tensor) -> Tensor:
    """For each element, how many distinct smaller ones its line has."""
    order = prim.argsort(lines)
    ordered = prim.take_along_axis(lines, order, -1)
    return prim.scatter(order, order, _run_numbers(_starts(ordered[..., 1:] != ordered[..., :-1], lines.shape[-1])), -1)


def _joint_ranks(ranks: Tensor) -> Tensor:
    """The ranks in the order of a dictionary, from a line of ranks for each letter, as many in a word as fit int64."""
    length = ranks.shape[1]
    bits = (length - 1).bit_length()
    while len(ranks) > 1:
        letters = min(63 // bits, len(ranks))
        words = prim.pad(ranks, [(0, -len(ranks) % letters), (0, 0)]).reshape(-1, letters, length)
        ranks = _ranks(prim.sum(words << arange((letters - 1) * bits, -1, -bits, runtime=ranks.runtime)[:, None], 1))
    return ranks


def _row_ranks(rows: Tensor) -> Tensor:
    """It reads ever more columns at a time, and stops as soon as they have told all the rows apart."""
    length, width = rows.shape
    ranks, start, most = zeros((1, length), int64, runtime=rows.runtime), 0, max(_BATCH // max(length, 1), 1)
    while start < width and length > 1 and int(prim.max(ranks)) < length - 1:
        stop = start + min(_FIRST_COLUMNS * (start + 1), most)
        ranks, start = _joint_ranks(prim.concatenate([ranks, _ranks(rows[:, start:stop].permute([1, 0]))])), stop
    return ranks[0]


def _unique_slices(sorts: bool, x: Tensor, dim: int, *options: bool) -> tuple[Tensor, ...]:
    axis = axis_of(x, dim)
    length = x.shape[axis]
    slices = x.permute([axis, *(other for other in range(x.ndim) if other != axis)])
    rows = slices.reshape(length, x.size // max(length, 1))
    runs = _row_ranks(rows) if sorts else _run_numbers(_starts(prim.any(rows[1:] != rows[:-1], 1), length))
    counts = prim.bincount(runs)
    # The last write wins, so backwards that is the first of each run.
    first = prim.scatter(counts, runs[::-1], arange(length, runtime=x.runtime)[::-1], 0)
    return prim.take(x, first, axis), runs, counts


native("unique_dim")(functools.partial(_unique_slices, True))
native("unique_dim_consecutive")(functools.partial(_unique_slices, False))


def _unique_elements(sorts: bool, x: Tensor, with_inverse: bool, with_counts: bool) -> tuple[Tensor, ...]:
    line, inverse = x.reshape(-1), zeros(0, int64, runtime=x.runtime)
    order = prim.argsort(line) if sorts and with_inverse else None
    line = prim.take(line, order) if order is not None else prim.sort(line) if sorts else line
    starts = _starts(line[1:] != line[:-1], x.size)
    (first,), counts = prim.nonzero(starts), inverse
    line = prim.take(line, first)
    if with_inverse:
        inverse = (_run_numbers(starts) if order is None else _unsorted_run_numbers(starts, order)).reshape(x.shape)
    del order
    if with_counts and x.size:
        counts = prim.pad(first[1:], (0, 1), constant_values=x.size) - first
    return line, inverse, counts


@native("_unique _unique2")
def unique(x: Tensor, is_sorted: bool, with_inverse: bool, with_counts: bool | None = None) -> tuple[Tensor, ...]:
    return _unique_elements(True, x, with_inverse, bool(with_counts))[: 2 if with_counts is None else 3]


@native("unique_consecutive")
def unique_consecutive(x: Tensor, with_inverse: bool, with_counts: bool, dim: int | None) -> Any:
    if dim is not None and x.ndim:
        return _unique_slices(False, x, dim)
    return _unique_elements(False, x, with_inverse, with_counts)
