"""Reductions and scans."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ruda import prim
from ruda.core import DTypeError, Metadata
from ruda.core.dtypes import DType, category, int64, uint8
from ruda.kernels import Tensor, arange
from ruda.torch._aten.memory import castable
from ruda.torch._dispatch import native
from ruda.torch._tensors import our_dtype


def axis_of(x: Tensor | Metadata, dim: int) -> int:
    """A 0-d tensor counts as having one axis."""
    rank = max(x.ndim, 1)
    if not -rank <= dim < rank:
        raise IndexError(f"Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], but got {dim})")
    return dim % rank


def lifted(x: Tensor) -> Tensor:
    return x if x.ndim else x[None]


def positions(x: Tensor, axis: int) -> Tensor:
    """Each element's index along `axis`, in a shape that broadcasts."""
    return arange(x.shape[axis], runtime=x.runtime).reshape(x.shape[axis], *[1] * (x.ndim - axis - 1))


def _axes(x: Tensor, dim: int | list[int] | None) -> tuple[int, ...] | None:
    """To PyTorch an empty list means all of them."""
    axes = tuple(axis_of(x, each) for each in ([dim] if isinstance(dim, int) else dim or ()))
    return axes if axes and x.ndim else None


def _accumulate(reduce: Callable[..., Tensor], x: Tensor, *options: Any) -> Tensor:
    (dim, keepdim), dtype = options[:-1] or (None, False), options[-1]
    if reduce is prim.mean and category(dtype or x.dtype) < 2:
        raise DTypeError(f"the input must be a floating point or complex dtype, got {dtype or x.dtype}")
    if dtype is None and category(x.dtype) < 2:
        dtype = int64
    return reduce(castable(x, dtype or x.dtype), _axes(x, dim), dtype=dtype, keepdims=keepdim)


def _select(reduce: Callable[..., Tensor], x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return reduce(x, _axes(x, dim), keepdims=keepdim)


def _test(reduce: Callable[..., Tensor], x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    result = x != 0 if dim == [] else _select(reduce, x, dim, keepdim)
    return result.astype(uint8) if x.dtype == uint8 else result


def _extreme(locate: Callable[..., Tensor], x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    return _select(prim.max if locate is prim.argmax else prim.min, x, dim, keepdim), _select(locate, x, dim, keepdim)


def _spread(reduce: Callable[..., Tensor], x: Tensor, dim: Any, correction: Any, keepdim: bool) -> Tensor:
    if category(x.dtype) < 2:
        raise DTypeError(f"std and var need a floating point or complex dtype, got {x.dtype}")
    return reduce(x, _axes(x, dim), ddof=1 if correction is None else correction, keepdims=keepdim)


def _with_mean(reduce: Callable[..., Tensor], x: Tensor, dim: Any, correction: Any, keepdim: bool) -> Any:
    return _spread(reduce, x, dim, correction, keepdim), _select(prim.mean, x, dim, keepdim)


def _scan(scan: Callable[..., Tensor], x: Tensor, dim: int, dtype: DType | None) -> Tensor:
    return scan(castable(lifted(x), dtype or x.dtype), axis_of(x, dim), dtype=dtype).reshape(x.shape)


def _running_extreme(scan: Callable[..., Tensor], x: Tensor, values: Tensor, indices: Tensor, dim: int) -> None:
    values[...] = scan(x, dim)
    indices[...] = prim.where((x == values) | (x != x), positions(x, axis_of(x, dim)), 0)
    indices[...] = prim.cummax(indices, dim)


_FORMS: list[tuple[str, Callable[..., Any], Callable[..., Tensor]]] = [
    ("sum sum.dim_IntList", _accumulate, prim.sum),
    ("mean mean.dim", _accumulate, prim.mean),
    ("prod prod.dim_int", _accumulate, prim.prod),
    ("max amax", _select, prim.max),
    ("min amin", _select, prim.min),
    ("argmax", _select, prim.argmax),
    ("argmin", _select, prim.argmin),
    ("any any.dim any.dims", _test, prim.any),
    ("all all.dim all.dims", _test, prim.all),
    ("max.dim", _extreme, prim.argmax),
    ("min.dim", _extreme, prim.argmin),
    ("var.correction", _spread, prim.var),
    ("std.correction", _spread, prim.std),
    ("var_mean.correction", _with_mean, prim.var),
    ("std_mean.correction", _with_mean, prim.std),
    ("cumsum", _scan, prim.cumsum),
    ("cumprod", _scan, prim.cumprod),
    ("_cummax_helper", _running_extreme, prim.cummax),
    ("_cummin_helper", _running_extreme, prim.cummin),
]
for _names, _form, _function in _FORMS:
    native(_names)(functools.partial(_form, _function))


@native("equal")
def equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(prim.all(a == b))


@native("linalg_vector_norm")
def vector_norm(x: Tensor, order: float, dim: Any, keepdim: bool, dtype: DType | None) -> Tensor:
    if category(x.dtype) < 2:
        raise DTypeError(f"the input must be a floating point or complex dtype, got {x.dtype}")
    return prim.vector_norm(x, _axes(x, dim), ord=float(order), dtype=dtype, keepdims=keepdim)


@native("norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype")
def norm(x: Tensor, order: float | None, dim: Any, keepdim: bool, dtype: DType | None = None) -> Tensor:
    return vector_norm(x, 2 if order is None else order, dim, keepdim, dtype)


@native("logsumexp")
def logsumexp(x: Tensor, dim: list[int], keepdim: bool) -> Tensor:
    dtype = x.dtype if category(x.dtype) >= 2 else our_dtype(torch.get_default_dtype())
    return prim.logsumexp(x, _axes(x, dim), dtype=dtype, keepdims=keepdim)


native("_logcumsumexp")(lambda x, dim: prim.logcumsumexp(lifted(x), axis_of(x, dim)).reshape(x.shape))
