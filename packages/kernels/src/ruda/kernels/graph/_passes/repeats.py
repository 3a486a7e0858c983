"""Drops the copies that only repeat an operand's slices, such as the heads of a key, if the operator can share them."""

from __future__ import annotations

import dataclasses
import math

from ruda.core.metadata import select_axes, split_axis, through
from ruda.kernels.graph._nodes import Apply, Graph, Map, Node
from ruda.kernels.plan import Ref


def _unrepeated(graph: Graph, at: int, x: Ref, axis: int, times: int) -> Ref | None:
    """What `x` is a copy of, as a node at a position sees it, if it has each slice along `axis` that many times."""
    if x.array not in graph.single:
        return None
    (made,) = graph.writers[x.array]
    copy = graph.nodes[made]
    if not isinstance(copy, Map) or (source := copy.copied) is None or graph.is_written(source.array, made, at):
        return None
    axis %= x.ndim
    found = through(split_axis(x, axis, x.shape[axis] // times, times), copy.writes[0], source)
    if found is None or found.dtype != x.dtype or found.strides[axis + 1]:
        return None
    return select_axes(found, (each for each in range(found.ndim) if each != axis + 1))


def _shared(graph: Graph, at: int, node: Node) -> Node:
    if not (isinstance(node, Apply) and node.operator.traits.repeats):
        return node
    axes = node.operator.traits.repeats(node.arguments)
    common = math.gcd(*(node.arguments[name].shape[axis] for name, axis in axes.items()))
    for times in (n for n in range(common, 1, -1) if common % n == 0):
        found = {name: _unrepeated(graph, at, node.arguments[name], axis, times) for name, axis in axes.items()}
        if all(found.values()):
            return dataclasses.replace(node, arguments={**node.arguments, **found})
    return node


def share_repeats(graph: Graph) -> Graph:
    """The copies are left for `drop_dead_work`."""
    return graph.with_nodes([_shared(graph, at, node) for at, node in enumerate(graph.nodes)])
