"""Matrix products."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ruda import dnn, prim
from ruda.core import DTypeError, ShapeError
from ruda.core._dtypes import COMPLEX_PART, FLOATS, DType
from ruda.kernels import Tensor
from ruda.kernels._tensor.signatures import NUMBERS
from ruda.torch._aten.memory import as_element
from ruda.torch._aten.pointwise import fused
from ruda.torch._dispatch import native

_combined = fused("addmm", lambda product, alpha, x, beta: alpha * product + beta * x, NUMBERS)


def precision() -> Any:
    """Float32 is narrowed only after `torch.set_float32_matmul_precision`, or the flags that it stands for."""
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "strict"


def _check(a: Tensor, b: Tensor, ranks: tuple[int, int]) -> None:
    if (a.ndim, b.ndim) != ranks or a.shape[-1] != b.shape[max(b.ndim - 2, 0)] or a.shape[:-2] != b.shape[:-2]:
        raise ShapeError(f"mat1 and mat2 shapes cannot be multiplied ({a.shape} and {b.shape})")
    if a.dtype != b.dtype:
        raise DTypeError(f"mat1 and mat2 must have the same dtype, but got {a.dtype} and {b.dtype}")


def _product(ranks: tuple[int, int], a: Tensor, b: Tensor, out_dtype: DType | None = None) -> Tensor:
    _check(a, b, ranks)
    multiply = functools.partial(dnn.matmul, out_dtype=out_dtype, precision=precision())
    if a.dtype in FLOATS:
        return multiply(a, b)
    if a.dtype in COMPLEX_PART:
        real = multiply(a.real, b.real) - multiply(a.imag, b.imag)
        return prim.complex(real, multiply(a.real, b.imag) + multiply(a.imag, b.real))
    terms, axis = (a * b, -1) if b.ndim == 1 else (a[..., None] * b[..., None, :, :], -2)
    return prim.sum(terms, axis, dtype=a.dtype)


def _added(multiply: Callable[..., Tensor], x: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any) -> Any:
    product = multiply(a, b)
    x, alpha, beta = x.expand(product.shape), as_element(alpha, a.dtype), as_element(beta, a.dtype)
    if beta == 0:  # A NaN in `x` is then ignored.
        return product if alpha == 1 else prim.multiply(product, alpha, out=product)
    return _combined(product, alpha, x, beta, out=product)


mm, bmm, mv, dot = (functools.partial(_product, ranks) for ranks in [(2, 2), (3, 3), (2, 1), (1, 1)])
for _names, _function in {"mm mm.dtype": mm, "bmm bmm.dtype": bmm, "mv": mv, "dot": dot}.items():
    native(_names)(_function)
native("vdot")(lambda a, b: dot(prim.conj(a), b))
native("baddbmm")(functools.partial(_added, bmm))
native("addmv")(functools.partial(_added, mv))
native("addbmm")(functools.partial(_added, lambda a, b: prim.sum(bmm(a, b), 0, dtype=a.dtype)))


@native("addmm")
def addmm(x: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any) -> Any:
    if alpha == beta == 1 and x.shape == b.shape[1:] and x.dtype == a.dtype in FLOATS:
        _check(a, b, (2, 2))
        return dnn.linear(a, b.swapaxes(0, 1), x, precision=precision())
    return _added(mm, x, a, b, beta, alpha)
