"""Refuses a PyTorch that this package cannot work with, and otherwise takes its slot for an outside device."""

import importlib.util

# The hooks for a device written in Python are private, and change between releases.
SUPPORTED = ("2", "13")
_FIX = f'run pip install "torch=={".".join(SUPPORTED)}.*"'

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError(f"ruda.torch needs PyTorch; {_FIX}", name="torch")

import torch
from torch.utils.backend_registration import rename_privateuse1_backend

if tuple(torch.__version__.split(".")[:2]) != SUPPORTED:
    raise ImportError(f"ruda.torch supports PyTorch {'.'.join(SUPPORTED)}, but this is {torch.__version__}; {_FIX}")
if (_owner := torch._C._get_privateuse1_backend_name()) != "privateuseone":
    raise ImportError(f"ruda.torch needs PyTorch's one slot for an outside device, but {_owner!r} has taken it")

rename_privateuse1_backend("ruda")
