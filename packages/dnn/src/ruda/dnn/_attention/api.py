"""`attention`, with its statistics and its gradients."""

import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ruda.core import OptionError
from ruda.core.arguments import checked_needs
from ruda.core.metadata import dense
from ruda.dnn._attention.choice import emit_attention
from ruda.dnn._attention.geometry import Geometry, check_saved, geometry_of
from ruda.dnn._attention.plan import Attention, Options
from ruda.dnn._operands import as_flag, as_real
from ruda.dnn._saved import remember_options, require_options
from ruda.kernels import Tensor, TensorLike, operator
from ruda.kernels.plan import Builder, Ref, Scalar

_LARGEST = 3.4e38


class AttentionResult(NamedTuple):
    """`stats`, `[..., heads, queries, 2]`, has each row's largest score, and the log of its sum relative to that."""

    output: Tensor
    stats: Tensor


class AttentionGradients(NamedTuple):
    """Each is `None` if it was not needed, or its input is absent."""

    query: Tensor | None
    key: Tensor | None
    value: Tensor | None
    attn_bias: Tensor | None


def _options(name: str, scale: Any, softcap: Any, is_causal: Any, causal_align: Any, dropout: Any) -> Options[float]:
    """The options, checked. The numbers are no part of a plan, so this is done at each call."""
    if not isinstance(causal_align, str) or causal_align not in ("top_left", "bottom_right"):
        raise OptionError(f'{name}: causal_align must be "top_left" or "bottom_right", got {causal_align!r}')
    return Options(
        None if scale is None else as_real(name, "scale", scale, "a finite number or None", -_LARGEST, _LARGEST),
        None if softcap is None else as_real(name, "softcap", softcap, "a positive number or None", 1e-30, _LARGEST),
        causal_align if as_flag(name, "is_causal", is_causal) else None,
        dropout,
    )


def _dropout(name: str, dropout_p: Any, seed: Any, may_draw: bool = True) -> tuple[float, ...]:
    """`Options.dropout` for these arguments, which it checks."""
    p = as_real(name, "dropout_p", dropout_p, "a number from 0 to 1", 0, 1)
    if seed is None:
        if p and not may_draw:
            raise OptionError(f"{name}: with dropout_p, pass the seed that the forward pass was given")
    elif isinstance(seed, bool) or not isinstance(seed, int | np.integer) or not 0 <= seed < 2**64:
        raise OptionError(f"{name}: seed must be an int from 0 to 2**64 - 1, or None; got {seed!r}")
    if not p:
        return ()
    drawn = int.from_bytes(os.urandom(8)) if seed is None else int(seed)
    return drawn, min(round(p * 2**32), 2**32 - 1), 1 / (1 - p) if p < 1 else 0.0


def _given(options: Options[float], attn_mask: Any, attn_bias: Any) -> list[str]:
    """The names of the optional arguments that were given."""
    values = {
        "attn_mask": attn_mask,
        "attn_bias": attn_bias,
        "scale": options.scale,
        "softcap": options.softcap,
        "is_causal": options.corner,
        "causal_align": options.corner if options.corner == "bottom_right" else None,
        "dropout_p": options.dropout or None,
    }
    return [name for name, value in values.items() if value is not None]


def _in_effect(given: list[str], options: Options[float], geometry: Geometry) -> list[str]:
    """`given`, but for the arguments whose defaults would do the same for this problem."""
    is_idle = {
        "scale": math.isclose((options.scale or 0) * math.sqrt(geometry.head_dim), 1),
        "is_causal": options.corner == "bottom_right" and geometry.seqlen_q == 1,
        "causal_align": geometry.seqlen_q in (1, geometry.seqlen_k),
    }
    return [name for name in given if not is_idle.get(name)]


def _present(**arrays: Ref | None) -> dict[str, Ref]:
    return {name: x for name, x in arrays.items() if x is not None}


@operator
def _attention_with_stats(
    plan: Builder,
    query: Ref,
    key: Ref,
    value: Ref,
    attn_mask: Ref | None,
    attn_bias: Ref | None,
    scale: Scalar | None,
    softcap: Scalar | None,
    corner: str | None,
    dropout: Sequence[Scalar],
) -> tuple[Any, ...]:
    """The output, the statistics and the geometry."""
    geometry = geometry_of(plan.name, query, key, value, attn_mask, attn_bias)
    output, stats = map(plan.empty, geometry.results())
    inputs, outputs = _present(q=query, k=key, v=value, mask=attn_mask, bias=attn_bias), {"o": output, "stats": stats}
    emit_attention(plan, Attention(geometry, Options(scale, softcap, corner, dropout), inputs, outputs))
    return output, stats, geometry


_attention = _attention_with_stats.named("attention")


@operator
def _attention_backward(
    plan: Builder,
    query: Ref,
    key: Ref,
    value: Ref,
    attn_mask: Ref | None,
    attn_bias: Ref | None,
    output: Ref,
    stats: Ref,
    grad: Ref,
    needs: Sequence[bool],
    scale: Scalar | None,
    softcap: Scalar | None,
    corner: str | None,
    dropout: Sequence[Scalar],
) -> list[Ref | None]:
    needs = checked_needs(plan.name, needs, AttentionGradients._fields)
    geometry = geometry_of(plan.name, query, key, value, attn_mask, attn_bias)
    check_saved(plan.name, geometry, grad, output, stats)
    dq, dk, dv, dbias = gradients = [
        plan.empty(dense(x.shape, x.dtype)) if need and x is not None else None
        for x, need in zip((query, key, value, attn_bias), needs, strict=True)
    ]
    inputs = _present(q=query, k=key, v=value, mask=attn_mask, bias=attn_bias, o=output, stats=stats, do=grad)
    outputs = _present(dq=dq, dk=dk, dv=dv, dbias=dbias)
    emit_attention(plan, Attention(geometry, Options(scale, softcap, corner, dropout), inputs, outputs))
    return gradients


def attention(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    attn_mask: TensorLike | None = None,
    attn_bias: TensorLike | None = None,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    is_causal: bool = False,
    causal_align: str = "top_left",
    dropout_p: float = 0.0,
    seed: int | None = None,
) -> Tensor:
    """`softmax(scores) @ value`, for operands `[..., heads, length, width]`, without ever holding the scores.

    `query @ key.T` is scaled (by default by `width ** -0.5`), capped to `softcap * tanh(s / softcap)`, given the bias,
    and masked. True in the mask means attend, and a row with nothing to attend to gives zeros. `key` and `value` may
    have fewer heads. The causal corner is "top_left" or, for decoding, "bottom_right".

    >>> attention([[0.0], [0.0]], [[0.0], [0.0]], [[1.0], [3.0]], is_causal=True).numpy()
    array([[1.],
           [2.]], dtype=float32)
    """
    options = _options("attention", scale, softcap, is_causal, causal_align, _dropout("attention", dropout_p, seed))
    output: Tensor = _attention(query, key, value, attn_mask, attn_bias, *options)[0]
    return output


def attention_with_stats(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    attn_mask: TensorLike | None = None,
    attn_bias: TensorLike | None = None,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    is_causal: bool = False,
    causal_align: str = "top_left",
    dropout_p: float = 0.0,
    seed: int | None = None,
) -> AttentionResult:
    """`attention`, and what `attention_backward` needs of it. To go backward through dropout, give both a `seed`."""
    name = "attention_with_stats"
    options = _options(name, scale, softcap, is_causal, causal_align, _dropout(name, dropout_p, seed))
    output, stats, geometry = _attention_with_stats(query, key, value, attn_mask, attn_bias, *options)
    remember_options(stats, _in_effect(_given(options, attn_mask, attn_bias), options, geometry))
    return AttentionResult(output, stats)


def attention_backward(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    grad: TensorLike,
    output: TensorLike,
    stats: TensorLike,
    *,
    attn_mask: TensorLike | None = None,
    attn_bias: TensorLike | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    is_causal: bool = False,
    causal_align: str = "top_left",
    dropout_p: float = 0.0,
    seed: int | None = None,
    needs: Sequence[bool] = (True, True, True, False),
) -> AttentionGradients:
    """The gradients of `attention`, from what `attention_with_stats` gave for the same arguments.

    Each has the shape and the type of its operand. `needs` says which of query, key, value and bias to compute.
    """
    name = "attention_backward"
    options = _options(name, scale, softcap, is_causal, causal_align, _dropout(name, dropout_p, seed, may_draw=False))
    require_options(name, stats, _given(options, attn_mask, attn_bias))
    operands = query, key, value, attn_mask, attn_bias, output, stats, grad
    return AttentionGradients(*_attention_backward(*operands, needs, *options))
