"""PyTorch's compositions of common layers, each as one dispatch where no gradient is recorded.

A `linear` is otherwise three views and a product, and each of the four costs a call into Python.
"""

import functools
from typing import Any

import torch
from torch.autograd import forward_ad

from ruda.torch._dispatch import KEY, Operator, operators, register
from ruda.torch._replay import replayed

_KEYS = torch._C.DispatchKey


def is_unwatched(*arguments: Any) -> bool:
    """Whether no autograd, transform or dispatch mode needs to see the steps of a call with these arguments."""
    if torch.is_grad_enabled():
        for x in arguments:
            if isinstance(x, torch.Tensor) and x.requires_grad:
                return False
    is_transformed = forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()
    return not (is_transformed or torch._C._len_torch_dispatch_stack())


def _shorten(op: Operator) -> None:
    composed = functools.partial(op._op_dk, _KEYS.CompositeImplicitAutograd)
    short = replayed(op, composed)

    def at_autograd(*args: Any) -> Any:
        if is_unwatched(*args):
            return short(*args)
        # A tracer has compositions in Python, which keep sizes symbolic.
        is_traced = op.py_kernels and torch._C._dispatch_tls_is_dispatch_key_included(_KEYS.PythonDispatcher)
        return op.decompose(*args) if is_traced else composed(*args)

    register(op, short)
    register(op, at_autograd, f"Autograd{KEY}")


for _op in operators("linear matmul layer_norm batch_norm"):
    _shorten(_op)
