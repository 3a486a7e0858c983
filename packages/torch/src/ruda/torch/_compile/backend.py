"""From Dynamo's graph, by way of AOTAutograd, to a `Program` for each of its graphs of ATen operators."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.utils import flatten_graph_inputs
from torch._functorch.aot_autograd import aot_module_simplified
from torch.fx import GraphModule

from ruda.torch._compile.decompositions import FOR_CHANGING_FLOATS, keeping_kernels
from ruda.torch._compile.nodes import is_on_device
from ruda.torch._compile.partition import partitioned
from ruda.torch._compile.program import Program


def uses_device(module: GraphModule) -> bool:
    graphs = (each.graph for each in module.modules() if isinstance(each, GraphModule))
    return any(is_on_device(node.meta.get("example_value")) for graph in graphs for node in graph.nodes)


def _for_inference(module: GraphModule, inputs: Sequence[Any]) -> Program:
    """Parameters and buffers are steady only here: in training, a step follows each call."""
    metadata: Any = torch._guards.TracingContext.get().fw_metadata
    return Program(module, "inference", metadata.static_input_indices)


def compiled(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    if any(isinstance(x, list | tuple | dict) for x in inputs):  # Compiled autograd passes lists.
        return flatten_graph_inputs(module, inputs, compiled)
    with keeping_kernels():
        return aot_module_simplified(
            module,
            inputs,
            fw_compiler=lambda graph, _: Program(graph, "forward"),  # type: ignore[arg-type]
            bw_compiler=lambda graph, _: Program(graph, "backward"),  # type: ignore[arg-type]
            inference_compiler=_for_inference,  # type: ignore[arg-type]
            partition_fn=partitioned,
            decompositions=FOR_CHANGING_FLOATS,
            keep_inference_input_mutations=True,
        )
