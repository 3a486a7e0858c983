"""The device guard, which PyTorch's C++ asks for the device's type wherever `_native` does not answer for it."""

import ctypes
import threading
from typing import Any

import torch

_TYPE = torch._C._autograd.DeviceType.PrivateUse1
# A call through `pythonapi` raises the exception that is pending, if there is one.
_raise_pending = ctypes.pythonapi["PyErr_Occurred"]


class _Held(threading.local):
    error: BaseException | None = None


held = _Held()


class Guard(torch._C._acc.DeviceGuard):
    def type_(self) -> Any:
        """C++ destructors ask this while a hook's exception is pending. Returning with it still pending would abort."""
        try:
            _raise_pending()
        except BaseException as error:
            held.error = error
        return _TYPE
