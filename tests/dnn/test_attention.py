"""Attention and its gradients, beside the explicit formula in PyTorch's float64."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ruda.kernels as rk
from ruda import dnn
from ruda.core import DTypeError, OptionError, ShapeError, bfloat16, float16, float32, float64
from tests.support import references
from tests.support.arrays import assert_close, assert_same, exact, layouts, normal, on_device, seeds

ALL = (True,) * 4


def check(
    rng, shapes, mask=None, bias=None, dtype=float32, layout="contiguous", needs=ALL, kept=1, dropout=None, **options
):
    """`mask` and `bias` are shapes."""
    hosts = [None if shape is None else normal(rng, *shape, dtype=dtype) for shape in (*shapes, bias)]
    mask = None if mask is None else rng.random(mask) < 0.7
    leaves = [None if host is None else exact(host).requires_grad_() for host in hosts]
    expected = references.attention(*leaves[:3], mask, leaves[3], kept, **options)
    grad = normal(rng, *expected.shape, dtype=dtype)
    expected.backward(exact(grad))

    query, key, value, bias, mask, grad = (None if x is None else on_device(x, layout) for x in (*hosts, mask, grad))
    options |= {"attn_mask": mask, "attn_bias": bias, **(dropout or {})}
    output, stats = dnn.attention_with_stats(query, key, value, **options)
    assert_close(output, expected.detach(), dtype)
    gradients = dnn.attention_backward(query, key, value, grad, output, stats, needs=needs, **options)
    for found, leaf, need in zip(gradients, leaves, needs, strict=True):
        if leaf is None or not need:
            assert found is None
        elif leaf.grad.norm() < 1e-12:
            # With one key, or a bias for whole rows, terms cancel exactly, and only their rounding is left.
            assert found.shape == leaf.shape
            assert np.all(abs(found.numpy().astype(float64)) < (1e-5 if dtype in (float32, float64) else 0.1))
        else:
            assert_close(found, leaf.grad, dtype)


def shapes_of(batch, heads, key_heads, queries, keys, width, value_width=None):
    value_width = width if value_width is None else value_width
    return (*batch, heads, queries, width), (*batch, key_heads, keys, width), (*batch, key_heads, keys, value_width)


def test_every_option_at_once_on_a_small_problem(rng):
    check(rng, shapes_of((), 2, 1, 5, 7, 6, 5), mask=(5, 7), bias=(2, 5, 7), softcap=2.0, is_causal=True)


@pytest.mark.large
@given(
    st.integers(2, 150), st.integers(2, 150), st.sampled_from([None, "top_left", "bottom_right"]),
    st.sampled_from([None, 0.3]), seeds,
)  # fmt: skip
def test_any_lengths(queries, keys, corner, scale, rng):
    options = {"is_causal": True, "causal_align": corner} if corner else {}
    check(rng, shapes_of((2,), 4, 2, queries, keys, 16), scale=scale, **options)


@pytest.mark.large
@given(st.data(), layouts, seeds)
@settings(max_examples=settings.default.max_examples // 6)
def test_any_options_in_any_layout(data, layout, rng):
    queries, keys, width, value_width = (data.draw(st.integers(2, most)) for most in (80, 80, 40, 40))
    scores = (2, 6, queries, keys)
    broadcasts = st.none() | st.tuples(*(st.sampled_from([1, n]) for n in scores)) | st.just(scores[2:])
    options = data.draw(st.fixed_dictionaries({}, optional={
        "mask": broadcasts, "bias": broadcasts, "softcap": st.just(3.0), "scale": st.just(-0.2),
        "is_causal": st.booleans(), "needs": st.tuples(*[st.booleans()] * 4), "dtype": st.just(float64),
    }))  # fmt: skip
    check(
        rng,
        shapes_of((2,), 6, data.draw(st.sampled_from([1, 2, 6])), *scores[2:], width, value_width),
        layout=layout,
        **options,
    )


@pytest.mark.large
@pytest.mark.parametrize(
    ("dtype", "shapes", "options"),
    [
        (bfloat16, shapes_of((2,), 2, 2, 140, 150, 64), {"is_causal": True, "causal_align": "bottom_right"}),
        (float16, shapes_of((), 4, 2, 37, 70, 19, 24), {"mask": (37, 70), "bias": (4, 1, 70), "softcap": 5.0}),
    ],
)
def test_halves(dtype, shapes, options, rng):
    check(rng, shapes, dtype=dtype, **options)


@pytest.mark.hardware
@pytest.mark.parametrize("dtype", [float16, bfloat16, float32])
@pytest.mark.parametrize("width", [8, 64, 80, 128, 256])
def test_every_class_of_width_on_a_full_card(dtype, width, rng):
    check(rng, shapes_of((9,), 8, 8, 200, 260, width), bias=(200, 260), dtype=dtype, is_causal=True)


@pytest.mark.large
def test_the_widest_heads(rng):
    check(rng, shapes_of((), 1, 1, 30, 40, 256), needs=(False, True, True, False))


@pytest.mark.large
@pytest.mark.parametrize("bias", [(2, 1, 1, 30), (4, 20, 30), (20, 1)])
def test_a_broadcast_bias_has_its_gradient_summed(bias, rng):
    check(rng, shapes_of((2,), 4, 2, 20, 30, 16), bias=bias, needs=(False, False, False, True))


@pytest.mark.host
def test_batch_axes_broadcast(rng):
    check(rng, [(3, 4, 20, 16), (2, 30, 16), (1, 2, 30, 16)])


@pytest.mark.large
def test_one_query_on_a_long_cache_splits_the_keys(rng, runtime):
    query, key, value = (normal(rng, *shape) for shape in shapes_of((), 2, 1, 1, 1500, 16))
    mask, operands = np.arange(1500) > 900, list(map(rk.asarray, (query, key, value)))
    before = runtime.stats().launches
    output, stats = dnn.attention_with_stats(*operands, mask)
    assert runtime.stats().launches == before + 2
    assert_close(output, references.attention(*map(exact, (query, key, value)), mask, None))
    scores = (exact(query) @ exact(key).mT / 4)[..., 901:]
    assert_close(stats, torch.stack([scores.amax(-1), scores.logsumexp(-1) - scores.amax(-1)], -1))


@pytest.mark.large
def test_dropout_is_fair_and_the_gradients_drop_the_same_weights(rng):
    def kept(seed):
        """With equal scores, and the identity as the values, the output is the weights."""
        zeros, value = np.zeros((2, 4, 70, 16), float32), np.broadcast_to(np.eye(16, dtype=float32), (2, 2, 16, 16))
        return 16 * dnn.attention(zeros, zeros[:, :2, :16], value, dropout_p=0.25, seed=seed).numpy().astype(float64)

    factors = kept(2**40)
    assert set(np.round(factors, 5).flat) == {0, round(4 / 3, 5)}
    for axis in range(4):
        assert abs((np.diff(factors, axis=axis) != 0).mean() - 2 * 0.25 * 0.75) < 0.03
    assert abs((factors != kept(2**41)).mean() - 2 * 0.25 * 0.75) < 0.03
    assert np.any(kept(None) != kept(None))
    dropout = {"dropout_p": 0.25, "seed": 2**40}
    check(rng, shapes_of((2,), 4, 2, 70, 16, 16), kept=torch.from_numpy((factors > 0) / 0.75), dropout=dropout)


@pytest.mark.host
def test_a_row_with_nothing_to_attend_to_gives_zeros():
    zeros, value, mask = np.zeros((2, 1), float32), float32.type([[1], [3]]), [[True, True], [False, False]]
    output, stats = dnn.attention_with_stats(zeros, zeros, value, mask)
    assert_same(output, float32.type([[2], [0]]))
    gradients = dnn.attention_backward(zeros, zeros, value, zeros + 1, output, stats, attn_mask=mask)
    for found, expected in zip(gradients, (zeros, zeros, zeros + 0.5), strict=False):
        assert_close(found, expected)


@pytest.mark.host
@pytest.mark.parametrize(("corner", "expected"), [("top_left", [[1], [1.5]]), ("bottom_right", [[2], [2.5]])])
def test_the_causal_corner(corner, expected):
    zeros, value = np.zeros((4, 1), float32), [[1.0], [2], [3], [4]]
    assert_close(dnn.attention(zeros[:2], zeros, value, is_causal=True, causal_align=corner), expected)


@pytest.mark.host
def test_a_huge_bias_keeps_the_log_sum():
    zeros, bias = np.zeros((4, 1), float32), np.full((4, 4), -1e9, float32)
    output, stats = dnn.attention_with_stats(zeros, zeros, zeros + 2, attn_bias=bias)
    assert_close(stats[:, 1], [math.log(4)] * 4)
    needs = (False, False, True, False)
    assert_close(
        dnn.attention_backward(zeros, zeros, zeros + 2, zeros + 1, output, stats, attn_bias=bias, needs=needs).value,
        zeros + 1,
    )


@pytest.mark.host
@pytest.mark.parametrize(
    "sizes",
    [((0,), 2, 2, 3, 4, 1), ((), 1, 1, 0, 4, 1), ((), 1, 1, 3, 0, 1), ((), 1, 1, 3, 4, 0, 1), ((), 1, 1, 3, 4, 1, 0)],
)
def test_empty_operands(sizes, rng):
    check(rng, shapes_of(*sizes))


@pytest.mark.host
def test_many_lengths_share_their_kernels_and_memory_grows_with_the_length(runtime):
    def extra_bytes(length):
        x = rk.ones((1, 4, length, 16))
        runtime.reset_peak()
        before = runtime.stats().bytes_in_use
        dnn.attention_backward(x, x, x, x, *dnn.attention_with_stats(x, x, x))
        return runtime.stats().peak_bytes - before

    x, before = rk.ones((1, 2, 1500, 24)), runtime.stats().compiles
    for length in range(1, 1500, 15):
        dnn.attention(*[x[:, :, :length]] * 3, is_causal=True)
    assert runtime.stats().compiles - before <= 6
    assert extra_bytes(3000) <= 11 * extra_bytes(300)


@pytest.mark.host
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"key": (2, 5, 7)}, ShapeError, "query and key must have one width"),
        ({"value": (2, 4, 8)}, ShapeError, "key and value must have one length"),
        ({"query": (3, 3, 8)}, ShapeError, "3 heads must be a multiple of the key's 2"),
        ({"query": (8,)}, ShapeError, r"\[..., heads, length, width\]"),
        (
            {"attn_bias": (3, 4)},
            ShapeError,
            r"attn_bias has shape \(3, 4\), which does not broadcast to .* \(4, 3, 5\)",
        ),
        ({"attn_mask": (3, 5)}, DTypeError, "attn_mask must be bool"),
        ({"softcap": 0}, OptionError, "softcap must be a positive number"),
        ({"scale": math.nan}, OptionError, "scale must be a finite number"),
        ({"dropout_p": 1.5}, OptionError, "dropout_p must be a number from 0 to 1"),
        ({"dropout_p": 0.5}, OptionError, "pass the seed that the forward pass was given"),
        ({"seed": -1}, OptionError, "seed must be an int"),
        ({"causal_align": "left"}, OptionError, "causal_align must be"),
        ({"stats": (4, 3)}, ShapeError, r"stats must have shape \(4, 3, 2\)"),
        ({"needs": [True]}, OptionError, "needs must be 4 bools"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    shapes = {
        "query": (4, 3, 8),
        "key": (2, 5, 8),
        "value": (2, 5, 8),
        "grad": (4, 3, 8),
        "output": (4, 3, 8),
        "stats": (4, 3, 2),
    }
    arguments = {name: rk.empty(x) if isinstance(x, tuple) else x for name, x in (shapes | changes).items()}
    with pytest.raises(error, match=f"attention_backward: .*{message}"):
        dnn.attention_backward(**arguments)
