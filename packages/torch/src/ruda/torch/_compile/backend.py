"""From Dynamo's graph, by way of AOTAutograd, to a `Program` for each of its graphs of ATen operators."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.utils import flatten_graph_inputs
from torch._functorch.aot_autograd import aot_module_simplified
from torch.fx import GraphModule

from ruda.torch._compile.decompositions import FOR_CHANGING_FLOATS, keeping_kernels
from ruda.torch._compile.nodes import is_on_device
from ruda.torch._compile.program import DeclinedError, Program
from ruda.torch._compile.saved import partition


def uses_device(module: GraphModule) -> bool:
    graphs = (each.graph for each in module.modules() if isinstance(each, GraphModule))
    return any(is_on_device(node.meta.get("example_value")) for graph in graphs for node in graph.nodes)


def compiled(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """A function that does what `module` does."""
    if any(isinstance(x, list | tuple | dict) for x in inputs):  # Compiled autograd passes lists.
        return flatten_graph_inputs(module, inputs, compiled)
    # A subgraph, such as a checkpoint's, is not quite eager mode when Dynamo's graph runs it.
    may_decline = isinstance(module, GraphModule) and not any(isinstance(x, GraphModule) for x in module.children())

    def for_inference(graph: GraphModule, inputs: Sequence[Any]) -> Program:
        """Parameters and buffers are steady only here: in training, a step follows each call."""
        metadata: Any = torch._guards.TracingContext.get().fw_metadata
        return Program(graph, "inference", set(metadata.static_input_indices), may_decline=may_decline)

    compilers: dict[str, Any] = {
        "fw_compiler": lambda graph, _: Program(graph, "forward", may_decline=may_decline),
        "bw_compiler": lambda graph, _: Program(graph, "backward"),
        "inference_compiler": for_inference,
        "partition_fn": partition,
    }
    with keeping_kernels():
        recorded = aot_module_simplified(
            module, inputs, decompositions=FOR_CHANGING_FLOATS, keep_inference_input_mutations=True, **compilers
        )

    def run(*arguments: Any) -> Any:
        # Dynamo's graph has the calls of eager mode. AOTAutograd's has more, and copies in place of updates.
        with contextlib.suppress(DeclinedError):
            return recorded(*arguments)
        return module.forward(*arguments)

    return run if may_decline else recorded
