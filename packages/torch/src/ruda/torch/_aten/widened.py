"""PyTorch's compositions of several operators, run in float32 for half operands and rounded once.

Left alone, they would round each intermediate to the half type, where a square or a count soon overflows. Autograd
sees the casts, so the backward pass is in float32 too.
"""

import functools
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from ruda.torch._dispatch import KEY, Kernel, Operator, has_kernel, operators, overloads, register
from ruda.torch._tracing import composition

_NAMES = """
    affine_grid_generator bartlett_window bilinear binary_cross_entropy_with_logits blackman_window corrcoef
    cosine_embedding_loss cov cumulative_trapezoid dist _euclidean_dist gradient hamming_window hann_window
    hinge_embedding_loss kl_div ldexp margin_ranking_loss mvlgamma nanmean poisson_nll_loss
    special_ndtr trapezoid trapz triplet_margin_loss _weight_norm
"""
# These have kernels, but PyTorch's formulas for their gradients take several steps, or start from the rounded result.
_GRADIENTS = "atan2 cumprod linalg_cross logcumsumexp logsumexp prod sinc"
_COMPOSITIONS = ("CompositeImplicitAutograd", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")


def _half_type(arguments: Any) -> torch.dtype | None:
    """The type of the result, if the operands make it a half type and no argument names another."""
    leaves = tree_leaves(arguments)
    inexact = [x for x in leaves if isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex())]
    dtypes = {x.dtype for x in inexact} | {x for x in leaves if isinstance(x, torch.dtype)}
    return dtypes.pop() if dtypes in ({torch.float16}, {torch.bfloat16}) else None


def _in_float32(function: Kernel, otherwise: Kernel | None = None) -> Kernel:
    """`function` for half operands. Any others go to `otherwise`, or as they are to `function`."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if (half := _half_type((args, kwargs))) is None:
            return (otherwise or function)(*args, **kwargs)
        args, kwargs = tree_map(functools.partial(_cast, half, torch.float32), (args, kwargs))
        return tree_map(functools.partial(_cast, torch.float32, half), function(*args, **kwargs))

    return kernel


def composed_in_float32(name: str) -> Kernel:
    """PyTorch's composition of an operator that we reroute, for the calls that we leave to it."""
    (op,) = operators(name)
    return _in_float32(composition(op))


def _cast(source: torch.dtype, target: torch.dtype, x: Any) -> Any:
    if isinstance(x, torch.Tensor) and x.dtype == source:
        return x.to(target)
    return target if x is source else x


def _widen(op: Operator) -> None:
    """At autograd's level, and below it for inference mode."""
    for ours, theirs in {KEY: _COMPOSITIONS, f"Autograd{KEY}": (_COMPOSITIONS[0], "Autograd")}.items():
        key = next(key for key in theirs if has_kernel(op, key))
        usual = functools.partial(op._op_dk, getattr(torch._C.DispatchKey, key))
        register(op, _in_float32(op, composition(op) if key == _COMPOSITIONS[0] else usual), ours)


def _widen_gradient(op: Operator) -> None:
    usual = functools.partial(op._op_dk, torch._C.DispatchKey.Autograd)
    widened = _in_float32(usual)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        is_recorded = torch.is_grad_enabled() and any(isinstance(x, torch.Tensor) and x.requires_grad for x in args)
        return (widened if is_recorded else usual)(*args, **kwargs)

    if has_kernel(op, "Autograd"):
        register(op, kernel, f"Autograd{KEY}")


for _names, _change in ((_NAMES, _widen), (_GRADIENTS, _widen_gradient)):
    for _name in _names.split():
        for _op in overloads(_name):
            if not _op._schema.is_mutable:
                _change(_op)
