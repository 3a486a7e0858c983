"""Runs a graph of ATen operators as regions, which are recorded, and the parts between them, which run eagerly."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ruda.torch._compile.grouping import grouped, in_order, merge_host_scalars
from ruda.torch._compile.nodes import Part, is_known, is_mutation, is_random, last_uses
from ruda.torch._compile.recorded import UnrecordableError
from ruda.torch._compile.region import Region
from ruda.torch._compile.saved import is_borrowed
from ruda.torch._compile.strides import pin_orders
from ruda.torch._tracing import hide_from_dynamo


class DeclinedError(Exception):
    """A call is not worth recording, and has had no effect. The caller is to run it in its own way."""


def _has_effects(part: Part) -> bool:
    return any(not is_known(node) or is_mutation(node) or is_random(node) for node in part.nodes)


def _is_saving_watched() -> bool:
    """A checkpoint around the compiled function calls it again, and expects it to save the same tensors."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


class Program:
    """A function of the list of a graph's inputs, which it empties. Those at the positions `steady` seldom change.

    If it `may_decline`, it raises `DeclinedError` where its first region would run eagerly.
    """

    _boxed_call = True

    @hide_from_dynamo
    def __init__(
        self, module: GraphModule, name: str, steady: Collection[int] = (), *, may_decline: bool = False
    ) -> None:
        graph, self._name, self._may_decline = module.graph, name, may_decline
        merge_host_scalars(graph)
        # Autograd takes gradients in any layout.
        pin_orders(graph, with_results=name != "backward")
        self._arguments = list(graph.find_nodes(op="placeholder"))
        self._constants = {x: operator.attrgetter(x.target)(module) for x in graph.find_nodes(op="get_attr")}
        self._steady = {*(x for at, x in enumerate(self._arguments) if at in steady), *self._constants}
        self._results: Any = graph.output_node().args[0]
        self._steps = self._with_last_uses(self._parts(in_order(list(graph.nodes))))

    def _parts(self, nodes: Sequence[Node], refused: Collection[Node] = ()) -> list[Part]:
        groups = grouped(nodes, refused)
        return [Region(each, self._name, self._steady) if is_recorded else Part(each) for each, is_recorded in groups]

    def _with_last_uses(self, parts: Sequence[Part]) -> list[tuple[Part, list[Node]]]:
        """Each part, and the values to drop after it. The last part's go when the call returns."""
        dead = last_uses([part.inputs for part in parts], {x for x in self._results if isinstance(x, Node)})
        for part, each in zip(parts, dead, strict=True):
            if isinstance(part, Region) and self._name == "backward":
                # What the forward graph has made lives only here, and the gradients can take its place.
                part.donated = {x for x in each if not is_borrowed(x)}
        return [(part, [] if part is parts[-1] else each) for part, each in zip(parts, dead, strict=True)]

    @hide_from_dynamo
    def __call__(self, arguments: list[Any]) -> list[Any]:
        values = dict(zip(self._arguments, arguments, strict=True))
        values.update(self._constants)
        arguments.clear()
        steps, at = self._steps, 0
        # The graph has its casts already.
        with torch._C._DisableAutocast():
            while at < len(steps):
                part, dead = steps[at]
                try:
                    is_done = isinstance(part, Region) and part.replay(values)
                except UnrecordableError as error:
                    # The region has done nothing yet, so its parts take its place.
                    parts = [each for each, _ in steps]
                    parts[at : at + 1] = self._parts(part.nodes, [error.node])
                    steps = self._steps = self._with_last_uses(parts)
                    continue
                if not is_done:
                    is_first = isinstance(part, Region) and (at == 0 or (at == 1 and not _has_effects(steps[0][0])))
                    if is_first and self._may_decline and not _is_saving_watched():
                        raise DeclinedError
                    part(values)
                for node in dead:
                    del values[node]
                at += 1
        return [values[x] if type(x) is Node else x for x in self._results]
