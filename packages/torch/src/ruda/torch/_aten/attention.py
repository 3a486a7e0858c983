"""Attention.

ATen's fused operator saves one float32 for each row, the log of its sum, in which a huge score drowns the rest. So
`scaled_dot_product_attention` is `ruda::attention`, which saves the row's maximum apart. ATen's operator serves what
knows only that one: `torch.func`'s transforms, and tensor subclasses.
"""

import functools
from typing import Any

import torch
from torch.autograd import forward_ad

from ruda import dnn
from ruda.core.dtypes import bool_
from ruda.torch._aten import attention_transforms as transforms
from ruda.torch._device import _next_seed
from ruda.torch._dispatch import by_position, composite, define, operators, rerouted
from ruda.torch._replay import replayed
from ruda.torch._tensors import host_number, to_ruda, to_torch
from ruda.torch._tracing import are_plain, are_traceable, empty_in_order, is_differentiated_once, is_unwatched, order_of

_FUSED = "_scaled_dot_product_fused_attention_overrideable"
_OPERANDS = "Tensor query, Tensor key, Tensor value, Tensor? mask"
_OPTIONS = "float dropout_p, Tensor? seed, bool is_causal, float? scale"


def _rows_like(x: torch.Tensor, shape: Any) -> torch.Tensor:
    """The layout of `dnn.attention`'s results: contiguous rows, in the order that those of `x` have."""
    rows = x.expand(*shape[:-1], -1)[..., 0]
    return empty_in_order(x, shape, [*order_of(rows), rows.ndim])


def _fake_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *rest: Any) -> Any:
    batch = torch.broadcast_shapes(*(x.shape[:-3] for x in (query, key, value)))
    rows = *batch, key.shape[-3] if query.shape[-3] == 1 else query.shape[-3], query.shape[-2]
    wide = torch.promote_types(query.dtype, torch.float32)
    return _rows_like(query, (*rows, value.shape[-1])), query.new_empty((*rows, 2), dtype=wide)


def _fake_gradients(query: Any, key: Any, value: Any, mask: Any, *rest: Any) -> Any:
    *_, needs = rest
    gradients = (_rows_like(x, x.shape) if need else None for x, need in zip((query, key, value), needs, strict=False))
    return *gradients, mask.new_empty(mask.shape) if needs[3] else None


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    *operands, ctx.dropout_p, seed, ctx.is_causal, ctx.scale = inputs
    ctx.save_for_backward(*operands, *output, seed)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: torch.Tensor | None, _: None) -> tuple[torch.Tensor | None, ...]:
    if grad is None:
        return (None,) * 8
    *operands, output, stats, seed = ctx.saved_tensors
    options = ctx.dropout_p, seed, ctx.is_causal, ctx.scale, ctx.needs_input_grad[:4]
    return *_BACKWARD(*operands, grad, output, stats, *options), None, None, None, None


_SEED = define(
    "dropout_seed(Tensor x) -> Tensor",
    lambda x: torch.empty((), dtype=torch.int64, device="cpu"),
    tags=[torch.Tag.nondeterministic_seeded],
)
_FORWARD = define(f"attention({_OPERANDS}, {_OPTIONS}) -> (Tensor, Tensor)", _fake_attention)
_BACKWARD = define(
    f"attention_backward({_OPERANDS}, Tensor grad, Tensor output, Tensor stats, {_OPTIONS}, bool[4] needs)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _fake_gradients,
)
torch.library.register_autograd(_FORWARD, _differentiate, setup_context=_save)
torch.library.register_autograd(
    _BACKWARD, transforms.second_derivative, setup_context=transforms.save_for_second_derivative
)
for _op, _rule in zip(
    operators(f"{_FUSED} {_FUSED}_backward"), (transforms.mapped_forward, transforms.mapped_backward), strict=True
):
    torch.library.register_vmap(_op, functools.partial(_rule, _op))


@rerouted("scaled_dot_product_attention")
def scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: Any,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    is_grouped: bool,
) -> Any:
    """Left alone, PyTorch would build the matrix of scores.

    It still does if only its math back end is enabled, in forward mode, and under a transform with dropout or with
    room for a second derivative.
    """
    operands = query, key, value
    fits = all(
        x.ndim > 1 and x.numel() and x.shape[-1] <= transforms.WIDEST_HEAD and x.is_floating_point() for x in operands
    )
    is_allowed = torch._C._get_flash_sdp_enabled() or torch._C._get_mem_efficient_sdp_enabled()
    if not (fits and (is_allowed or torch._C._get_overrideable_sdp_enabled()) and dropout_p < 1):
        return None
    heads, key_heads, value_heads = (x.shape[-3] if x.ndim > 2 else 1 for x in operands)
    if key_heads != value_heads or not (is_grouped or key_heads in (heads, 1)) or forward_ad._current_level >= 0:
        return None
    if mask is not None and (mask.device != query.device or mask.ndim > max(query.ndim, key.ndim)):
        return None
    query, key, value = (x if x.ndim > 2 else x[None] for x in operands)
    tensors = operands if mask is None else (*operands, mask)
    if not dropout_p and is_unwatched(*tensors) and are_plain(*tensors):
        output = _inference(query, key, value, mask, 0.0, None, is_causal, scale)
    elif are_traceable(*tensors):
        seed = _SEED(query.detach()) if dropout_p else None
        output = _FORWARD(query, key, value, mask, dropout_p, seed, is_causal, scale)[0]
    elif torch._C._are_functorch_transforms_active() and (dropout_p or not is_differentiated_once(*tensors)):
        return None
    else:
        output = getattr(torch.ops.aten, _FUSED)(query, key, value, mask, dropout_p, is_causal, scale=scale)[0]
    return output if max(x.ndim for x in operands) > 2 else output[0]


@composite("ruda::dropout_seed")
def dropout_seed(x: torch.Tensor) -> torch.Tensor:
    """The next seed of the device of `x`. It stays on the host, so that no pass waits for it."""
    return torch.tensor(_next_seed() >> 1, device="cpu")


def _options(mask: Any, dropout_p: float, seed: Any, is_causal: bool, scale: float | None) -> dict[str, Any]:
    mask = None if mask is None else to_ruda(mask)
    name = "attn_mask" if mask is not None and mask.dtype == bool_ else "attn_bias"
    seed = host_number(seed) if dropout_p else 0
    return {name: mask, "dropout_p": dropout_p, "is_causal": is_causal, "scale": scale, "seed": seed}


def _output_alone(query: Any, key: Any, value: Any, *options: Any) -> torch.Tensor:
    return to_torch(dnn.attention(*map(to_ruda, (query, key, value)), **_options(*options)))


_inference = replayed(_FORWARD, by_position(_FORWARD, _output_alone))


@composite("ruda::attention", is_replayed=True)
def attention(query: Any, key: Any, value: Any, *options: Any) -> tuple[torch.Tensor, ...]:
    return tuple(map(to_torch, dnn.attention_with_stats(*map(to_ruda, (query, key, value)), **_options(*options))))


@composite("ruda::attention_backward", is_replayed=True)
def attention_backward(query: Any, key: Any, value: Any, mask: Any, *rest: Any) -> tuple[Any, ...]:
    grad, output, stats, *options, needs = rest
    operands = map(to_ruda, (query, key, value, grad, output, stats))
    gradients = dnn.attention_backward(*operands, **_options(mask, *options), needs=needs)
    return tuple(None if each is None else to_torch(each) for each in gradients)


def _laid_out_as(x: torch.Tensor, result: torch.Tensor | None) -> torch.Tensor:
    """ATen's meta kernels give each result an operand's order of axes, even a gradient that is not needed."""
    if result is not None and (result.stride() == x.stride() or result.shape[:-1] != x.shape[:-1]):
        return result
    if result is None or result.shape == x.shape:
        out = torch.empty_like(x)
    else:
        out = empty_in_order(x, result.shape, sorted(range(x.ndim), key=lambda axis: -x.stride()[axis]))
    return out.zero_() if result is None else out.copy_(result)


@composite(_FUSED)
def fused_attention(query: Any, key: Any, value: Any, mask: Any, *rest: Any) -> tuple[Any, ...]:
    dropout_p, is_causal, _, scale = rest
    seed = dropout_seed(query) if dropout_p else torch.tensor(0, device="cpu")
    output, stats = attention(query, key, value, mask, dropout_p, seed, is_causal, scale)
    log_sums = (stats[None] if query.ndim == 3 else stats).sum(-1).float()
    seeds = seed.to(query.device), query.new_zeros((), dtype=torch.int64)
    lengths = query.shape[-2], key.shape[-2]
    return _laid_out_as(query, output), log_sums, None, None, *lengths, *seeds, None


@composite(f"{_FUSED}_backward")
def fused_attention_backward(grad: Any, query: Any, key: Any, value: Any, mask: Any, needs: Any, *rest: Any) -> Any:
    """The statistics are computed again, with all their digits."""
    *_, dropout_p, is_causal, seed, _, scale = rest
    operands, options = (query, key, value, mask), (dropout_p, seed, is_causal, scale)
    gradients = attention_backward(*operands, grad, *attention(*operands, *options), *options, needs)
    return tuple(None if x is None else _laid_out_as(x, each) for x, each in zip(operands, gradients, strict=True))
