"""Collectives on our device, by way of the host: gloo reads only the CPU's memory."""

import functools
from datetime import timedelta
from typing import Any, ClassVar

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ruda.torch._dispatch import Operator, overloads, register
from ruda.torch._tensors import DEVICE, is_initialized

# Each writes only its first argument, if any.
_COLLECTIVES = """
    allgather_ _allgather_base_ allgather_coalesced_ allgather_into_tensor_coalesced_ allreduce_ allreduce_coalesced_
    alltoall_ alltoall_base_ barrier broadcast_ gather_ reduce_ reduce_scatter_ _reduce_scatter_base_
    reduce_scatter_tensor_coalesced_ scatter_
"""


def _serve_both(self: Any, configure: Any, *args: Any, **kwargs: Any) -> None:
    """Gloo serves the CPU and our device alike. A group that names no back end would have it for the device alone."""
    configure(self, *args, **kwargs)
    if set(self.device_backend_map.values()) == {"gloo"}:
        self.device_backend_map = {"cpu": "gloo", **self.device_backend_map, DEVICE.type: "gloo"}


def _on_host(args: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda x: x.detach().cpu().contiguous(), args)


def _copy_back(targets: Any, sources: Any) -> None:
    with torch.no_grad():
        for target, source in zip(tree_leaves(targets), tree_leaves(sources), strict=True):
            if target.device == DEVICE:
                target.data.copy_(source)
                source._ruda_target = target


def _targets(future: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda x: getattr(x, "_ruda_target", x), future.value())


def _future_of_targets(work: Any) -> Any:
    """Gloo's future has the copies on the host. A communication hook goes on to write what it finds there."""
    future = _get_future(work)
    return future.then(_targets) if is_initialized() and future.done() else future


def _collective(op: Operator, *args: Any, **kwargs: Any) -> Any:
    """It waits, because C++ may hold its work, and then nothing would make the copy back."""
    host = _on_host(args)
    result = op(*host, **kwargs)
    work = result[-1] if isinstance(result, tuple) else result
    if work is not None:
        torch.distributed.Work.unbox(work).wait()
    if op._opname != "barrier":
        _copy_back(args[0], host[0])
    return (args[0], work) if isinstance(result, tuple) else work


def _send(op: Operator, *args: Any) -> Any:
    """Gloo's work for a message can be waited for only once, so that is left to the caller."""
    return op(*_on_host(args))


def _receive(op: Operator, tensors: list[torch.Tensor], *args: Any) -> Any:
    host = [torch.empty(x.shape, dtype=x.dtype, device="cpu") for x in tensors]
    return _Receipt(torch.distributed.Work.unbox(op(host, *args)), tensors, host).boxed()


if torch.distributed.is_available():

    class _Receipt(torch.distributed.Work):
        """A message that reaches the device when it is waited for."""

        # C++ does not keep a Python object alive on its way to the caller.
        _pending: ClassVar[set["_Receipt"]] = set()

        def __init__(self, work: Any, targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
            super().__init__()
            self._work, self._copy_back = work, functools.partial(_copy_back, targets, sources)
            self.source_rank, self._source_rank = work.source_rank, work._source_rank  # type: ignore[method-assign]
            self._pending.add(self)

        def is_completed(self) -> bool:
            return self not in self._pending

        def wait(self, timeout: timedelta = timedelta(0)) -> bool:
            if self in self._pending:
                self._work.wait(timeout)
                self._copy_back()
                self._pending.remove(self)
            return True

    _get_future = torch.distributed.Work.get_future
    torch.distributed.Work.get_future = _future_of_targets  # type: ignore[method-assign, assignment]
    torch.distributed.Backend.default_device_backend_map[DEVICE.type] = "gloo"
    _Config: Any = torch.distributed.BackendConfig
    _Config.__init__ = functools.partialmethod(_serve_both, _Config.__init__)
    for _names, _kernel in {_COLLECTIVES: _collective, "send": _send, "recv_ recv_any_source_": _receive}.items():
        for _name in _names.split():
            for _op in overloads(_name, "c10d"):
                register(_op, functools.partial(_kernel, _op))
