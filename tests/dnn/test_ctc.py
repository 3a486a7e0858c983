import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

import ruda.kernels as rk
from ruda import dnn
from ruda.core import DTypeError, OptionError, ShapeError, bfloat16, float16, float32, float64
from tests.support.arrays import assert_close, assert_same, exact, layouts, normal, on_device, seeds


def emissions(rng, *shape, spread=1, dtype=float32):
    return F.log_softmax(spread * exact(normal(rng, *shape)), -1).numpy().astype(dtype)


def reference(log_probs, targets, frames, lengths, grad, blank=0, dtype=torch.float64):
    """The losses and the gradient, which is zero where the loss is infinite."""
    leaf = exact(log_probs).to(dtype).requires_grad_()
    arguments = (leaf, *(torch.tensor(np.asarray(each), dtype=torch.int64) for each in (targets, frames, lengths)))
    F.ctc_loss(*arguments, blank, "none", zero_infinity=True).backward(exact(grad).to(dtype))
    return F.ctc_loss(*arguments, blank, "none").detach().numpy(), leaf.grad.numpy()


@given(st.integers(1, 12), st.integers(1, 3), st.sampled_from([2, 3, 19]), st.booleans(), layouts, seeds)
def test_any_lengths_layout_and_blank(length, samples, classes, is_joined, layout, rng):
    log_probs, grad, blank = emissions(rng, length, samples, classes), normal(rng, samples), int(rng.integers(classes))
    frames, lengths = rng.integers(length // 2, length + 1, samples), rng.integers(0, 6, samples)
    targets = (rng.integers(1, classes, (samples, 5)) + blank) % classes
    losses, expected = reference(log_probs, targets, frames, lengths, grad, blank)
    is_used = np.arange(5) < lengths[:, None]
    targets = targets[is_used] if is_joined else np.where(is_used, targets, -7)
    operands = [on_device(each, layout) for each in (log_probs, targets, frames, lengths)]
    np.testing.assert_allclose(dnn.ctc_loss(*operands, blank=blank).numpy(), losses, rtol=1e-5)
    assert_close(dnn.ctc_loss(*operands, blank=blank, zero_infinity=True), np.where(np.isinf(losses), 0, losses))
    assert_close(dnn.ctc_loss_backward(*operands, on_device(grad, layout), blank=blank), expected)


@pytest.mark.large
@pytest.mark.parametrize("dtype", [bfloat16, float64])
def test_other_types(dtype, rng):
    log_probs, grad = emissions(rng, 30, 2, 20, dtype=dtype), normal(rng, 2, dtype=dtype)
    rest = rng.integers(1, 20, (2, 9), np.int32), np.array([30, 25], np.uint8), np.array([9, 4], np.int16)
    losses, expected = reference(log_probs, *rest, grad)
    assert_close(dnn.ctc_loss(log_probs, *rest), losses, dtype)
    assert_close(dnn.ctc_loss_backward(log_probs, *rest, grad), expected, dtype)


@pytest.mark.large
@pytest.mark.parametrize(("length", "labels", "spread"), [(1500, 600, 1), (300, 40, 100), (400, 1, 1)])
def test_long_targets_and_large_losses_are_as_accurate_as_pytorchs(length, labels, spread, rng):
    problem = emissions(rng, length, 2, 20, spread=spread), rng.integers(1, 20, (2, labels))
    problem += ([length, length - 9], [labels, labels // 2], np.ones(2, float32))
    ours = dnn.ctc_loss(*problem[:4]).numpy(), dnn.ctc_loss_backward(*problem).numpy()
    for got, single, double in zip(ours, reference(*problem, dtype=torch.float32), reference(*problem), strict=True):
        rounding = np.finfo(float32).eps * np.linalg.norm(double)
        assert np.linalg.norm(got - double) <= max(np.linalg.norm(single - double), rounding)


@pytest.mark.parametrize("length", [9, 16])
def test_a_lattice_that_does_not_fit_is_walked_in_stretches(length, rng, monkeypatch):
    monkeypatch.setattr("ruda.dnn._ctc.plan._SCRATCH_BYTES", 0)
    problem = emissions(rng, length, 4, 3), rng.integers(1, 3, (4, 6)), [length, length - 1, 4, 0], [4, 3, 2, 0]
    grad = normal(rng, 4)
    assert_close(dnn.ctc_loss_backward(*problem, grad), reference(*problem, grad)[1])


@pytest.mark.host
def test_the_lattice_of_a_long_recording_takes_little_memory(rng, runtime):
    problem = emissions(rng, 5000, 1, 4), rng.integers(1, 4, (1, 1200)), [4990], [1200], np.ones(1, float32)
    runtime.reset_peak()
    before = runtime.stats().bytes_in_use
    gradient = dnn.ctc_loss_backward(*problem)
    assert runtime.stats().peak_bytes - before <= 2**26
    single, double = reference(*problem, dtype=torch.float32)[1], reference(*problem)[1]
    assert np.linalg.norm(gradient.numpy() - double) <= np.linalg.norm(single - double)


def test_padding_frames_and_unused_classes_may_hold_anything(rng):
    log_probs, rest = emissions(rng, 6, 2, 4), ([[1, 2], [1, 3]], [4, 6], [2, 1])
    losses, expected = reference(log_probs, *rest, np.ones(2))
    log_probs[4:, 0], log_probs[1, 1, 3], expected[1, 1, 3] = [np.nan, np.inf, 1e30, -np.inf], np.nan, np.nan
    assert_close(dnn.ctc_loss(log_probs, *rest), losses)
    np.testing.assert_allclose(dnn.ctc_loss_backward(log_probs, *rest, [1.0, 1.0]).numpy(), expected, atol=1e-6)


def test_denormal_gradients_are_kept(rng):
    problem = emissions(rng, 6, 2, 4), [[1, 2], [1, 3]], [4, 6], [2, 1], np.full(2, 1e-39, float32)
    np.testing.assert_allclose(dnn.ctc_loss_backward(*problem).numpy(), reference(*problem)[1], atol=1e-43)


def test_a_label_is_checked_even_without_frames():
    with pytest.raises(IndexError, match="targets holds the label 3"):
        dnn.ctc_loss(np.zeros((0, 1, 3), float32), [[3]], [0], [1]).numpy()


def test_the_only_path_may_be_far_less_likely_than_a_dead_end():
    log_probs = np.tile(np.array([0, -500, -np.inf], float32), (3, 1, 1))
    assert dnn.ctc_loss(log_probs, [[1, 1]], [3], [2]).item() == 1000
    gradient = dnn.ctc_loss_backward(log_probs, [[1, 1]], [3], [2], [1.0])
    assert_close(gradient, [[[1, -1, 0]], [[0, 0, 0]], [[1, -1, 0]]])


def test_an_impossible_target_has_no_gradient():
    thirds = np.full((3, 2, 3), np.log(1 / 3), float32)
    operands = thirds, [[1, 1], [1, 1]], [2, 3], [2, 2]
    np.testing.assert_allclose(dnn.ctc_loss(*operands).numpy(), [np.inf, 3.295837], rtol=1e-6)
    gradient = dnn.ctc_loss_backward(*operands, [1.0, 1.0]).numpy()
    assert not gradient[:, 0].any()
    np.testing.assert_allclose(gradient[:, 1], 1 / 3 - np.eye(3)[[1, 0, 1]], atol=1e-6)


def test_a_nan_stays_in_its_sample(rng):
    log_probs = emissions(rng, 6, 2, 3)
    log_probs[2, 0, 1] = np.nan
    operands = log_probs, [[1, 2], [1, 2]], [6, 6], [2, 2]
    assert np.isnan(dnn.ctc_loss(*operands).numpy()).tolist() == [True, False]
    assert np.isnan(dnn.ctc_loss_backward(*operands, [1.0, 1.0]).numpy()).any((0, 2)).tolist() == [True, False]


def test_alpha_is_pytorchs_and_with_beta_gives_the_loss_at_every_frame(rng):
    log_probs, targets, frames, lengths = emissions(rng, 9, 3, 4), rng.integers(1, 4, (3, 3)), [9, 7, 4], [3, 2, 0]
    alpha, beta, nll = (each.numpy() for each in dnn.ctc_alpha_beta(log_probs, targets, frames, lengths))
    losses, expected = torch._ctc_loss(exact(log_probs), torch.tensor(targets), frames, lengths)
    np.testing.assert_allclose(nll, losses, rtol=1e-6)
    assert alpha.shape == beta.shape == (9, 3, 7)
    for n, (length, labels) in enumerate(zip(frames, lengths, strict=True)):
        inside = np.s_[:length, n, : 2 * labels + 1]
        np.testing.assert_allclose(alpha[inside], expected.transpose(0, 1)[inside], rtol=1e-5)
        classes = np.insert(targets[n, :labels], range(labels + 1), 0)
        through = np.logaddexp.reduce(alpha[inside] + beta[inside] - log_probs[:length, n, classes], 1)
        np.testing.assert_allclose(-through, losses[n].item(), rtol=1e-5)
        alpha[inside] = beta[inside] = -np.inf
    assert np.isneginf([alpha, beta]).all()


def test_no_frames_no_labels_and_no_samples():
    nothing = np.zeros((2, 0), np.int64)
    assert_same(dnn.ctc_loss(np.zeros((0, 2, 3), float32), [[1], [1]], [0, 0], [0, 1]), np.array([0, np.inf], float32))
    assert_same(dnn.ctc_loss(np.full((2, 2, 3), -1, float32), nothing, [2, 1], [0, 0]), np.array([2, 1], float32))
    empty = np.zeros((4, 0, 3), float32)
    assert dnn.ctc_loss_backward(empty, nothing.T, nothing[0], nothing[0], empty[0, :, 0]).shape == (4, 0, 3)


@pytest.mark.parametrize(
    ("targets", "frames", "lengths", "message"),
    [
        ([[1, 3], [1, 2]], [4, 4], [2, 2], "targets holds the label 3, but log_probs has 3 classes"),
        ([[1, 2], [-1, 2]], [4, 4], [2, 2], "targets holds the label -1"),
        ([[1, 2], [1, 2]], [4, 2**40], [2, 2], "input_lengths holds 1099511627776, but .* the 4 frames"),
        ([[1, 2], [1, 2]], [4, 4], [3, 2], "target_lengths holds 3, but targets has room for 0 to 2"),
        ([1, 2, 1], [4, 4], [2, 2], "target_lengths holds 2, but targets has room for 0 to 1"),
        ([1, 2, 1], [4, 4], [-(2**40), 2], "target_lengths holds -1099511627776"),
    ],
)
def test_a_value_out_of_range_is_raised_at_the_next_wait(targets, frames, lengths, message):
    dnn.ctc_loss_backward(np.zeros((4, 2, 3), float32), targets, frames, lengths, [1.0, 1.0])
    with pytest.raises(IndexError, match=f"ctc_loss_backward: {message}"):
        rk.synchronize()


@pytest.mark.host
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"log_probs": np.zeros((4, 3), float32)}, ShapeError, r"log_probs must have 3 axes, \[T, N, C\]"),
        ({"targets": [[1]]}, ShapeError, r"targets must be padded, \[2, S\]"),
        ({"targets": [[1.0], [1.0]]}, DTypeError, "targets is float32; it must hold integers"),
        ({"input_lengths": [4]}, ShapeError, r"input_lengths must have shape \(2,\)"),
        ({"grad": np.ones(2, float16)}, DTypeError, "grad is float16 but log_probs is float32"),
        ({"blank": 3}, OptionError, "blank must be one of the 3 classes"),
        ({"zero_infinity": 1}, OptionError, "zero_infinity must be True or False"),
    ],
)
def test_bad_input_is_named(changes, error, message):
    good = {"targets": [[1], [1]], "input_lengths": [4, 4], "target_lengths": [1, 1], "grad": [1.0, 1.0]}
    with pytest.raises(error, match=f"ctc_loss_backward: {message}"):
        dnn.ctc_loss_backward(**{"log_probs": np.zeros((4, 2, 3), float32), **good, **changes})
