"""Distances between points, from their differences, and cosine similarities.

PyTorch takes large Euclidean problems of `cdist` to a matrix product before they come here.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.checkpoint import checkpoint

from ruda import prim
from ruda.core import DTypeError, OptionError, ShapeError
from ruda.core.dtypes import FLOATS, DType, compute_type
from ruda.kernels import Tensor, arange, empty, zeros
from ruda.kernels.dsl import Value, isnan, maximum, sqrt, where
from ruda.torch._aten.widened import composed_in_float32
from ruda.torch._dispatch import native, rerouted
from ruda.torch._folds import Fold, blocks
from ruda.torch._tracing import are_plain, are_traceable

# `pdist` works on this many pairs at a time, since it needs an index for each.
_MOST_PAIRS = 2**19
_MOST_DIFFERENCES = 2**21


class _Norm(NamedTuple):
    """The distance is a fold of `(a, b, p)`, and its gradient in `b` one of `(a, b, distance, grad, p)`."""

    distance: Fold
    gradient: Fold


def _sign(x: Value) -> Any:
    return where(x > 0, 1.0, 0.0) - where(x < 0, 1.0, 0.0)


def _norm(term: Callable[..., Any], slope: Callable[..., Any], **options: Any) -> _Norm:
    return _Norm(
        Fold(lambda a, b, p: term(abs(b - a), p), **options),
        Fold(lambda a, b, distance, grad, p: where(distance == 0, 0, grad * slope(b - a, distance, p))),
    )


def _power_slope(difference: Value, distance: Value, p: Value) -> Any:
    return where(difference == 0, 0, _sign(difference) * prim.power(abs(difference) / distance, p - 1))


_ANY_NORM = _norm(prim.power, _power_slope, finish=lambda total, p: prim.power(total, 1 / p))
_NORMS = {
    0: _norm(lambda size, p: where(isnan(size), size, _sign(size)), lambda difference, distance, p: 0),
    1: _norm(lambda size, p: size, lambda difference, distance, p: _sign(difference)),
    2: _norm(
        lambda size, p: size * size,
        lambda difference, distance, p: difference / distance,
        finish=lambda total, p: sqrt(total),
    ),
    # Each of several largest differences gets the whole gradient, as in PyTorch.
    math.inf: _norm(
        lambda size, p: size,
        lambda difference, distance, p: where(abs(difference) == distance, _sign(difference), 0),
        combine=maximum,
    ),
}


def _distances(x1: Tensor, x2: Tensor, p: float, dtype: DType) -> Tensor:
    return _NORMS.get(p, _ANY_NORM).distance(x2[..., None, :, :], x1[..., None, :], p, axes=[-1], dtype=dtype)


def _check(p: float, x1: Tensor, x2: Tensor) -> None:
    if x1.dtype not in FLOATS or x2.dtype != x1.dtype:
        raise DTypeError(f"the points must have one floating-point dtype, got {x1.dtype} and {x2.dtype}")
    if min(x1.ndim, x2.ndim) < 2 or x1.shape[-1] != x2.shape[-1]:
        raise ShapeError(f"the points must be rows of one length, but the shapes are {x1.shape} and {x2.shape}")
    if not p >= 0:
        raise OptionError(f"p must not be negative, got {p}")


@native("_cdist_forward")
def cdist(x1: Tensor, x2: Tensor, p: float, mode: int | None) -> Tensor:
    _check(p, x1, x2)
    return _distances(x1, x2, p, x1.dtype)


@native("_cdist_backward")
def cdist_backward(grad: Tensor, x1: Tensor, x2: Tensor, p: float, distances: Tensor) -> Tensor:
    """The gradient of `x1`. Distances of a half type have been rounded, so they are computed again."""
    if (wide := compute_type(x1.dtype)) != x1.dtype:
        distances = _distances(x1, x2, p, wide)
    operands = x2[..., None, :, :], x1[..., None, :], distances[..., None], grad[..., None]
    return _NORMS.get(p, _ANY_NORM).gradient(*operands, p, axes=[-2], dtype=x1.dtype)


def _pairs_before(row: Any, count: Any) -> Any:
    """Where the pairs of a row with the later rows start in the result of `pdist`."""
    return row * (2 * count - row - 1) // 2


@prim.elementwise
def _pair_index(i: Value, j: Value, count: Value) -> Any:
    """It is 0 for a row and itself."""
    first, second = prim.minimum(i, j), prim.maximum(i, j)
    return where(i == j, 0, _pairs_before(first, count) + second - first - 1)


@native("_pdist_forward")
def pdist(x: Tensor, p: float) -> Tensor:
    _check(p, x, x)
    count = len(x)
    out, rows = empty(_pairs_before(count, count), x.dtype, runtime=x.runtime), arange(count, runtime=x.runtime)
    starts = _pairs_before(rows, count)
    for run in blocks(count - 1, count, _MOST_PAIRS):
        pairs = arange(_pairs_before(run.start, count), _pairs_before(run.stop, count), runtime=x.runtime)
        row = prim.searchsorted(starts[run], pairs, "right") - 1
        column = pairs - prim.take(starts[run], row) + row
        block = _distances(x[run], x[run.start + 1 :], p, x.dtype)
        out[_pairs_before(run.start, count) : _pairs_before(run.stop, count)] = prim.index(block, (row, column))
    return out


@native("_pdist_backward")
def pdist_backward(grad: Tensor, x: Tensor, p: float, distances: Tensor) -> Tensor:
    count, out = len(x), zeros(x.shape, x.dtype, runtime=x.runtime)
    rows = arange(count, runtime=x.runtime)
    for run in blocks(count, count, _MOST_PAIRS) if grad.size else ():
        index, is_pair = _pair_index(rows[run, None], rows, count), rows[run, None] != rows
        grads, block = (prim.where(is_pair, prim.take(each, index), 0) for each in (grad, distances))
        out[run] = cdist_backward(grads, x[run], x, p, block)
    return out


def _stretches(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether broadcasting two batches of vectors would take more memory than both have, as it does for all pairs."""
    if a.shape == b.shape or not (are_traceable(a, b) and a.is_floating_point() and a.dtype == b.dtype):
        return False
    return math.prod(torch.broadcast_shapes(a.shape, b.shape)) > a.numel() + b.numel() + _MOST_DIFFERENCES


def _dots(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.einsum("...k,...k->...", a, b)


def _aligned(a: torch.Tensor, b: torch.Tensor, dim: int) -> list[torch.Tensor]:
    """With one rank, and with the axis `dim` last and of one length."""
    shape = torch.broadcast_shapes(a.shape, b.shape)
    moved = (x[(None,) * (len(shape) - x.ndim)].movedim(dim, -1) for x in (a, b))
    return [x.expand(*x.shape[:-1], shape[dim]) for x in moved]


_composed_vecdot, _composed_cosine, _composed_distance = map(
    composed_in_float32, ["linalg_vecdot", "cosine_similarity", "pairwise_distance"]
)


@rerouted("linalg_vecdot")
def vecdot(a: torch.Tensor, b: torch.Tensor, dim: int) -> Any:
    return _dots(*_aligned(a, b, dim)) if _stretches(a, b) else _composed_vecdot(a, b, dim=dim)


@rerouted("cosine_similarity")
def cosine_similarity(a: torch.Tensor, b: torch.Tensor, dim: int, eps: float) -> Any:
    if not (_stretches(a, b) and eps >= 0):
        return _composed_cosine(a, b, dim, eps)
    wide = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in _aligned(a, b, dim))
    return _dots(*(torch.nn.functional.normalize(x, dim=-1, eps=eps) for x in wide)).to(a.dtype)


@rerouted("pairwise_distance")
def pairwise_distance(a: torch.Tensor, b: torch.Tensor, p: float, eps: float, keepdim: bool) -> Any:
    """All pairs go in blocks, and the backward pass computes each block's differences again."""
    if not (are_plain(a, b) and _stretches(a, b)):
        return _composed_distance(a, b, p, eps, keepdim)
    a, b = _aligned(a, b, -1)
    shape = torch.broadcast_shapes(a.shape, b.shape)
    axis = shape.index(max(shape[:-1]))
    results = []
    for run in blocks(shape[axis], math.prod(shape) // shape[axis], _MOST_DIFFERENCES):
        parts = (x if x.shape[axis] == 1 else x[(*[slice(None)] * axis, run)] for x in (a, b))
        results.append(
            checkpoint(_composed_distance, *parts, p, eps, keepdim, use_reentrant=False, preserve_rng_state=False)
        )
    return torch.cat(results, axis)
