"""An operator without a kernel gets PyTorch's decomposition, or else runs on the CPU."""

import functools
import os
import threading
import warnings
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.utils._pytree import tree_leaves, tree_map_only

from ruda.kernels.graph import Trace, TraceError
from ruda.torch._dispatch import KEY, Kernel, Operator, functional_form, writing
from ruda.torch._tensors import DEVICE
from ruda.torch._tracing import hide_from_dynamo

# Some decompositions lead back to their own operator, by way of a primitive.
_MOST_REENTRIES = 2


class _Decomposing(threading.local):
    def __init__(self) -> None:
        self.operators: list[Operator] = []


_decomposing = _Decomposing()
_warned: set[str] = set()


@functools.cache
def _decomposition(op: Operator) -> Kernel | None:
    functional = functional_form(op)
    if functional in decomposition_table:
        return writing(op, decomposition_table[functional])
    return decomposition_table.get(op)


def _on_cpu(op: Operator, args: Any, kwargs: Any) -> Any:
    tensors = {id(x): x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor) and x.device == DEVICE}
    copies = {key: x.cpu() for key, x in tensors.items()}
    host_args, host_kwargs = tree_map_only(torch.Tensor, lambda x: copies.get(id(x), x), (args, kwargs))
    if host_kwargs.get("device") is not None:
        host_kwargs["device"] = torch.device("cpu")
    results = op(*host_args, **host_kwargs)
    given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
    written = [given.get(each.name) for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]
    originals = {id(copies[id(x)]): x for x in tree_leaves(written) if id(x) in copies}
    for x in originals.values():
        host = copies[id(x)]
        (x if x.shape == host.shape else x.resize_(host.shape)).copy_(host)
    return tree_map_only(torch.Tensor, lambda x: originals[id(x)] if id(x) in originals else x.to(DEVICE), results)


def _missing(op: Operator, args: Any, kwargs: Any) -> Any:
    name = op._schema.name
    if Trace.current():
        raise TraceError(f"{name} is not implemented on the ruda device")
    if os.environ.get("RUDA_TORCH_FALLBACK") == "0":
        raise NotImplementedError(
            f"the operator {op.name()} is not implemented on the ruda device, "
            "and RUDA_TORCH_FALLBACK=0 keeps it from running on the CPU"
        )
    if name not in _warned:
        _warned.add(name)
        warnings.warn(f"{name} is not implemented on the ruda device, and runs on the CPU", stacklevel=3)
    return _on_cpu(op, args, kwargs)


@hide_from_dynamo
def _fall_back(op: Operator, *args: Any, **kwargs: Any) -> Any:
    decomposition, active = _decomposition(op), _decomposing.operators
    if decomposition is None or active.count(op) >= _MOST_REENTRIES:
        return _missing(op, args, kwargs)
    active.append(op)
    try:
        return decomposition(*args, **kwargs)
    finally:
        active.pop()


_LIBRARY = torch.library.Library("_", "IMPL")
_LIBRARY.fallback(_fall_back, KEY)
