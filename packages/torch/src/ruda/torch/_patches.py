"""Replaces the parts of PyTorch that need an allocator in C++, which a device written in Python cannot give it.

Each replacement leaves other devices to the original.
"""

from typing import Any

import torch

from ruda.kernels.storage import allocate
from ruda.torch._tensors import DEVICE, check_device, resize_storage, runtime, torch_storage

_Storage: Any = torch.UntypedStorage
_BASE: Any = torch._C.StorageBase
_print_elements = torch._tensor_str._tensor_str


def _new_storage(cls: type, *args: Any, **kwargs: Any) -> Any:
    device = kwargs.get("device")
    if device is None or torch.device(device).type != DEVICE.type:
        return _BASE.__new__(cls, *args, **kwargs)
    check_device(torch.device(device))
    contents = args[0] if args else 0
    if isinstance(contents, int):
        return torch_storage(allocate(runtime(), contents))
    return torch.tensor(contents, dtype=torch.uint8, device=DEVICE).untyped_storage()


def _empty_storage(self: Any) -> Any:
    return torch_storage(allocate(runtime(), 0)) if self.device == DEVICE else _BASE.new(self)


def _resize(self: Any, nbytes: int) -> Any:
    if self.device != DEVICE:
        return _BASE.resize_(self, nbytes)
    resize_storage(self, nbytes)
    return self


def _write_file(self: Any, *args: Any) -> Any:
    """Pickle, and the old format of `torch.save`, come this way."""
    return _BASE._write_file(self.cpu() if self.device == DEVICE else self, *args)


def _set_from_file(self: Any, *args: Any) -> Any:
    if self.device != DEVICE:
        return _BASE._set_from_file(self, *args)
    return self.copy_(_BASE._set_from_file(_Storage(self.nbytes()), *args))


def _byteswap(self: Any, *args: Any) -> None:
    _BASE._byteswap(host := self.cpu() if self.device == DEVICE else self, *args)
    if host is not self:
        self.copy_(host)


def _print_from_host(self: torch.Tensor, indent: int) -> Any:
    """On the device, choosing a format would compile a dozen kernels."""
    return _print_elements(self.cpu() if self.device == DEVICE else self, indent)


_Storage.__new__, _Storage.new, _Storage.resize_ = staticmethod(_new_storage), _empty_storage, _resize
_Storage._write_file, _Storage._set_from_file = _write_file, _set_from_file
_Storage._byteswap = _byteswap
torch._tensor_str._tensor_str = _print_from_host
