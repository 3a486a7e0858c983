"""Products of matrices and vectors."""

import functools
import math
from typing import Any

import torch

from ruda import dnn, prim
from ruda.core import DTypeError, ShapeError
from ruda.core.arguments import broadcast_shapes
from ruda.core.dtypes import FLOATS, HALVES, DType, category, compute_type, float32, result_type
from ruda.core.metadata import dense
from ruda.kernels import Tensor, empty
from ruda.kernels.elementwise import ANY, NUMBERS
from ruda.torch._aten.memory import as_element
from ruda.torch._aten.pointwise import fused
from ruda.torch._aten.reductions import axis_of
from ruda.torch._dispatch import composite, native
from ruda.torch._folds import blocks
from ruda.torch._layouts import elementwise_order, empty_tensor

_MOST_INTERMEDIATES = 2**22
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
    return dnn.matmul(a, b, out_dtype=out_dtype, precision=precision())


def _added(ranks: tuple[int, int], x: Tensor, a: Tensor, b: Tensor, *options: Any) -> Any:
    """`alpha * a @ b + beta * x`. If beta is 0, `x` is not read, so a NaN in it is ignored."""
    _check(a, b, ranks)
    *out_dtype, beta, alpha = options
    dtype = out_dtype[0] if out_dtype else a.dtype
    if x.dtype not in (a.dtype, dtype) or (dtype != a.dtype and (dtype != float32 or a.dtype not in HALVES)):
        raise DTypeError(f"self and the result must have the dtype of mat1, {a.dtype}, but got {x.dtype} and {dtype}")
    x = x.expand(a.shape[:-1] + b.shape[1:][-1:])
    alpha, beta = as_element(alpha, compute_type(dtype)), as_element(beta, compute_type(dtype))
    if (alpha, beta) == (1, 0):
        return _product(ranks, a, b, dtype)
    if dtype == a.dtype and (dtype in HALVES or (dtype in FLOATS and precision() == "strict")):
        b, c = (b[:, None], x[:, None]) if b.ndim == 1 else (b, x)
        return dnn.gemm(a, b, c if beta else None, alpha=alpha, beta=beta).reshape(x.shape)
    sums = _product(ranks, a, b, compute_type(dtype))
    out = sums if sums.dtype == dtype else empty(sums.shape, dtype, runtime=a.runtime)
    return _combined(sums, alpha, x, beta, out=out) if beta else prim.multiply(sums, alpha, out=out)


mm, bmm, mv, dot = (functools.partial(_product, ranks) for ranks in [(2, 2), (3, 3), (2, 1), (1, 1)])
for _names, _function in {"mm mm.dtype": mm, "bmm bmm.dtype": bmm, "mv": mv, "dot": dot}.items():
    native(_names)(_function)
native("vdot")(lambda a, b: dot(prim.conj(a), b))
native("addmm.dtype")(functools.partial(_added, (2, 2)))
native("baddbmm baddbmm.dtype")(functools.partial(_added, (3, 3)))
native("addmv")(functools.partial(_added, (2, 1)))


@native("addmm")
def addmm(x: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any, activation: str | None = None) -> Any:
    if alpha == beta == 1 and x.shape == b.shape[1:] and x.dtype == a.dtype in FLOATS:
        _check(a, b, (2, 2))
        return dnn.linear(a, b.swapaxes(0, 1), x, activation=activation, precision=precision())
    if activation is None:
        return _added((2, 2), x, a, b, beta, alpha)
    sums = _added((2, 2), x, a, b, compute_type(a.dtype), beta, alpha)
    return getattr(prim, activation)(sums, out=empty(sums.shape, a.dtype, runtime=a.runtime))


@native("_addmm_activation")
def addmm_activation(x: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any, uses_gelu: bool) -> Any:
    return addmm(x, a, b, beta, alpha, "gelu" if uses_gelu else "relu")


@native("addbmm")
def addbmm(x: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any) -> Any:
    """The batch joins the axis that is summed, which makes it one product."""
    _check(a, b, (3, 3))
    k = len(a) * a.shape[2]
    return addmm(x, a.swapaxes(0, 1).reshape(a.shape[1], k), b.reshape(k, b.shape[2]), beta, alpha)


def _scaled_outer(a: Any, b: Any, alpha: Any) -> Any:
    return prim.multiply(prim.multiply(alpha, a), b)


_outer = fused("addr", _scaled_outer, ANY)
_added_outer = fused("addr", lambda x, beta, *rest: prim.add(prim.multiply(beta, x), _scaled_outer(*rest)), ANY)


@native("addr", None)
def addr(x: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any) -> Any:
    if (a.ndim, b.ndim) != (1, 1):
        raise ShapeError(f"vec1 and vec2 must be vectors, but their shapes are {a.shape} and {b.shape}")
    x = x.expand(len(a), len(b))
    dtype = result_type(x, a, b)
    for scale in (beta, alpha):
        kind = category(result_type(scale))
        if kind > max(category(dtype), 1) or kind == 0 < category(dtype):
            raise DTypeError(f"beta and alpha must suit the result's dtype, {dtype}, but got {scale!r}")
    factors = a[:, None], b, as_element(alpha, dtype)
    out = empty_tensor(dense(x.shape, dtype, elementwise_order(x.shape, x.layout) if beta else None))
    return _added_outer(x, as_element(beta, dtype), *factors, out=out) if beta else _outer(*factors, out=out)


@prim.elementwise
def _cross(*parts: Any) -> tuple[Any, ...]:
    a, b = parts[:3], parts[3:]
    return tuple(prim.subtract(prim.multiply(a[i - 2], b[i - 1]), prim.multiply(a[i - 1], b[i - 2])) for i in range(3))


@native("linalg_cross")
def cross(a: Tensor, b: Tensor, dim: int) -> Tensor:
    axis = axis_of(a, dim)
    if a.ndim != b.ndim or not a.ndim or (a.shape[axis], b.shape[axis]) != (3, 3):
        raise ShapeError(f"the inputs need the same rank, and length 3 in dimension {dim}; got {a.shape} and {b.shape}")
    if a.dtype != b.dtype:
        raise DTypeError(f"the inputs must have the same dtype, but got {a.dtype} and {b.dtype}")
    out = empty(broadcast_shapes([a.shape, b.shape], "cross"), a.dtype, runtime=a.runtime)
    parts = [x[(*[slice(None)] * axis, slice(i, i + 1))] for x in (a, b, out) for i in range(3)]
    _cross(*parts[:6], out=parts[6:])
    return out


@composite("_trilinear")
def trilinear(*arguments: Any) -> Any:
    """The sum of a product of three, for `bilinear` and its gradients. Axis 0 is the batch, which goes in blocks."""
    factors, added_axes, summed = arguments[:3], arguments[3:6], arguments[6]
    rank = factors[0].ndim + len(added_axes[0])
    axes = [[axis for axis in range(rank) if axis not in added] for added in added_axes]
    kept = [axis for axis in range(rank) if axis not in summed]
    sizes = {axis: n for x, own in zip(factors, axes, strict=True) for axis, n in zip(own, x.shape, strict=True)}
    inner = [axis for axis in sorted({*axes[0], *axes[1]}) if axis in (*axes[2], *kept)]
    out = factors[0].new_zeros([sizes[axis] for axis in kept])
    for run in blocks(sizes[0], math.prod(sizes[axis] for axis in inner if axis), _MOST_INTERMEDIATES):
        a, b, c = (x[run] if 0 in own else x for x, own in zip(factors, axes, strict=True))
        partial = torch.einsum(a, axes[0], b, axes[1], inner)
        (out[run] if 0 in kept else out).add_(torch.einsum(partial, inner, c, axes[2], kept))
    return out
