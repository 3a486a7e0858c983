"""The fused layers that `torch.nn`'s transformer calls in inference."""

import math
from typing import Any

import torch
from torch.nn import functional

from ruda.kernels import Tensor
from ruda.torch._dispatch import composite, native

_KEY_PADDING = 1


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
