"""Fuses a map into the operator whose result it reads, if that operator takes an epilogue."""

from __future__ import annotations

import dataclasses

from ruda.core.dtypes import FLOATS, compute_type
from ruda.kernels._tensor.parameters import epilogue_parameter
from ruda.kernels.graph._nodes import Apply, Graph, Map, Node
from ruda.kernels.graph._passes.maps import seen_through
from ruda.kernels.graph._views import covers, is_one_to_one, same_steps
from ruda.kernels.plan import Ref

# An epilogue's operands take registers beside the sums.
_MOST_OPERANDS, _MOST_STEPS = 8, 24


def _epilogue(graph: Graph, call: Node, node: Map, view: Ref) -> Map | None:
    """`node` over the result of `call`, if it can be its epilogue."""
    if not isinstance(call, Apply) or epilogue_parameter(call.operator.emit) is None:
        return None
    if call.updated or call.has_checks or len(call.results) != 1 or not covers(result := call.results[0]):
        return None
    if sum(x.array is view.array for x in node.reads) > 1 or not is_one_to_one(view, result):
        return None
    if node.reads != node.flat.views:
        return None
    views = (*node.reads, *node.writes)
    if any(x.dtype not in FLOATS or compute_type(x.dtype) != compute_type(result.dtype) for x in views):
        return None
    # Seen from the view, the result is itself a view, which lets the other operands follow it.
    epilogue = seen_through(node, result, view)
    if epilogue is None or not (covers(out := epilogue.writes[0]) and same_steps(out, result)):
        return None
    return epilogue if out.array in graph.single else None


def fuse_epilogues(graph: Graph) -> Graph:
    """The operator moves down to the map, whose other operands may be computed in between."""
    nodes: list[Node | None] = list(graph.nodes)
    for at, node in enumerate(graph.nodes):
        if not isinstance(node, Map) or len(node.writes) > 1:
            continue
        if len(node.reads) > _MOST_OPERANDS + 1 or len(node.flat.chain.steps) > _MOST_STEPS:
            continue
        private = [x for x in node.reads if x.array in graph.single and x.array not in graph.visible]
        for view in sorted(private, key=lambda x: graph.writers[x.array], reverse=True):
            (source,) = graph.writers[view.array]
            call = graph.nodes[source]
            if graph.readers[view.array] != [at] or any(graph.is_written(x.array, source, at) for x in call.reads):
                continue
            if (epilogue := _epilogue(graph, call, node, view)) is not None:
                assert isinstance(call, Apply)
                is_fixed = call.is_fixed and node.is_fixed
                nodes[source], nodes[at] = None, dataclasses.replace(call, epilogue=epilogue, is_fixed=is_fixed)
                break
    return graph.with_nodes(nodes)
