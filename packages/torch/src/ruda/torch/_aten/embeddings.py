"""Embeddings, bags of them, and one-hot vectors."""

from typing import Any

import torch

from ruda import prim
from ruda.core import DTypeError, OptionError, ShapeError
from ruda.core.dtypes import FLOATS, compute_type, int32, int64
from ruda.dnn import _bags
from ruda.dnn._bags import Bags, Mode
from ruda.kernels import Tensor, arange, empty, full, require, zeros
from ruda.kernels.dsl import Value
from ruda.torch._aten.indexing import unsigned
from ruda.torch._aten.widened import are_plain
from ruda.torch._dispatch import native, rerouted
from ruda.torch._tensors import to_ruda, to_torch

_MODES: tuple[Mode, ...] = ("sum", "mean", "max")


def _check_indices(name: str, x: Tensor) -> None:
    if x.dtype not in (int32, int64):
        raise DTypeError(f"{name} must be int32 or int64, got {x.dtype}")


def _is_below(index: Value, bound: Value) -> Value:
    return (index >= 0) & (index < bound)


def require_below(indices: Tensor, bound: int, what: str, *spoils: Tensor) -> None:
    """Queue a check that no index is negative, or as large as `bound`."""
    limit = full((), bound, int64, runtime=indices.runtime)
    require(_is_below, indices, limit, message=f"{what} must be at least 0 and less than {bound}", spoils=spoils)


@native("embedding")
def embedding(table: Tensor, indices: Tensor, *for_backward: Any) -> Tensor:
    if table.ndim != 2:
        raise ShapeError(f"'weight' must be 2-D, but its shape is {table.shape}")
    _check_indices("indices", indices)
    # As int64, a negative index is quoted as it was given.
    wide = indices if indices.dtype == int64 else indices.astype(int64)
    rows = prim.take(table, unsigned(wide), 0)
    return rows if indices.ndim else rows[0]


def _check_bags(table: Tensor, indices: Tensor, offsets: Tensor, weights: Tensor | None) -> None:
    if (table.ndim, indices.ndim, offsets.ndim) != (2, 1, 1):
        shapes = f"{table.shape}, {indices.shape} and {offsets.shape}"
        raise ShapeError(f"weight must be a matrix, and indices and offsets vectors, but their shapes are {shapes}")
    if table.dtype not in FLOATS or (weights is not None and weights.dtype != table.dtype):
        raise DTypeError(
            f"weight must be of a float dtype, and per_sample_weights of the same; weight is {table.dtype}"
        )
    if weights is not None and weights.shape != indices.shape:
        raise ShapeError(f"per_sample_weights must have the shape of indices, {indices.shape}, got {weights.shape}")
    _check_indices("indices", indices)
    _check_indices("offsets", offsets)


def _is_offset(offset: Value, position: Value, bag_end: Value, count: Value) -> Value:
    return ((position > 0) | (offset == 0)) & (offset <= bag_end) & (offset <= count)


def _require_offsets(offsets: Tensor, count: int, spoils: list[Tensor]) -> None:
    limit, positions = (
        full(1, count, offsets.dtype, runtime=offsets.runtime),
        arange(len(offsets), runtime=offsets.runtime),
    )
    message = f"offsets must start at 0, never decrease, and not exceed the number of indices, {count}"
    require(
        _is_offset, offsets, positions, prim.concatenate([offsets[1:], limit]), limit, message=message, spoils=spoils
    )


@native("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(table: Tensor, indices: Tensor, offsets: Tensor, *options: Any) -> tuple[Tensor, ...]:
    """The result; each entry's bag; each bag's size; and the rows that have the maxima."""
    _, mode, _, weights, has_last_offset, padding = options
    _check_bags(table, indices, offsets, weights)
    if mode not in range(3) or (mode and weights is not None):
        raise OptionError(f"mode must be 0 to 2, and 0 for a sum with per_sample_weights; got {mode}")
    if len(offsets) < has_last_offset:
        raise ShapeError("with include_last_offset, there must be at least one offset")
    bags = Bags(len(offsets) - has_last_offset, offsets, indices, weights, padding=padding)
    out, sizes, winners = _bags.reduce(table, bags, _MODES[mode])
    owners = prim.searchsorted(offsets[1:], arange(len(indices), runtime=table.runtime), "right")
    results = [out, owners, sizes, empty(0, int64, runtime=table.runtime) if winners is None else winners]
    require_below(indices, len(table), "indices", *results)
    if len(offsets):
        _require_offsets(offsets, len(indices), results)
    return tuple(results)


def _by_row(indices: Tensor, height: int) -> tuple[Tensor, Tensor]:
    """The order of the entries by their rows, and where each row starts in it."""
    # Narrow indices are sorted in half the passes, and in far less memory.
    rows = indices.astype(int32) if indices.dtype == int64 and height < 2**31 else indices
    order = prim.argsort(rows)
    return order, prim.searchsorted(prim.take(rows, order), arange(height, dtype=rows.dtype, runtime=rows.runtime))


@native("_embedding_bag_backward")
def embedding_bag_backward(grad: Tensor, indices: Tensor, offsets: Tensor, *rest: Any) -> Tensor:
    """The gradient of a row of the table is itself a bag, of the rows of `grad` that it went into."""
    owners, sizes, winners, height, by_frequency, mode, sparse, weights, padding = rest
    runtime = grad.runtime
    if sparse:
        raise NotImplementedError("the ruda device has no sparse gradients; make the EmbeddingBag with sparse=False")
    if _MODES[mode] == "max":
        out = zeros((height, grad.shape[1]), grad.dtype, runtime=runtime)
        return prim.scatter(out, winners, prim.where(sizes[:, None] > 0, grad, 0), 0, reduce="add", out=out)
    order, starts = _by_row(indices, height)
    if _MODES[mode] == "mean" and len(sizes):
        shares = prim.reciprocal(sizes.astype(compute_type(grad.dtype)))
        weights = prim.take(shares, prim.minimum(owners, len(sizes) - 1))
    table_grad: Tensor = _bags.reduce(grad, Bags(height, starts, owners, weights, order), _MODES[by_frequency])[0]
    if padding >= 0:
        table_grad[padding] = 0
    return table_grad


@native("_embedding_bag_per_sample_weights_backward")
def sample_weights_backward(grad: Tensor, table: Tensor, indices: Tensor, offsets: Tensor, *rest: Any) -> Tensor:
    owners, _, padding = rest
    return _bags.dots(grad, table, owners, prim.where(indices == padding, -1, indices))


@rerouted("one_hot")
def one_hot(labels: torch.Tensor, classes: int) -> torch.Tensor | None:
    """PyTorch's own checks the labels only on the CPU."""
    if labels.dtype != torch.int64 or not labels.numel() or not are_plain(labels):
        return None
    x = to_ruda(labels)
    classes = int(prim.max(x)) + 1 if classes == -1 else classes
    out = empty((*x.shape, max(classes, 0)), int64, runtime=x.runtime)
    prim.equal(x[..., None], arange(out.shape[-1], runtime=x.runtime), out=out)
    require_below(x, classes, "class values", out)
    return to_torch(out)
