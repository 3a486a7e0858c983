"""Folds on a CPU: with the lanes along the runs of one result, or across a block of results."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ruda.core._dtypes import COMPLEX_PART, bool_, int32
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels._skeletons import axes
from ruda.kernels._skeletons.axes import Index, Shape, ceil_div, round_up
from ruda.kernels._skeletons.fold.problem import Cut, Problem, Stage, evens_and_odds
from ruda.kernels._skeletons.fold.reducer import State, pairwise
from ruda.kernels._skeletons.streams import LINE_BYTES, is_worth_streaming
from ruda.kernels.dsl import Value, group_id, kernel, local_array, minimum, unrolled, where
from ruda.kernels.dsl._arguments import fixed, size

# This many vectors are merged with each other before they join a running state.
_STEP = 4
_LONGEST_CHAIN = 128
_LEAST_ELEMENTS = 2**14
_BLOCK_BYTES = 2**14


def _term(
    problem: Problem, kept: Sequence[Index], reduced: Sequence[Index], along: bool, lanes: int, streaming: Value
) -> State:
    elements = problem.read(kept, reduced, along, lanes, False)
    if (out := problem.beside) is not None:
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


@kernel(distinct_buffers=True)
def fold_along_cpu(
    problem: Problem, units: Value, share: Value, order: Shape, runs: _Spans, columns: _Spans, outer: Shape,
    streaming: Value, lanes: int,
) -> None:  # fmt: skip
    """A part is some whole runs of one result, or a span of one run."""
    # Without commutativity a lane cannot keep a state of its own.
    held = lanes if problem.reducer.commutes else 1

    def extend(state: State, terms: list[State]) -> State:
        if held == lanes:
            return problem.extend(state, terms)
        joined = pairwise(terms, lambda a, b: problem.merge(evens_and_odds(a, b, 2 * lanes)))
        return problem.merge([state, problem.collapse(joined, True)])

    for unit in range(group_id() * share, minimum((group_id() + 1) * share, units)):
        run_span, block, result, column_span = order.coordinates(unit)
        column_span += block
        kept, (first, last) = problem.kept.coordinates(result), columns.bounds(column_span)
        state = problem.identity(held)
        for run in range(*runs.bounds(run_span)):
            at = outer.coordinates(run)
            rest = last - (last - first) % (_STEP * lanes)
            for column in range(first, rest, _STEP * lanes):
                for x in problem.inputs:
                    x.stream.read_ahead(x.offset(kept, [*at, column]), x.reduced[-1], _STEP * lanes)
                terms = [
                    _term(problem, kept, [*at, column + i * lanes], True, lanes, streaming) for i in unrolled(_STEP)
                ]
                state = extend(state, terms)
            for column in range(rest, last, lanes):
                # The last vector steps back, and leaves out what the one before it had.
                start = minimum(column, last - lanes)
                term = _term(problem, kept, [*at, start], True, lanes, streaming)
                state = extend(
                    state, [problem.masked(axes.lane_numbers(lanes) >= (column - start).astype(int32), term)]
                )
        problem.write(kept, run_span * columns.count + column_span, problem.collapse(state, False))


@kernel(distinct_buffers=True)
def fold_across_cpu(
    problem: Problem, units: Value, share: Value, order: Shape, rows: _Spans, columns: _Spans, outer: Shape,
    streaming: Value, block: int, lanes: int,
) -> None:  # fmt: skip
    """The states of a block of results stay in the first cache, while a few rows at a time stream past."""
    held = [local_array(dtype, block + 2 * lanes) for dtype in problem.reducer.types]

    def keep(place: Index, state: State) -> None:
        for array, member in zip(held, state, strict=True):
            array.store(place, member)

    def kept_at(place: Index) -> State:
        return tuple(array.load(place, lanes) for array in held)

    for unit in range(group_id() * share, minimum((group_id() + 1) * share, units)):
        line, part, span = order.coordinates(unit)
        at, (first, last), (top, bottom) = outer.coordinates(line), columns.bounds(span), rows.bounds(part)
        for place in range(0, last - first, lanes):
            keep(place, problem.identity(lanes))
        rest = bottom - (bottom - top) % _STEP
        for start, stop, count in ((top, rest, _STEP), (rest, bottom, 1)):
            for row in range(start, stop, count):
                each = [problem.reduced.coordinates(row + i) for i in unrolled(count)]
                for place in range(0, last - first, lanes):
                    # The last vector steps back, and computes some results a second time.
                    kept = [*at, minimum(first + place, last - lanes)]
                    terms = [_term(problem, kept, reduced, False, lanes, streaming) for reduced in each]
                    keep(place, problem.extend(kept_at(place), terms))
        for place in range(0, last - first, lanes):
            problem.write([*at, minimum(first + place, last - lanes)], part, kept_at(place))


def _lanes(runtime: Runtime, stage: Stage) -> int:
    dtypes = [*stage.reducer.types, *(x.dtype for x in stage.layouts)]
    return min(
        axes.cpu_lanes(runtime, *dtypes), 8 if any(d in COMPLEX_PART for d in (*dtypes, stage.out.dtype)) else 16
    )


def _streaming(stage: Stage, run: int) -> Value:
    out = stage.layouts[-1]
    return fixed(is_worth_streaming(stage.arrays) and run * out.dtype.itemsize % LINE_BYTES == 0, bool_)


def _along(runtime: Runtime, stage: Stage, lanes: int) -> Cut:
    *outer, length = stage.reduced
    columns, column_count = _Spans.of(length, _LONGEST_CHAIN * _STEP * lanes, lanes)
    steps = sum(divmod(ceil_div(length, lanes), _STEP))
    runs, run_count = _Spans.of(math.prod(outer), max(_LONGEST_CHAIN // steps, 1))
    parts = run_count * column_count
    units = parts * stage.results
    # Results that are interleaved in memory take each span in turn, while it is in the cache.
    spans = (column_count, 1) if stage.distance(False) < stage.distance(True) else (1, column_count)
    order = run_count, spans[0], stage.results, spans[1]
    share = axes.cpu_share(runtime, units, _LEAST_ELEMENTS * parts // max(stage.terms, 1))
    return Cut(parts, True, lambda problem: fold_along_cpu._bind(
        runtime, ceil_div(units, share), 1, stage.work,
        problem=problem, units=size(units), share=size(share), order=Shape.of(order),
        runs=runs, columns=columns, outer=Shape.of(outer), streaming=_streaming(stage, length), lanes=lanes,
    ))  # fmt: skip


def _across(runtime: Runtime, stage: Stage, lanes: int) -> Cut:
    *outer, width = stage.kept
    state_bytes = sum(dtype.itemsize for dtype in stage.reducer.types)
    block = axes.power_of_two_below(min(_BLOCK_BYTES, runtime.limits.local_bytes // 2) // state_bytes)
    # Results that are gathered from far apart share their cache lines with the next few rows.
    span = block if stage.distance(False) <= 1 else min(block, 256)
    columns, column_count = _Spans.of(width, span, lanes)
    lines = math.prod(outer) if width else 0
    wanted = axes.cpu_share(runtime, stage.terms * lines * column_count, _LEAST_ELEMENTS // max(min(width, span), 1))
    rows, parts = _Spans.of(stage.terms, min(round_up(max(wanted, 64), _STEP), _LONGEST_CHAIN * _STEP))
    units = lines * parts * column_count
    share = axes.cpu_share(runtime, units, _LEAST_ELEMENTS * units // max(stage.terms * stage.results, 1))
    return Cut(parts, False, lambda problem: fold_across_cpu._bind(
        runtime, ceil_div(units, share), 1, stage.work,
        problem=problem, units=size(units), share=size(share), order=Shape.of((lines, parts, column_count)),
        rows=rows, columns=columns, outer=Shape.of(outer), streaming=_streaming(stage, width), block=block, lanes=lanes,
    ))  # fmt: skip


def cut(runtime: Runtime, stage: Stage) -> Cut:
    lanes = _lanes(runtime, stage)
    length, width = stage.reduced[-1], stage.kept[-1]
    if length >= lanes and (width < lanes or stage.distance(True) <= stage.distance(False)):
        return _along(runtime, stage, lanes)
    return _across(runtime, stage, lanes if width >= lanes else 1)
