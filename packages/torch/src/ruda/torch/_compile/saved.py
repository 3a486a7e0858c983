"""Divides a joint graph, and marks what the backward graph may do with each tensor that is saved for it."""

from collections.abc import Collection
from typing import Any

import torch
from torch._functorch.partitioners import default_partition
from torch.fx import GraphModule, Node

from ruda.torch._compile.checkpoints import save_draws
from ruda.torch._compile.strides import ANY_LAYOUT, VIEWS, base, sees_strides

_BORROWED = "ruda_borrowed"


def partition(joint: GraphModule, inputs: Any, *, num_fwd_outputs: int, **options: Any) -> tuple[GraphModule, ...]:
    """The forward and the backward graph. If the latter can take any layouts, what is saved for it is marked."""
    save_draws(joint)
    for node in joint.graph.nodes:
        node.meta[_BORROWED] = base(node).name.startswith("primals")
    forward, backward = default_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **options)
    seeing = [node for node in backward.graph.nodes if node.op == "call_function" and sees_strides(node)]
    if all(node.target in VIEWS for node in seeing):
        for node in seeing:
            node.target = torch.ops.aten.reshape.default
        outputs: Any = forward.graph.output_node().args[0]
        for node in set(outputs[num_fwd_outputs:]).difference(outputs[:num_fwd_outputs]):
            node.meta[ANY_LAYOUT] = True
    return forward, backward


def takes_any_layout(node: Node, part: Collection[Node]) -> bool:
    """Whether, beyond the nodes of `part`, only such a backward graph reads it."""
    return ANY_LAYOUT in node.meta and all(user in part or user.op == "output" for user in node.users)


def is_borrowed(node: Node) -> bool:
    """Whether it is one of the forward graph's inputs or a view of one, such as a weight's transpose."""
    return bool(node.meta.get(_BORROWED))
