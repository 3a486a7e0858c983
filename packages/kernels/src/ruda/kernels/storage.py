"""For a library that keeps ruda's memory under tensors of its own, as the PyTorch device does.

A `Storage` is one allocation, of `nbytes` bytes. It returns to its runtime's pool when nothing refers to it.
"""

from ruda.core import Metadata
from ruda.core.dtypes import DType, uint8
from ruda.core.metadata import dense
from ruda.kernels._runtime.array import ALIGNMENT_CLASSES
from ruda.kernels._runtime.faults import DeferredError, Fault
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels._runtime.marks import Mark
from ruda.kernels._runtime.pool import Storage
from ruda.kernels._runtime.profiling import timed_launches
from ruda.kernels._tensor import host
from ruda.kernels._tensor.aliasing import shares_memory
from ruda.kernels._tensor.tensor import Tensor

__all__ = [
    "ALIGNMENT_CLASSES",
    "DeferredError",
    "Mark",
    "Storage",
    "allocate",
    "checks_queued",
    "name_checks",
    "shares_memory",
    "storage_of",
    "tensor_over",
    "timed_launches",
]


def allocate(runtime: Runtime, count: int, dtype: DType = uint8) -> Storage:
    """Room for `count` elements, whose values are not set. A type that the device lacks is an error."""
    return host.allocate(runtime, dense((count,), dtype), "empty")._storage


def storage_of(x: Tensor) -> Storage:
    """The memory in which `x.layout` places the elements of `x`."""
    return x._storage


def tensor_over(runtime: Runtime, storage: Storage, layout: Metadata) -> Tensor:
    """A view of a storage of `runtime`. Nothing checks that the elements of `layout` lie inside it."""
    return Tensor._over(runtime, storage, layout)


def checks_queued() -> int:
    """How many checks of values this process has queued so far. One that fails becomes a `DeferredError`."""
    return Fault.count


def name_checks(runtime: Runtime, operator: str, since: int) -> None:
    """Let the errors of this thread's checks name `operator`, from when `checks_queued()` was `since`."""
    runtime._faults.blame(operator, since)
