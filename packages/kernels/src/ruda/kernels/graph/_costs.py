"""Rough times of maps, in units of one step of a formula on one element of a vector, for passes that weigh fusions."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable

from ruda.core.dtypes import DType, int32
from ruda.core.metadata import memory_order, merge_axes, select_axes
from ruda.kernels._ir import Block, Node, Type
from ruda.kernels.dsl import Value
from ruda.kernels.dsl._control import Call
from ruda.kernels.dsl._trace import tracing
from ruda.kernels.dsl.complex import Number, from_members, member_types
from ruda.kernels.graph._formulas import Step
from ruda.kernels.graph._nodes import Map, Piece, Piecewise
from ruda.kernels.graph._views import has_shifts, nbytes
from ruda.kernels.plan import Array, Ref

_LAUNCH, _BOX, _MEMORY = 2**18, 2**10, 20
_OPERATIONS = dict.fromkeys(("constant", "splat", "bitcast", "scope", "variable", "assign", "read", "jump"), 0)
_OPERATIONS |= {"div": 6, "rem": 6}
_CALL, _CALLS = 20, {"fabs": 1, "fmin": 1, "fmax": 1, "floor": 1, "ceil": 1, "copysign": 1, "fma": 1, "sqrt": 6}
# How much slower a box is if its rows have at least so many bytes, and a load if its elements are not neighbours.
_SLOWDOWNS, _STRIDED = {64: 1, 16: 3, 0: 8}, 8


def _operations(block: Block) -> int:
    """A formula's first branch is taken to be the usual one."""
    total = 0
    for node in block.nodes:
        total += _CALLS.get(node.attr, _CALL) if node.op == "call" else _OPERATIONS.get(node.op, 1)
        total += sum(map(_operations, node.blocks[:1]))
        if node.op == "if" and any(each.op == "jump" for each in node.blocks[0].nodes):
            break
    return total


class Costs:
    """It traces each formula once, to count its operations, and weighs each box once."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[int, Step]] = {}
        self._boxes: dict[tuple[Piece, tuple[Ref, ...]], int] = {}

    def _step(self, step: Step, operand_types: tuple[DType, ...]) -> int:
        def as_kernel(*values: Number) -> None:
            step.formula(*values)

        if (key := (id(step.formula), operand_types)) not in self._known:
            with tracing((2, 1, 1), int32, has_doubles=True) as trace:
                parts = ([Value(Node("parameter", Type(part))) for part in member_types(x)] for x in operand_types)
                Call().run(as_kernel, [*map(from_members, parts)], {})
            self._known[key] = _operations(trace.block), step
        return self._known[key][0]

    def _element(self, node: Map) -> int:
        chain, views, scalars = node.flat
        inputs = [x.dtype for x in views] + [x.dtype for x in scalars]
        results = [dtype for step in chain.steps for dtype in step.dtypes]
        types = (tuple(inputs[at] if at >= 0 else results[~at] for at in step.operands) for step in chain.steps)
        return sum(map(self._step, chain.steps, types)) + len(views) + len(node.writes)

    def _box(self, node: Map, whole: Piecewise) -> int:
        """A plain map keeps its vectors full whatever its layouts. A box does only in long rows of neighbours."""
        order = [axis for axis in memory_order(whole.writes[0]) if whole.shape[axis] > 1]
        views = [select_axes(x, order) for x in (*node.writes, *node.reads)]
        width, strided = node.shape[order[-1]], sum(x.strides[-1] not in (0, 1) for x in views)
        if width == whole.shape[order[-1]]:
            width = merge_axes(views[0].shape, [x.strides for x in views])[0][-1]
        run = 0 if strided else width * max(x.dtype.itemsize for x in views)
        slowdown = next(factor for least, factor in _SLOWDOWNS.items() if run >= least)
        return _BOX + math.prod(node.shape) * slowdown * (self._element(node) + _STRIDED * strided)

    def may_pay(self, producer: Piecewise, reads: int) -> bool:
        """A quick test of whether computing so many elements of a node's result may be faster than storing it."""
        largest = max(producer.maps, key=lambda each: math.prod(each.shape))
        size = math.prod(producer.shape)
        # A stencil of stencils has many more boxes and loads, and is no faster than the two.
        if has_shifts(largest.reads) and reads > 2 * size:
            return False
        return (reads - size) * (self._element(largest) - 2) < _LAUNCH // 4 + 2 * _MEMORY * size

    def __call__(self, node: Piecewise) -> int:
        """That of its launch."""
        read: Counter[Array] = Counter()
        for x in node.reads:
            read[x.array] += math.prod(n for n, stride in zip(x.shape, x.strides, strict=True) if stride)
        sizes = {x.array: nbytes(x.array.layout) // x.dtype.itemsize for x in node.reads}
        elements = sum(min(count, sizes[array]) for array, count in read.items())
        size = sum(piece.size for piece in node.pieces)
        memory = _MEMORY * (elements + size * len(node.writes))
        if len(node.pieces) > 1:
            # It visits all its positions, which matters where it writes few of them.
            idle = max(math.prod(node.shape) - 2 * size, 0)
            for piece, each in zip(node.pieces, node.maps, strict=True):
                if (piece, node.writes) not in self._boxes:
                    self._boxes[piece, node.writes] = self._box(each, node)
            return _LAUNCH + sum(self._boxes[piece, node.writes] for piece in node.pieces) + memory + idle
        (only,) = node.maps
        return _LAUNCH + (size * self._element(only) + memory) * (1 if 1 in only.writes[0].strides else _STRIDED)
