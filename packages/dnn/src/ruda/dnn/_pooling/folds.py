"""How the inputs of a window combine: sums, maxima, maxima with their positions, and the gradients of those."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from ruda.core import Metadata
from ruda.core.dtypes import int64, uint64
from ruda.core.metadata import dense
from ruda.kernels.dsl import Pointer, Value, constant, device, group_size, isnan, maximum, reduce_lanes, where
from ruda.kernels.dsl.arguments import size
from ruda.kernels.skeletons.axes import Index, dot
from ruda.kernels.skeletons.faults import report
from ruda.kernels.skeletons.window import Span, State


@dataclass(frozen=True)
class _Plain:
    """By default a fold has one input, its state is its result, and the order of the inputs does not matter."""

    def enter(self, elements: State, source: Sequence[Index], target: Sequence[Index]) -> State:
        return elements

    def merge(self, total: State, later: State) -> State:
        raise NotImplementedError

    def merge_interleaved(self, total: State, other: State) -> State:
        return self.merge(total, other)

    def finish(self, states: Sequence[State], spans: Sequence[Span]) -> Sequence[State]:
        return states


@dataclass(frozen=True)
class Sum(_Plain):
    """Weighted if the spans have weights, and divided by their shares if they have those."""

    def identity(self, spans: Sequence[Span]) -> tuple[float]:
        return (0.0,)

    def merge(self, total: State, later: State) -> State:
        return (total[0] + later[0],)

    def finish(self, states: Sequence[State], spans: Sequence[Span]) -> Sequence[State]:
        shares = [span.share.astype(states[0][0].dtype) for span in spans if span.share is not None]
        return [(total / functools.reduce(operator.mul, shares),) for (total,) in states] if shares else states


@dataclass(frozen=True)
class Maximum(_Plain):
    def identity(self, spans: Sequence[Span]) -> tuple[float]:
        return (-math.inf,)

    def merge(self, total: State, later: State) -> State:
        # In this form it is a CPU's own maximum, under a mask.
        return (where(isnan(later[0]), later[0], where(later[0] > total[0], later[0], total[0])),)


@dataclass(frozen=True)
class ArgMaximum(_Plain):
    """With the position of the last NaN, or else of the first maximum, in a plane that has these strides."""

    strides: tuple[Index, ...]

    def identity(self, spans: Sequence[Span]) -> tuple[float, Value]:
        firsts = [span.start + span.skipped for span in spans]
        is_empty = functools.reduce(operator.or_, (at >= span.stop for at, span in zip(firsts, spans, strict=True)))
        return -math.inf, where(is_empty, -1, dot(firsts, self.strides))

    def enter(self, elements: State, source: Sequence[Index], target: Sequence[Index]) -> State:
        position = dot(source, self.strides)
        assert isinstance(position, Value)
        return elements[0], constant(position, position.dtype, elements[0].lanes)

    def merge(self, total: State, later: State) -> State:
        wins = (later[0] > total[0]) | isnan(later[0])
        return tuple(where(wins, new, old) for new, old in zip(later, total, strict=True))

    def merge_interleaved(self, total: State, other: State) -> State:
        is_earlier = other[1] < total[1]
        wins = (other[0] > total[0]) | ((other[0] == total[0]) & is_earlier)
        wins |= isnan(other[0]) & ~(isnan(total[0]) & is_earlier)
        return tuple(where(wins, new, old) for new, old in zip(other, total, strict=True))


@dataclass(frozen=True)
class Routed(_Plain):
    """The sum of the gradients whose index is the output's own position; and the worst index, plus 1."""

    strides: tuple[Index, ...]
    plane: Value
    record: Pointer

    def identity(self, spans: Sequence[Span]) -> tuple[float, Value]:
        return 0.0, constant(0, uint64)

    def enter(self, elements: State, source: Sequence[Index], target: Sequence[Index]) -> State:
        grad, index = elements
        worst = index.astype(uint64) + 1
        # A GPU is short of registers, and a CPU is slow to combine lanes.
        worst = worst if group_size() == 1 else reduce_lanes(worst, maximum)
        return where(index == dot(target, self.strides), grad, 0), worst

    def merge(self, total: State, later: State) -> State:
        return total[0] + later[0], maximum(total[1], later[1])

    @device
    def finish(self, states: Sequence[State], spans: Sequence[Span]) -> Sequence[State]:
        worst = reduce_lanes(functools.reduce(maximum, (state[1] for state in states)), maximum)
        if worst > self.plane.astype(uint64):
            report(self.record, (worst - 1).astype(int64), self.plane)
        return [state[:1] for state in states]


def plane_strides(x: Metadata) -> tuple[Index, ...]:
    """The row-major strides of a plane of `x`, with which indices are counted."""
    return (*map(size, dense(x.shape[2:], x.dtype).strides[:-1]), 1)
