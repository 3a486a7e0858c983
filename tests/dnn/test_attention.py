"""Attention and its gradients, beside the explicit formula in PyTorch's float64."""

import logging
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ruda.kernels as rk
from ruda import dnn
from ruda.core import DTypeError, OptionError, ShapeError, bfloat16, float16, float32, float64
from ruda.dnn._attention import choice, forward
from ruda.dnn._attention.tensor_cores import MmaTileOps
from ruda.kernels.plan import plans
from ruda.kernels.tune import LocalTuner, _store, _trust
from tests.support import references
from tests.support.arrays import assert_close, assert_same, exact, layouts, normal, on_device, seeds
from tests.support.single_precision import supported

ALL = (True,) * 4
LENGTHS = st.integers(2, 150)


def check(
    rng, shapes, mask=None, bias=None, dtype=float32, layout="contiguous", needs=ALL, kept=1, dropout=None, **options
):
    """`mask` and `bias` are shapes."""
    dtype = supported(dtype)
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


def test_every_option_at_once_for_a_few_queries(rng):
    options = {"softcap": 2.0, "is_causal": True, "causal_align": "bottom_right"}
    check(rng, shapes_of((), 2, 1, 2, 75, 11, 35), mask=(2, 75), bias=(2, 2, 75), needs=(False,) * 4, **options)


@pytest.mark.large
@given(LENGTHS, LENGTHS, st.sampled_from([None, "top_left", "bottom_right"]), st.sampled_from([None, 0.3]), seeds)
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
    optional = {
        "mask": broadcasts,
        "bias": broadcasts,
        "softcap": st.just(3.0),
        "scale": st.just(-0.2),
        "is_causal": st.booleans(),
        "needs": st.tuples(*[st.booleans()] * 4),
        "dtype": st.just(float64),
    }
    options = data.draw(st.fixed_dictionaries({}, optional=optional))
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
@pytest.mark.parametrize("key_batch", [2, 1])
def test_results_keep_the_heads_inside_the_positions_if_the_operands_do(key_batch, rng, monkeypatch):
    monkeypatch.setattr("ruda.dnn._attention.plan.SPARE_BYTES", 0)
    monkeypatch.setattr("ruda.dnn._attention.backward_plan.SPARE_BYTES", 0)
    joined, grad = normal(rng, 2, 21, 3, 4, 16), normal(rng, 2, 4, 21, 16)

    def split(x):
        return [x[:batch, :, part].swapaxes(1, 2) for part, batch in enumerate((2, key_batch, key_batch))]

    found, expected = passes(*split(rk.asarray(joined)), grad), expected_passes(*split(joined), grad)
    for got, each in zip(found[:4], expected, strict=False):
        assert_close(got, each)
        assert got.strides[1:] == (16, 64, 1)


@pytest.mark.large
def test_a_mask_that_hides_all_of_some_blocks_and_nothing_of_others(rng):
    joined, grad = normal(rng, 520, 3, 1, 16), normal(rng, 1, 520, 16)
    queries, keys = np.ogrid[:520, :520]
    mask = (keys <= queries + 9) & ((keys < 64) | (keys > 200)) & ((queries != 519) | (keys != 518))
    found = passes(*(rk.asarray(joined)[:, part].swapaxes(0, 1) for part in range(3)), grad, attn_mask=mask)
    for got, each in zip(found[:4], expected_passes(*joined.transpose(1, 2, 0, 3), grad, mask), strict=False):
        assert_close(got, each)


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


def passes(query, key, value, grad, needs=ALL, **options):
    """The output and the gradients."""
    output, stats = dnn.attention_with_stats(query, key, value, **options)
    return [output, *dnn.attention_backward(query, key, value, grad, output, stats, needs=needs, **options)]


def expected_passes(query, key, value, grad, attn_mask=None, attn_bias=None, kept=1, **options):
    leaves = [None if x is None else exact(x).requires_grad_() for x in (query, key, value, attn_bias)]
    output = references.attention(*leaves[:3], attn_mask, leaves[3], kept, **options)
    output.backward(exact(grad))
    return [output.detach().numpy(), *(None if x is None else x.grad.numpy() for x in leaves)]


def check_huge_scores(rng, largest, shapes, dtype, dropout_p=0.0, **options):
    """One key has all of each row's weight, so only the values have a gradient."""
    query, key, value = (normal(rng, *shape) for shape in shapes)
    growth = math.sqrt(largest / 4)
    query, key, value = (query * growth).astype(dtype), (key * growth).astype(dtype), value.astype(dtype)
    grad, kept, dropout = normal(rng, *query.shape[:-1], value.shape[-1], dtype=dtype), 1, {}
    if dropout_p:
        # With equal scores, and the identity as the values, the output shows which weights are kept.
        dropout, identity = {"dropout_p": dropout_p, "seed": 5}, np.eye(key.shape[-2], dtype=dtype)
        shown = dnn.attention(np.zeros_like(query), key, identity, **dropout).numpy().astype(float64)
        kept = torch.from_numpy((shown > 0) / (1 - dropout_p))
    found = passes(query, key, value, grad, **options, **dropout)
    expected = expected_passes(query, key, value, grad, kept=kept, **options)
    for at in (0, 3):
        assert_close(found[at], expected[at], dtype)
    for at in (1, 2, 4):
        if expected[at] is not None:
            np.testing.assert_allclose(found[at].numpy().astype(float64), expected[at], atol=1e-6)


@pytest.mark.large
@pytest.mark.parametrize("largest", [3e5, 3e7, 3e9])
@pytest.mark.parametrize("dtype", [float32, float16])
def test_huge_scores_have_the_same_weights_in_both_directions(largest, dtype, rng):
    check_huge_scores(rng, min(largest, 3e8) if dtype == float16 else largest, shapes_of((), 2, 2, 40, 70, 32), dtype)


@pytest.mark.large
@pytest.mark.parametrize(
    "dtype", [pytest.param(float32, marks=pytest.mark.host), pytest.param(bfloat16, marks=pytest.mark.cuda)]
)
def test_huge_scores_with_every_option(dtype, rng):
    options = {"attn_bias": normal(rng, 20, 32, dtype=dtype), "attn_mask": rng.random((20, 32)) < 0.7}
    check_huge_scores(rng, 3e9, shapes_of((), 4, 2, 20, 32, 32), dtype, 0.3, is_causal=True, scale=0.3, **options)


@pytest.mark.large
def test_the_backward_pass_finds_the_weights_of_one_query_however_large_its_scores(rng):
    check_huge_scores(rng, 3e9, shapes_of((), 6, 2, 1, 70, 32), float32)


@pytest.mark.large
@pytest.mark.float64
def test_huge_scores_in_double_precision(rng):
    check_huge_scores(rng, 3e19, shapes_of((), 1, 1, 4, 4, 2), float64)


@pytest.mark.large
def test_huge_scores_with_split_keys(rng):
    check_huge_scores(rng, 3e9, shapes_of((), 1, 1, 20, 1100, 32), float32)


@pytest.mark.large
@pytest.mark.parametrize("dtype", [float32, float16])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("operand", range(4), ids=["query", "key", "value", "grad"])
def test_a_nonfinite_line_reaches_only_those_that_a_causal_mask_lets_it(operand, poison, dtype, rng):
    operands, line = [normal(rng, 2, 70, 32, dtype=dtype) for _ in range(4)], 37
    expected = expected_passes(*operands, is_causal=True)
    operands[operand][1, line] = poison
    found = passes(*operands, is_causal=True)
    if operand in (1, 2):
        assert not np.isfinite(found[0].numpy()[1, line:]).any()
        spared = dict.fromkeys((0, 1), slice(line))
    else:
        assert not np.isfinite(found[3].numpy()[1, : line + 1]).any()
        spared = dict.fromkeys(range(4), slice(line + 1, None))
    for at, lines in spared.items():
        assert_close(found[at][:, lines], expected[at][:, lines], dtype)
    for got, each in zip(found[:4], expected, strict=False):
        assert_close(got[0], each[0], dtype)


@pytest.mark.parametrize("as_bias", [False, True])
def test_masked_keys_and_empty_rows_may_hold_anything(as_bias, rng):
    query, key, value, grad = (normal(rng, *shape) for shape in (*shapes_of((), 2, 1, 5, 7, 6, 5), (2, 5, 5)))
    mask = np.outer(np.arange(5) != 2, np.arange(7) % 3 != 1)
    bias = normal(rng, 2, 5, 7)
    expected = expected_passes(query, key, value, grad, mask, bias, softcap=2.0)
    query[:, 2] = grad[:, 2] = key[:, 1] = value[:, 4] = np.nan
    key[:, 4], value[:, 1] = np.inf, -np.inf
    options = {"attn_bias": np.where(mask, bias, -np.inf), "attn_mask": mask | True}
    options = options if as_bias else {"attn_bias": bias, "attn_mask": mask}
    for got, each in zip(passes(query, key, value, grad, softcap=2.0, **options), expected, strict=True):
        assert_close(got, each)


@pytest.mark.host
def test_the_lowest_finite_bias_does_not_hide_a_nan():
    ones, bias = np.ones((2, 1), float32), np.array([[0, np.finfo(float32).min]], float32)
    output = dnn.attention(ones[:1], ones, np.array([[1], [np.nan]], float32), attn_bias=bias)
    assert np.isnan(output.numpy()).all()


@pytest.mark.large
def test_an_infinite_value_gives_infinity(rng):
    query, key, value = (normal(rng, 2, 70, 32) for _ in range(3))
    value[:, -1] = np.inf
    assert np.all(dnn.attention(query, key, value).numpy() == np.inf)


@pytest.mark.large
def test_denormal_values_and_gradients_are_kept(rng):
    query, key, value, grad = (normal(rng, 2, 70, 32) for _ in range(4))
    for operands, at in (((value * 1e-39, grad), 0), ((value, grad * 1e-39), 3), ((value, grad * 1e-39), 1)):
        found, expected = (run(query, key, *operands)[at] for run in (passes, expected_passes))
        np.testing.assert_allclose(found.numpy(), expected, atol=1e-42)


@pytest.mark.host
def test_a_tiny_weight_counts_beside_a_huge_value():
    query, key, value = np.ones((1, 1), float32), float32.type([[0], [-75]]), float32.type([[0], [1e30]])
    assert_close(dnn.attention(query, key, value), [[math.exp(-75) * 1e30]])


@pytest.mark.host
def test_the_sum_over_millions_of_keys_does_not_stall():
    key, value = (rk.full((1, 1), number).expand((2**22, 1)) for number in (0.0, 0.1))
    assert_close(dnn.attention(rk.zeros((1, 1)), key, value), [[0.1]])


@pytest.mark.host
@pytest.mark.parametrize(
    ("query", "key", "dtype"), [((64, 1, 32), (64, 2**14, 32), float16), ((64, 2, 1, 16), (1, 2**14, 16), float32)]
)
def test_scratch_is_no_copy_of_a_long_cache(query, key, dtype, runtime):
    query, key = rk.ones(query, dtype), rk.ones(key, dtype)
    runtime.reset_peak()
    before = runtime.stats().bytes_in_use
    results = passes(query, key, key, query, needs=(True, dtype == float32, dtype == float32, False))
    sizes = sum(x.size * x.dtype.itemsize for x in (query, key, key, query, *results) if x is not None)
    assert runtime.stats().peak_bytes - before <= sizes + 2**26


@pytest.mark.large
def test_broadcast_keys_and_values_are_summed_in_place_when_memory_is_short(rng, monkeypatch):
    monkeypatch.setattr("ruda.dnn._attention.plan.SPARE_BYTES", 0)
    monkeypatch.setattr("ruda.dnn._attention.backward_plan.SPARE_BYTES", 0)
    check(rng, [(3, 4, 21, 16), (2, 33, 16), (3, 1, 33, 16)], is_causal=True)


@pytest.mark.host
@pytest.mark.parametrize(
    "options",
    [
        {"attn_mask": np.ones((2, 3), bool)},
        {"attn_bias": np.ones((2, 3), float32)},
        {"scale": 0.5},
        {"softcap": 2.0},
        {"is_causal": True},
        {"dropout_p": 0.5},
    ],
    ids=lambda options: next(iter(options)),
)
def test_the_backward_pass_refuses_to_go_without_an_option_of_the_forward_pass(options):
    query, key = rk.ones((2, 1)), rk.ones((3, 1))
    saved = dnn.attention_with_stats(query, key, key, seed=1, **options)
    with pytest.raises(OptionError, match=f"attention_backward: the forward pass was given {next(iter(options))};"):
        dnn.attention_backward(query, key, key, query, *saved, seed=1)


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


@pytest.mark.large
@pytest.mark.parametrize("dtype", [float32, pytest.param(float16, marks=pytest.mark.cuda)])
def test_no_scale_needs_a_kernel_or_a_plan_of_its_own(dtype, rng, runtime):
    def counts_after(scale):
        check(rng, shapes_of((), 2, 2, 70, 70, 32), dtype=dtype, is_causal=True, scale=scale)
        return runtime.stats().compiles, len(plans)

    assert len({counts_after(scale) for scale in (0.3, 1, np.float32(0.1), -0.2, 0.0, 1e-35)}) == 1


@pytest.mark.host
def test_no_soft_cap_dropout_rate_or_seed_needs_a_kernel_or_a_plan_of_its_own(runtime):
    def counts_after(softcap, dropout_p, seed):
        passes(x, x, x, x, softcap=softcap, dropout_p=dropout_p, seed=seed)
        return runtime.stats().compiles, len(plans)

    x = rk.ones((2, 1))
    assert len({counts_after(*numbers) for numbers in ((2.0, 0.1, 0), (30, 0.5, 2**64 - 1), (0.5, 1, np.int8(7)))}) == 1


@pytest.fixture
def replanned():
    """The test plans afresh, and its plans reach no other."""
    plans.clear()
    yield
    plans.clear()


@pytest.mark.large
@pytest.mark.usefixtures("replanned")
@pytest.mark.parametrize("dtype", [float32, pytest.param(float16, marks=pytest.mark.cuda)])
def test_each_pass_is_tuned_once_and_every_candidate_agrees(dtype, rng, runtime, monkeypatch, caplog):
    entries, before = [], runtime.stats().tunings
    monkeypatch.setattr(_store, "load", lambda problem: None)
    monkeypatch.setattr(_store, "save", entries.append)
    monkeypatch.setattr(choice, "_TUNER", LocalTuner("attention", seconds=600))
    monkeypatch.setenv("RUDA_AUTOTUNE", "1")
    for length in (70, 69):
        check(rng, shapes_of((), 2, 2, length, 150, 32), dtype=dtype, is_causal=True, causal_align="bottom_right")
    assert runtime.stats().tunings == before + 2
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    has_mma = dtype == float16 and runtime.limits.capability >= 80
    for heuristic, *others in (entry.seconds for entry in entries):
        assert heuristic == "heuristic"
        assert len(others) >= 3
        assert {name.startswith("mma") for name in others} == {False, has_mma}


@pytest.mark.simulator
@pytest.mark.usefixtures("replanned")
def test_tensor_cores_that_fail_their_check_warn_and_are_passed_over(rng, monkeypatch, tmp_path):
    def swapped(self, acc, *rest, store=MmaTileOps.store):
        acc[0].reverse()
        store(self, acc, *rest)

    monkeypatch.setenv("RUDA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(MmaTileOps, "store", swapped)
    monkeypatch.setattr(forward.attention_forward, "_traces", {})
    monkeypatch.setattr(_trust, "_faults", {})
    operands = [normal(rng, 2, 70, 32, dtype=float16) for _ in range(3)]
    with pytest.warns(RuntimeWarning, match="mma for float16 attention of width 32 failed its check .*relative error"):
        output = dnn.attention(*operands, is_causal=True)
    assert_close(output, references.attention(*map(exact, operands), None, None, is_causal=True), float16)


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
