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
_adam: Any = sys.modules[torch.optim.Adam.__module__]


def _may_fuse(parameters: list[Any], options: dict[str, Any]) -> bool:
    if options["capturable"] or options["differentiable"] or options["has_complex"]:
        return False
    are_numbers = all(isinstance(options[name], float | int) for name in ("lr", "beta1", "beta2"))
    return are_numbers and all(type(p) in _PLAIN and p.is_ruda for p in parameters)


def _step(parameters: list[Any], *state: Any, **options: Any) -> None:
    is_fused = not torch.compiler.is_compiling() and _may_fuse(parameters, options)
    (_adam._fused_adam if is_fused else _unfused)(parameters, *state, **options)


if IS_KNOWN:
    _unfused, _adam._multi_tensor_adam = _adam._multi_tensor_adam, _step
