"""Which operators AOTAutograd takes apart: none that has a kernel here, and those given a float that changes."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._decomp.decompositions import upsample_compute_output_size
from torch._prims_common import get_computation_dtype

from ruda.torch._dispatch import KERNELS, Kernel, Operator, has_kernel, operators

_COMPOSITE, _AUTOGRAD = torch._C.DispatchKey.CompositeImplicitAutograd, torch._C.DispatchKey.Autograd


def _resized(op: Operator, x: torch.Tensor, size: Any, *rest: Any) -> Any:
    *options, scales = rest
    size = upsample_compute_output_size(x.shape, size, scales)
    return op(x, size, *options, *(scales or [None] * len(size)))


@functools.cache
def _kept_whole() -> dict[Operator, dict[Any, Kernel]]:
    """For each operator that PyTorch's tracer would decompose in Python, the Python kernels that it gets instead."""
    found: dict[Operator, dict[Any, Kernel]] = {}
    for op in KERNELS:
        # Batch norm's decomposition only declares that it writes the running statistics.
        if op is not torch.ops.aten.native_batch_norm.default and not has_kernel(op, _COMPOSITE.name):
            if _AUTOGRAD in op.py_kernels:
                found[op] = {}
            if op._overloadname == "default" and "upsample" in op._opname and hasattr(op.overloadpacket, "vec"):
                found[op.overloadpacket.vec] = dict.fromkeys((_COMPOSITE, _AUTOGRAD), functools.partial(_resized, op))
    return {
        op: {key: kernel for key, kernel in op.py_kernels.items() if key not in (_COMPOSITE, _AUTOGRAD)} | instead
        for op, instead in found.items()
    }


def _install(kernels: dict[Operator, dict[Any, Kernel]]) -> None:
    for op, each in kernels.items():
        op.py_kernels = each
        op._dispatch_cache.clear()


@contextlib.contextmanager
def keeping_kernels() -> Iterator[None]:
    """In here, operators such as `upsample_bilinear2d` stay whole. PyTorch has no option for that."""
    usual = {op: op.py_kernels for op in _kept_whole()}
    try:
        _install(_kept_whole())
        yield
    finally:
        _install(usual)


def _is_changing(x: Any) -> bool:
    return any(map(_is_changing, x)) if isinstance(x, list | tuple) else isinstance(x, torch.SymFloat)


def _rounded_once(formula: Callable[..., Any], *operands: Any) -> torch.Tensor:
    tensors = [x for x in operands if isinstance(x, torch.Tensor)]
    wide = get_computation_dtype(dtype := tensors[0].dtype)
    return formula(*[x.to(wide) if isinstance(x, torch.Tensor) else x for x in operands]).to(dtype)  # type: ignore[no-any-return]


def _spelled_out(formula: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`formula` of the operands, or of each member of their lists, if they have one float type and a changing float."""
    operands = *args, *kwargs.values()
    if not _is_changing(operands):
        return NotImplemented
    is_listed = isinstance(args[0], list | tuple)
    count = len(args[0]) if is_listed else 1
    rows = list(zip(*(x if isinstance(x, list | tuple) else [x] * count for x in operands), strict=True))
    for first, *others in rows:
        if not first.is_floating_point() or any(getattr(x, "dtype", first.dtype) != first.dtype for x in others):
            return NotImplemented
    results = [_rounded_once(formula, *row) for row in rows]
    return results if is_listed else results[0]


def _filled(x: torch.Tensor, value: Any, **options: Any) -> Any:
    if not (_is_changing(value) and (options.get("dtype") or x.dtype) in (torch.float32, torch.float64)):
        return NotImplemented
    return torch.ones_like(x, **options) * value


def _powers(base: Any, exponents: list[torch.Tensor]) -> Any:
    return _spelled_out(lambda x, base: (x.new_ones(()) * base) ** x, exponents, base)


_FORMULAS: dict[str, Callable[..., Any]] = {
    "add.Tensor _foreach_add.List _foreach_add.Scalar _foreach_add.ScalarList": (
        lambda x, y, alpha=None: x + (y if alpha is None else y * alpha)
    ),
    "sub.Tensor _foreach_sub.List _foreach_sub.Scalar _foreach_sub.ScalarList": (
        lambda x, y, alpha=None: x - (y if alpha is None else y * alpha)
    ),
    "_foreach_mul.Scalar _foreach_mul.ScalarList": operator.mul,
    "_foreach_div.Scalar _foreach_div.ScalarList": operator.truediv,
    "addcmul _foreach_addcmul.Scalar _foreach_addcmul.ScalarList": lambda x, a, b, value: x + a * value * b,
    "addcdiv _foreach_addcdiv.Scalar _foreach_addcdiv.ScalarList": lambda x, a, b, value: x + a * value / b,
    "lerp.Scalar _foreach_lerp.Scalar": lambda x, end, weight: x.lerp(end, x.new_ones(()) * weight),
}
# Dynamo compiles again for each value of a float, such as a learning rate, unless only + - * and / of tensors take it.
FOR_CHANGING_FLOATS: dict[Operator, Kernel] = {
    op: functools.partial(_spelled_out, formula) for names, formula in _FORMULAS.items() for op in operators(names)
} | {torch.ops.aten.full_like.default: _filled, torch.ops.aten._foreach_pow.ScalarAndTensor: _powers}
