"""Joins the calls that apply several steady weights to one input, such as a transformer's Q, K and V, into one."""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from ruda.core import Metadata, RudaError
from ruda.core.metadata import dense, memory_order, narrow, through
from ruda.kernels._tensor.operator import operator
from ruda.kernels.graph._formulas import identity
from ruda.kernels.graph._nodes import Apply, Graph, Map, Node
from ruda.kernels.graph._planning import outline
from ruda.kernels.graph._views import canonical, covers, same_steps
from ruda.kernels.plan import Array, Builder, Ref
from ruda.kernels.skeletons.map import emit_copy


def _slices(whole: Ref, parts: Sequence[Metadata], axis: int) -> list[Ref]:
    ends = itertools.accumulate((x.shape[axis] for x in parts), initial=0)
    return [narrow(whole, [axis % whole.ndim], [range(*span)]) for span in itertools.pairwise(ends)]


@operator(name="join")
def _concatenated(plan: Builder, parts: Sequence[Ref], axis: int) -> Ref:
    shape = list(parts[0].shape)
    shape[axis] = sum(x.shape[axis] for x in parts)
    whole = plan.empty(dense(shape, parts[0].dtype, memory_order(parts[0])))
    for target, x in zip(_slices(whole, parts, axis), parts, strict=True):
        emit_copy(plan, target, x)
    plan.prepare(whole)
    return whole


def _axes(graph: Graph, node: Apply) -> Mapping[str, int]:
    joins = node.operator.traits.joins
    return joins(graph.runtime, node.arguments) if joins else {}


def _kind(graph: Graph, node: Node) -> Hashable:
    """Equal for calls that can be joined, and None for one that cannot be."""
    if not (isinstance(node, Apply) and node.is_fixed and node.epilogue is None and (axes := _axes(graph, node))):
        return None
    (result,), weights = node.results, {name: node.arguments[name] for name in axes}
    if not (result.size and covers(result) and result.array in graph.single) or result.array in graph.visible:
        return None
    if result.array in graph.invariant or not all(x.array in graph.invariant for x in weights.values()):
        return None
    shared = (canonical(x) for name, x in node.arguments.items() if isinstance(x, Ref) and name not in axes)
    alike = ((name, x.dtype, x.shape[: axes[name]], x.shape[axes[name] + 1 :]) for name, x in weights.items())
    return node.form, *shared, *alike, *map(identity, node.scalars)


def _followed(graph: Graph, node: Node, moves: Mapping[Array, tuple[Ref, Ref]]) -> Node | None:
    """A reader of the results on slices of the joined one, if it can take those and give the layouts that it did."""
    views = {x: through(x, *moves[x.array]) for x in node.reads if x.array in moves}
    if not isinstance(node, Map | Apply) or not all(views.values()):
        return None
    if isinstance(node, Map):
        return node.rebound(lambda x: views.get(x) or x)
    if any(x.array in moves for x in node.results):
        return None
    moved = node.rebound(lambda x: views.get(x) or x)
    try:
        _, call, _ = outline(graph.runtime, dataclasses.replace(moved, results=(), epilogue=None))
    except RudaError:  # A forced strategy may refuse a layout.
        return None
    is_same = len(call.made) == len(node.made) and all(map(same_steps, call.made, node.made))
    return moved if is_same else None


def _position(graph: Graph, members: Sequence[int]) -> int | None:
    """That of one of the calls, at which every operand is as each call saw it and no result has been read."""
    calls = [graph.nodes[at] for at in members]
    first_read = min((at for call in calls for at in graph.readers[call.writes[0].array]), default=members[-1] + 1)

    def is_unchanged(at: int) -> bool:
        each = zip(members, calls, strict=True)
        return not any(graph.is_written(x.array, *sorted((at, own))) for own, call in each for x in call.reads)

    return next((at for at in members if at < first_read and is_unchanged(at)), None)


def _joined(graph: Graph, calls: Sequence[Apply]) -> list[Apply] | None:
    """The calls that concatenate the weights, and then the one that does the work of all."""
    nodes, arguments = [], dict(calls[0].arguments)
    for name, axis in _axes(graph, calls[0]).items():
        parts = [call.arguments[name] for call in calls]
        nodes.append(outline(graph.runtime, Apply(_concatenated, {"parts": parts, "axis": axis}))[1])
        arguments[name] = nodes[-1].results[0]
    try:
        return [*nodes, outline(graph.runtime, Apply(calls[0].operator, arguments))[1]]
    except RudaError:
        return None


def join_calls(graph: Graph) -> Graph:
    """It comes after the epilogues, and leaves a call that has one alone: a map of its own would cost more."""
    groups: defaultdict[Hashable, dict[int, Apply]] = defaultdict(dict)
    for at, node in enumerate(graph.nodes):
        if (kind := _kind(graph, node)) is not None and isinstance(node, Apply):
            groups[kind][at] = node
    nodes: list[Node | None] = list(graph.nodes)
    before: dict[int, list[Apply]] = {}
    for members in (each for each in groups.values() if len(each) > 1):
        # An earlier join may have moved their input.
        calls = [call for at in members if isinstance(call := nodes[at], Apply)]
        position = _position(graph, list(members))
        if position is None or (added := _joined(graph, calls)) is None:
            continue
        results = [call.results[0] for call in calls]
        moves = {x.array: (x, new) for x, new in zip(results, _slices(added[-1].results[0], results, -1), strict=True)}
        readers = {at: nodes[at] for array in moves for at in graph.readers[array]}
        followed = {at: node and _followed(graph, node, moves) for at, node in readers.items()}
        if all(followed.values()):
            for at, each in (followed | dict.fromkeys(members) | {position: added[-1]}).items():
                nodes[at] = each
            before[position] = added[:-1]
    return graph.with_nodes([each for at, node in enumerate(nodes) for each in (*before.get(at, ()), node)])
