"""Radix selection: where the elements of some ranks lie in a line that is too long to sort in bounded memory.

Ranks are those of the stable `sort`. The line is read in batches, and nothing waits for the device.
"""

import functools
from collections.abc import Iterator

from ruda.core.dtypes import DType, int32, int64, uint64
from ruda.kernels import Tensor, arange, empty, full, zeros
from ruda.kernels.dsl import Value, constant, where
from ruda.kernels.skeletons.sort.order import Order
from ruda.kernels.skeletons.streams import as_bits
from ruda.prim import _reductions
from ruda.prim._fused import Fused, elementwise
from ruda.prim._gathering import take
from ruda.prim._scans import cumsum
from ruda.prim._scattering import index_add, scatter
from ruda.prim._searching import searchsorted

# The order of a line up to this long fits the scratch memory that any operator may take.
LONGEST_SORTED = 2**21
_BATCH = 2**19
_DIGIT_BITS = 16
_DIGITS = 2**_DIGIT_BITS


@functools.cache
def _key_of(dtype: DType, descending: bool) -> Fused:
    return elementwise(lambda bits: Order.of(dtype, descending, constant).key(bits).astype(uint64))


def _batches(line: Tensor, descending: bool) -> Iterator[tuple[int, Tensor]]:
    """Where each starts, and its keys."""
    bits = line._view(as_bits(line._meta))
    for start in range(0, line.size, _BATCH):
        yield start, _key_of(line.dtype, descending)(bits[start : start + _BATCH])


@elementwise
def _digit_after(prefix: Value, key: Value, shift: Value) -> Value:
    """A key with another prefix goes to a bin after the last."""
    digit: Value = where(key >> shift >> _DIGIT_BITS == prefix, (key >> shift) & (_DIGITS - 1), _DIGITS)
    return digit.astype(int32)


def _key_at(line: Tensor, rank: Tensor, descending: bool) -> tuple[Tensor, Tensor]:
    """The key of the element of that `rank`, and how many equal ones come before it."""
    prefix = zeros(1, uint64, runtime=line.runtime)
    for shift in reversed(range(0, 8 * line.dtype.itemsize, _DIGIT_BITS)):
        counts = zeros(_DIGITS + 1, int64, runtime=line.runtime)
        for _, keys in _batches(line, descending):
            index_add(counts, _digit_after(prefix, keys, shift), 1, 0, out=counts)
        ends = cumsum(counts)
        digit = searchsorted(ends, rank, "right")
        prefix, rank = prefix * _DIGITS + digit.astype(uint64), rank - take(ends - counts, digit)
    return prefix, rank


def index_of_rank(line: Tensor, rank: Tensor) -> Tensor:
    """`argsort(line)[rank]`, for a `rank` of one element."""
    key, earlier = _key_at(line, rank, False)
    index = zeros(1, int64, runtime=line.runtime)
    for _, keys in _batches(line, False):
        ties = cumsum(keys == key)
        index, earlier = index + _reductions.sum(ties <= earlier), earlier - ties[-1:]
    return index


def first_indices(line: Tensor, count: int, descending: bool) -> Tensor:
    """The first `count` results of `argsort`, in rising order."""
    runtime, dtype = line.runtime, int32 if line.size < 2**31 else int64
    key, earlier = _key_at(line, full(1, count - 1, int64, runtime=runtime), descending)
    # All that are not chosen go to a spare place, the first.
    found, filled = empty(1 + count, dtype, runtime=runtime), zeros(1, int64, runtime=runtime)
    for start, keys in _batches(line, descending):
        ties = cumsum(keys == key)
        is_chosen = _is_chosen(keys, key, ties, earlier)
        places = cumsum(is_chosen) + filled
        scatter(found, places * is_chosen, arange(start, start + keys.size, dtype=dtype, runtime=runtime), 0, out=found)
        earlier, filled = earlier - ties[-1:], places[-1:].copy()
    return found[1:]


@elementwise
def _is_chosen(key: Value, last: Value, ties: Value, earlier: Value) -> Value:
    return (key < last) | ((key == last) & (ties <= earlier + 1))
