"""A graph whose nodes a pass replaces one by one."""

from __future__ import annotations

from collections import defaultdict

from ruda.kernels.graph._nodes import Graph, Node
from ruda.kernels.plan import Array, Ref


class Rewriting:
    """The nodes keep their positions, and a fused node takes that of one of its parts.

    With a `spacing` above 1, there are free positions after each node.
    """

    def __init__(self, graph: Graph, spacing: int = 1) -> None:
        self.graph = graph
        self.nodes: list[Node | None] = [None] * (spacing * len(graph.nodes))
        self.readers: defaultdict[Array, set[int]] = defaultdict(set)
        self.writers: defaultdict[Array, set[int]] = defaultdict(set)
        for at, node in enumerate(graph.nodes):
            self.put(spacing * at, node)

    def put(self, at: int, node: Node | None) -> None:
        old, self.nodes[at] = self.nodes[at], node
        for each, change in ((old, set.discard), (node, set.add)):
            for x in each.reads if each else ():
                change(self.readers[x.array], at)
            for x in each.writes if each else ():
                change(self.writers[x.array], at)

    def is_needed(self, x: Ref, beyond: set[int]) -> bool:
        return x.array in self.graph.visible or not self.readers[x.array] <= beyond

    def may_cross(self, node: Node, first: int, last: int) -> bool:
        """Whether `node` may change places with the nodes between two positions."""
        others = [self.writers[x.array] for x in (*node.reads, *node.writes)]
        others += [self.readers[x.array] for x in node.writes]
        return not any(first < at < last for each in others for at in each)
