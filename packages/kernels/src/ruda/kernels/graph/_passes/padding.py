"""Folds explicit padding with zeros into the operators that read it, if they can all pad for themselves."""

from __future__ import annotations

import dataclasses

from ruda.core import RudaError
from ruda.kernels._tensor.traits import Padded
from ruda.kernels.graph._nodes import Apply, Graph, Node
from ruda.kernels.graph._planning import outline
from ruda.kernels.graph._views import same_steps
from ruda.kernels.plan import Ref, Scalar


def _is_zero(graph: Graph, x: Scalar) -> bool:
    if x.source is None:
        return bool(x.value == 0)
    return x.source not in graph.varying and bool(x.convert(graph.numbers[x.source]) == 0)


def _zero_padding(graph: Graph, node: Node | None) -> Padded | None:
    """What a node pads, if it only adds zeros, to an array that only the graph's later nodes see."""
    if not (isinstance(node, Apply) and node.operator.traits.padded and len(node.results) == 1):
        return None
    padded, array = node.operator.traits.padded(node.arguments), node.results[0].array
    if padded is None or array not in graph.single or array in graph.visible:
        return None
    return padded if all(_is_zero(graph, x) for x in padded.values) else None


def _folded(graph: Graph, node: Node | None, result: Ref, padded: Padded) -> Apply | None:
    """`node`, reading what was padded in place of `result`."""
    if not (isinstance(node, Apply) and node.operator.traits.with_padding):
        return None
    names = [name for name, x in node.arguments.items() if isinstance(x, Ref) and x == result]
    if len(names) != 1 or sum(x.array is result.array for x in node.reads) > 1:
        return None
    try:
        if (changes := node.operator.traits.with_padding(node.arguments, names[0], padded.widths)) is None:
            return None
        new = dataclasses.replace(node, arguments={**node.arguments, **changes, names[0]: padded.x})
        _, call, _ = outline(graph.runtime, dataclasses.replace(new, results=()))
    except RudaError:  # It may refuse an empty operand, or a forced strategy the padding.
        return None
    return new if all(map(same_steps, node.results, call.results)) else None


def fold_padding(graph: Graph) -> Graph:
    """The last padding goes first, so that one of another is folded too."""
    nodes: list[Node | None] = list(graph.nodes)
    readers = {array: list(found) for array, found in graph.readers.items()}
    for at, node in reversed(list(enumerate(graph.nodes))):
        if not isinstance(node, Apply) or (padded := _zero_padding(graph, node)) is None:
            continue
        result, source = node.results[0], padded.x.array
        found = readers.get(result.array, [])
        if graph.is_written(source, at, max(found, default=at)):
            continue
        folded = [_folded(graph, nodes[reader], result, padded) for reader in found]
        if None not in folded:
            nodes[at] = None
            for reader, new in zip(found, folded, strict=True):
                nodes[reader] = new
            readers[source] = sorted({*readers[source], *found} - {at})
    return graph.with_nodes(nodes)
