"""Collectives on our device, by way of the host: gloo reads only the CPU's memory."""

import functools
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ruda.torch._dispatch import Operator, overloads, register
from ruda.torch._tensors import DEVICE

# Each writes only its first argument, if any.
_COLLECTIVES = """
    allgather_ _allgather_base_ allgather_coalesced_ allgather_into_tensor_coalesced_ allreduce_ allreduce_coalesced_
    alltoall_ alltoall_base_ barrier broadcast_ gather_ recv_ recv_any_source_ reduce_ reduce_scatter_
    _reduce_scatter_base_ reduce_scatter_tensor_coalesced_ scatter_ send
"""


def _serve_both(self: Any, configure: Any, *args: Any, **kwargs: Any) -> None:
    """Gloo serves the CPU and our device alike. A group that names no back end would have it for the device alone."""
    configure(self, *args, **kwargs)
    if set(self.device_backend_map.values()) == {"gloo"}:
        self.device_backend_map = {"cpu": "gloo", **self.device_backend_map, DEVICE.type: "gloo"}


def _through_host(op: Operator, *args: Any, **kwargs: Any) -> Any:
    """It waits, because the copy back cannot be left for later."""
    host = tree_map_only(torch.Tensor, lambda x: x.detach().cpu().contiguous(), args)
    result = op(*host, **kwargs)
    work = result[-1] if isinstance(result, tuple) else result
    if work is not None:
        torch.distributed.Work.unbox(work).wait()
    if op._opname not in ("send", "barrier"):
        with torch.no_grad():
            for target, source in zip(tree_leaves(args[0]), tree_leaves(host[0]), strict=True):
                if target.device == DEVICE:
                    target.data.copy_(source)
    return (args[0], work) if isinstance(result, tuple) else work


if torch.distributed.is_available():
    torch.distributed.Backend.default_device_backend_map[DEVICE.type] = "gloo"
    _Config: Any = torch.distributed.BackendConfig
    _Config.__init__ = functools.partialmethod(_serve_both, _Config.__init__)
    for _name in _COLLECTIVES.split():
        for _op in overloads(_name, "c10d"):
            register(_op, functools.partial(_through_host, _op))
