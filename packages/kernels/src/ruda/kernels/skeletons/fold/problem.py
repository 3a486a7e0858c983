"""One stage of a fold: its operands, simplified on the host and addressed on the device."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ruda.core import Metadata
from ruda.core.dtypes import bool_
from ruda.core.metadata import dense, memory_order, select_axes
from ruda.kernels.dsl import Kernel, Value, constant, shuffle, where
from ruda.kernels.dsl.arguments import index, reach
from ruda.kernels.dsl.complex import Number
from ruda.kernels.plan import Ref
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.axes import Index, Shape, dot
from ruda.kernels.skeletons.fold.reducer import Reducer, State
from ruda.kernels.skeletons.prologue import Prologue, expanded
from ruda.kernels.skeletons.streams import Position, Stream, layout_of


@dataclass(frozen=True)
class Operand:
    """Its strides along the kept axes, and along the reduced ones or, for an output, between parts."""

    stream: Stream
    kept: tuple[Index, ...]
    reduced: tuple[Index, ...]

    def offset(self, kept: Sequence[Index], reduced: Sequence[Index]) -> Index:
        return dot(kept, self.kept) + dot(reduced, self.reduced)

    def step(self, along: bool) -> Index:
        """The stride between lanes, which lie along the last reduced axis or across the last kept one."""
        return (self.reduced if along else self.kept)[-1]


@dataclass(frozen=True)
class FoldProblem:
    """The inputs of a later stage, and the outputs of an earlier one, are the members of states.

    `ascending` says that the reduced axes are visited in row-major order. If `reducer` is the shortcut of a
    `full` one, what is written is still that one's.
    """

    reducer: Reducer
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    beside: Operand | None
    kept: Shape
    reduced: Shape
    extent: Value  # Never read: it only makes the indices wide enough.
    is_first: bool
    is_last: bool
    ascending: bool
    prologues: tuple[Prologue, ...]
    full: Reducer | None = None

    def by_shortcut(self) -> FoldProblem | None:
        shortcut = self.reducer.shortcut() if self.is_first else None
        return None if shortcut is None else replace(self, reducer=shortcut, full=self.reducer)

    def spread(self, state: Sequence[Any], lanes: int) -> State:
        return tuple(constant(member, dtype, lanes) for member, dtype in zip(state, self.reducer.types, strict=True))

    def identity(self, lanes: int) -> State:
        return self.spread(self.reducer.identity, lanes)

    def enter(self, elements: Sequence[Number], lanes: int) -> State:
        return self.spread(self.reducer.enter(*elements) if self.is_first else elements, lanes)

    def masked(self, valid: Value, state: State) -> State:
        return tuple(where(valid, member, nothing) for member, nothing in zip(state, self.identity(1), strict=True))

    def merge(self, states: Sequence[State], in_order: bool = True) -> State:
        return self.spread(self.reducer.merge(states, in_order and self.ascending), states[0][0].lanes)

    def extend(self, state: State, terms: Sequence[State]) -> State:
        return self.merge([state, self.merge(terms)])

    def collapse(self, state: State, in_order: bool) -> State:
        """One lane for all, by merging neighbours."""
        while (lanes := state[0].lanes) > 1:
            state = self.merge(evens_and_odds(state, state, lanes), in_order)
        return state

    def read(
        self, kept: Sequence[Index], reduced: Sequence[Index], along: bool, lanes: int, aligned: bool
    ) -> list[Number]:
        loaded = (x.stream.load(x.offset(kept, reduced), x.step(along), lanes, aligned) for x in self.inputs)
        return [prologue(list(itertools.islice(loaded, prologue.count))) for prologue in self.prologues]

    def write(self, kept: Sequence[Index], part: Index, state: State, aligned: bool = False) -> Value:
        """It gives whether each lane's state was right, which only a shortcut's may fail to be."""
        is_right = constant(True, bool_, state[0].lanes)
        if self.full is not None:
            state, is_right = self.full.from_shortcut(state)
        values = (self.full or self.reducer).finish(state) if self.is_last else state
        for out, value in zip(self.outputs, values if isinstance(values, tuple) else (values,), strict=True):
            out.stream.store(out.offset(kept, [part]), value, out.kept[-1], state[0].lanes, aligned)
        return is_right


def evens_and_odds(a: State, b: State, lanes: int) -> list[State]:
    """The even ones among the first `lanes` lanes of `a` and then `b`; and the odd ones."""
    return [tuple(shuffle(p, q, range(odd, lanes, 2)) for p, q in zip(a, b, strict=True)) for odd in (0, 1)]


class Cut(NamedTuple):
    """A schedule's choice: each result is folded in `parts`, by a kernel that takes a problem and `arguments`."""

    parts: int
    along: bool
    kernel: Kernel
    grid: int
    group: int
    arguments: dict[str, Any]


class Stage:
    """The layouts have the kept axes first and then the reduced ones, merged, and at least one of each.

    They are those of the inputs, and then of the elementwise output if there is one. The `outs` are alike.
    """

    def __init__(
        self,
        reducer: Reducer,
        inputs: Sequence[Ref | Position],
        beside: Ref | None,
        outs: Sequence[Ref],
        reduced: Sequence[int],
    ) -> None:
        self.reducer, self.is_first, self.has_beside = reducer, True, beside is not None
        self.prologues, views = zip(*(expanded(x, any_layout=True) for x in inputs), strict=True)
        inputs = list(itertools.chain(*views))
        lead, out = inputs[0], outs[0]
        assert isinstance(lead, Metadata)
        order = memory_order(*(x for x in inputs if isinstance(x, Metadata)))
        kept = [axis for axis in range(lead.ndim) if axis not in reduced]
        strides = dict(zip(kept, out.strides, strict=True))
        spread = out._replace(shape=lead.shape, strides=tuple(strides.get(axis, 0) for axis in range(lead.ndim)))
        given = [*(layout_of(x, lead.shape) for x in inputs), *([beside] if beside else []), spread]
        walked = [axis for axis in order if axis in reduced] if reducer.commutes else sorted(reduced)
        long = [axis for axis in walked if lead.shape[axis] > 1]
        self.ascending = long == sorted(long)
        self.kept, kept_strides = axes.merged(given, [axis for axis in order if axis not in reduced])
        self.reduced, reduced_strides = axes.merged(given, walked)
        *self.layouts, merged = (
            x._replace(shape=self.kept + self.reduced, strides=outer + inner)
            for x, outer, inner in zip(given, kept_strides, reduced_strides, strict=True)
        )
        self.outs = [each._replace(shape=merged.shape, strides=merged.strides) for each in outs]
        self.results, self.terms = math.prod(self.kept), math.prod(self.reduced)
        self.work = 100.0 * max(lead.size, self.results)

    @property
    def arrays(self) -> list[Ref]:
        return [x for x in self.layouts if isinstance(x, Ref)]

    def distance(self, along: bool) -> int:
        """Between the first input's neighbours along the last reduced axis, or across the last kept one."""
        return abs(self.layouts[0].strides[-1 if along else len(self.kept) - 1])

    def partials(self, cut: Cut) -> list[Metadata]:
        """An array for each member of the parts' states. The parts are the last axis, and lie as the lanes did."""
        rank = len(self.kept)
        order = range(rank + 1) if cut.along else (rank, *range(rank))
        return [dense((*self.kept, cut.parts), dtype, order) for dtype in self.reducer.types]

    def following(self, partials: Sequence[Ref]) -> Stage:
        """The stage that folds the states which this one has written to `partials`."""
        rank = len(self.kept)
        stage = Stage(self.reducer, partials, None, [select_axes(out, range(rank)) for out in self.outs], [rank])
        stage.is_first, stage.ascending = False, self.ascending
        return stage

    def problem(self, cut: Cut, partials: Sequence[Ref]) -> FoldProblem:
        """It writes the `partials` if there are any, and else the results."""
        rank = len(self.kept)

        def operand(layout: Metadata) -> Operand:
            strides: list[Index] = [index(stride) for stride in layout.strides]
            lane_axis = -1 if cut.along else rank - 1
            strides[lane_axis] = axes.stride_of(layout.strides[lane_axis])
            if not any(layout.strides[rank:]):
                strides[rank:] = layout.strides[rank:]
            return Operand(Stream.of(layout), tuple(strides[:rank]), tuple(strides[rank:]))

        inputs = tuple(map(operand, self.layouts[: len(self.layouts) - self.has_beside]))
        beside = operand(self.layouts[-1]) if self.has_beside else None
        outputs = tuple(map(operand, partials or [select_axes(out, range(rank + 1)) for out in self.outs]))
        return FoldProblem(
            self.reducer,
            inputs,
            outputs,
            beside,
            Shape.of(self.kept),
            Shape.of(self.reduced),
            reach(max(self.terms, self.results * cut.parts)),
            self.is_first,
            cut.parts == 1,
            self.ascending,
            self.prologues,
        )
