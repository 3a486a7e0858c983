"""DLPack in both directions, as the Python Array API standard specifies it."""

from typing import Any

from ruda.core import Metadata, OptionError
from ruda.kernels._runtime import dlpack, interop
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels._runtime.selection import get_runtime
from ruda.kernels._tensor import creation
from ruda.kernels._tensor.tensor import Tensor

_DEVICE_TYPES = {"cuda": dlpack.CUDA, "opencl": dlpack.OPENCL}
_HOST = dlpack.CPU, 0


def from_dlpack(x: Any, /, *, runtime: Runtime | str | None = None, copy: bool | None = None) -> Tensor:
    """A tensor of anything with `__dlpack__`. It shares a CUDA array's memory, and copies the host's.

    `copy=True` always copies. With `copy=False`, a copy that cannot be avoided is a `BufferError`.

    It takes every dtype, and both versioned capsules and older ones. Read-only memory needs a versioned one.

    >>> import numpy as np
    >>> from_dlpack(np.arange(3)).numpy()
    array([0, 1, 2])
    """
    if not (hasattr(x, "__dlpack__") and hasattr(x, "__dlpack_device__")):
        raise AttributeError(f"from_dlpack: a {type(x).__name__} lacks __dlpack__ or __dlpack_device__; use asarray")
    wanted = None if runtime is None else get_runtime(runtime)
    (shared,) = Tensor._borrow("from_dlpack", [x], wanted)
    if isinstance(shared, Tensor) and wanted in (None, shared.runtime):
        return shared.copy() if copy else shared
    if copy is False:
        raise BufferError(f"from_dlpack: {get_runtime(wanted)} cannot use this array's memory, and copy is False")
    return creation.asarray(shared, runtime=wanted)


def device_of(tensor: Tensor) -> tuple[int, int]:
    device = tensor.runtime.device
    return _DEVICE_TYPES.get(device.backend, dlpack.EXTERNAL), device.index or 0


def _to_host(tensor: Tensor, max_version: tuple[int, int] | None) -> Any:
    array = tensor.numpy()
    meta = Metadata(array.shape, tuple(stride // array.itemsize for stride in array.strides), 0, tensor.dtype)
    return dlpack.export(array, array.ctypes.data, meta, _HOST, max_version, is_copy=True)


def to_dlpack(
    tensor: Tensor,
    stream: int | None,
    max_version: tuple[int, int] | None,
    dl_device: tuple[int, int] | None,
    copy: bool | None,
) -> Any:
    own = device_of(tensor)
    wanted = own if dl_device is None else (int(dl_device[0]), int(dl_device[1]))
    if wanted != own and copy is False:
        raise BufferError(f"__dlpack__: a tensor on {tensor.runtime} reaches the device {wanted} only as a copy")
    if wanted == _HOST:
        return _to_host(tensor, max_version)
    if wanted[0] != dlpack.CUDA or own[0] != dlpack.CUDA:
        raise BufferError(
            f"__dlpack__: a tensor on {tensor.runtime} cannot go to the device {wanted}; only CUDA's memory is shared, "
            'so ask for a copy on the host, as with numpy.from_dlpack(tensor, device="cpu")'
        )
    if stream is not None and (type(stream) is not int or stream == 0 or not -1 <= stream < 2**64):
        raise OptionError(f"__dlpack__: stream must be a CUDA stream's handle, 1, 2, -1 or None, got {stream!r}")
    # PyTorch has no negative strides, and some of its versions abort on one.
    is_reversed = any(stride < 0 and n > 1 for n, stride in zip(tensor.shape, tensor.strides, strict=True))
    if is_reversed and copy is False:
        raise BufferError(f"__dlpack__: a view with the strides {tensor.strides} is exported only as a copy")
    if wanted != own:
        if not 0 <= wanted[1] < interop.module("cuda").device_count():
            raise BufferError(f"__dlpack__: there is no CUDA device {wanted[1]}")
        source = tensor.to(f"cuda:{wanted[1]}")
    else:
        source = tensor.copy() if copy or is_reversed else tensor
    return source._exported("cuda", "to_dlpack", BufferError, "__dlpack__", stream, max_version, source is not tensor)
