"""Which tensors must lie as PyTorch has traced them."""

import torch
from torch.fx import Graph, Node

from ruda.core.metadata import is_dense
from ruda.torch._compile.nodes import ORDER, example, is_known, is_member, is_mutation, is_on_device
from ruda.torch._tracing import layout_of, order_of

# In the `meta` of a result that may keep whatever layout was chosen for it, such as channels-last.
ANY_LAYOUT = "ruda_any_layout"
_aten = torch.ops.aten
VIEWS = (_aten.view.default, _aten._unsafe_view.default)
_SEE_STRIDES = ("as_strided", "view_as_", "resize", "set", "sym_stride", "sym_storage_offset", "_reshape_alias")


def sees_strides(node: Node) -> bool:
    """Whether what it gives may depend on its operands' strides, or it may refuse some."""
    is_listed = getattr(node.target, "_opname", "").startswith(_SEE_STRIDES)
    return is_listed or node.target in (*VIEWS, _aten.view.dtype) or not is_known(node)


def base(node: Node) -> Node:
    """The node that has made the memory of this one."""
    maker = node.all_input_nodes[0] if is_member(node) else node
    return base(maker.all_input_nodes[0]) if getattr(maker.target, "is_view", False) else node


def pin_orders(graph: Graph, *, with_results: bool) -> None:
    """Mark the tensors whose strides are relied on, so that each is copied if its kernel orders the axes otherwise.

    That is rare. The stride of an axis of length 1 may differ from the traced one, and sway the next operator's format.
    """
    seen = [
        x for node in graph.nodes if node.op == "call_function" and sees_strides(node) for x in node.all_input_nodes
    ]
    if with_results:
        seen += [x for x in graph.output_node().all_input_nodes if ANY_LAYOUT not in x.meta]
    for node in set(map(base, seen)):
        x = example(node)
        is_new = node.op == "call_function" and is_known(node) and not is_mutation(node)
        if is_new and isinstance(x, torch.Tensor) and is_on_device(x) and is_dense(layout_of(x), order := order_of(x)):
            node.meta[ORDER] = order
