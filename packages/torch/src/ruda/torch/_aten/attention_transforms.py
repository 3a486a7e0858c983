"""What fused attention needs beyond its first derivative: the second, and rules for `vmap`."""

import math
from collections.abc import Sequence
from typing import Any

import torch

WIDEST_HEAD = 1024


def _dropout_factors(weights: torch.Tensor, dropout_p: float, seed: torch.Tensor) -> torch.Tensor:
    """What the fused kernel multiplies `weights` by. Attending evenly to the identity shows which it drops."""
    *batch, queries, keys = weights.shape
    query, key = (weights.new_zeros(()).expand(*batch, n, 1) for n in (queries, keys))
    identity = torch.eye(keys, dtype=weights.dtype, device=weights.device).expand(*batch, keys, keys)
    parts = [
        torch.ops.ruda.attention(query, key, columns, None, dropout_p, seed, False, None)[0]
        for columns in identity.split(WIDEST_HEAD, -1)
    ]
    return (torch.cat(parts, -1) != 0).to(weights.dtype) / (1 - dropout_p)


def _unfused(query: Any, key: Any, value: Any, mask: Any, *options: Any) -> torch.Tensor:
    dropout_p, seed, is_causal, scale = options
    dtype, wide = query.dtype, torch.promote_types(query.dtype, torch.float32)
    if 1 < key.shape[-3] < query.shape[-3]:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query.to(wide) @ key.to(wide).mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    if is_causal:
        scores = scores.where(scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril(), -math.inf)
    weights = torch.ops.aten._safe_softmax(scores, -1)
    if dropout_p:
        weights = weights.expand(*torch.broadcast_shapes(weights.shape[:-2], value.shape[:-2]), -1, -1)
        weights = weights * _dropout_factors(weights, dropout_p, seed)
    return (weights @ value.to(wide)).to(dtype)  # type: ignore[no-any-return]


def save_for_second_derivative(ctx: Any, inputs: Any, output: Any) -> None:
    *operands, _, _, ctx.dropout_p, seed, ctx.is_causal, ctx.scale, _ = inputs
    ctx.save_for_backward(*operands, seed)
    ctx.set_materialize_grads(False)


def second_derivative(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
    """That of the unfused formula, which stores the scores. It accounts for the saved output and statistics too."""
    *saved, seed = ctx.saved_tensors
    given = {at: x for at, x in enumerate(cotangents) if x is not None}
    wanted = [at for at, need in enumerate(ctx.needs_input_grad[:5]) if need]
    found: dict[int, torch.Tensor] = {}
    if given:
        keeps_graph = torch.is_grad_enabled()
        with torch.enable_grad(), torch.autocast(saved[0].device.type, enabled=False):
            # Each gets a node of its own, as the query may be the key.
            inputs: list[Any] = [x if x is None else x.view_as(x) for x in saved]
            *operands, grad = inputs
            output = _unfused(*operands, ctx.dropout_p, seed, ctx.is_causal, ctx.scale)
            first = torch.autograd.grad(output, [operands[at] for at in given], grad, create_graph=True)
            # The gradient of the values may be a constant.
            if pairs := [pair for pair in zip(first, given.values(), strict=True) if pair[0].requires_grad]:
                (roots, grads), leaves = zip(*pairs, strict=True), [inputs[at] for at in wanted]
                second = torch.autograd.grad(roots, leaves, grads, create_graph=keeps_graph, allow_unused=True)
                found = dict(zip(wanted, second, strict=True))
    return tuple(map(found.get, range(len(ctx.needs_input_grad))))


def _stacked(size: int, axes: Sequence[int | None], tensors: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The tensors at one rank, with the mapped axis as their first batch axis; and the shapes of their gradients."""
    moved = [
        x if x is None else x.expand(size, *x.shape) if axis is None else x.movedim(axis, 0)
        for x, axis in zip(tensors, axes, strict=False)
    ]
    rank = max(x.ndim for x in moved if x is not None)
    aligned = [x if x is None else x[:, *[None] * (rank - x.ndim)] for x in moved]
    return aligned, [x if x is None else x.shape for x in moved]


def _refuse_dropout(dropout_p: float) -> None:
    if dropout_p:
        raise RuntimeError("vmap cannot map fused attention with dropout; call scaled_dot_product_attention")


def mapped_forward(op: Any, info: Any, axes: Any, *arguments: Any, **options: Any) -> Any:
    operands, rest = (*arguments, None)[:4], arguments[4:]
    _refuse_dropout(rest[0] if rest else 0.0)
    results = op(*_stacked(info.batch_size, (*axes, None), operands)[0], *rest, **options)
    return results, (0, 0, *[None] * (len(results) - 2))


def mapped_backward(op: Any, info: Any, axes: Any, *arguments: Any, **options: Any) -> Any:
    """Our kernel reads none of the tensors that follow the mask."""
    _refuse_dropout(arguments[12])
    operands, (_, *shapes) = _stacked(info.batch_size, axes, arguments[:5])
    gradients = zip(op(*operands, *arguments[5:], **options), shapes, strict=True)
    results = tuple(None if x is None else x.reshape(shape) for x, shape in gradients)
    return results, tuple(None if x is None else 0 for x in results)
