"""Cases for pooling and resampling."""

import functools
import re

import numpy as np
from torch.nn import functional as F

from ruda.core import int32, int64
from tests.fuzz.outliers import agree_in_windows, rough, with_magnitudes
from tests.fuzz.trial import FLOATS, agree, agree_as_needed, agree_loosely, covers, wide
from tests.support.arrays import assert_same, exact
from tests.support.references import MATRICES, applied


def _images(trial, rank, least=None):
    batch, channels, *size = trial.shape(rank + 2, empty=0)
    return (batch, channels, *(n + more - 1 for n, more in zip(least or [1] * rank, size, strict=True)))


def _rank(name):
    return int(re.search(r"\d", name)[0])


def _check_maxima(trial, name, x, reference, args, options):
    """`reference` gives the maxima and their indices."""
    expected, indices = (each.numpy() for each in reference(exact(x)))
    dtype = trial.choice([int32, int64])
    if name.endswith("backward"):
        _, grad, (x_grad,) = trial.differentiate(lambda x: reference(x)[0], x)
        agree(trial.call(x, grad, indices.astype(dtype), **options), x_grad, x.dtype)
    elif name.endswith("indices"):
        result = trial.call(x, *args, index_dtype=dtype, **options)
        assert_same(result.output, expected.astype(x.dtype))
        assert_same(result.indices, indices.astype(dtype))
    else:
        assert_same(trial.call(x, *args, **options), expected.astype(x.dtype))


def _check_linear(trial, name, x, reference, args, options):
    """For an operator whose weights have one sign."""
    if not name.endswith("backward"):
        x = rough(trial, x)
        return agree_in_windows(trial.call(x, *args, **options), *with_magnitudes(reference, x), x.dtype)
    grad = rough(trial, trial.array(tuple(reference(exact(x)).shape), x.dtype))
    floor = trial.sum_of(max(grad.size / x.size, 1))
    agree_in_windows(trial.call(x, grad, **options), *with_magnitudes(reference, x, grad=grad), x.dtype, floor)


def _check_filter(trial, name, x, size, options):
    """PyTorch rounds the coordinates, so a weight of zero is only nearly that, and cannot meet an outlier."""
    expected, grad, (x_grad,) = trial.differentiate(lambda x: F.interpolate(x, size, **options), x)
    if name.endswith("backward"):
        return agree(trial.call(x, grad, **options), x_grad, x.dtype, floor=trial.sum_of(max(grad.size / x.size, 1)))
    agree(trial.call(x, size, **options), expected, x.dtype)


@covers(
    "dnn", "max_pool{}d max_pool{}d_with_indices max_pool{}d_with_indices_backward avg_pool{}d avg_pool{}d_backward"
)
def sliding(trial, name):
    rank, is_max = _rank(name), name.startswith("max")
    kernel = trial.choice([(2,) * rank, (3,) * rank, trial.integers(rank, 1, [40, 7, 4][rank - 1])])
    stride = trial.choice([kernel, (1,) * rank, (2,) * rank, trial.integers(rank, 1, 4)])
    dilation = trial.integers(rank, 1, 3 if is_max and trial.chance(0.3) else 1)
    padding = tuple(trial.integer(0, k // 2) for k in kernel)
    options = {"kernel_size": kernel, "stride": stride, "padding": padding, "ceil_mode": trial.chance()}
    # No window holds only padding, for which PyTorch's index is not defined.
    least = [d * (k - 1) + 1 for k, d in zip(kernel, dilation, strict=True)]
    x = trial.floats(_images(trial, rank, least), trial.choice(FLOATS))
    if is_max:
        options["dilation"] = dilation
        reference = functools.partial(getattr(F, f"max_pool{rank}d"), **options, return_indices=True)
        return _check_maxima(trial, name, x, reference, (), options)
    options["count_include_pad"] = trial.chance()
    if rank > 1 and trial.chance(0.2):
        options["divisor_override"] = trial.choice([3, -2])
    _check_linear(trial, name, x, functools.partial(getattr(F, f"avg_pool{rank}d"), **options), (), options)


def _resized(trial, x):
    return tuple(trial.choice([1, n, 2 * n, trial.size(2 * n + 3)]) for n in x.shape[2:])


@covers("dnn", "adaptive_avg_pool{}d adaptive_avg_pool{}d_backward")
@covers("dnn", "adaptive_max_pool{}d adaptive_max_pool{}d_with_indices adaptive_max_pool{}d_with_indices_backward")
def adaptive(trial, name):
    x = trial.floats(_images(trial, _rank(name)), trial.choice(FLOATS))
    size, pool = _resized(trial, x), getattr(F, name[: len("adaptive_max_pool1d")])
    if "max" in name:
        return _check_maxima(trial, name, x, lambda x: pool(x, size, True), (size,), {})
    _check_linear(trial, name, x, lambda x: pool(x, size), (size,), {})


@covers("dnn", "interpolate interpolate_backward")
def interpolate(trial, name):
    rank, dtype = trial.choice([1, 2, 2, 3]), trial.choice(FLOATS)
    mode = trial.choice([*MATRICES, "area", *[["linear"], ["bilinear", "bicubic"], ["trilinear"]][rank - 1] * 2])
    shape = tuple(min(n, 700) for n in _images(trial, rank))
    # An infinity with a weight of zero is NaN or nothing, by the order of the arithmetic.
    x = trial.floats(shape, dtype) if mode == "area" else trial.array(shape, dtype)
    size, options = _resized(trial, x), {"mode": mode}
    if mode in MATRICES:
        matrices = [MATRICES[mode](*axis, mode) for axis in zip(shape[2:], size, strict=True)]
        if name == "interpolate":
            return agree(trial.call(x, size, **options), applied(matrices, x), dtype)
        grad = trial.array((*shape[:2], *size), dtype)
        return agree(trial.call(x, grad, **options), applied([matrix.T for matrix in matrices], grad), dtype)
    if mode != "area":
        options |= {"align_corners": trial.chance(), "antialias": rank == 2 and min(size) > 1 and trial.chance()}
    if min(shape[2:]) > 4 and trial.chance(0.3):
        size, options["scale_factor"] = None, trial.choice([0.4, 1.7, 2.0])
    if mode != "area":
        return _check_filter(trial, name, x, size, options)
    _check_linear(trial, name, x, lambda x: F.interpolate(x, size, **options), (size,), options)


def _check_rough_samples(trial, name, operands, options):
    """The samples and the image's gradient, which are linear, with weights of one sign."""
    x, grid, grad = operands

    def reference(x):
        return F.grid_sample(x, exact(grid), **options)

    if name == "grid_sample":
        x = rough(trial, x)
        return agree_in_windows(trial.call(x, grid, **options), *with_magnitudes(reference, x), x.dtype)
    grad = rough(trial, grad)
    found = trial.call(x, grid, grad, needs=(True, False), **options).x
    agree_in_windows(found, *with_magnitudes(reference, x, grad=grad), x.dtype, trial.sum_of(grad[0, 0].size))


@covers("dnn", "grid_sample grid_sample_backward")
def grid_sample(trial, name):
    rank, dtype = trial.choice([2, 2, 3]), trial.choice(FLOATS)
    x = trial.array(tuple(min(n, 60) for n in _images(trial, rank)), dtype)
    points = (x.shape[0], *trial.shape(rank, min(trial.budget, 600), empty=0), rank)
    # Odd multiples of 1/128 are exact in every type, and lie on no pixel's edge or centre.
    grid = ((2 * np.clip(np.round(48 * wide(trial.array(points, dtype))), -120, 120) + 1) / 128).astype(dtype)
    options = {
        "mode": trial.choice(["bilinear", "nearest", *["bicubic"] * (rank == 2)]),
        "align_corners": trial.chance(),
        "padding_mode": trial.choice(["zeros", "border", "reflection"]),
    }
    reference = functools.partial(F.grid_sample, **options)
    expected, grad, gradients = trial.differentiate(reference, x, grid)
    if options["mode"] != "bicubic" and trial.chance():
        return _check_rough_samples(trial, name, (x, grid, grad), options)
    if name == "grid_sample":
        return agree_loosely(trial.call(x, grid, **options), expected, dtype)
    needs = trial.needs(2)
    floor = max(x.shape[2:]) * x.shape[1] ** 0.5 if needs[1] else 1.0
    agree_as_needed(trial.call(x, grid, grad, needs=needs, **options), gradients, [dtype] * 2, needs, floor)
