"""Fuses a map into the reduction, norm or softmax that alone reads it."""

from __future__ import annotations

import dataclasses

from ruda.core.dtypes import COMPLEX_PART
from ruda.core.metadata import is_dense, memory_order
from ruda.kernels.graph._nodes import Apply, Graph, Map, Node
from ruda.kernels.graph._passes.maps import seen_through
from ruda.kernels.graph._planning import takes_prologue
from ruda.kernels.graph._views import is_one_to_one
from ruda.kernels.plan import Ref

# A row may be walked three times, and a fold's loops are unrolled.
_MOST_STEPS, _MOST_VIEWS = 6, 4


def _prologue(node: Node, operand: Ref) -> Map | None:
    """`node` over the positions of an operand, if it can be its prologue."""
    if not isinstance(node, Map) or len(node.writes) > 1 or node.reads != node.flat.views:
        return None
    if len(node.flat.chain.steps) > _MOST_STEPS or len(node.reads) > _MOST_VIEWS:
        return None
    if any(x.dtype in COMPLEX_PART for x in (*node.reads, operand)):
        return None
    if not (is_one_to_one(operand, node.writes[0]) and is_dense(operand, memory_order(operand))):
        return None
    return seen_through(node, operand, node.writes[0])


def fuse_prologues(graph: Graph) -> Graph:
    """Whether an operator can have one is learnt by running its body dry."""
    nodes: list[Node | None] = list(graph.nodes)
    for at, call in enumerate(graph.nodes):
        if not isinstance(call, Apply) or call.epilogue is not None:
            continue
        for operand in call.operands:
            array = operand.array
            if array not in graph.single or array in graph.visible or array in graph.invariant:
                continue
            (source,) = graph.writers[array]
            if graph.readers[array] != [at] or sum(x.array is array for x in call.operands) > 1:
                continue
            prologue = _prologue(graph.nodes[source], operand)
            if prologue is None or any(graph.is_written(x.array, source, at + 1) for x in prologue.reads):
                continue
            fused = dataclasses.replace(call, prologue=prologue, is_fixed=call.is_fixed and prologue.is_fixed)
            if takes_prologue(graph.runtime, fused):
                nodes[source], nodes[at] = None, fused
                break
    return graph.with_nodes(nodes)
