"""The distinct elements or slices of a tensor, and membership of a set."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ruda.core.arguments import as_axis
from ruda.core.dtypes import COMPLEX_PART, DType, bool_, category, compute_type, int64, promote
from ruda.core.metadata import dense, expand, subscript, with_axis
from ruda.kernels import Tensor, TensorLike, arange, empty, full, operator, tensors, zeros
from ruda.kernels.dsl import Value
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons import emit_map, emit_search
from ruda.kernels.skeletons.fold import Reducer, State, emit_fold, pairwise
from ruda.kernels.skeletons.map import reshaped
from ruda.prim._arranging import concatenate, pad
from ruda.prim._elementwise.arithmetic import add, subtract
from ruda.prim._elementwise.logic import isnan
from ruda.prim._fused import elementwise
from ruda.prim._indexing.gathering import take, take_along_axis
from ruda.prim._indexing.scattering import scatter
from ruda.prim._indexing.searching import bincount, nonzero
from ruda.prim._reductions import api as reductions
from ruda.prim._scans import cumsum
from ruda.prim._sorting.api import argsort, sort
from ruda.prim._sorting.plan import Lines, emit_sorted, emit_take

# How many elements are ranked or sought at a time, to bound the scratch memory.
_BATCH = 2**19
_FIRST_COLUMNS = 8
# Up to this many test elements are each compared with every element. More are sorted and searched.
_FEW = 64


@elementwise
def _differs_beyond_nan(a: Any, b: Any) -> Any:
    return (a != b) & ~(isnan(a) & isnan(b))


def _differs(a: Tensor, b: Tensor, equal_nan: bool) -> Any:
    return _differs_beyond_nan(a, b) if equal_nan and category(a.dtype) >= 2 else a != b


def _starts(differs: Tensor, length: int) -> Tensor:
    """Which of `length` places start a run, given where each after the first `differs` from the one before."""
    starts = zeros((*differs.shape[:-1], length), bool_, runtime=differs.runtime)
    starts[..., :1], starts[..., 1:] = True, differs
    return starts


def _run_numbers(starts: Tensor) -> Tensor:
    numbers = cumsum(starts, -1)
    return subtract(numbers, 1, out=numbers)


def _unsorted_run_numbers(starts: Tensor, order: Tensor) -> Tensor:
    """Each element's run, from the `starts` of the runs in the sorted `order` of one line."""
    numbers, before = empty(order.shape, int64, runtime=order.runtime), full(1, -1, int64, runtime=order.runtime)
    for first in range(0, order.size, 4 * _BATCH):
        part = slice(first, first + 4 * _BATCH)
        found = cumsum(starts[part])
        before = add(found, before, out=found)[-1:].copy()
        scatter(numbers, order[part], found, 0, out=numbers)
    return numbers


def _ranks(lines: Tensor) -> Tensor:
    """For each element, how many distinct smaller ones its line has. NaNs rank alike."""
    order = argsort(lines)
    ordered = take_along_axis(lines, order, -1)
    starts = _starts(_differs(ordered[..., 1:], ordered[..., :-1], True), lines.shape[-1])
    return scatter(order, order, _run_numbers(starts), -1)


def _joint_ranks(ranks: Tensor) -> Tensor:
    """The ranks in the order of a dictionary, from a line of ranks for each letter, as many in a word as fit int64."""
    length = ranks.shape[1]
    bits = (length - 1).bit_length()
    while len(ranks) > 1:
        letters = min(63 // bits, len(ranks))
        words = pad(ranks, [(0, -len(ranks) % letters), (0, 0)]).reshape(-1, letters, length)
        shifts = arange((letters - 1) * bits, -1, -bits, runtime=ranks.runtime)
        ranks = _ranks(reductions.sum(words << shifts[:, None], 1))
    return ranks


def _row_ranks(rows: Tensor) -> Tensor:
    """It reads ever more columns at a time, and stops as soon as they have told all the rows apart.

    Rows that hold a NaN are told apart by their positions, after all the columns.
    """
    length, width = rows.shape
    ranks, start, most = zeros((1, length), int64, runtime=rows.runtime), 0, max(_BATCH // max(length, 1), 1)
    while start < width and length > 1 and int(reductions.max(ranks)) < length - 1:
        stop = start + min(_FIRST_COLUMNS * (start + 1), most)
        ranks, start = _joint_ranks(concatenate([ranks, _ranks(rows[:, start:stop].permute([1, 0]))])), stop
    if category(rows.dtype) >= 2 and length > 1 and reductions.any(has_nan := reductions.any(isnan(rows), 1)):
        ranks = _joint_ranks(concatenate([ranks, (arange(length, runtime=rows.runtime) * has_nan)[None]]))
    return ranks[0]


def _unique_slices(x: Tensor, axis: int, sorts: bool) -> list[Tensor | None]:
    length = x.shape[axis]
    slices = x.permute([axis, *(other for other in range(x.ndim) if other != axis)])
    rows = slices.reshape(length, x.size // max(length, 1))
    runs = _row_ranks(rows) if sorts else _run_numbers(_starts(reductions.any(rows[1:] != rows[:-1], 1), length))
    counts = bincount(runs)
    # The last write wins, so backwards that is the first of each run.
    first = scatter(counts, runs[::-1], arange(length, runtime=x.runtime)[::-1], 0)
    return [take(x, first, axis), first, runs, counts]


def _unique_elements(x: Tensor, wanted: Sequence[bool], sorts: bool, equal_nan: bool) -> list[Tensor | None]:
    (with_index, with_inverse, with_counts), line = wanted, x.reshape(-1)
    index = inverse = counts = None
    order = argsort(line) if sorts and (with_index or with_inverse) else None
    line = take(line, order) if order is not None else sort(line) if sorts else line
    starts = _starts(_differs(line[1:], line[:-1], equal_nan), x.size)
    (first,) = nonzero(starts)
    line = take(line, first)
    if with_index:
        index = first if order is None else take(order, first)
    if with_inverse:
        inverse = (_run_numbers(starts) if order is None else _unsorted_run_numbers(starts, order)).reshape(x.shape)
    del order
    if with_counts:
        counts = pad(first[1:], (0, 1), constant_values=x.size) - first if x.size else first.copy()
    return [line, index, inverse, counts]


def unique(
    x: TensorLike,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    consecutive: bool = False,
) -> Any:
    """The distinct elements of `x`, or its distinct slices along `axis`, sorted. It waits for their number.

    If any are asked for, it gives a tuple of those and int64 tensors: where each first occurs, which of them each of
    `x` is, and how often each occurs. Slices that hold a NaN are always distinct. With `consecutive` nothing is sorted,
    and only equal neighbours merge.

    >>> [part.numpy().tolist() for part in unique([3, 1, 3], return_counts=True)]
    [[1, 3], [1, 2]]
    """
    (given,), wanted = tensors("unique", x=x), (return_index, return_inverse, return_counts)
    x = given.as_subclass(Tensor)
    if axis is not None and (as_axis(axis, x.ndim, "unique") or x.ndim > 1):
        found = _unique_slices(x, axis % x.ndim, not consecutive)
    else:
        found = _unique_elements(x, wanted, not consecutive, equal_nan)
    pairs = zip(found, (True, *wanted), strict=True)
    results = tuple(each.as_subclass(type(given)) for each, is_wanted in pairs if is_wanted and each is not None)
    return results if any(wanted) else results[0]


@dataclass(frozen=True)
class _AnyEqual(Reducer):
    dtype: DType
    invert: bool

    def enter(self, *elements: Any) -> State:
        return (elements[0].astype(self.dtype) == elements[1].astype(self.dtype),)

    def merge(self, states: Sequence[State], in_order: bool) -> State:
        return pairwise(states, lambda a, b: (a[0] | b[0],))

    def finish(self, state: State) -> Value:
        return ~state[0] if self.invert else state[0]


@operator
def _isin(plan: Builder, x: Ref, tests: Ref, dtype: DType, invert: bool) -> Ref:
    out, tests = plan.empty(dense(x.shape, bool_)), reshaped(plan, tests, (tests.size,))
    reducer = _AnyEqual((bool_,), (False,), compute_type(dtype), invert)
    if tests.size <= _FEW or not x.size:
        shape = (*x.shape, tests.size)
        emit_fold(plan, reducer, [expand(with_axis(x, x.ndim), shape), expand(tests, shape)], out, [x.ndim])
        return out
    line, results, ordered = reshaped(plan, x, (x.size,)), reshaped(plan, out, (x.size,)), plan.empty_like(tests)
    emit_sorted(plan, Lines(tests, ordered, None, 0, False))
    for start in range(0, x.size, 2 * _BATCH):
        part, result = (subscript(each, slice(start, start + 2 * _BATCH)) for each in (line, results))
        places, nearest = plan.empty_like(part, int64), plan.empty_like(part, tests.dtype)
        emit_search(plan, subscript(ordered, slice(-1)), part, places, compute_type(dtype), right=False)
        emit_take(plan, nearest, ordered, places, 0)
        emit_map(plan, lambda a, b: reducer.finish(reducer.enter(a, b)), result, [part, nearest])
    return out


def isin(element: TensorLike, test_elements: TensorLike, *, invert: bool = False) -> Tensor:
    """Whether each of `element` equals any of `test_elements`, or with `invert` none of them.

    It waits only for complex numbers, if there are more than 64 to test against.

    >>> isin([1, 2, 3], [3, 1]).numpy().tolist()
    [True, False, True]
    """
    x, tests = tensors("isin", element=element, test_elements=test_elements)
    dtype = promote(x.dtype, tests.dtype)
    if dtype in COMPLEX_PART and tests.size > _FEW:
        both = concatenate([x.reshape(-1), tests.reshape(-1)])
        _, ranks = unique(both, return_inverse=True, equal_nan=False)
        x, tests, dtype = ranks[: x.size].reshape(x.shape), ranks[x.size :], int64
    return _isin(x, tests, dtype, bool(invert))
