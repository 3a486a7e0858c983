"""Removes work that nothing needs, that has been done already, or that only moves memory."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Hashable

from ruda.kernels.graph._formulas import identity
from ruda.kernels.graph._nodes import Apply, Graph, Launch, Map, Node, has_checks
from ruda.kernels.graph._views import covers, same_steps
from ruda.kernels.plan import Array, Ref


def _trimmed(node: Node, needed: set[Array]) -> Node:
    """Without the results that nothing needs, where it can leave them out."""
    if isinstance(node, Map):
        return node.keeping(lambda x: x.array in needed)
    if (
        isinstance(node, Apply)
        and node.operator.traits.first_alone
        and needed.isdisjoint(x.array for x in node.results[1:])
    ):
        operator, arguments = node.operator.traits.first_alone(node.arguments)
        return dataclasses.replace(node, operator=operator, arguments=arguments, results=node.results[:1])
    return node


def drop_dead_work(graph: Graph) -> Graph:
    """Keep what the results, the written inputs and the checks of values depend on."""
    needed, kept = set(graph.visible), []
    for node in reversed(graph.nodes):
        if has_checks(node) or any(x.array in needed for x in node.writes):
            kept.append(_trimmed(node, needed))
            needed.update(x.array for x in kept[-1].reads)
    return graph.with_nodes(kept[::-1])


def _rebound(node: Node, moves: dict[Array, tuple[Array, int]]) -> Node:
    """With another array, and a distance in bytes, for each of `moves`."""
    if not any(x.array in moves for x in node.reads):
        return node
    return node.rebound(lambda x: _moved(x, moves))


def _moved(x: Ref, moves: dict[Array, tuple[Array, int]]) -> Ref:
    array, distance = moves.get(x.array, (x.array, 0))
    return Ref.of(array, x.shifted(distance // x.dtype.itemsize))


def _work(node: Node) -> Hashable:
    """What a node computes of its operands, or None if that is not for a pass to know."""
    if isinstance(node, Map):
        return node.flat.chain.key, node.flat.views
    return node.form if isinstance(node, Apply) and node.is_fixed and node.epilogue is None else None


def merge_common_work(graph: Graph) -> Graph:
    """Let the readers of a node's results read those of an earlier node that did the same to the same values."""
    earlier: dict[Hashable, Node] = {}
    moves: dict[Array, tuple[Array, int]] = {}
    versions: Counter[Array] = Counter()
    kept = []
    for original in graph.nodes:
        node = _rebound(original, moves)
        if node.writes and all(x.array in graph.single for x in node.writes) and (work := _work(node)) is not None:
            operands = *((x, versions[x.array]) for x in node.reads), *map(identity, node.scalars)
            first = earlier.setdefault((work, operands, *((x[:], x.array.layout) for x in node.writes)), node)
            if first is not node and all(_is_movable(graph, x.array) for x in node.writes):
                moves |= {x.array: (same.array, 0) for x, same in zip(node.writes, first.writes, strict=True)}
                continue
        versions.update(x.array for x in node.writes)
        kept.append(node)
    return graph.with_nodes(kept)


def _is_movable(graph: Graph, array: Array) -> bool:
    """Whether other memory can stand in for an array."""
    return array not in graph.visible and not any(isinstance(graph.nodes[at], Launch) for at in graph.readers[array])


def forward_copies(graph: Graph) -> Graph:
    """Read the source of a copy that keeps its layout, if nothing writes that before the copy's last reader."""
    moves: dict[Array, tuple[Array, int]] = {}
    visible, kept = set(graph.visible), []
    for at, original in enumerate(graph.nodes):
        node = _rebound(original, moves)
        source = node.copied if isinstance(node, Map) else None
        if source is not None and _may_forward(graph, at, source, node.writes[0]):
            array = node.writes[0].array
            # A result may take over an array of the graph's own, which no other result has.
            if _is_movable(graph, array) or (array in visible and _may_return(graph, array, source, visible)):
                moves[array] = source.array, source.offset * source.dtype.itemsize
                visible.update([source.array] if array in visible else [])
                continue
        kept.append(node)
    return dataclasses.replace(graph.with_nodes(kept), results=tuple(_moved(x, moves) for x in graph.results))


def _may_forward(graph: Graph, at: int, source: Ref, copy: Ref) -> bool:
    if copy.array not in graph.single or not (covers(copy) and same_steps(source, copy)):
        return False
    views = [x for reader in graph.readers[copy.array] for x in graph.nodes[reader].reads if x.array is copy.array]
    is_aligned = not source.offset or all(x.dtype == copy.dtype for x in views)
    return is_aligned and not graph.is_written(source.array, at, len(graph.nodes))


def _may_return(graph: Graph, array: Array, source: Ref, visible: set[Array]) -> bool:
    is_own = source.array not in visible and source.array.data is None and covers(source)
    return is_own and not graph.readers[array] and source.array not in graph.invariant
