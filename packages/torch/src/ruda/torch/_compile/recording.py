"""Runs nodes through the device's ATen kernels while a `Trace` listens, and replays what it heard."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ruda.core import RudaError
from ruda.kernels.graph import Compiled, Trace
from ruda.kernels.storage import Storage, storage_of
from ruda.torch._compile.nodes import Part, Values, evaluate
from ruda.torch._compile.saved import takes_any_layout
from ruda.torch._errors import translated
from ruda.torch._tensors import DEVICE, TORCH_DTYPES, place, raw, runtime, to_torch


class UnrecordableError(Exception):
    def __init__(self, nodes: Collection[Node]) -> None:
        self.nodes = nodes


class Operands(NamedTuple):
    tensors: list[torch.Tensor]
    storages: list[Storage]
    offsets: list[int]


class Recorded:
    def __init__(self, part: Part, tensors: Values, others: Values, steady: Collection[Node]) -> None:
        trace, values, storages = Trace(runtime()), others.copy(), {}
        for node, x in tensors.items():
            stand_in = trace.argument(raw(x), is_steady=node in steady)
            if (memory := storage_of(stand_in)) in storages:
                values[node] = place(torch.empty(0, dtype=x.dtype, device=DEVICE), storages[memory], stand_in.layout)
            else:
                values[node] = to_torch(stand_in)
                storages[memory] = values[node].untyped_storage()

        def run() -> None:
            for node in part.nodes:
                try:
                    values[node] = evaluate(node, values)
                except Exception as error:
                    raise UnrecordableError([node]) from error

        with torch.no_grad():
            trace.run(run)
        self._outputs = [values[x] for x in part.outputs]
        self._positions = [at for at, x in enumerate(self._outputs) if isinstance(x, torch.Tensor)]
        own = set(part.nodes)
        loose = [number for number, at in enumerate(self._positions) if takes_any_layout(part.outputs[at], own)]
        self._compiled = Compiled(trace, [raw(self._outputs[at]) for at in self._positions], loose=loose)
        self._outputs = [None if isinstance(x, torch.Tensor) else x for x in self._outputs]
        self.explain = self._compiled.explain

    def __call__(self, operands: Operands) -> list[Any] | None:
        try:
            results = self._compiled(operands.storages, operands.offsets)
        except RudaError as error:
            raise translated("a compiled graph", error) from error
        if results is None:
            return None
        outputs, owners = self._outputs.copy(), dict(zip(operands.storages, operands.tensors, strict=True))
        for at, x in zip(self._positions, results, strict=True):
            if (owner := owners.get(storage_of(x))) is None:
                outputs[at] = owners[storage_of(x)] = to_torch(x)
            else:
                empty = torch._C._acc.create_empty_tensor((0,), TORCH_DTYPES[x.dtype])
                outputs[at] = place(empty, owner.untyped_storage(), x.layout)
        return outputs
