"""Folds on a CPU: with the lanes along the runs of one result, or across a block of results."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass

from ruda.core.dtypes import COMPLEX_PART, bool_, int32
from ruda.core.metadata import dense, expand, unbroadcast
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels.dsl import (
    Value,
    constant,
    group_id,
    kernel,
    local_array,
    maximum,
    minimum,
    reduce_lanes,
    unrolled,
    where,
)
from ruda.kernels.dsl.arguments import fixed, size
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.axes import Index, Shape, ceil_div, round_up
from ruda.kernels.skeletons.fold.problem import Cut, FoldProblem, Stage, evens_and_odds
from ruda.kernels.skeletons.fold.reducer import Reducer, State, pairwise
from ruda.kernels.skeletons.map import emit_copy
from ruda.kernels.skeletons.streams import LEAST_STREAMED_BYTES, LINE_BYTES, is_worth_streaming

# This many vectors are merged with each other before they join a running state.
_STEP = 4
_LONGEST_CHAIN = 128
_STREAMS = 4
_LEAST_PART = 128
_LEAST_ELEMENTS = 2**14
_BLOCK_BYTES = 2**14
_LARGE, _SHORT = 2**17, 32
_LEAST_REUSE, _MOST_TRANSPOSED_BYTES = 16, 2**22


def _term(
    problem: FoldProblem, kept: list[Index], reduced: list[Index], along: bool, lanes: int, streaming: Value | None
) -> State:
    """The state of some elements. Without `streaming`, nothing is written beside it."""
    elements = problem.read(kept, reduced, along, lanes, False)
    if (out := problem.beside) is not None and streaming is not None:
        value = problem.reducer.beside(*elements)
        out.stream.store(out.offset(kept, reduced), value, out.step(along), lanes, streaming=streaming)
    return problem.enter(elements, lanes)


@dataclass(frozen=True)
class _Spans:
    """Cuts `length` into `count` spans of `each`. The last takes the rest, which is at least a vector."""

    length: Value
    each: Value
    count: Value

    @staticmethod
    def of(length: int, each: int, lanes: int = 1) -> tuple[_Spans, int]:
        count = max(ceil_div(length - lanes + 1, each), 1)
        return _Spans(size(length), size(each), size(count)), count

    def bounds(self, span: Index) -> tuple[Value, Value]:
        return span * self.each, where(span + 1 == self.count, self.length, (span + 1) * self.each)


@dataclass(frozen=True)
class _Batches:
    """Groups the indices along one axis of the work. The first `alike` are of one size, and any other stands alone."""

    each: Value
    alike: Value

    @staticmethod
    def of(count: int, alike: int, each: int) -> tuple[_Batches, int]:
        return _Batches(size(each), size(alike)), ceil_div(alike, each) + count - alike

    def start(self, batch: Index) -> Value:
        return minimum(batch * self.each, self.alike)

    def count(self, batch: Index) -> Value:
        return maximum(minimum(self.each, self.alike - batch * self.each), 1)

    def index(self, batch: Index, item: Value) -> Value:
        return self.start(batch) + item * minimum(self.each - 1, 1)


@kernel(distinct_buffers=True)
def fold_along_cpu(
    problem: FoldProblem,
    order: Shape,
    batches: tuple[_Batches, ...],
    runs: _Spans,
    columns: _Spans,
    lines: Shape,
    outer: Shape,
    streaming: Value,
    skew: Value,
    abreast: int,
    lanes: int,
) -> None:
    """A part is some whole runs of one result, or a span of one run. A work-group has a batch of parts of one size.

    It walks a few of them `abreast`, from far apart in the batch: a core reads several streams faster than one.
    """
    # Without commutativity a lane cannot keep a state of its own.
    held = lanes if problem.reducer.commutes else 1
    line, *batch = order.coordinates(group_id())
    run_count, result_count, span_count = (axis.count(b) for axis, b in zip(batches, batch, strict=True))
    count = run_count * result_count * span_count
    (top, bottom), (left, right) = runs.bounds(batches[0].start(batch[0])), columns.bounds(batches[2].start(batch[2]))
    length = right - left

    def fold(problem: FoldProblem, abreast: int) -> Value:
        apart = (count + abreast - 1) // abreast

        def extend(state: State, terms: list[State]) -> State:
            if held == lanes:
                return problem.extend(state, terms)
            joined = pairwise(terms, lambda a, b: problem.merge(evens_and_odds(a, b, 2 * lanes)))
            return problem.merge([state, problem.collapse(joined, True)])

        is_right = constant(True, bool_)
        for item in range(apart):
            items = [minimum(item + i * apart, count - 1) for i in unrolled(abreast)]
            indices = [[axis.index(b, each) for axis, b in zip(batches, batch, strict=True)] for each in items]
            kept = [[*lines.coordinates(line), result] for _, result, _ in indices]
            states = [problem.identity(held)] * abreast
            for run in range(bottom - top):
                starts = [(outer.coordinates(at * runs.each + run), span * columns.each) for at, _, span in indices]

                def term(i: int, column: Index, lanes: int = lanes, streaming: Value | None = streaming) -> State:
                    at, (outer_at, first) = kept[i], starts[i]
                    return _term(problem, at, [*outer_at, first + column], True, lanes, streaming)

                def extend_singly(states: list[State], first: Index, last: Value) -> list[State]:
                    whole = last - (last - first) % lanes
                    for column in range(first, whole, lanes):
                        states = [extend(state, [term(i, column)]) for i, state in enumerate(states)]
                    if whole < last:
                        # The last vector may step back, and leaves out what is not its own.
                        start, lane = minimum(whole, length - lanes), axes.lane_numbers(lanes)
                        valid = (lane >= constant(whole - start, int32)) & (lane < constant(last - start, int32))
                        terms = [problem.masked(valid, term(i, start, lanes, None)) for i in unrolled(abreast)]
                        states = [extend(state, [each]) for state, each in zip(states, terms, strict=True)]
                        if problem.beside is not None:
                            for column in range(whole, last):
                                for i in unrolled(abreast):
                                    term(i, column, 1)
                    return states

                head: Index = 0
                if problem.beside is not None:
                    misaligned = -(skew + problem.beside.offset(kept[0], [*starts[0][0], starts[0][1]])) & (lanes - 1)
                    head = where(streaming, misaligned, 0)
                    states = extend_singly(states, 0, head)
                rest = length - (length - head) % (_STEP * lanes)
                for column in range(head, rest, _STEP * lanes):
                    states = [
                        extend(state, [term(i, column + step * lanes) for step in unrolled(_STEP)])
                        for i, state in enumerate(states)
                    ]
                states = extend_singly(states, rest, length)
            for at, (run_span, _, span), state in zip(kept, indices, states, strict=True):
                is_right &= problem.write(at, run_span * columns.count + span, problem.collapse(state, False))
        return is_right

    shortcut = problem.by_shortcut()
    if shortcut is None:
        fold(problem, abreast)
    elif not fold(shortcut, abreast):
        fold(problem, 1)


@kernel(distinct_buffers=True)
def fold_across_cpu(
    problem: FoldProblem,
    units: Value,
    share: Value,
    order: Shape,
    rows: _Spans,
    columns: _Spans | None,
    outer: Shape,
    streaming: Value,
    step: int,
    far_apart: bool,
    block: int,
    lanes: int,
) -> None:
    """The states of a block of results stay in the first cache, while a few rows at a time stream past.

    If their order does not matter those rows are `far_apart`, which makes each a stream of its own.
    One result alone has no `columns`: Intel's compiler crashes on some loops that read the same elements at each trip.
    """

    def fold(problem: FoldProblem, unit: Index) -> Value:
        held = [local_array(dtype, block + 2 * lanes) for dtype in problem.reducer.types]

        def keep(slot: Index, state: State) -> None:
            for array, member in zip(held, state, strict=True):
                array.store(slot, member)

        def kept_at(slot: Index) -> State:
            return tuple(array.load(slot, lanes) for array in held)

        line, part, span = order.coordinates(unit)
        at, (top, bottom) = outer.coordinates(line), rows.bounds(part)
        first, last = (0, 1) if columns is None else columns.bounds(span)
        for slot in range(0, last - first, lanes):
            keep(slot, problem.identity(lanes))
        steps, rest = divmod(bottom - top, step)
        stretches = [(top, steps, step), (top + steps * step, rest, 1)] if step > 1 else [(top, steps, 1)]
        for start, trips, count in stretches:
            for trip in range(trips):
                chosen = [trip + i * trips if far_apart else trip * count + i for i in unrolled(count)]
                each = [problem.reduced.coordinates(start + row) for row in chosen]
                for slot in range(0, last - first, lanes):
                    # The last vector steps back, and computes some results a second time.
                    kept = [*at, minimum(first + slot, last - lanes)]
                    terms = [_term(problem, kept, reduced, False, lanes, streaming) for reduced in each]
                    keep(slot, problem.extend(kept_at(slot), terms))
        is_right = constant(True, bool_, lanes)
        for slot in range(0, last - first, lanes):
            is_right &= problem.write([*at, minimum(first + slot, last - lanes)], part, kept_at(slot))
        return reduce_lanes(is_right, operator.and_)

    shortcut = problem.by_shortcut()
    for unit in range(group_id() * share, minimum((group_id() + 1) * share, units)):
        if shortcut is None or not fold(shortcut, unit):
            fold(problem, unit)


def _usual(stage: Stage) -> Reducer:
    """The reducer whose speed matters."""
    return (stage.reducer.shortcut() if stage.is_first else None) or stage.reducer


def _streaming(stage: Stage, run: int, aligns: bool) -> Value:
    """`run` consecutive elements are written at a time. A kernel that `aligns` them can stream any long run."""
    run_bytes = run * stage.layouts[-1].dtype.itemsize
    in_lines = run_bytes % LINE_BYTES == 0 or (aligns and run_bytes >= LEAST_STREAMED_BYTES)
    return fixed(is_worth_streaming(stage.arrays) and in_lines, bool_)


def _along(runtime: Runtime, stage: Stage, lanes: int, streams: int) -> Cut:
    (*lines, width), (*outer, length) = stage.kept, stage.reduced
    columns, column_count = _Spans.of(length, _LONGEST_CHAIN * _STEP * lanes, lanes)
    runs, run_count = _Spans.of(math.prod(outer), ceil_div(_LEAST_PART, max(length, 4 * lanes)))
    counts = run_count, width, column_count
    moving = sum(x.strides[-1] != 0 for x in stage.arrays)
    abreast = (
        max(streams // max(moving, 1), 1) if stage.is_first and stage.reducer.commutes and not stage.has_beside else 1
    )
    # A batch runs along the axis whose parts follow each other in memory, or share their cache lines.
    by_result = width >= abreast > column_count / 4 or (width > 1 and stage.distance(False) < stage.distance(True))
    chosen = 1 if by_result else counts.index(max(counts))
    parts = run_count * column_count
    share = axes.cpu_share(runtime, parts * stage.results, _LEAST_ELEMENTS * parts // max(stage.terms, 1))
    # An odd distance between the streams keeps them in different banks of memory.
    each = abreast * (ceil_div(ceil_div(counts[chosen], max(counts[chosen] // share, 1)), abreast) | 1)
    batches, batch_counts = zip(
        *(_Batches.of(n, n - (axis != 1), each if axis == chosen else 1) for axis, n in enumerate(counts)), strict=True
    )
    order = math.prod(lines), *batch_counts
    arguments = dict(
        order=Shape.of(order),
        batches=batches,
        runs=runs,
        columns=columns,
        lines=Shape.of(lines),
        outer=Shape.of(outer),
        streaming=_streaming(stage, length, True),
        skew=size(axes.alignment(stage.layouts[-1])),
        abreast=abreast,
        lanes=lanes,
    )
    return Cut(parts, True, fold_along_cpu, math.prod(order), 1, arguments)


def _across(runtime: Runtime, stage: Stage, lanes: int) -> Cut:
    *outer, width = stage.kept
    usual, full = (sum(dtype.itemsize for dtype in each.types) for each in (_usual(stage), stage.reducer))
    block = axes.power_of_two_below(min(_BLOCK_BYTES // usual, runtime.limits.local_bytes // 2 // (usual + full)))
    # Results that are gathered from far apart share their cache lines with the next few rows.
    span = block if stage.distance(False) <= 1 else min(block, 256)
    columns, column_count = _Spans.of(width, span, lanes)
    lines = math.prod(outer) if width else 0
    wanted = axes.cpu_share(runtime, stage.terms * lines * column_count, _LEAST_ELEMENTS // max(min(width, span), 1))
    # What is written beside must go out in order.
    step = 1 if stage.has_beside else _STEP
    rows, parts = _Spans.of(stage.terms, min(round_up(max(wanted, 64), step), _LONGEST_CHAIN * step))
    far_apart = stage.is_first and stage.reducer.commutes and len(stage.arrays) == len(stage.layouts)
    far_apart &= not stage.has_beside
    units = lines * parts * column_count
    share = axes.cpu_share(runtime, units, _LEAST_ELEMENTS * units // max(stage.terms * stage.results, 1))
    arguments = dict(
        units=size(units),
        share=size(share),
        order=Shape.of((lines, parts, column_count)),
        rows=rows,
        columns=None if width == 1 else columns,
        outer=Shape.of(outer),
        streaming=_streaming(stage, width, False),
        step=step,
        far_apart=far_apart,
        block=block,
        lanes=lanes,
    )
    return Cut(parts, False, fold_across_cpu, ceil_div(units, share), 1, arguments)


def cut(runtime: Runtime, stage: Stage) -> Cut:
    dtypes = [*stage.reducer.types, *(x.dtype for x in stage.layouts)]
    most = 8 if any(dtype in COMPLEX_PART for dtype in (*dtypes, stage.outs[0].dtype)) else 16
    lanes, length, width = min(axes.cpu_lanes(runtime, *dtypes), most), stage.reduced[-1], stage.kept[-1]
    along = length >= lanes and (width < lanes or stage.distance(True) <= stage.distance(False))
    is_large = stage.terms * stage.results >= _LARGE
    if is_large and width >= lanes and not stage.has_beside and stage.terms < _SHORT * (len(_usual(stage).types) > 1):
        along = False  # Merging the lanes of a state with several members costs more than gathering so few elements.
    streams, half_line = _STREAMS, LINE_BYTES // 2 // stage.layouts[0].dtype.itemsize
    is_light = len(_usual(stage).types) == 1 and not stage.has_beside and is_worth_streaming(stage.arrays)
    if stage.has_beside and (length if along else width) >= 8 * lanes:
        lanes = min(2 * lanes, most)  # Streaming stores are fastest a whole line at a time.
    elif is_light and lanes > half_line:
        # It only waits for memory. A CPU with such wide vectors reads fastest in half lines, from fewer streams.
        lanes, streams = half_line, _STREAMS // 2
    if along:
        return _along(runtime, stage, lanes, streams)
    if width < lanes:
        # Narrower vectors are one more kernel to compile, which a small fold is not worth.
        lanes = axes.power_of_two_below(width) if is_large else 1
    return _across(runtime, stage, lanes)


def transpose_reused(plan: Builder, stage: Stage) -> None:
    """Lanes across the results would gather a small broadcast input again and again. They load a copy of it instead."""
    axis = len(stage.kept) - 1
    for slot in range(1, len(stage.layouts) - stage.has_beside):
        x = stage.layouts[slot]
        if not isinstance(x, Ref) or x.strides[axis] in (0, 1) or x.size < _LARGE:
            continue
        own = unbroadcast(x)
        if own.size <= min(x.size // _LEAST_REUSE, _MOST_TRANSPOSED_BYTES // x.dtype.itemsize):
            copy = plan.empty(dense(own.shape, x.dtype, [*(other for other in range(x.ndim) if other != axis), axis]))
            emit_copy(plan, copy, own)
            stage.layouts[slot] = expand(copy, x.shape)
