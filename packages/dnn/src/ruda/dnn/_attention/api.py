"""`attention`, with its statistics and its gradients."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from ruda.core import OptionError
from ruda.core.arguments import checked_needs
from ruda.core.metadata import dense
from ruda.core.numbers import converted
from ruda.dnn._attention.choice import emit_attention
from ruda.dnn._attention.geometry import check_saved, geometry_of, rows_like
from ruda.dnn._attention.plan import Attention, Options
from ruda.dnn._operands import as_flag, as_real
from ruda.dnn._saved import remember_options, require_options
from ruda.kernels import Tensor, TensorLike, Traits, operator
from ruda.kernels.graph import Trace
from ruda.kernels.plan import Builder, Ref, Scalar

_LARGEST = 3.4e38


class AttentionResult(NamedTuple):
    """`stats`, `[..., heads, queries, 2]`, has each row's largest score, and the log of its sum relative to that.

    They are kept apart because a bias of -1e9 would swallow the second. An empty row has `-inf` and 0.
    """

    output: Tensor
    stats: Tensor


class AttentionGradients(NamedTuple):
    """Each is `None` if it was not needed, or its input is absent."""

    query: Tensor | None
    key: Tensor | None
    value: Tensor | None
    attn_bias: Tensor | None


def _numbers(name: str, scale: Any, softcap: Any, dropout_p: Any, seed: Any) -> tuple[Any, ...]:
    """The scale, the soft cap and `Options.dropout`. They are no part of a plan, so they are checked at each call."""
    if scale is not None:
        scale = as_real(name, "scale", scale, "a finite number or None", -_LARGEST, _LARGEST)
    if softcap is not None:
        softcap = as_real(name, "softcap", softcap, "a positive number or None", 1e-30, _LARGEST)
    p = as_real(name, "dropout_p", dropout_p, "a number from 0 to 1", 0, 1)
    if seed is None:
        if p and name == "attention_backward":
            raise OptionError(f"{name}: with dropout_p, pass the seed that the forward pass was given")
    elif isinstance(seed, bool) or not isinstance(seed, int | np.integer) or not 0 <= seed < 2**64:
        raise OptionError(f"{name}: seed must be an int from 0 to 2**64 - 1, or None; got {seed!r}")
    if not p:
        return scale, softcap, ()
    if seed is None:
        seed = trace.draw(_new_seed) if (trace := Trace.current()) else _new_seed()
    threshold = min(converted(round, p * 2**32), 2**32 - 1)
    return scale, softcap, (converted(int, seed), threshold, 1 / (1 - p) if p < 1 else 0.0)


def _new_seed() -> int:
    return int.from_bytes(os.urandom(8))


def _corner(name: str, is_causal: Any, causal_align: Any) -> str | None:
    if not isinstance(causal_align, str) or causal_align not in ("top_left", "bottom_right"):
        raise OptionError(f'{name}: causal_align must be "top_left" or "bottom_right", got {causal_align!r}')
    return causal_align if as_flag(name, "is_causal", is_causal) else None


def _present(**values: Any) -> dict[str, Any]:
    """Those that are not None, False or empty."""
    return {name: x for name, x in values.items() if x}


def _given(attn_mask: Ref | None, attn_bias: Ref | None, options: Options) -> list[str]:
    """The names of the optional arguments that were given."""
    scale, softcap, corner, dropout = options
    given = _present(attn_mask=attn_mask, attn_bias=attn_bias, scale=scale, softcap=softcap, is_causal=corner)
    return [*given, *_present(causal_align=corner == "bottom_right", dropout_p=dropout)]


def _shared_heads(arguments: Mapping[str, Any]) -> dict[str, int]:
    """Repeated heads of the key and the value are grouped ones, unless it is they that give the result its heads."""
    query, key, value = (arguments[name] for name in ("query", "key", "value"))
    has_heads = min(query.ndim, key.ndim, value.ndim) > 2 and query.shape[-3] > 1
    return {"key": -3, "value": -3} if has_heads else {}


@operator(traits=Traits(repeats=_shared_heads))
def _attention(
    plan: Builder,
    query: Ref,
    key: Ref,
    value: Ref,
    attn_mask: Ref | None,
    attn_bias: Ref | None,
    scale: Scalar | None,
    softcap: Scalar | None,
    dropout: Sequence[Scalar],
    is_causal: bool,
    causal_align: str,
) -> Any:
    """With the statistics come the arguments that the backward pass must be given too, and the default scale."""
    options = Options(scale, softcap, _corner(plan.name, is_causal, causal_align), dropout)
    geometry = geometry_of(plan.name, query, key, value, attn_mask, attn_bias)
    of_output, of_stats = geometry.results()
    output, stats = plan.empty(rows_like(query, of_output.shape)), plan.empty(of_stats)
    inputs = _present(q=query, k=key, v=value, mask=attn_mask, bias=attn_bias)
    emit_attention(plan, Attention(geometry, options, inputs, {"o": output, "stats": stats}))
    if plan.name == "attention":
        return output
    idle = _present(
        is_causal=options.corner == "bottom_right" and geometry.seqlen_q == 1,
        causal_align=geometry.seqlen_q in (1, geometry.seqlen_k),
    )
    needed = [name for name in _given(attn_mask, attn_bias, options) if name not in idle]
    return output, stats, needed, geometry.head_dim**-0.5 if geometry.head_dim else math.nan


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
    scale: Scalar | None,
    softcap: Scalar | None,
    dropout: Sequence[Scalar],
    is_causal: bool,
    causal_align: str,
    needs: Sequence[bool],
) -> Any:
    """The gradients, and the names of the optional arguments that were given."""
    options = Options(scale, softcap, _corner(plan.name, is_causal, causal_align), dropout)
    needs = checked_needs(plan.name, needs, AttentionGradients._fields)
    geometry = geometry_of(plan.name, query, key, value, attn_mask, attn_bias)
    check_saved(plan.name, geometry, grad, output, stats)
    dq, dk, dv = (
        plan.empty(rows_like(x, x.shape)) if need else None for x, need in zip((query, key, value), needs, strict=False)
    )
    dbias = plan.empty(dense(attn_bias.shape, attn_bias.dtype)) if needs[3] and attn_bias is not None else None
    inputs = _present(q=query, k=key, v=value, mask=attn_mask, bias=attn_bias, o=output, stats=stats, do=grad)
    emit_attention(plan, Attention(geometry, options, inputs, _present(dq=dq, dk=dk, dv=dv, dbias=dbias)))
    return dq, dk, dv, dbias, _given(attn_mask, attn_bias, options)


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

    Leading axes broadcast, and `value` may have its own width. Widths go up to 1024, and are fastest up to 256. The
    bias and the mask broadcast to `[..., heads, queries, keys]`, and the bias may be float32 beside half data. With
    `is_causal`, query `i` sees keys up to `i` or, from the bottom right, up to `i + keys - queries`. A query and a key
    that the mask, `is_causal` or a bias of `-inf` keeps apart do not affect each other, even through a NaN. So the
    unused part of a cache may hold anything.

    Dropout zeroes weights after the softmax, by `seed` and their indices alone, so alike on every device. Without a
    seed each call draws one. New values of the numeric options compile nothing, but turning the cap or dropout on or
    off does.

    The output's rows are contiguous, and lie in the order of the query's. So after a transposed query, joining the
    heads copies nothing. On a CPU, a weight below 2^-118 of its row's largest counts as zero, and beside small
    gradients the backward pass raises that bound, to 2^-70 at most. Tensor cores take half types up to 256 wide, from
    compute capability 8.0, and round the weights to that type. So may a CPU whose `Limits` have `bfloat16_pairs`.

    >>> attention([[0.0], [0.0]], [[0.0], [0.0]], [[1.0], [3.0]], is_causal=True).numpy()
    array([[1.],
           [2.]], dtype=float32)
    """
    numbers = _numbers("attention", scale, softcap, dropout_p, seed)
    return cast(Tensor, _attention(query, key, value, attn_mask, attn_bias, *numbers, is_causal, causal_align))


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
    name, operands = "attention_with_stats", (query, key, value, attn_mask, attn_bias)
    numbers = _numbers(name, scale, softcap, dropout_p, seed)
    output, stats, needed, default_scale = _attention.named(name)(*operands, *numbers, is_causal, causal_align)
    if scale is not None and math.isclose(scale, default_scale):
        needed = [each for each in needed if each != "scale"]
    remember_options(stats, needed)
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

    A gradient is summed over the axes that its operand was broadcast along. Leaving out an option that made these
    `stats`, or the seed of dropout, is an `OptionError`.
    """
    name, operands = "attention_backward", (query, key, value, attn_mask, attn_bias, output, stats, grad)
    numbers = _numbers(name, scale, softcap, dropout_p, seed)
    *gradients, given = _attention_backward(*operands, *numbers, is_causal, causal_align, needs)
    require_options(name, stats, given)
    return AttentionGradients(*gradients)
