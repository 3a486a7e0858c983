"""What the nodes of an FX graph are, and how to run some of them."""

import operator
from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from ruda.core import Metadata
from ruda.core.metadata import is_dense
from ruda.torch._tensors import DEVICE
from ruda.torch._tracing import empty_in_order

Values: TypeAlias = dict[Node, Any]

SEED = torch.ops.ruda.dropout_seed.default
# Under this key, a node's `meta` may have the order that its result must have: the axes, slowest first.
ORDER = "ruda_order"
_NAMESPACES = ("aten", "prims", "ruda")
_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, tuple | list):
        return [x for each in value for x in tensors_in(each)]
    return [value] if isinstance(value, torch.Tensor) else []


def is_on_device(value: Any) -> bool:
    return any(x.device.type == DEVICE.type for x in tensors_in(value))


def example(node: Node) -> Any:
    """What the node gave when PyTorch traced it, with fake tensors and symbolic numbers."""
    return node.meta.get("val")


def has_tag(node: Node, tag: torch.Tag) -> bool:
    return tag in getattr(node.target, "tags", ())


def is_random(node: Node) -> bool:
    return has_tag(node, torch.Tag.nondeterministic_seeded)


def is_member(node: Node) -> bool:
    """Whether it takes one of the results of a node that has several."""
    return node.target is operator.getitem and len(node.all_input_nodes) == 1


def is_operator(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload)


def is_known(node: Node) -> bool:
    """Whether it has no effect but on the elements of tensors. A custom operator or a collective may have any."""
    if is_operator(node):
        return node.target.namespace in _NAMESPACES and not has_tag(node, torch.Tag.inplace_view)  # type: ignore[union-attr]
    is_arithmetic = isinstance(example(node), _NUMBERS) and not isinstance(node.target, torch._ops.HigherOrderOperator)
    return is_arithmetic or is_member(node)


def is_mutation(node: Node) -> bool:
    return is_operator(node) and node.target._schema.is_mutable  # type: ignore[union-attr]


def evaluate(node: Node, values: Values) -> Any:
    function: Any = node.target
    args = map_arg(node.args, values.__getitem__)
    x = function(*args, **map_arg(node.kwargs, values.__getitem__)) if node.kwargs else function(*args)
    if (order := node.meta.get(ORDER)) is None or x is None or is_dense(Metadata(tuple(x.shape), x.stride()), order):
        return x
    return empty_in_order(x, x.shape, order).copy_(x)


def last_uses(needs: Sequence[Sequence[Node]], kept: Collection[Node]) -> list[list[Node]]:
    """For each of some steps, the values that no later one needs, but for those that are `kept`."""
    last = {node: at for at, nodes in enumerate(needs) for node in nodes if node not in kept}
    dead: list[list[Node]] = [[] for _ in needs]
    for node, at in last.items():
        dead[at].append(node)
    return dead


class Part:
    """Some of a graph's nodes. A call runs each in turn, as eager mode would.

    It finds its `inputs` among the values, and adds its `outputs`, which are what the other nodes use.
    """

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes, own = nodes, set(nodes)
        self.inputs = list(dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in own))
        self.outputs = [node for node in nodes if not own.issuperset(node.users)]
        self._dead = last_uses([[*node.all_input_nodes, node] for node in nodes], {*self.inputs, *self.outputs})

    def __call__(self, values: Values) -> None:
        for node, dead in zip(self.nodes, self._dead, strict=True):
            values[node] = evaluate(node, values)
            for each in dead:
                del values[each]
