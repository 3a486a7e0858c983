"""Runs a graph of ATen operators as regions, which are recorded, and the parts between them, which run eagerly."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

from torch.fx import GraphModule, Node

from ruda.torch._compile.nodes import Part, example, is_known, is_mutation, is_on_device, last_uses, tensors_in
from ruda.torch._compile.recording import UnrecordableError
from ruda.torch._compile.region import Region


def _uses_device(node: Node) -> bool:
    return any(is_on_device(example(each)) for each in (node, *node.all_input_nodes))


def _may_be_recorded(node: Node) -> bool:
    """Whether it makes only device tensors, or else numbers that follow from shapes."""
    if not is_known(node):
        return False
    if results := tensors_in(example(node)):
        return all(map(is_on_device, results))
    return all(is_on_device(x) for each in node.all_input_nodes for x in tensors_in(example(each)))


def _groups(nodes: Sequence[Node], refused: Collection[Node]) -> list[tuple[list[Node], bool]]:
    """The nodes in runs, and whether each is to be recorded. The host's own work moves ahead of a region if it can."""
    groups: list[tuple[list[Node], bool]] = []
    eager: dict[Node, None] = {}
    recorded: dict[Node, None] = {}
    for node in nodes:
        if node.target is operator.getitem and not node.all_input_nodes[1:]:
            (eager if node.args[0] not in recorded else recorded)[node] = None
        elif node not in refused and _may_be_recorded(node):
            recorded[node] = None
        else:
            is_free = is_known(node) and not (_uses_device(node) or is_mutation(node))
            if recorded and not (is_free and recorded.keys().isdisjoint(node.all_input_nodes)):
                groups += ([*eager], False), ([*recorded], True)
                eager, recorded = {}, {}
            eager[node] = None
    return [each for each in (*groups, ([*eager], False), ([*recorded], True)) if each[0]]


def _in_order(nodes: Sequence[Node]) -> list[Node]:
    """The calls, with the members of each tuple taken out at once, so that no tuple passes between parts."""
    ordered: dict[Node, None] = {}

    def add(node: Node) -> None:
        ordered[node] = None
        for user in node.users:
            if user.target is operator.getitem and not user.all_input_nodes[1:]:
                add(user)

    for node in nodes:
        if node.op == "call_function":
            add(node)
    return list(ordered)


class Program:
    """A function of the list of a graph's inputs, which it empties. Those at the positions `steady` seldom change."""

    _boxed_call = True

    def __init__(self, module: GraphModule, name: str, steady: Collection[int] = ()) -> None:
        graph, self._name = module.graph, name
        self._arguments = list(graph.find_nodes(op="placeholder"))
        self._constants = {x: operator.attrgetter(x.target)(module) for x in graph.find_nodes(op="get_attr")}
        self._steady = {*(self._arguments[at] for at in steady), *self._constants}
        self._results: Any = graph.output_node().args[0]
        self._steps = self._with_last_uses(self._parts(_in_order(graph.nodes), ()))

    def _parts(self, nodes: Sequence[Node], refused: Collection[Node]) -> list[Part]:
        groups = _groups(nodes, refused)
        return [Region(each, self._name, self._steady) if is_recorded else Part(each) for each, is_recorded in groups]

    def _with_last_uses(self, parts: Sequence[Part]) -> list[tuple[Part, list[Node]]]:
        dead = last_uses([part.inputs for part in parts[:-1]], {*self._results, *(parts[-1].inputs if parts else ())})
        return list(zip(parts, [*dead, []], strict=False))

    def __call__(self, arguments: list[Any]) -> list[Any]:
        values = dict(zip(self._arguments, arguments, strict=True)) | self._constants
        arguments.clear()
        steps, at = self._steps, 0
        while at < len(steps):
            part, dead = steps[at]
            try:
                part(values)
            except UnrecordableError as error:
                # The region has done nothing yet, so its parts take its place.
                parts = [each for each, _ in steps]
                parts[at : at + 1] = self._parts(part.nodes, error.nodes)
                steps = self._steps = self._with_last_uses(parts)
                continue
            for node in dead:
                del values[node]
            at += 1
        return [values[x] if type(x) is Node else x for x in self._results]
