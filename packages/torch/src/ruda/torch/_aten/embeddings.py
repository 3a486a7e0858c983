"""Embeddings, bags of them, and one-hot vectors."""

from typing import Any

import torch

from ruda import dnn, prim
from ruda.core import DTypeError, OptionError, ShapeError
from ruda.core.dtypes import int32, int64
from ruda.kernels import Tensor, arange, empty, full, require
from ruda.kernels.dsl import Value
from ruda.torch._aten.indexing import unsigned
from ruda.torch._dispatch import native, rerouted
from ruda.torch._tensors import to_ruda, to_torch
from ruda.torch._tracing import are_plain

_MODES = ("sum", "mean", "max")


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


def _padding_idx(padding: int) -> int | None:
    return None if padding < 0 else padding


@native("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(table: Tensor, indices: Tensor, offsets: Tensor, *options: Any) -> tuple[Tensor, ...]:
    """The result; each entry's bag; each bag's size; and the rows that have the maxima."""
    _, mode, _, weights, has_last_offset, padding = options
    if mode not in range(3) or (mode and weights is not None):
        raise OptionError(f"mode must be 0 to 2, and 0 for a sum with per_sample_weights; got {mode}")
    out, bags, sizes, argmax = dnn.embedding_bag_with_stats(
        indices,
        table,
        offsets,
        weights,
        mode=_MODES[mode],
        include_last_offset=has_last_offset,
        padding_idx=_padding_idx(padding),
    )
    return out, bags, sizes, empty(0, int64, runtime=table.runtime) if argmax is None else argmax


@native("_embedding_bag_backward")
def embedding_bag_backward(grad: Tensor, indices: Tensor, offsets: Tensor, *rest: Any) -> Tensor:
    *saved, height, by_frequency, mode, sparse, weights, padding = rest
    if sparse:
        raise NotImplementedError("the ruda device has no sparse gradients; make the EmbeddingBag with sparse=False")
    return dnn.embedding_bag_weight_backward(
        indices,
        weights,
        grad,
        *saved,
        num_embeddings=height,
        mode=_MODES[mode],
        scale_grad_by_freq=by_frequency and _MODES[mode] != "max",
        padding_idx=_padding_idx(padding),
    )


@native("_embedding_bag_per_sample_weights_backward")
def sample_weights_backward(grad: Tensor, table: Tensor, indices: Tensor, offsets: Tensor, *rest: Any) -> Tensor:
    bags, _, padding = rest
    return dnn.embedding_bag_sample_weights_backward(indices, table, grad, bags, padding_idx=_padding_idx(padding))


@rerouted("one_hot")
def one_hot(labels: torch.Tensor, classes: int) -> torch.Tensor | None:
    """PyTorch's own checks the labels only on the CPU."""
    if labels.dtype != torch.int64 or not are_plain(labels) or not labels.numel():
        return None
    x = to_ruda(labels)
    classes = int(prim.max(x)) + 1 if classes == -1 else classes
    out = empty((*x.shape, max(classes, 0)), int64, runtime=x.runtime)
    prim.equal(x[..., None], arange(out.shape[-1], runtime=x.runtime), out=out)
    require_below(x, classes, "class values", out)
    return to_torch(out)
