"""Sorts along any axis in bounded memory, from the skeleton that sorts rows."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ruda.core.dtypes import DType, bool_, int64
from ruda.core.metadata import dense, is_dense, memory_order, narrow, reshape, select_axes, subscript
from ruda.kernels import Runtime
from ruda.kernels.dsl import Value, isnan
from ruda.kernels.plan import Builder, Ref, Scalar
from ruda.kernels.skeletons.indexing import emit_gather, emit_offsets
from ruda.kernels.skeletons.map import emit_copy, emit_map
from ruda.kernels.skeletons.slicing import SPARE_BYTES, scratch_allowance
from ruda.kernels.skeletons.sort import emit_sort, scratch_per_element
from ruda.kernels.skeletons.streams import as_parts
from ruda.prim._indexing.gathering import emit_reading
from ruda.prim._indexing.selections import along_axis, of_slices
from ruda.prim._sorting.ranking import emit_first_indices, emit_rank

# The order of a line up to this long fits the scratch memory that any operator may take.
LONGEST_SORTED = 2**21
# Keeping more than a few of a longer line takes scratch memory beyond the line's size, unless it is done in parts.
_FEW, _PARTS = 2**8, 16
# The allowance holds back half of the spare memory. A sort of one line has no other use for most of that.
_UNUSED_SPARE_BYTES = 3 * 2**23
_LEAST_COMPLEX_BATCH = 2**20


def _spans(length: int, count: int) -> list[range]:
    return [range(start, min(start + count, length)) for start in range(0, length, count)]


class Lines(NamedTuple):
    """An operand, and for each of its lines `along` an axis the first few sorted values and their indices."""

    x: Ref
    values: Ref | None
    indices: Ref | None
    along: int
    descending: bool

    @property
    def results(self) -> list[Ref]:
        return [result for result in (self.values, self.indices) if result is not None]

    @property
    def length(self) -> int:
        return self.x.shape[self.along]

    @property
    def kept(self) -> int:
        return self.results[0].shape[self.along]

    @property
    def order(self) -> tuple[int, ...]:
        """The order of axes in which the lines are rows."""
        return *(other for other in memory_order(self.x) if other != self.along), self.along

    def as_matrix(self) -> Ref | None:
        matrix = reshape(select_axes(self.x, self.order), (self.x.size // self.length, self.length))
        return matrix if matrix is not None and (matrix.strides[1] == 1 or self.length == 1) else None

    def scratch_bytes(self, runtime: Runtime) -> int:
        """To sort all the lines at once, with the copies that turn them into rows and back."""
        moved = [each for each in self.results if not is_dense(each, self.order)] + [self.x] * (not self.as_matrix())
        own = scratch_per_element(runtime, self.x.dtype, self.length, self.kept, self.indices is not None)
        return int(own * self.x.size) + sum(each.size * each.dtype.itemsize for each in moved)


def emit_sorted(plan: Builder, lines: Lines, allowed: int | None = None) -> None:
    """Some lines at a time, if all would take more than the `allowed` bytes of scratch."""
    x, order, needed = lines.x, lines.order, lines.scratch_bytes(plan.runtime)
    allowed = allowed or scratch_allowance(x, *lines.results)
    axis = next((axis for axis in order if x.shape[axis] > 1), lines.along)
    if needed > allowed and axis != lines.along:
        for span in _spans(x.shape[axis], max(x.shape[axis] * allowed // needed, 1)):
            values, indices = (each and narrow(each, [axis], [span]) for each in (lines.values, lines.indices))
            emit_sorted(plan, lines._replace(x=narrow(x, [axis], [span]), values=values, indices=indices), allowed)
        return

    def in_rows(given: Ref) -> Ref:
        return given if is_dense(given, order) else plan.empty(dense(given.shape, given.dtype, order))

    def as_matrix(rows: Ref) -> Ref:
        length = rows.shape[lines.along]
        return rows._replace(shape=(rows.size // length, length), strides=(length, 1))

    if (matrix := lines.as_matrix()) is None:
        emit_copy(plan, packed := in_rows(x), x)
        matrix = as_matrix(packed)
    written = [each and in_rows(each) for each in (lines.values, lines.indices)]
    values, indices = (each and as_matrix(each) for each in written)
    emit_sort(plan, matrix, values, indices, descending=lines.descending)
    for result, rows in zip(lines.results, filter(None, written), strict=True):
        if rows != result:
            emit_copy(plan, result, rows)


def emit_take(plan: Builder, out: Ref, x: Ref, order: Ref, along: int) -> None:
    """`out = take_along_axis(x, order, along)`, for indices that are known to be in range."""
    axes = memory_order(out)
    selection = along_axis(plan.name, select_axes(x, axes), axes.index(along), select_axes(order, axes))
    if out.dtype == x.dtype and is_dense(out, axes):
        emit_gather(plan, selection, select_axes(out, axes), reports=False)
    else:
        emit_copy(plan, select_axes(out, axes), emit_reading(plan, selection, reports=False))


def _has_nan(real: Value, imag: Value) -> Value:
    return isnan(real) | isnan(imag)


def emit_complex_order(plan: Builder, x: Ref, out: Ref, along: int, descending: bool, batch: int = 0) -> None:
    """NumPy's order: by real part and then imaginary part, with those that have a NaN last.

    The orders on the way take several times the memory of the lines, so those go about `batch` elements at a time.
    """
    batch = batch or max(_LEAST_COMPLEX_BATCH, x.size // _PARTS)
    other = next((axis for axis, length in enumerate(x.shape) if axis != along and length > 1), None)
    if x.size > batch and other is not None:
        for span in _spans(x.shape[other], max(batch * x.shape[other] // x.size, 1)):
            emit_complex_order(plan, narrow(x, [other], [span]), narrow(out, [other], [span]), along, descending, batch)
        return

    def new(dtype: DType) -> Ref:
        return plan.empty(dense(x.shape, dtype, [*(axis for axis in memory_order(x) if axis != along), along]))

    def refine(order: Ref, key: Ref, refined: Ref) -> None:
        """Sort stably by one more key."""
        taken, moves = new(key.dtype), new(int64)
        emit_take(plan, taken, key, order, along)
        emit_sorted(plan, Lines(taken, None, moves, along, descending))
        emit_take(plan, refined, order, moves, along)

    real, imag = (subscript(as_parts(x), (..., part)) for part in (0, 1))
    by_imag, by_real, has_nan = new(int64), new(int64), new(bool_)
    emit_sorted(plan, Lines(imag, None, by_imag, along, descending))
    refine(by_imag, real, by_real)
    emit_map(plan, _has_nan, has_nan, [real, imag])
    refine(by_real, has_nan, out)


def _has_room_to_sort(runtime: Runtime, lines: Lines, allowed: int) -> bool:
    """Whether one whole line can be sorted within the `allowed` bytes of scratch. That is the faster way."""
    itemsize = lines.x.dtype.itemsize
    needed = lines.length * scratch_per_element(runtime, lines.x.dtype, lines.length, lines.kept, has_indices=True)
    if lines.x.strides[lines.along] != 1:
        needed += lines.length * itemsize + lines.kept * (itemsize + 8)
    return needed <= allowed + _UNUSED_SPARE_BYTES


def _emit_best(plan: Builder, lines: Lines, allowed: int) -> None:
    """By sorting if there is room. Otherwise there are only a few lines, and only the best of each are sorted."""
    x, along = lines.x, lines.along
    is_large = x.size > LONGEST_SORTED and _FEW < lines.kept < lines.length
    if not is_large or _has_room_to_sort(plan.runtime, lines, allowed):
        emit_sorted(plan, lines, allowed)
        return
    for others in np.ndindex(*x.shape[:along], *x.shape[along + 1 :]):
        key = (*others[:along], slice(None), *others[along:])
        line, values, indices = (subscript(each, key) for each in (x, *lines.results))
        chosen, best = emit_first_indices(plan, line, lines.kept, lines.descending), plan.empty_like(values)
        emit_take(plan, best, line, chosen, 0)
        emit_sorted(plan, Lines(best, values, indices, 0, lines.descending))
        # The order is replaced with the indices that it picks, so those cannot be written directly.
        emit_copy(plan, indices, emit_reading(plan, of_slices(plan.name, chosen, 0, indices), reports=False))


def _plus(index: Value, start: Value) -> Value:
    return index + start


def emit_topk(plan: Builder, lines: Lines) -> None:
    """Of long lines, it takes the best of each part's best. The parts stay in order, so ties still resolve."""
    x, along, k, allowed = lines.x, lines.along, lines.kept, scratch_allowance(lines.x, *lines.results)
    if lines.length <= LONGEST_SORTED or not _FEW < k <= lines.length // _PARTS:
        _emit_best(plan, lines, allowed)
        return
    spans = _spans(lines.length, max(lines.length // _PARTS, 4 * k))
    shape = (*x.shape[:along], sum(min(k, len(span)) for span in spans), *x.shape[along + 1 :])
    best, origins = (plan.empty(dense(shape, dtype, lines.order)) for dtype in (x.dtype, int64))
    allowed = max(allowed - best.size * (x.dtype.itemsize + int64.itemsize), SPARE_BYTES)
    for number, span in enumerate(spans):
        slots = range(number * k, number * k + min(k, len(span)))
        values, indices = (narrow(each, [along], [slots]) for each in (best, origins))
        _emit_best(plan, lines._replace(x=narrow(x, [along], [span]), values=values, indices=indices), allowed)
        emit_map(plan, _plus, indices, [indices, Scalar.of(span.start, int64)])
    chosen = plan.empty_like(lines.results[1])
    _emit_best(plan, lines._replace(x=best, indices=chosen), allowed)
    emit_take(plan, lines.results[1], origins, chosen, along)


def emit_index_of_rank(plan: Builder, line: Ref, rank: Ref) -> Ref:
    """`argsort(line)[rank]`, for a `rank` of one element, which is checked."""
    if line.size <= LONGEST_SORTED:
        order = plan.empty_like(line, int64)
        if line.size:
            emit_sorted(plan, Lines(line, None, order, 0, False))
        return emit_reading(plan, of_slices(plan.name, order, None, rank))
    from_start, out = (plan.empty(dense(rank.shape, int64)) for _ in range(2))
    emit_offsets(plan, of_slices(plan.name, line._replace(strides=(1,)), None, rank).checked(plan), from_start)
    emit_copy(plan, out, emit_rank(plan, line, select_axes(from_start, ()), False)[1])
    return out
