"""Attention, forward and backward. For halves on a GPU, the peer is PyTorch's flash back end where that takes them."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.method import Setting, Workload, upload
from ruda import dnn
from ruda.kernels import Tensor


class Layer(NamedTuple):
    heads: int
    queries: int
    keys: int
    width: int
    is_causal: bool = False
    has_bias: bool = False
    softcap: float | None = None

    def __str__(self) -> str:
        lengths = self.keys if self.queries == self.keys else f"{self.queries} on {self.keys}"
        notes = " causal" * self.is_causal + " bias" * self.has_bias + " softcap" * bool(self.softcap)
        return f"{self.heads}×{lengths}×{self.width}{notes}"


LAYERS = [
    Layer(16, 1024, 1024, 64),
    Layer(16, 1024, 1024, 64, is_causal=True),
    Layer(8, 2048, 2048, 128),
    Layer(96, 197, 197, 64),
    Layer(16, 1024, 1024, 64, has_bias=True),
    Layer(16, 1024, 1024, 64, has_bias=True, softcap=30),
    Layer(32, 1, 4096, 128),
]


def _peer(
    layer: Layer, bias: torch.Tensor | None, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> torch.Tensor:
    """PyTorch has no fused kernel with a soft cap."""
    if layer.softcap:
        scores = torch.tanh_(query * (layer.width**-0.5 / layer.softcap) @ key.mT)
        return torch.softmax(torch.add(bias if bias is not None else 0, scores, alpha=layer.softcap), -1) @ value
    takes_flash = query.is_cuda and query.element_size() == 2 and bias is None
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION) if takes_flash else contextlib.nullcontext():
        return functional.scaled_dot_product_attention(query, key, value, bias, is_causal=layer.is_causal)


def passes(setting: Setting, layer: Layer, is_backward: bool) -> Workload:
    lengths = layer.queries, layer.keys, layer.keys, layer.queries
    *operands, grad = (setting.normal(setting.scale, layer.heads, length, layer.width) for length in lengths)
    bias = setting.normal(1, layer.heads, layer.queries, layer.keys) if layer.has_bias else None
    ours, peer = list(map(upload, operands)), functools.partial(_peer, layer, bias)
    options: dict[str, Any] = {
        "attn_bias": None if bias is None else upload(bias),
        "is_causal": layer.is_causal,
        "softcap": layer.softcap,
    }
    flops, moved = 4.0 * grad.numel() * layer.keys / (1 + layer.is_causal), sum(x.nbytes for x in (*operands, grad))
    if not is_backward:
        return Workload(
            str(layer), functools.partial(dnn.attention, *ours, **options), [lambda: peer(*operands)], flops, moved
        )

    leaves = [operand.requires_grad_() for operand in operands]
    result, saved = peer(*leaves), [upload(grad), *dnn.attention_with_stats(*ours, **options)]

    gradients = functools.partial(dnn.attention_backward, *ours, *saved, **options)

    def backward() -> Tensor:
        found = gradients().query
        assert found is not None
        return found

    return Workload(
        str(layer), backward, [lambda: torch.autograd.grad(result, leaves, grad, retain_graph=True)[0]], 2.5 * flops
    )


def forward(setting: Setting) -> Iterator[Workload]:
    return (passes(setting, layer, False) for layer in LAYERS)


def backward(setting: Setting) -> Iterator[Workload]:
    return (passes(setting, layer, True) for layer in LAYERS if layer.queries > 1)
