"""Runs backward passes on the calling thread, and keeps an exception in a hook from aborting the process."""

import ctypes
import threading
from typing import Any

import torch

from ruda.torch._tensors import is_initialized

_TYPE = torch._C._autograd.DeviceType.PrivateUse1
_run_backward = torch.autograd.graph._engine_run_backward
# A call through `pythonapi` raises the exception that is pending, if there is one.
_raise_pending = ctypes.pythonapi["PyErr_Occurred"]


class _Held(threading.local):
    error: BaseException | None = None


_held = _Held()


class Guard(torch._C._acc.DeviceGuard):
    def type_(self) -> Any:
        """C++ destructors ask this while a hook's exception is pending. Returning with it still pending would abort."""
        try:
            _raise_pending()
        except BaseException as error:
            _held.error = error
        return _TYPE


def _backward(*args: Any, **kwargs: Any) -> Any:
    """PyTorch would have no thread for the device if any backward pass had run before our import."""
    if not is_initialized():
        return _run_backward(*args, **kwargs)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            return _run_backward(*args, **kwargs)
    except SystemError:
        if (error := _held.error) is None:
            raise
    finally:
        _held.error = None
    raise error


torch.autograd._engine_run_backward = _backward  # type: ignore[attr-defined]
