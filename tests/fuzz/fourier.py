"""Cases for `ruda.fft`."""

import itertools

import numpy as np
import torch

from ruda.core import complex64, complex128, float32, float64
from tests.fuzz.trial import COMPLEX, EVERY, FLOATS, REAL, agree, covers, wide
from tests.support.arrays import assert_same

NORMS = (None, "backward", "forward", "ortho")


def _types(dtype):
    return (float64, complex128) if dtype in (float64, complex128) else (float32, complex64)


def _length(trial, own, name):
    """None, or a length to crop or pad to. One bin gives no default length."""
    return trial.size(2 * own + 3) if trial.chance(0.4) or (name.startswith("irfft") and own == 1) else None


@covers("fft", " ".join(f"{kind}fft{axes}" for kind in ("", "i", "r", "ir") for axes in ("", "2", "n")))
def transforms(trial, name):
    count = trial.integer(1, 3) if name.endswith("n") else 2 if name.endswith("2") else 1
    dtype = trial.choice(REAL if name.startswith("rfft") else (*EVERY, *COMPLEX * 8))
    x = trial.array(trial.shape(count + trial.integer(0, 2), empty=0), dtype)
    axes = tuple(trial.rng.permutation(x.ndim)[:count].tolist())
    lengths = [_length(trial, x.shape[axis], name) for axis in axes]
    if name.endswith("t"):
        options = lengths[0], axes[0] - x.ndim * trial.chance(), trial.choice(NORMS)
    else:
        sizes = [n or x.shape[axis] for n, axis in zip(lengths, axes, strict=True)]
        options = sizes if any(lengths) else None, axes, trial.choice(NORMS)
    size = None
    if trial.has_specials and dtype in (*FLOATS, *COMPLEX):
        x = np.array(x)
        x[tuple(0 if axis in axes else trial.axis(n) for axis, n in enumerate(x.shape))] = trial.choice(
            [np.nan, np.inf]
        )
    elif dtype in (float32, float64, *COMPLEX) and trial.chance(0.3):
        # Each transform of the batch has a size of its own, and is held to that.
        x = (x * 10.0 ** trial.rng.integers(-25, 26, [1 if a in axes else n for a, n in enumerate(x.shape)])).astype(
            dtype
        )
        size = abs(wide(x)).max(axes, keepdims=True)
    expected = getattr(np.fft, name)(wide(x), *options)
    result = _types(dtype)[not name.startswith("irfft")]
    out = {"out": trial.output(expected.shape, result)} if trial.chance(0.25) else {}
    spoiled = ~np.isfinite(expected).all(axes, keepdims=True)
    scale = None if size is None else np.maximum(abs(expected).max(axes, keepdims=True), 1e-3 * size)
    agree(trial.call(x, *options, **out), np.where(spoiled, np.nan, expected), result, scale, 1e-3, spoiled)


@covers("fft", "rfft_split irfft_split rfft_backward irfft_backward")
def parts_and_gradients(trial, name):
    real, whole = _types(trial.choice(FLOATS))
    x = trial.array(trial.shape(trial.integer(1, 3), empty=0), whole if name.startswith("i") else real)
    axis = trial.axis(x.ndim)
    options = {"n": _length(trial, x.shape[axis], name), "axis": axis, "norm": trial.choice(NORMS)}
    leaf = torch.from_numpy(wide(x)).requires_grad_()
    result = getattr(torch.fft, name.partition("_")[0])(leaf, *options.values())
    expected = result.detach().numpy()
    if name == "rfft_split":
        for got, part in zip(trial.call(x, **options), (expected.real, expected.imag), strict=True):
            agree(got, part, real, floor=abs(expected).max())
    elif name == "irfft_split":
        agree(trial.call(x.real, x.imag, **options), expected, real)
    else:
        grad = trial.array(expected.shape, real if name.startswith("i") else whole)
        result.backward(torch.from_numpy(wide(grad)))
        agree(trial.call(x, grad, **options), leaf.grad.resolve_conj(), x.dtype)


@covers("fft", "fftshift ifftshift")
def shifts(trial, name):
    x = trial.extremes(trial.shape(trial.integer(1, 4)), trial.choice(EVERY))
    axes = trial.axes(x.ndim)
    assert_same(trial.call(x, axes), getattr(np.fft, name)(x, axes))


@covers("fft", "fftfreq rfftfreq")
def frequencies(trial, name):
    n, spacing, dtype = trial.size(trial.budget), trial.choice([1.0, 0.01, -3.0]), trial.choice(FLOATS)
    expected = getattr(np.fft, name)(n, spacing)
    agree(trial.call(n, spacing, dtype=dtype), expected, dtype, abs(expected))


@covers("fft", "next_fast_len")
def next_fast_len(trial, name):
    target, real = trial.size(trial.budget), trial.chance()
    smooth = (n for n in itertools.count(target) if 210**20 % n == 0 and not (real and n % 2 and n > 1))
    assert trial.call(target, real) == next(smooth)
