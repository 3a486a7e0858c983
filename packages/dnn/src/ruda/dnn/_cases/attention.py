"""Attention and its gradients."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ruda import dnn
from ruda.core import bfloat16, float16
from ruda.dnn._cases.rows import softmax
from ruda.kernels.check import SINGLE_AND_DOUBLE, Case, Timing


class _Passes(NamedTuple):
    output: Any
    query_gradient: Any
    key_gradient: Any
    value_gradient: Any


def _both_passes(query: Any, key: Any, value: Any, grad: Any, **options: Any) -> _Passes:
    output, stats = dnn.attention_with_stats(query, key, value, **options)
    return _Passes(output, *dnn.attention_backward(query, key, value, grad, output, stats, **options)[:3])


def _weights(query: Any, key: Any, mask: Any) -> Any:
    return softmax(np.where(mask, query @ key.mT / query.shape[-1] ** 0.5, -np.inf))


def _expected_passes(query: Any, key: Any, value: Any, grad: Any, is_causal: bool = False) -> _Passes:
    weights = _weights(query, key, np.tri(query.shape[-2], key.shape[-2], dtype=bool) if is_causal else True)
    output = weights @ value
    scores = weights * (grad @ value.mT - (grad * output).sum(-1, keepdims=True)) / query.shape[-1] ** 0.5
    return _Passes(output, scores @ key, scores.mT @ query, weights.mT @ grad)


def _expected_decoding(query: Any, key: Any, value: Any, mask: Any) -> Any:
    sharing = query.shape[1] // key.shape[1]
    return _weights(query, key.repeat(sharing, 1), mask) @ value.repeat(sharing, 1)


CASES = [
    Case("dnn.attention_backward", "2×1×100×64", [(2, 1, 100, 64)] * 4, _both_passes, _expected_passes, is_quick=True),
    Case(
        "dnn.attention_backward",
        "causal, 1×3×197×64",
        [(1, 3, 197, 64)] * 4,
        partial(_both_passes, is_causal=True),
        partial(_expected_passes, is_causal=True),
        [float16],
    ),
    Case(
        "dnn.attention",
        "2×2×131×128",
        [(2, 2, 131, 128)] * 3,
        dnn.attention,
        lambda query, key, value: _weights(query, key, True) @ value,
        [bfloat16],
    ),
    Case(
        "dnn.attention",
        "one query, shared heads, 1031 masked keys",
        [(1, 6, 1, 64), (1, 2, 1031, 64), (1, 2, 1031, 64), lambda rng: rng.random(1031) < 0.8],
        dnn.attention,
        _expected_decoding,
        SINGLE_AND_DOUBLE,
    ),
]
TIMINGS = [
    Timing(
        "dnn.attention", dnn.attention, lambda scale: [(scale, 1, 512, 64)] * 3, lambda scale: 4 * scale * 512**2 * 64
    )
]
