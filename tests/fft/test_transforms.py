"""The options of the transforms. The kernels that they lead to are in test_schedules.py."""

import gc
import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ruda.kernels as rk
from ruda import fft
from ruda.core import DTypeError, OptionError, ShapeError, bfloat16, float16, float32, float64
from ruda.kernels.plan import _cache
from tests.support.arrays import assert_same, layouts, normal, on_device, seeds
from tests.support.runtimes import twin
from tests.support.single_precision import supported
from tests.support.spectra import KINDS, assert_agrees, check, signal

pytestmark = pytest.mark.host
names, norms = st.sampled_from(KINDS), st.sampled_from([None, "backward", "ortho", "forward"])
sizes, precisions = st.integers(2, 40), st.sampled_from([float32, float64]).map(supported)
many = settings(max_examples=5 * settings().max_examples)


@many
@given(
    seeds, names, st.lists(sizes, min_size=1, max_size=3), st.none() | st.integers(1, 70), norms, layouts, precisions
)
def test_one_axis_of_any_view(rng, name, shape, n, norm, layout, dtype):
    axis = int(rng.integers(-len(shape), len(shape)))
    check(name, signal(rng, name, *shape, dtype=dtype), n, axis, norm, layout=layout)


@many
@given(
    seeds, names, st.tuples(sizes, sizes, sizes), st.lists(st.integers(-3, 2), min_size=1, max_size=3), norms, layouts
)
def test_several_axes_in_any_order_and_with_repeats(rng, name, shape, axes, norm, layout):
    lengths = rng.integers(1, 30, len(axes)).tolist()
    check(f"{name}n", signal(rng, name, *shape), lengths, axes, norm, layout=layout)


@pytest.mark.parametrize("name", KINDS)
def test_the_default_axes_and_lengths(name, rng):
    x = signal(rng, name, 3, 4, 6)
    for suffix in ("", "2", "n"):
        check(name + suffix, x)
    assert_agrees(getattr(fft, f"{name}n")(x, (-1, 5)), getattr(np.fft, f"{name}n")(x, (4, 5), (1, 2)))


def test_no_axes_leave_the_values_alone(rng):
    x = signal(rng, "fft", 3)
    assert_same(fft.fftn(x, axes=()), x)


@pytest.mark.parametrize("dtype", [float32, float16, bfloat16, np.int16], ids=str)
def test_real_half_and_integer_operands_give_single_precision(dtype, rng):
    x = (100 * normal(rng, 3, 20)).astype(dtype)
    for name in KINDS:
        check(name, x, 18)


def test_overlapping_frames_and_repeated_lines(rng):
    x = normal(rng, 700)
    frames = np.lib.stride_tricks.sliding_window_view(x, 64)[::17].astype(float64)
    assert_agrees(fft.rfft(rk.asarray(x).as_strided(frames.shape, (17, 1))), np.fft.rfft(frames))
    assert_agrees(fft.fft2(rk.asarray(x[:20]).expand(18, 20)), np.fft.fft2(np.tile(x[:20], (18, 1)).astype(float64)))


def test_a_result_keeps_the_order_of_the_axes(rng):
    assert fft.rfft2(on_device(normal(rng, 2, 3, 4, 6), "channels_last")).strides == (48, 1, 12, 3)


def test_empty_operands():
    assert fft.rfft2(np.zeros((0, 4, 6), float32)).shape == (0, 4, 4)
    assert_same(fft.fft(np.zeros((2, 0), float32), 3), np.zeros((2, 3), np.complex64))


@pytest.mark.parametrize("n", [32, 33, 74])
@pytest.mark.parametrize("name", KINDS)
def test_a_line_is_not_spoiled_by_its_neighbours(name, n, rng):
    x = signal(rng, name, 4, n)
    x[0, 3], x[2, 1], x[3] = np.nan, np.inf, 1e30
    result = getattr(fft, name)(x, n)
    assert_agrees(result[1], getattr(np.fft, name)(x[1].astype(np.result_type(x, float64)), n))
    assert not np.isfinite(result.numpy()[[0, 2]]).all(1).any()


@pytest.mark.parametrize("n", [1, 2, 7, 74, 8192, 3**9, 2**16])
def test_irfft_ignores_the_imaginary_parts_at_the_edges(n):
    spectrum = np.zeros(n // 2 + 1, np.complex64)
    spectrum[-1] = complex(0, np.inf if n % 2 == 0 else 0)
    spectrum[0] = n + 500j
    assert_agrees(fft.irfft(spectrum, n), np.ones(n))


@given(seeds, st.tuples(sizes, sizes), st.none() | st.integers(1, 70), st.integers(0, 1), norms, layouts, layouts)
def test_a_split_spectrum(rng, shape, n, axis, norm, layout, other_layout):
    x, y, options = normal(rng, *shape), normal(rng, *shape), {"n": n, "axis": axis, "norm": norm}
    real, imag = fft.rfft_split(on_device(x, layout), **options)
    assert_agrees(real + 1j * imag, np.fft.rfft(x.astype(float64), **options))
    back = fft.irfft_split(on_device(x, layout), on_device(y, other_layout), **options)
    assert_agrees(back, np.fft.irfft(x + 1j * y.astype(float64), **options))


@pytest.mark.parametrize("name", ["rfft", "irfft"])
@pytest.mark.parametrize(
    ("size", "n", "axis", "norm"),
    [
        (12, None, 1, None),
        (9, 15, 0, "ortho"),
        (20, 6, 1, "forward"),
        (5, 37, 1, None),
        (3, 1, 0, None),
        (9000, 2**14, 1, None),
    ],
)
def test_gradients_are_pytorchs(name, size, n, axis, norm, rng):
    x = signal(rng, name, *((size, 3), (3, size))[axis])
    leaf = torch.from_numpy(x.astype(np.result_type(x, float64))).requires_grad_()
    y = getattr(torch.fft, name)(leaf, n, axis, norm)
    grad = signal(rng, "fft" if y.is_complex() else "rfft", *y.shape)
    y.backward(torch.from_numpy(grad).to(y.dtype))
    assert_agrees(getattr(fft, f"{name}_backward")(x, grad, n=n, axis=axis, norm=norm), leaf.grad.numpy())


def test_a_gradient_has_the_type_of_its_operand():
    assert_same(fft.rfft_backward(np.zeros(4, float16), np.ones(3, np.complex64)), np.array([3, 0, 1, 0], float16))


@given(seeds, names, layouts)
def test_out_may_be_any_view(rng, name, layout):
    x = signal(rng, name, 18, 20)
    expected = getattr(np.fft, f"{name}2")(x.astype(np.result_type(x, float64)))
    out = on_device(np.zeros(expected.shape, float32 if name == "irfft" else np.complex64), layout)
    assert getattr(fft, f"{name}2")(x, out=out) is out
    assert_agrees(out, expected)


def test_out_may_overlap_the_operand_or_have_another_precision(rng):
    host = signal(rng, "fft", 41, 24)
    x, y, wide = rk.asarray(host), rk.asarray(host), rk.empty((41, 24), supported(np.dtype(complex)))
    assert_agrees(fft.fft2(x, out=x), np.fft.fft2(host.astype(complex)))
    assert_agrees(fft.fft(y[:-1], out=y[1:]), np.fft.fft(host[:-1].astype(complex)))
    assert_same(fft.fft(host, out=wide), fft.fft(host).numpy().astype(wide.dtype))


def test_a_real_transform_may_overwrite_its_operand(rng):
    host = normal(rng, 37, 24)
    x = rk.asarray(host)
    assert fft.irfft(x, 24, out=x) is x
    assert_agrees(x, np.fft.irfft(host.astype(float64), 24))


@pytest.mark.parametrize("axes", [None, 1, (0, -1)])
def test_shifts(axes, rng):
    x = normal(rng, 5, 4, 3)
    assert_same(fft.fftshift(x, axes), np.fft.fftshift(x, axes))
    assert_same(fft.ifftshift(x, axes), np.fft.ifftshift(x, axes))


@pytest.mark.parametrize("n", [1, 2, 9, 10])
def test_frequencies(n):
    assert_agrees(fft.fftfreq(n, 0.1), np.fft.fftfreq(n, 0.1))
    assert_agrees(fft.rfftfreq(n, 0.1, dtype=supported(float64)), np.fft.rfftfreq(n, 0.1), supported(float64))


def test_the_next_fast_length_has_only_small_factors():
    assert [fft.next_fast_len(target, real) for target in (0, 1) for real in (False, True)] == [0, 0, 1, 1]  # as SciPy
    smooth = [n for n in range(1, 1100) if 210**11 % n == 0]
    for target in range(2, 1026):
        assert fft.next_fast_len(target) == min(n for n in smooth if n >= target)
        assert fft.next_fast_len(target, real=True) == min(n for n in smooth if n >= target and n % 2 == 0)


@pytest.mark.parametrize(("bound", "value"), [("MOST_PLANS", 2), ("MOST_CONSTANT_BYTES", 100_000)])
def test_old_plans_give_their_tables_back(bound, value, runtime, monkeypatch):
    monkeypatch.setattr(_cache, bound, value)
    fft.fft(np.ones(4, float32))
    gc.collect()
    before = runtime.stats().bytes_in_use
    for n in range(500, 540):
        fft.fft(np.ones(4, float32), n)
    assert runtime.stats().bytes_in_use - before < 150_000


def test_double_precision_needs_a_device_that_has_it(runtime):
    with rk.use(twin(runtime, float64=False)), pytest.raises(DTypeError, match="cast to single precision"):
        fft.fft(np.ones(4))


X, Z = np.ones((2, 6), float32), np.ones((2, 6), np.complex64)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fft.fft(X, 0), ShapeError, "fft: n must be at least 1, got 0"),
        (lambda: fft.ifft(X, 4.0), ShapeError, "ifft: n must be an integer, got 4.0"),
        (lambda: fft.irfft(Z[:, :1]), ShapeError, "irfft: axis 1 of shape (2, 1) gives a length of 0; pass n"),
        (lambda: fft.fft(X, axis=2), IndexError, "fft: axis 2 is out of range for a tensor with 2 axes"),
        (lambda: fft.fft(1.0), IndexError, "fft: axis -1 is out of range for a tensor with 0 axes"),
        (lambda: fft.rfft(X, norm="unit"), OptionError, '"ortho" or "forward", got \'unit\''),
        (lambda: fft.rfft(Z), DTypeError, "rfft: x must be real, got complex64; take its .real, or call fft"),
        (lambda: fft.fft2(X, (3,)), ShapeError, "fft2: s (3,) needs one length for each of the axes (0, 1)"),
        (lambda: fft.fftn(X, (3, -2)), ShapeError, "fftn: each length in s must be at least 1, got -2"),
        (lambda: fft.rfftn(X, axes=()), ShapeError, "rfftn: needs at least one axis"),
        (lambda: fft.fft(X, 2**60), MemoryError, "fft: a result of shape"),
        (lambda: fft.fft(X, out=Z), DTypeError, "fft: out must be a tensor or a device array"),
        (
            lambda: fft.rfft(X, out=rk.asarray(Z)),
            ShapeError,
            "rfft: out must have the result's shape (2, 4), got (2, 6)",
        ),
        (lambda: fft.fft(X, out=rk.asarray(X)), DTypeError, "fft: the result is complex64, which cannot be stored"),
        (
            lambda: fft.fft(X, out=rk.asarray(Z[0]).expand(2, 6)),
            ShapeError,
            "fft: cannot write to a view that overlaps",
        ),
        (lambda: fft.irfft_split(X, X[:1]), ShapeError, "irfft_split: imag must have the shape of real, (2, 6)"),
        (lambda: fft.irfft_split(X, Z), DTypeError, "irfft_split: imag must be real"),
        (lambda: fft.rfft_backward(X, Z), ShapeError, "rfft_backward: grad must have the result's shape (2, 4)"),
        (lambda: fft.irfft_backward(Z, Z, n=6), DTypeError, "irfft_backward: grad must be real"),
        (lambda: fft.rfft_backward([1, 2], Z[0, :2]), DTypeError, "rfft_backward: x is int64, which has no gradient"),
        (lambda: fft.fftfreq(0), ShapeError, "fftfreq: n must be at least 1"),
        (lambda: fft.rfftfreq(4, 0), OptionError, "rfftfreq: d, the spacing of the samples, must be"),
        (lambda: fft.next_fast_len(-1), ShapeError, "next_fast_len: target must be at least 0"),
    ],
)
def test_bad_arguments_are_refused_before_any_launch(call, error, message, runtime):
    before = runtime.stats().launches
    with pytest.raises(error, match=re.escape(message)):
        call()
    assert runtime.stats().launches == before
