"""Gives Adam and AdamW the fused step by default, on our device.

PyTorch's default is eight `_foreach_` operators, each a pass over memory, and a device has no hook to choose another.
The fused step computes the same. Ours also takes the counts of steps from the host, where the default keeps them, so an
optimiser's state and its checkpoints are as on any other device.
"""

import sys
from typing import Any

import torch

from ruda.torch._requirement import IS_KNOWN

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_NUMBERS = ("lr", "beta1", "beta2", "weight_decay", "eps")
_adam: Any = sys.modules[torch.optim.Adam.__module__]


def _may_fuse(parameters: list[Any], options: dict[str, Any]) -> bool:
    if not parameters or any(options[name] for name in ("capturable", "differentiable", "has_complex")):
        return False
    are_numbers = all(isinstance(options[name], float | int) for name in _NUMBERS)
    return are_numbers and all(type(p) in _PLAIN and p.is_ruda for p in parameters)


def _step(*lists: Any, **options: Any) -> None:
    """The first list has the parameters, and the last their counts of steps."""
    if torch.compiler.is_compiling() or not _may_fuse(lists[0], options):
        _unfused(*lists, **options)
        return
    # The CPU would make a tensor of a plain 1 for each count.
    torch._foreach_add_(lists[-1], torch.tensor(1.0, device="cpu"), alpha=1.0)
    fused = torch._fused_adamw_ if options["decoupled_weight_decay"] else torch._fused_adam_
    fused(*lists, **{name: options[name] for name in (*_NUMBERS, "amsgrad", "maximize", "grad_scale", "found_inf")})


if IS_KNOWN:
    _unfused, _adam._multi_tensor_adam = _adam._multi_tensor_adam, _step
