"""Which tensors must lie as PyTorch traced them, and which may keep a layout that was chosen, such as channels-last."""

from collections.abc import Collection
from typing import Any

import torch
from torch._functorch.partitioners import default_partition
from torch.fx import Graph, GraphModule, Node

from ruda.core.metadata import is_dense
from ruda.torch._compile.checkpoints import save_draws
from ruda.torch._compile.nodes import ORDER, example, is_known, is_member, is_mutation, is_on_device
from ruda.torch._tracing import layout_of, order_of

_ANY_LAYOUT = "ruda_any_layout"
_aten = torch.ops.aten
_VIEWS = (_aten.view.default, _aten._unsafe_view.default)
_SEE_STRIDES = ("as_strided", "view_as_", "resize", "set", "sym_stride", "sym_storage_offset", "_reshape_alias")


def _sees_strides(node: Node) -> bool:
    """Whether what it gives may depend on its operands' strides, or it may refuse some."""
    is_listed = getattr(node.target, "_opname", "").startswith(_SEE_STRIDES)
    return is_listed or node.target in (*_VIEWS, _aten.view.dtype) or not is_known(node)


def _base(node: Node) -> Node:
    """The node that has made the memory of this one."""
    maker = node.all_input_nodes[0] if is_member(node) else node
    return _base(maker.all_input_nodes[0]) if getattr(maker.target, "is_view", False) else node


def pin_orders(graph: Graph, *, with_results: bool) -> None:
    """Mark the tensors whose strides are relied on, so that each is copied if its kernel orders the axes otherwise.

    That is rare. The stride of an axis of length 1 may differ from the traced one, and sway the next operator's format.
    """
    seen = [
        x for node in graph.nodes if node.op == "call_function" and _sees_strides(node) for x in node.all_input_nodes
    ]
    if with_results:
        seen += [x for x in graph.output_node().all_input_nodes if _ANY_LAYOUT not in x.meta]
    for node in set(map(_base, seen)):
        x = example(node)
        is_new = node.op == "call_function" and is_known(node) and not is_mutation(node)
        if is_new and isinstance(x, torch.Tensor) and is_on_device(x) and is_dense(layout_of(x), order := order_of(x)):
            node.meta[ORDER] = order


def partition(joint: GraphModule, inputs: Any, *, num_fwd_outputs: int, **options: Any) -> tuple[GraphModule, ...]:
    """The forward and the backward graph. If the latter can take any layouts, what is saved for it is marked."""
    save_draws(joint)
    forward, backward = default_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **options)
    seeing = [node for node in backward.graph.nodes if node.op == "call_function" and _sees_strides(node)]
    if all(node.target in _VIEWS for node in seeing):
        for node in seeing:
            node.target = _aten.reshape.default
        outputs: Any = forward.graph.output_node().args[0]
        for node in set(outputs[num_fwd_outputs:]).difference(outputs[:num_fwd_outputs]):
            node.meta[_ANY_LAYOUT] = True
    return forward, backward


def takes_any_layout(node: Node, part: Collection[Node]) -> bool:
    """Whether, beyond the nodes of `part`, only such a backward graph reads it."""
    return _ANY_LAYOUT in node.meta and all(user in part or user.op == "output" for user in node.users)
