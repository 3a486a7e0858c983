"""Attention, and the fused layers that `torch.nn` calls in inference."""

import math
from typing import Any

import torch
from torch.nn import functional

from ruda import dnn
from ruda.core.dtypes import bool_
from ruda.kernels import Tensor
from ruda.torch._aten.shortcuts import is_unwatched
from ruda.torch._aten.widened import are_plain
from ruda.torch._device import _next_seed
from ruda.torch._dispatch import by_position, composite, native, rerouted
from ruda.torch._replay import replayed
from ruda.torch._tensors import to_ruda, to_torch

_WIDEST_HEAD = 1024
_FUSED = "_scaled_dot_product_fused_attention_overrideable"
_KEY_PADDING = 1


@rerouted("scaled_dot_product_attention")
def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: Any,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    is_grouped: bool,
) -> Any:
    """Left alone, PyTorch would build the matrix of scores. It still does if only its math back end is enabled."""
    operands = query, key, value
    fits = all(x.ndim > 1 and x.numel() and x.shape[-1] <= _WIDEST_HEAD and x.is_floating_point() for x in operands)
    is_allowed = torch._C._get_flash_sdp_enabled() or torch._C._get_mem_efficient_sdp_enabled()
    if not (fits and (is_allowed or torch._C._get_overrideable_sdp_enabled()) and dropout_p < 1):
        return None
    heads, key_heads, value_heads = (x.shape[-3] if x.ndim > 2 else 1 for x in operands)
    if key_heads != value_heads or not (key_heads in (1, heads) or is_grouped):
        return None
    if mask is not None and (mask.device != query.device or mask.ndim > max(query.ndim, key.ndim)):
        return None
    query, key, value = (x if x.ndim > 2 else x[None] for x in operands)
    if (
        not dropout_p
        and is_unwatched(query, key, value, mask)
        and are_plain(*operands, query if mask is None else mask)
    ):
        output = _inference(query, key, value, mask, 0.0, is_causal, False, scale=scale)
    else:
        output = getattr(torch.ops.aten, _FUSED)(query, key, value, mask, dropout_p, is_causal, scale=scale)[0]
    return output if max(x.ndim for x in operands) > 2 else output[0]


def _options(mask: Tensor | None, dropout_p: float, is_causal: bool, scale: Any, seed: Any) -> dict[str, Any]:
    name = "attn_mask" if mask is not None and mask.dtype == bool_ else "attn_bias"
    return {name: mask, "dropout_p": dropout_p, "is_causal": is_causal, "scale": scale, "seed": seed}


@composite(_FUSED)
def fused_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: Any,
    dropout_p: float,
    is_causal: bool,
    with_debug_mask: bool,
    scale: float | None,
) -> tuple[Any, ...]:
    """The seed stays on the host, so that the backward pass does not wait for it."""
    seed = _next_seed() >> 1 if dropout_p else 0
    options = _options(None if mask is None else to_ruda(mask), dropout_p, is_causal, scale, seed)
    output, stats = map(to_torch, dnn.attention_with_stats(to_ruda(query), to_ruda(key), to_ruda(value), **options))
    seeds = (torch.tensor(number, device="cpu") for number in (seed, 0))
    return output, stats, None, None, query.shape[-2], key.shape[-2], *seeds, None


_FUSED_OP = getattr(torch.ops.aten, _FUSED).default
_inference = replayed(_FUSED_OP, by_position(_FUSED_OP, lambda *arguments: fused_attention(*arguments)[0]))


@composite(f"{_FUSED}_backward")
def fused_attention_backward(
    grad: Any, query: Any, key: Any, value: Any, mask: Any, needs: list[bool], output: Any, stats: Any, *rest: Any
) -> tuple[Any, ...]:
    *_, dropout_p, is_causal, seed, _, scale = rest
    options = _options(None if mask is None else to_ruda(mask), dropout_p, is_causal, scale, int(seed))
    gradients = dnn.attention_backward(*map(to_ruda, (query, key, value, grad, output, stats)), **options, needs=needs)
    return tuple(None if each is None else to_torch(each) for each in gradients)


@composite("_native_multi_head_attention")
def multi_head_attention(
    query: Any,
    key: Any,
    value: Any,
    width: int,
    heads: int,
    in_weight: Any,
    in_bias: Any,
    out_weight: Any,
    out_bias: Any,
    mask: Any,
    with_weights: bool,
    averages: bool,
    mask_type: int | None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Whatever is not zero in `mask` is hidden."""
    parts = zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    query, key, value = (functional.linear(*part).unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts)
    visible = None if mask is None else (mask[:, None, None] if mask_type == _KEY_PADDING else mask) == 0
    if with_weights:
        scores = (query / math.sqrt(width // heads)) @ key.mT
        weights = (scores if visible is None else scores.where(visible, -math.inf)).softmax(-1)
        mixed, weights = weights @ value, weights.mean(1) if averages else weights
    else:
        mixed, weights = functional.scaled_dot_product_attention(query, key, value, visible), None
    return functional.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), weights


@composite("_transformer_encoder_layer_fwd")
def encoder_layer(x: torch.Tensor, width: int, heads: int, *rest: Any) -> torch.Tensor:
    projections, (uses_gelu, norm_first, eps), layers, (mask, mask_type) = rest[:4], rest[4:7], rest[7:15], rest[15:]

    def attend(x: torch.Tensor) -> Any:
        arguments: Any = x, x, x, width, heads, *projections, mask, False, False, mask_type
        return multi_head_attention(*arguments)[0]

    def feed_forward(x: torch.Tensor) -> torch.Tensor:
        hidden = functional.linear(x, *layers[4:6])
        return functional.linear(functional.gelu(hidden) if uses_gelu else hidden.relu_(), *layers[6:])

    for block, (weight, bias) in ((attend, layers[:2]), (feed_forward, layers[2:4])):
        if norm_first:
            x = x + block(functional.layer_norm(x, (width,), weight, bias, eps))
        else:
            x = functional.layer_norm(x + block(x), (width,), weight, bias, eps)
    return x


@native("_nested_tensor_from_mask_left_aligned")
def may_nest(x: Tensor, mask: Tensor) -> bool:
    """The device has no nested tensors. This answer keeps `TransformerEncoder` from making one."""
    return False
