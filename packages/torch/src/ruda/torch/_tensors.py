"""PyTorch's tensors on our device, and ruda's views of the same memory.

A PyTorch storage has a made-up address, which nothing reads, and carries ruda's storage as an attribute. It is not on
the tensor, because `detach` and `Parameter` make new tensors on the same storage.
"""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
import torch

from ruda.core import Metadata, dtypes
from ruda.core.dtypes import DType
from ruda.core.metadata import channels_last_order, dense, is_channels_last, is_dense
from ruda.kernels import Runtime, Tensor, asarray, get_runtime
from ruda.kernels.storage import Storage, allocate, storage_of, tensor_over
from ruda.torch._native import swap_data

DEVICE = torch.device("ruda", 0)
ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
TORCH_DTYPES: dict[DType, torch.dtype] = {
    dtype: getattr(torch, dtype.name)
    for dtype in (dtypes.bool_, *dtypes.INTEGERS, *dtypes.FLOATS, *dtypes.COMPLEX_PART)
}
_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}

_SET = torch.ops.aten.set_.source_Storage_storage_offset._handle.redispatch_boxed
_empty_tensor = torch._C._acc.create_empty_tensor
_storage_at = torch._C._construct_storage_from_data_pointer
restrided = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]
# Libraries find shared weights by comparing ranges of addresses. These are 64 GiB apart, and no process maps them.
_ADDRESSES = itertools.chain.from_iterable(itertools.repeat(range(2**60, 2**60 + 2**62, 2**36)))


@functools.cache
def runtime() -> Runtime:
    """It is chosen once, so that all of PyTorch's tensors share it."""
    return get_runtime()


def is_initialized() -> bool:
    return runtime.cache_info().currsize > 0


def check_device(device: torch.device | None) -> None:
    if device is not None and device.index:
        raise RuntimeError(f"there is no {device}: a process has one ruda device, which RUDA_RUNTIME selects")


def our_dtype(dtype: torch.dtype) -> DType:
    try:
        return _DTYPES[dtype]
    except KeyError:
        raise NotImplementedError(f"the ruda device has no {dtype}") from None


def torch_storage(memory: Storage) -> Any:
    storage: Any = _storage_at(next(_ADDRESSES), DEVICE, memory.nbytes)
    storage._ruda = memory
    return storage


def resize_storage(storage: Any, nbytes: int) -> None:
    """In place, so that every tensor on it moves along."""
    old, new = storage._ruda, allocate(runtime(), nbytes)
    kept = dense((min(old.nbytes, nbytes),), dtypes.uint8)
    tensor_over(runtime(), new, kept)[...] = tensor_over(runtime(), old, kept)
    # PyTorch exchanges only equal sizes, or with an empty storage.
    swap_data(storage, _storage_at(0, DEVICE, 0))
    swap_data(storage, torch_storage(new))
    storage._ruda = new


def place(tensor: torch.Tensor, storage: Any, meta: Metadata) -> torch.Tensor:
    """The CPU's kernel for this touches only metadata."""
    _SET(ON_CPU, tensor, storage, meta.offset, meta.shape, meta.strides)
    return tensor


class Form(NamedTuple):
    """A layout in PyTorch's terms. `strides` is None for that of a new contiguous tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...] | None
    offset: int


@functools.lru_cache(maxsize=4096)
def form_of(layout: Metadata) -> Form:
    shape, strides, offset, dtype = layout
    is_usual = not offset and layout.size > 0 and strides == _empty_tensor(shape, torch.uint8).stride()
    return Form(shape, TORCH_DTYPES[dtype], None if is_usual else strides, offset)


def new_tensor(memory: Storage, form: Form) -> torch.Tensor:
    """The only PyTorch tensor on `memory`. Taking over an empty tensor's storage is far quicker than `set_`."""
    shape, dtype, strides, offset = form
    tensor: torch.Tensor = _empty_tensor(shape if strides is None else (0,), dtype)
    storage: Any = tensor.untyped_storage()
    swap_data(storage, _storage_at(next(_ADDRESSES), DEVICE, memory.nbytes))
    storage._ruda = memory
    return tensor if strides is None else restrided(tensor, shape, strides, offset)


def to_torch(x: Tensor) -> torch.Tensor:
    """`x` has no negative stride, and no other PyTorch tensor has its storage."""
    return new_tensor(storage_of(x), form_of(x.layout))


def view_of(tensor: torch.Tensor, layout: Metadata) -> torch.Tensor:
    """The storage of `tensor` at another layout. If the type is the same, autograd counts the writes to both as one."""
    if TORCH_DTYPES[layout.dtype] == tensor.dtype:
        return tensor.detach().as_strided(layout.shape, layout.strides, layout.offset)
    return place(_empty_tensor((0,), TORCH_DTYPES[layout.dtype]), tensor.untyped_storage(), layout)


def host_number(tensor: torch.Tensor) -> Any:
    """The element of a 0-d tensor on the host. While a graph is recorded, that is a variable of its trace."""
    return tensor._ruda_number if hasattr(tensor, "_ruda_number") else tensor.item()


def raw(tensor: torch.Tensor) -> Tensor:
    """The elements as they are stored, whether or not PyTorch has marked them as conjugated or negated."""
    meta = Metadata(tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), _DTYPES[tensor.dtype])  # type: ignore[arg-type]
    memory = tensor.untyped_storage()._ruda  # type: ignore[attr-defined]
    if not memory.nbytes and meta.size:
        raise RuntimeError("this tensor's storage has been resized to nothing")
    return tensor_over(runtime(), memory, meta)


def to_ruda(tensor: torch.Tensor) -> Tensor:
    x = raw(tensor)
    if tensor.is_conj():
        x = x.copy()
        x.imag[...] = -x.imag
    return -x if tensor.is_neg() else x


def upload(host: torch.Tensor) -> Tensor:
    host = host.detach().resolve_conj().resolve_neg()
    if host.dtype == torch.bfloat16:
        return asarray(host.view(torch.int16).numpy().view(dtypes.bfloat16), runtime=runtime())
    return asarray(host.numpy(), runtime=runtime())


def download(x: Tensor) -> torch.Tensor:
    host = x.numpy()
    if x.dtype == dtypes.bfloat16:
        return torch.from_numpy(host.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(host)


def viewed(x: Tensor, layout: Metadata) -> Tensor:
    """The storage of `x` at another layout."""
    return tensor_over(x.runtime, storage_of(x), layout)


def reinterpreted(x: Tensor, dtype: DType) -> Tensor:
    return viewed(x, x.layout._replace(dtype=dtype))


def is_torch_channels_last(x: Tensor | Metadata) -> bool:
    """PyTorch's `suggest_memory_format`, to which even the strides of axes of length 1 matter."""
    if x.ndim not in (4, 5) or not x.size or not x.strides[1]:
        return False
    reach = 0
    for axis in reversed(channels_last_order(x.ndim)):
        if x.strides[axis] < reach or (axis == 0 and reach == x.strides[1]):
            return False
        reach = x.strides[axis] * x.shape[axis]
    return True


def as_image(x: Tensor) -> Tensor:
    """`x`, or a copy from which an operator's result takes the format that PyTorch's would have."""
    if x.ndim > 1 and is_channels_last(x.layout) and not is_dense(x.layout) and not is_torch_channels_last(x):
        return x.contiguous()
    return x
