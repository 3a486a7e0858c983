"""From Dynamo's graph, by way of AOTAutograd, to a `Program` for each of its graphs of ATen operators."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C._dynamo.guards import compute_overlapping_tensors
from torch._dynamo.utils import flatten_graph_inputs
from torch._functorch.aot_autograd import aot_module_simplified
from torch.fx import GraphModule

from ruda.torch._compile.checkpoints import restore_checkpoints
from ruda.torch._compile.decompositions import FOR_CHANGING_FLOATS, keeping_kernels
from ruda.torch._compile.nodes import is_on_device
from ruda.torch._compile.program import DeclinedError, Program
from ruda.torch._compile.saved import partition


def uses_device(module: GraphModule) -> bool:
    graphs = (each.graph for each in module.modules() if isinstance(each, GraphModule))
    return any(is_on_device(node.meta.get("example_value")) for graph in graphs for node in graph.nodes)


def _functional(module: GraphModule, inputs: Sequence[Any], may_decline: bool) -> tuple[Callable[..., Any], list[Any]]:
    """AOTAutograd's function for `module`, and what that has found out about each of its inputs."""
    findings: list[Any] = []
    context: Any = torch._guards.TracingContext.get()
    # Under DDP, `module` is one bucket's share of a graph. These would ask for a first call with fake results.
    context.fakify_first_call, context.ddp_optimizer_ctx = False, None

    def first(graph: GraphModule, name: str) -> Program:
        metadata = context.fw_metadata
        findings[:] = metadata.input_info
        # A saved tensor's memory is reused only once nothing refers to it, so there is no need to refuse retain_graph.
        metadata.bw_donated_idxs = []
        # Parameters and buffers are steady only in inference: in training, a step follows each call.
        steady = set(metadata.static_input_indices if name == "inference" else ())
        return Program(graph, name, steady, may_decline=may_decline)

    options: dict[str, Any] = {
        "inference_compiler": lambda graph, _: first(graph, "inference"),
        "fw_compiler": lambda graph, _: first(graph, "forward"),
        "bw_compiler": lambda graph, _: Program(graph, "backward"),
        "partition_fn": partition,
        "decompositions": FOR_CHANGING_FLOATS,
    }
    with keeping_kernels():
        return aot_module_simplified(module, inputs, keep_inference_input_mutations=True, **options), findings


def _overlap(tensors: list[torch.Tensor], written: Sequence[int]) -> bool:
    """Whether a tensor at one of the positions `written` may share elements with another."""
    storages = [*map(torch.Tensor.untyped_storage, tensors)]
    if len(set(storages)) == len(storages):
        return False
    sharing = defaultdict(list)
    for at, storage in enumerate(storages):
        sharing[storage].append(at)
    groups = [sharing[storage] for storage in {storages[at] for at in written} if len(sharing[storage]) > 1]
    return any(compute_overlapping_tensors([tensors[at] for at in group], symbolic=False) for group in groups)


def compiled(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """A function that does what `module` does.

    `module` has the calls of eager mode, so it serves the shapes that are not recorded. It also serves where an input
    that is written overlaps another: AOTAutograd takes them to lie as they did at first, and has no guard for that.
    """
    if any(isinstance(x, list | tuple | dict) for x in inputs):  # Compiled autograd passes lists.
        return flatten_graph_inputs(module, inputs, compiled)
    if not isinstance(module, GraphModule):
        return _functional(module, inputs, False)[0]
    # A subgraph does not quite run as in eager mode, so a change of shapes is not reason enough.
    is_flat = not any(isinstance(x, GraphModule) for x in module.children())
    functional, findings = _functional(module, inputs, is_flat)
    restore_checkpoints(module)
    if len(findings) < len(inputs):  # It has merged the inputs that overlap.
        return module.forward
    # A tensor subclass is several inputs, and has no storage of its own.
    positions = [at for at, x in enumerate(inputs) if isinstance(x, torch.Tensor)]
    written = [n for n, at in enumerate(positions) if len(findings) == len(inputs) and findings[at].mutates_data]

    def run(*arguments: Any) -> Any:
        if not (written and _overlap([*map(arguments.__getitem__, positions)], written)):
            with contextlib.suppress(DeclinedError):
                return functional(*arguments)
        return module.forward(*arguments)

    return run
