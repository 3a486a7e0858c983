"""Gives operators the layouts that they ask for, and lets everything after them follow.

An array that has *moved* keeps its values in another array, with its axes in another order. Its views are followed
there. Where one cannot be, and for the graph's results, the array is *restored* by a copy.
"""

from __future__ import annotations

import dataclasses

from ruda.core import RudaError
from ruda.core.metadata import dense, is_dense, memory_order, through
from ruda.kernels.graph._nodes import Apply, Graph, Map, Node
from ruda.kernels.graph._planning import outline
from ruda.kernels.graph._views import covers, finer_shape, same_steps
from ruda.kernels.plan import Array, Ref


def _copy(target: Ref, source: Ref) -> Map:
    return Map.copy("layout change", target, source)


def _has_preference(node: Apply) -> bool:
    return bool(node.operator.traits.orders or node.operator.traits.options)


class _Layouts:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.nodes: list[Node] = []
        # A view of all of each array that has moved, and the view that has its values.
        self._moved: dict[Array, tuple[Ref, Ref]] = {}
        self._restored: set[Array] = set()

    def _followed(self, x: Ref) -> Ref | None:
        return through(x, *self._moved[x.array]) if x.array in self._moved else x

    def restored(self, x: Ref) -> Ref:
        if x.array in self._moved and x.array not in self._restored:
            self._restored.add(x.array)
            self.nodes.append(_copy(*self._moved[x.array]))
        return x

    def found(self, x: Ref) -> Ref:
        return self._followed(x) or self.restored(x)

    def _may_move(self, x: Ref) -> bool:
        return x.array in self._graph.single and covers(x)

    def add(self, node: Node) -> None:
        has_moved = any(x.array in self._moved for x in node.reads)
        if isinstance(node, Map) and has_moved:
            self._add_map(node)
        elif not (isinstance(node, Apply) and (has_moved or _has_preference(node)) and self._add_call(node)):
            for x in node.reads:
                self.restored(x)
            self.nodes.append(node)

    def _add_map(self, node: Map) -> None:
        """Its outputs take the order of the inputs that have moved."""
        for at in range(len(node.reads)):
            if self._followed(x := node.reads[min(at, len(node.reads) - 1)]) is None:
                node = node.split(finer_shape(x, self._moved[x.array][0]))
        found = {x: self.found(x) for x in node.reads}
        leading = [new for old, new in found.items() if new.array is not old.array]
        for x in filter(self._may_move, node.writes):
            layout = dense(x.shape, x.dtype, memory_order(*leading, x))
            if not same_steps(layout, x):
                found[x] = Ref.new(layout)
                self._moved[x.array] = x, found[x]
        self.nodes.append(node.rebound(lambda x: found.get(x, x)))

    def _add_call(self, node: Apply) -> bool:
        """False if the operator must have the layouts with which it was traced."""
        is_plain = len(node.made) == len(node.results) == len({x.array for x in node.made})
        if not (is_plain and node.writes and not node.spoiled and all(map(covers, node.made))):
            return False
        arguments = node.arguments_with(lambda x: self.found(x) if isinstance(x, Ref) else x)
        orders, options, copies = node.operator.traits.orders, node.operator.traits.options, []
        arguments |= options(self._graph.runtime, arguments) if options else {}
        for name, order in (orders(self._graph.runtime, arguments) if orders else {}).items():
            x = arguments[name]
            if x.size and x not in node.updated and not is_dense(x, order):
                arguments[name] = Ref.new(dense(x.shape, x.dtype, order))
                copies.append(_copy(arguments[name], x))
        try:
            nodes, call, _ = outline(self._graph.runtime, dataclasses.replace(node, arguments=arguments, results=()))
        except RudaError:  # A forced strategy may refuse a layout.
            return False
        if len(call.made) != len(node.made) or not all(map(covers, call.made)):
            return False
        pairs = list(zip(node.made, call.made, strict=True))
        kept = {new.array: old.array for old, new in pairs if same_steps(old, new)}
        self.nodes += copies + [each.rebound(lambda x: Ref.of(kept.get(x.array, x.array), x)) for each in nodes]
        for old, new in pairs:
            if new.array not in kept and self._may_move(old):
                self._moved[old.array] = old, new
            elif new.array not in kept:
                self.nodes.append(_copy(old, new))
        return True


def choose_layouts(graph: Graph) -> Graph:
    """The inputs, and the results that are not loose, keep the layouts that they were traced with."""
    layouts = _Layouts(graph)
    for node in graph.nodes:
        layouts.add(node)
    fixed = {x.array for at, x in enumerate(graph.results) if at not in graph.loose}
    results = tuple(layouts.restored(x) if x.array in fixed else layouts.found(x) for x in graph.results)
    return dataclasses.replace(graph.with_nodes(layouts.nodes), results=results)
