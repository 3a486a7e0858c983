"""Radix selection: where the elements of some ranks lie in a line that is too long to sort in bounded memory.

Ranks are those of the stable `sort`. Each pass over the line finds one more digit of an element's key, and then of its
position, which breaks ties. A pass is a fold that counts, so it takes next to no scratch memory.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from operator import add
from typing import Any

from ruda.core.dtypes import UNSIGNED, DType, bool_, int32, int64
from ruda.core.metadata import dense, expand
from ruda.kernels.dsl import Value, constant, minimum, where
from ruda.kernels.dsl.arguments import fixed
from ruda.kernels.plan import Builder, Ref, Scalar
from ruda.kernels.skeletons import Position, emit_counts, emit_fill, emit_fold, emit_listing, emit_map
from ruda.kernels.skeletons.fold import Reducer, State, pairwise
from ruda.kernels.skeletons.sort import Order
from ruda.kernels.skeletons.streams import as_bits

_DIGIT_BITS = 4
_LAST_DIGIT = 2**_DIGIT_BITS - 1


@dataclass(frozen=True)
class _CountBelow(Reducer):
    """For each digit from 1 on, how many keys are below the prefix with that digit at `shift`.

    The inputs are the elements' bits and the prefix. To break ties, there are also the key that ties and the positions.
    """

    order: Order
    shift: Value

    def enter(self, *elements: Any) -> State:
        bits, prefix, *ties = elements
        key = self.order.key(bits)
        if ties:
            tied, position = ties
            key = where(key < tied, 0, where(key == tied, position, ~constant(0, position.dtype)))
        digit = where(key < prefix, 0, minimum((key - prefix) >> self.shift, _LAST_DIGIT)).astype(int32)
        return tuple((digit <= below).astype(self.types[0]) for below in range(_LAST_DIGIT))

    def merge(self, states: Sequence[State], in_order: bool) -> State:
        return pairwise(states, lambda a, b: tuple(map(add, a, b)))

    def finish(self, state: State) -> State:
        return state


def _with_next_digit(prefix: Value, shift: Value, rank: Value, *counts: Value) -> Value:
    return prefix + (functools.reduce(add, ((count <= rank).astype(prefix.dtype) for count in counts)) << shift)


def _counter(line: Ref) -> DType:
    return int32 if line.size < 2**31 else int64


def _positions(line: Ref) -> Position:
    return Position((1,), UNSIGNED[_counter(line).itemsize])


def emit_rank(plan: Builder, line: Ref, rank: Ref | Scalar, descending: bool) -> tuple[Ref, Ref]:
    """The key and the position of the element of that `rank`, each without axes."""
    order, types = Order.of(line.dtype, descending), (_counter(line),) * _LAST_DIGIT
    counts = [plan.empty(dense((), dtype)) for dtype in types]

    def search(dtype: DType, bits: int, *ties: Ref | Position) -> Ref:
        prefix = plan.empty(dense((), dtype))
        emit_fill(plan, prefix, 0)
        for shift in reversed(range(0, bits, _DIGIT_BITS)):
            reducer = _CountBelow(types, (0,) * _LAST_DIGIT, order, fixed(shift, dtype))
            emit_fold(plan, reducer, [as_bits(line), expand(prefix, line.shape), *ties], counts, [0])
            emit_map(plan, _with_next_digit, prefix, [prefix, Scalar.of(shift, dtype), rank, *counts])
        return prefix

    key, positions = search(order.flip.dtype, 8 * line.dtype.itemsize), _positions(line)
    return key, search(positions.dtype, line.size.bit_length(), expand(key, line.shape), positions)


@dataclass(frozen=True)
class _IsUpTo:
    """Whether an element comes no later than the last one that is wanted."""

    order: Order

    def __call__(self, bits: Value, position: Value, last_key: Value, last_position: Value) -> Value:
        key = self.order.key(bits)
        return (key < last_key) | ((key == last_key) & (position <= last_position))


def emit_first_indices(plan: Builder, line: Ref, count: int, descending: bool) -> Ref:
    """The first `count` results of `argsort`, in rising order."""
    last = emit_rank(plan, line, Scalar.of(count - 1, int64), descending)
    mask, out = plan.empty(dense(line.shape, bool_)), plan.empty(dense((count,), _counter(line)))
    emit_map(plan, _IsUpTo(Order.of(line.dtype, descending)), mask, [as_bits(line), _positions(line), *last])
    emit_listing(plan, mask, emit_counts(plan, mask), out)
    return out
