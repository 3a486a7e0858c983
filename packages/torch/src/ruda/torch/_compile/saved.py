"""Lets the tensors that a forward graph saves keep the layouts that it chose for them, such as channels-last."""

from collections.abc import Collection
from typing import Any

import torch
from torch._functorch.partitioners import default_partition
from torch.fx import GraphModule, Node

from ruda.torch._compile.checkpoints import save_draws
from ruda.torch._compile.nodes import is_known

_ANY_LAYOUT = "ruda_any_layout"
_aten = torch.ops.aten
# What these give depends on their operand's strides, or they refuse some.
_SEE_STRIDES = ("as_strided", "view_as_", "resize", "set", "sym_stride", "sym_storage_offset", "_reshape_alias")


def _sees_strides(node: Node) -> bool:
    return node.target is _aten.view.dtype or getattr(node.target, "_opname", "").startswith(_SEE_STRIDES)


def partition(joint: GraphModule, inputs: Any, *, num_fwd_outputs: int, **options: Any) -> tuple[GraphModule, ...]:
    """The forward and the backward graph. If the latter can take any layouts, what is saved for it is marked."""
    save_draws(joint)
    forward, backward = default_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **options)
    calls = [node for node in backward.graph.nodes if node.op == "call_function"]
    if all(is_known(node) and not _sees_strides(node) for node in calls):
        for node in calls:
            if node.target in (_aten.view.default, _aten._unsafe_view.default):
                node.target = _aten.reshape.default
        outputs: Any = forward.graph.output_node().args[0]
        for node in set(outputs[num_fwd_outputs:]).difference(outputs[:num_fwd_outputs]):
            node.meta[_ANY_LAYOUT] = True
    return forward, backward


def takes_any_layout(node: Node, part: Collection[Node]) -> bool:
    """Whether, beyond the nodes of `part`, only such a backward graph reads it."""
    return _ANY_LAYOUT in node.meta and all(user in part or user.op == "output" for user in node.users)
