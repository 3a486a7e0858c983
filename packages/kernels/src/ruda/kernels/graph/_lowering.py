"""From a graph's nodes to the launches of one plan."""

from __future__ import annotations

from ruda.kernels.graph._cases import cases_of
from ruda.kernels.graph._nodes import Graph, Launch, Piecewise
from ruda.kernels.graph._numbers import Numbers
from ruda.kernels.graph._planning import emit_node
from ruda.kernels.plan import Builder, Plan, Ref, Scalar
from ruda.kernels.plan._splitting import split
from ruda.kernels.skeletons.assemble import emit_cases


def lowered(graph: Graph, numbers: Numbers) -> tuple[Plan, list[tuple[str, ...]]]:
    """The plan, in which only the numbers that vary have a source, and the operators behind each of its calls."""
    return graph.runtime._fitted(lambda: _lowered(graph, numbers))


def _lowered(graph: Graph, numbers: Numbers) -> tuple[Plan, list[tuple[str, ...]]]:
    builder, kernels = Builder(graph.runtime, "jit"), []
    builder._steady = {array for array in graph.steady if not graph.writers[array]}
    names: list[tuple[str, ...]] = []
    for node in graph.nodes:
        if isinstance(node, Launch):
            builder._add(node.call)
        elif isinstance(node, Piecewise):
            emit_cases(builder, node.writes, cases_of(node).cases)
        else:
            emit_node(builder, node)
        # The kernels compile while the next nodes are planned.
        for call in builder.calls[len(names) :]:
            kernels.append(split(call, graph.runtime.limits)[0].kernel)
            graph.runtime._program(kernels[-1])
        names += [node.names] * (len(builder.calls) - len(names))
        if not graph.varying.isdisjoint(x.source for x in node.scalars):
            builder._steady.difference_update(x.array for x in node.writes)
    graph.runtime._load_all(kernels)

    def settled(x: Scalar) -> Scalar:
        is_constant = x.source is not None and x.source not in graph.varying
        return Scalar.of(x.convert(numbers.values[x.source]), x.dtype) if is_constant else x  # type: ignore[index]

    plan = builder.finish(map(Ref.of, graph.inputs), graph.results)
    calls = tuple(call._replace(scalars=tuple(map(settled, call.scalars))) for call in plan.calls)
    return plan._replace(calls=calls, unused=tuple(map(settled, plan.unused))), names
