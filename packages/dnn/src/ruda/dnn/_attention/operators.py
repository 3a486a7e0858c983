"""`attention`, with its statistics and its gradients."""

import functools
import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ruda.core import Metadata, OptionError
from ruda.core.arguments import checked_needs
from ruda.core.metadata import dense
from ruda.dnn._attention import problem as at
from ruda.dnn._attention.geometry import Options, check_saved, geometry_of, options_of
from ruda.dnn._attention.planning import Planner
from ruda.dnn._attention.trials import may_use_tensor_cores
from ruda.dnn._operands import PLANS, layout_of
from ruda.dnn._saved import remember_options, require_options
from ruda.kernels import Runtime, Tensor, TensorLike, tensors, zeros
from ruda.kernels._tensor.copying import fill
from ruda.kernels.skeletons.steps import Step, in_order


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


_GRADIENTS = {at.QUERY_GRAD: at.QUERY, at.KEY_GRAD: at.KEY, at.VALUE_GRAD: at.VALUE, at.BIAS_GRAD: at.BIAS}


def _seed(operator: str, seed: Any, options: Options, may_draw: bool) -> int:
    if seed is None and options.dropout and not may_draw:
        raise OptionError(f"{operator}: with dropout_p, pass the seed that the forward pass was given")
    if seed is None:
        return int.from_bytes(os.urandom(8)) if options.dropout else 0
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or not 0 <= seed < 2**64:
        raise OptionError(f"{operator}: seed must be an int from 0 to 2**64 - 1, or None; got {seed!r}")
    return int(seed)


def _given(options: Options, operands: Sequence[Any]) -> list[str]:
    values = {
        "attn_mask": operands[at.MASK],
        "attn_bias": operands[at.BIAS],
        "scale": options.scale,
        "softcap": options.softcap,
        "is_causal": options.corner,
        "causal_align": options.corner if options.corner == "bottom_right" else None,
        "dropout_p": options.dropout or None,
    }
    return [name for name, value in values.items() if value is not None]


def _in_effect(options: Options, operands: Sequence[Any]) -> list[str]:
    """The arguments that were given, but for those whose defaults would do the same for these operands."""
    (queries, width), keys = operands[at.QUERY].shape[-2:], operands[at.KEY].shape[-2]
    is_idle = {
        "scale": math.isclose((options.scale or 0) * math.sqrt(width), 1),
        "is_causal": options.corner == "bottom_right" and queries == 1,
        "causal_align": queries in (1, keys),
    }
    return [name for name in _given(options, operands) if not is_idle.get(name)]


@functools.lru_cache(maxsize=PLANS)
def _plan(
    runtime: Runtime, operator: str, operands: tuple[Metadata | None, ...], options: Options,
    needs: tuple[bool, ...] | None,
) -> tuple[dict[int, Metadata], Step]:  # fmt: skip
    """The layouts of the results by their places, and the step. Without `needs`, this is the forward pass."""
    layouts = {place: layout for place, layout in enumerate(operands) if layout is not None}
    geometry = geometry_of(
        operator, layouts[at.QUERY], layouts[at.KEY], layouts[at.VALUE], *operands[at.MASK : at.SEED]
    )
    if needs is None:
        results = {
            at.OUTPUT: dense(geometry.of_queries(geometry.value_width), geometry.dtype),
            at.STATS: dense(geometry.of_queries(2), geometry.sums),
        }
    else:
        check_saved(operator, geometry, layouts[at.GRAD], layouts[at.OUTPUT], layouts[at.STATS])
        wanted = [(place, layouts.get(of)) for (place, of), need in zip(_GRADIENTS.items(), needs, strict=True) if need]
        results = {place: dense(x.shape, x.dtype) for place, x in wanted if x is not None}
    for layout in results.values():
        runtime._check_size(operator, layout)
    if not (results and geometry.batches and geometry.group):
        return results, in_order(*(functools.partial(_clear, place) for place in results))

    # Lines of no elements act as lines of one zero.
    layouts |= results
    lines = (place for place in layouts if place not in (at.MASK, at.BIAS, at.BIAS_GRAD))
    widened = {
        place: dense((*layouts[place].shape[:-1], 1), geometry.dtype) for place in lines if not layouts[place].shape[-1]
    }
    geometry = geometry._replace(width=geometry.width or 1, value_width=geometry.value_width or 1)
    tensor_cores = may_use_tensor_cores(runtime, geometry, is_backward=needs is not None)
    planner = Planner(runtime, geometry, options, layouts | widened, tensor_cores)
    step = planner.forward() if needs is None else planner.backward()
    for place, layout in widened.items():
        step = functools.partial(_with_zeros, step, place, runtime, layout)
    return results, step


def _clear(place: int, arrays: Sequence[Any]) -> None:
    fill(arrays[place], 0)


def _with_zeros(step: Step, place: int, runtime: Runtime, layout: Metadata, arrays: Sequence[Any]) -> None:
    step([*arrays[:place], zeros(layout.shape, layout.dtype, runtime=runtime), *arrays[place + 1 :]])


def _run(
    operator: str, operands: Sequence[Any], options: Options, seed: int, needs: tuple[bool, ...] | None = None
) -> list[Any]:
    """`operands` are by their places. So is what it returns, with the results among them."""
    arrays: list[Any] = [*operands, *[None] * (at.PLACES - len(operands))]
    runtime = arrays[at.QUERY]._runtime
    results, step = _plan(runtime, operator, tuple(map(layout_of, arrays)), options, needs)
    for place, layout in results.items():
        arrays[place] = Tensor._empty(runtime, layout)
    arrays[at.SEED] = seed
    step(arrays)
    return arrays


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
    operator = "attention"
    options = options_of(operator, scale, softcap, is_causal, causal_align, dropout_p)
    operands = tensors(operator, query=query, key=key, value=value, attn_mask=attn_mask, attn_bias=attn_bias)
    output: Tensor = _run(operator, operands, options, _seed(operator, seed, options, may_draw=True))[at.OUTPUT]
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
    operator = "attention_with_stats"
    options = options_of(operator, scale, softcap, is_causal, causal_align, dropout_p)
    operands = tensors(operator, query=query, key=key, value=value, attn_mask=attn_mask, attn_bias=attn_bias)
    arrays = _run(operator, operands, options, _seed(operator, seed, options, may_draw=True))
    remember_options(arrays[at.STATS], _in_effect(options, operands))
    return AttentionResult(arrays[at.OUTPUT], arrays[at.STATS])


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
    operator = "attention_backward"
    options = options_of(operator, scale, softcap, is_causal, causal_align, dropout_p)
    wanted = checked_needs(operator, needs, AttentionGradients._fields)
    *inputs, output, stats, grad = tensors(
        operator, query=query, key=key, value=value, attn_mask=attn_mask, attn_bias=attn_bias, output=output,
        stats=stats, grad=grad,
    )  # fmt: skip
    require_options(operator, stats, _given(options, inputs))
    drawn = _seed(operator, seed, options, may_draw=False)
    arrays = _run(operator, [*inputs, None, output, stats, grad], options, drawn, wanted)
    return AttentionGradients(*(arrays[place] for place in _GRADIENTS))
