"""Divides a graph's nodes into those that are recorded together, and those that run eagerly between them."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from ruda.torch._compile.nodes import (
    SEED,
    example,
    has_tag,
    is_known,
    is_member,
    is_mutation,
    is_on_device,
    is_operator,
    is_random,
    tensors_in,
)


class Group(NamedTuple):
    nodes: list[Node]
    is_recorded: bool


def _uses_device(node: Node) -> bool:
    return any(is_on_device(example(each)) for each in (node, *node.all_input_nodes))


def _is_upload(node: Node) -> bool:
    """Of a 0-d tensor, a region takes the number itself."""
    if node.target is not torch.ops.aten._to_copy.default:
        return False
    source = example(node.all_input_nodes[0])
    return source.ndim > 0 and not is_on_device(source)


def _may_be_recorded(node: Node) -> bool:
    """Whether it makes only tensors on the device, or else numbers that follow from shapes."""
    operands = [example(each) for each in node.all_input_nodes]
    if not is_known(node) or _is_upload(node) or has_tag(node, torch.Tag.data_dependent_output):
        return False
    if any(isinstance(x, list | tuple) for x in operands):
        return False
    return node.target is SEED or all(map(is_on_device, tensors_in(example(node)) or tensors_in(operands)))


def grouped(nodes: Iterable[Node], refused: Collection[Node] = ()) -> list[Group]:
    """The host's own work moves ahead of the recorded nodes before it, where it does not depend on them."""
    groups: list[Group] = []
    eager: dict[Node, None] = {}
    recorded: dict[Node, None] = {}
    for node in nodes:
        if is_member(node):
            (recorded if node.args[0] in recorded else eager)[node] = None
        elif node not in refused and _may_be_recorded(node):
            recorded[node] = None
        else:
            is_hosts = _is_upload(node) or (is_known(node) and not (_uses_device(node) or is_mutation(node)))
            if recorded and not (is_hosts and recorded.keys().isdisjoint(node.all_input_nodes)):
                groups += Group([*eager], False), Group([*recorded], True)
                eager, recorded = {}, {}
            eager[node] = None
    return [each for each in (*groups, Group([*eager], False), Group([*recorded], True)) if each.nodes]


def merge_host_scalars(graph: Graph) -> None:
    """Compute each 0-d tensor on the host once. An optimiser's graph has the same few for each parameter."""
    earlier: dict[Any, Node] = {}
    for node in graph.nodes:
        if is_mutation(node):
            earlier.clear()
        elif is_operator(node) and is_known(node) and not (_uses_device(node) or is_random(node)):
            is_read_only = not any(user.op == "output" or is_mutation(user) for user in node.users)
            if getattr(example(node), "ndim", None) == 0 and is_read_only and not _is_viewed(node):
                first = earlier.setdefault((node.target, repr(node.args), repr(node.kwargs)), node)
                if first is not node:
                    node.replace_all_uses_with(first)
                    graph.erase_node(node)


def _is_viewed(node: Node) -> bool:
    return any(getattr(user.target, "is_view", False) for user in node.users)


def in_order(nodes: Sequence[Node]) -> list[Node]:
    """The calls. Members of a tuple are taken at once, so that no tuple passes from one group to another.

    The copies into the host's inputs come last, where they divide no group. They are among the last anyway.
    """
    ordered: dict[Node, None] = {}

    def add(node: Node) -> None:
        ordered[node] = None
        for member in filter(is_member, node.users):
            add(member)

    def is_last(node: Node) -> bool:
        is_copy = node.target is torch.ops.aten.copy_.default and not _uses_device(node)
        return is_copy and all(user.op == "output" for user in node.users)

    calls = [node for node in nodes if node.op == "call_function"]
    ends = max((at + 1 for at, node in enumerate(calls) if node.target is not torch.ops.aten.copy_.default), default=0)
    for node in calls[:ends] + sorted(calls[ends:], key=is_last):
        add(node)
    return list(ordered)
