"""An operator without a kernel gets PyTorch's decomposition, or else runs on the CPU."""

import functools
import threading
from typing import Any

import torch
from torch._decomp import decomposition_table

from ruda.torch._dispatch import KEY, Kernel, Operator, functional_form, operators, register, writing
from ruda.torch._host import fall_back
from ruda.torch._tracing import hide_from_dynamo

# Some decompositions lead back to their own operator, by way of a primitive.
_MOST_REENTRIES = 2


class _Decomposing(threading.local):
    def __init__(self) -> None:
        self.operators: list[Operator] = []


_decomposing = _Decomposing()


@functools.cache
def _decomposition(op: Operator) -> Kernel | None:
    functional = functional_form(op)
    if functional in decomposition_table:
        return writing(op, decomposition_table[functional])
    return decomposition_table.get(op)


@hide_from_dynamo
def _without_kernel(op: Operator, *args: Any, **kwargs: Any) -> Any:
    decomposition, active = _decomposition(op), _decomposing.operators
    if decomposition is None or active.count(op) >= _MOST_REENTRIES:
        return fall_back(op, args, kwargs)
    active.append(op)
    try:
        return decomposition(*args, **kwargs)
    finally:
        active.pop()


_LIBRARY = torch.library.Library("_", "IMPL")
_LIBRARY.fallback(_without_kernel, KEY)
# PyTorch's kernel for all devices refuses ours in `mode`, and does not lay out `lcm` as its meta kernel does.
for _op in operators("mode.values lcm"):
    register(_op, functools.partial(_without_kernel, _op))
