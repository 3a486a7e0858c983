"""Refuses a PyTorch that this package cannot work with, and otherwise takes its slot for an outside device."""

import importlib.util
import warnings

# The hooks for a device written in Python are private, and may change in any release.
_OLDEST, _NEWEST = (2, 11), (2, 14)
SUPPORTED = "PyTorch {}.{} to {}.{}".format(*_OLDEST, *_NEWEST)
FIX = 'run pip install "torch>={}.{},<{}.{}"'.format(*_OLDEST, _NEWEST[0], _NEWEST[1] + 1)

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError(f"ruda.torch needs PyTorch; {FIX}", name="torch")

import torch
from torch.utils.backend_registration import rename_privateuse1_backend

RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))
# Only then may anything rely on the layout of PyTorch's C++ objects.
IS_KNOWN = RELEASE <= _NEWEST

if RELEASE < _OLDEST:
    raise ImportError(f"ruda.torch supports {SUPPORTED}, but this is {torch.__version__}; {FIX}")
if (_owner := torch._C._get_privateuse1_backend_name()) != "privateuseone":
    raise ImportError(f"ruda.torch needs PyTorch's one slot for an outside device, but {_owner!r} has taken it")
if not IS_KNOWN:
    warnings.warn(
        f"ruda.torch has been tested with {SUPPORTED}, but this is {torch.__version__}. Pinned memory is not "
        f"available, and Ctrl-C may abort the process. If anything else fails, upgrade ruda or {FIX}",
        stacklevel=2,
    )

rename_privateuse1_backend("ruda")
