"""Lets a checkpoint's backward pass see the random numbers of its forward pass."""

import operator
from typing import Any

import torch
from torch._functorch.partitioners import must_recompute
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy, checkpoint

from ruda.torch._compile.nodes import is_random


def _keep_only_the_mask(dropout: Node, members: dict[int, Node]) -> None:
    """The result is computed from the input and the mask, which takes a byte for each element."""
    x, p, is_training = dropout.args
    if len(members) == 2 and isinstance(p, float) and p < 1 and is_training is not False:
        with dropout.graph.inserting_after(max(members.values())):
            scaled = dropout.graph.call_function(
                torch.ops.aten.native_dropout_backward.default, (x, members[1], 1 / (1 - p))
            )
        result = members.pop(0)
        scaled.meta = result.meta
        result.replace_all_uses_with(scaled)
        dropout.graph.erase_node(result)


def save_draws(joint: GraphModule) -> None:
    """Mark them to be saved. PyTorch would draw them again, from the state of a generator that it knows."""
    for node in [each for each in joint.graph.nodes if is_random(each) and must_recompute(each)]:
        members = {user.args[1]: user for user in node.users if user.target is operator.getitem}
        for member in members.values():
            node.append(member)
        if node.target is torch.ops.aten.native_dropout.default:
            _keep_only_the_mask(node, members)
        for each in (node, *members.values()):
            each.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _checkpointed(function: GraphModule, *args: Any, **options: Any) -> Any:
    return checkpoint(function, *args, use_reentrant=False)


def restore_checkpoints(module: GraphModule) -> None:
    """Make Dynamo's graph fit to run. Its checkpoints are meant for tracing, and would draw other numbers."""
    for each in module.modules():
        if isinstance(each, GraphModule):
            for node in each.graph.find_nodes(op="call_function", target=tag_activation_checkpoint):
                node.target = _checkpointed
                each.recompile()
