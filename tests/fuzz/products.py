"""Cases for the operators that are built on a matrix product."""

import functools
import math
import re

import numpy as np
import torch
from torch.nn import functional as F

from ruda import dnn
from ruda.core import ConvOptions, ConvSetupError, ConvTransposeOptions
from tests.fuzz.outliers import NONFINITE, agree_in_windows, rough, with_magnitudes
from tests.fuzz.trial import (
    BOOL,
    COMPLEX,
    FLOATS,
    INTEGERS,
    agree,
    agree_as_needed,
    agree_loosely,
    at_least_single,
    covers,
    is_float,
    wide,
)
from tests.support import references
from tests.support.arrays import exact
from tests.support.convolutions import convolve, convolve_transposed

ACTIVATIONS = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "silu": F.silu,
    "sigmoid": F.sigmoid,
    "tanh": F.tanh,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}


def _activation(trial):
    return trial.choice(ACTIVATIONS) if trial.chance() and not trial.has_specials else None


def _bias(trial, size, dtype):
    return trial.maybe((size,), trial.choice([dtype, at_least_single(dtype)]))


@covers("dnn", "matmul")
def matmul(trial, name):
    dtype, (m, k, n) = trial.choice(FLOATS), trial.shape(3, 30 * trial.budget)
    batch = trial.shape(trial.integer(0, 2), 12)
    if trial.chance(0.1):
        batch, m, n = (trial.integer(64, 99),), trial.integer(1, 4), trial.integer(1, 4)
    dtype = dtype if trial.chance(0.7) else trial.choice([*INTEGERS, *BOOL, *COMPLEX, *COMPLEX])
    make = trial.extremes if dtype in INTEGERS else trial.floats
    a = make((k,) if trial.chance(0.1) else (*trial.broadcastable(batch), m, k), dtype)
    b = make((k,) if trial.chance(0.1) else (*trial.broadcastable(batch), k, n), dtype)
    if not is_float(dtype):
        return agree(trial.call(a, b), wide(a) @ wide(b) if dtype in COMPLEX else a @ b, dtype, floor=trial.sum_of(k))
    out_dtype = trial.choice([None, at_least_single(dtype)])
    a, b = (rough(trial, a), b) if trial.chance() else (a, rough(trial, b))
    expected, magnitudes = wide(a) @ wide(b), abs(wide(a)) @ abs(wide(b))
    agree_in_windows(trial.call(a, b, out_dtype=out_dtype), expected, magnitudes, out_dtype or dtype, trial.sum_of(k))


@covers("dnn", "gemm")
def gemm(trial, name):
    dtype, (*batch, m, k, n) = trial.choice(FLOATS), trial.shape(trial.integer(3, 4), 30 * trial.budget)
    a, b, c = trial.floats((*batch, m, k), dtype), trial.array((k, n), dtype), _bias(trial, n, dtype)
    alpha, beta = trial.choice([1, -0.5, 0.125]), trial.choice([1, -2.0])
    expected = alpha * (exact(a) @ exact(b)) + (0 if c is None else beta * exact(c))
    agree(trial.call(a, b, c, alpha=alpha, beta=beta), expected, dtype, floor=trial.sum_of(k))


@covers("dnn", "solve_triangular")
def solve_triangular(trial, name):
    dtype, (n, k) = trial.choice(FLOATS), trial.shape(2, 5 * trial.budget)
    n, batch = min(n, 300), trial.shape(trial.integer(0, 2), 12)
    options = {option: trial.chance() for option in ("upper", "left", "unitriangular")}
    # The diagonal dominates, so the solution is well conditioned. What must not be read is NaN.
    a = wide(trial.array((*trial.broadcastable(batch), n, n), dtype)) / (4 * n + 1)
    a = (a + np.diag(trial.rng.choice([-2, 1, 1.5], n))).astype(dtype)
    is_read = np.tri(n, k=-options["unitriangular"], dtype=bool)
    b = trial.array((*trial.broadcastable(batch), *((n, k) if options["left"] else (k, n))), dtype)
    got = trial.call(np.where(is_read.T if options["upper"] else is_read, a, np.nan).astype(dtype), b, **options)
    agree(got, torch.linalg.solve_triangular(exact(a), exact(b), **options), dtype)


@covers("dnn", "linear linear_backward")
def linear(trial, name):
    dtype, (*batch, k, n) = trial.choice(FLOATS), trial.shape(trial.integer(2, 4), 30 * trial.budget)
    x, weight, bias = trial.floats((*batch, k), dtype), trial.array((n, k), dtype), _bias(trial, n, dtype)
    if name == "linear":
        activation = _activation(trial)
        expected = ACTIVATIONS[activation](F.linear(exact(x), exact(weight), exact(bias)))
        return agree(trial.call(x, weight, bias, activation=activation), expected, dtype, floor=trial.sum_of(k))
    _, grad, expected = trial.differentiate(F.linear, x, weight, np.zeros(n))
    needs, floor = trial.needs(3), trial.sum_of(max(n, math.prod(batch)))
    agree_as_needed(trial.call(x, weight, grad, needs=needs), expected, [dtype] * 3, needs, floor)


def _geometry(trial, rank, is_transposed):
    """The shapes of `x` and of the weight, and the options."""
    is_plain = trial.chance(0.4)
    kernel = (trial.choice([1, 3, 3]),) * rank if is_plain else trial.integers(rank, 1, 4 if rank > 1 else 9)
    stride, dilation = (trial.integers(rank, 1, 1 if is_plain or trial.chance(0.4) else 3) for _ in range(2))
    groups = trial.choice([1, 1, 1, 2, 3, trial.size(70)])
    inputs, outputs = (1 if groups > 3 and trial.chance(0.7) else trial.size(max(140 // groups, 3)) for _ in range(2))
    batch, *extra = trial.shape(rank + 1, max(min(trial.budget, 300_000 // (groups * inputs)) // 10, 2), empty=0)
    padding = tuple(trial.integers(2, 0, 3) if trial.chance(0.3) else trial.integers(1, 0, 2) * 2 for _ in kernel)
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    spans = [d * (k - 1) + 1 for k, d in zip(kernel, dilation, strict=True)]
    if is_transposed:
        options["output_padding"] = tuple(
            trial.integer(0, max(each) - 1) for each in zip(stride, dilation, strict=True)
        )
        least = [-(-max(sum(p) + 1 - span, 0) // s) + 1 for p, span, s in zip(padding, spans, stride, strict=True)]
    else:
        least = [max(span - sum(p), 1) for p, span in zip(padding, spans, strict=True)]
    size = [n + more - 1 for n, more in zip(least, extra, strict=True)]
    weight = (groups * inputs, outputs) if is_transposed else (groups * outputs, inputs)
    return (min(batch, 9), groups * inputs, *size), (*weight, *kernel), options


def _with_strategy(trial, call):
    try:
        return call(strategy=trial.choice([None, None, "implicit_gemm", "direct", "winograd", "winograd", "col2im"]))
    except ConvSetupError:
        return call(strategy="implicit_gemm")


def _roughened(trial, operands, read, is_transposed):
    """One of the two operands that are `read` gets outliers or specials.

    Specials stay out of one that the padding is multiplied by, where PyTorch's own types disagree.
    """
    name, padded = trial.choice(read), "grad" if is_transposed else "x"
    specials = () if padded in read and name != padded else NONFINITE
    return operands | {name: rough(trial, operands[name], specials)}


@covers("dnn", "prepare_conv conv{}d conv{}d_x_backward conv{}d_weight_backward")
@covers("dnn", "conv_transpose{}d conv_transpose{}d_x_backward conv_transpose{}d_weight_backward")
@covers("dnn.convolution", "conv_forward conv_transpose_forward conv_data_backward conv_weight_backward")
def convolutions(trial, name):
    digit, is_transposed, dtype = re.search(r"\d", name), "transpose" in name, trial.choice(FLOATS)
    x_shape, weight_shape, options = _geometry(trial, int(digit[0]) if digit else trial.integer(1, 3), is_transposed)
    x, weight = trial.array(x_shape, dtype), trial.array(weight_shape, dtype)
    bias = _bias(trial, weight_shape[1] * options["groups"] if is_transposed else weight_shape[0], dtype)
    reference = functools.partial(convolve_transposed if is_transposed else convolve, **options)
    operands = {"x": x, "weight": weight, "grad": trial.array(tuple(reference(exact(x), exact(weight)).shape), dtype)}
    unread = "weight" if name.endswith("weight_backward") else "x" if name.endswith("backward") else "grad"
    x, weight, grad = _roughened(trial, operands, [each for each in operands if each != unread], is_transposed).values()
    floor = trial.sum_of(grad[:, 0].size if unread == "weight" else weight.size // weight_shape[0])
    generic = (ConvTransposeOptions if is_transposed else ConvOptions)(**options)
    if unread == "grad":
        args = x, weight, bias
        expected, magnitudes = with_magnitudes(reference, *args)
    else:
        args = (
            (x, weight, grad) if digit else (x, grad, weight_shape) if unread == "weight" else (grad, weight, x_shape)
        )
        expected, magnitudes = with_magnitudes(reference, x, weight, grad=grad, by=int(unread == "weight"))
    args, options = (args, options) if digit or name == "prepare_conv" else ((*args, generic), {})
    if not is_transposed and not name.endswith("backward"):
        residual, activation = trial.maybe(tuple(expected.shape), dtype), _activation(trial)
        expected = ACTIVATIONS[activation](expected if residual is None else expected + exact(residual))
        magnitudes = magnitudes if residual is None else magnitudes + abs(wide(residual))
        options |= {"residual": residual, "activation": activation}

    def call(strategy):
        if name != "prepare_conv":
            return trial.call(*args, strategy=strategy, **options)
        fixed = {key: value for key, value in options.items() if key != "residual"}
        return trial.call(x, residual=residual, operator=trial.call(weight, bias, strategy=strategy, **fixed))

    agree_in_windows(_with_strategy(trial, call), expected, magnitudes, dtype, floor)


@covers("dnn", "conv_bias_backward")
def bias_gradient(trial, name):
    grad = trial.floats(trial.shape(trial.integer(3, 5)), trial.choice(FLOATS))
    axes = (0, *range(2, grad.ndim))
    agree(trial.call(grad), wide(grad).sum(axes), grad.dtype, abs(wide(grad)).sum(axes))


@covers("dnn", "deform_conv2d deform_conv2d_backward")
def deformable(trial, name):
    (x_shape, weight_shape, options), dtype = _geometry(trial, 2, False), trial.choice(FLOATS)
    x_shape = (*x_shape[:2], *(min(n, 24) for n in x_shape[2:]))
    x, weight, bias = (
        trial.array(x_shape, dtype),
        trial.array(weight_shape, dtype),
        _bias(trial, weight_shape[0], dtype),
    )
    size = convolve(exact(x), exact(weight), **options).shape[2:]
    del options["groups"]
    pairs = math.prod(weight_shape[2:]) * trial.choice([n for n in range(1, 5) if x_shape[1] % n == 0])
    # Eighths of a pixel, so that float32 and float64 put each sample between the same pixels.
    offset = (np.round(12 * wide(trial.array((x_shape[0], 2 * pairs, *size), dtype, [1e3, -1e3]))) / 8).astype(dtype)
    operands = x, offset, weight, trial.maybe((x_shape[0], pairs, *size), dtype), bias
    expected, grad, gradients = trial.differentiate(functools.partial(references.deform_conv2d, **options), *operands)
    floor = trial.sum_of(max(weight[0].size, grad[:, 0].size))
    if name == "deform_conv2d":
        return agree(trial.call(*operands, **options), expected, dtype, floor=floor)
    needs, dtypes = trial.needs(5), [each if each is None else each.dtype for each in operands]
    agree_as_needed(trial.call(*operands, grad, needs=needs, **options), gradients, dtypes, needs, floor)


@covers("dnn", "attention attention_with_stats attention_backward")
def attention(trial, name):
    dtype, batch, key_heads = trial.choice(FLOATS), trial.shape(trial.integer(0, 2), 4), trial.integer(1, 3)
    heads, (queries, keys) = key_heads * trial.choice([1, 1, 2, 3]), trial.shape(2, min(10 * trial.budget, 40_000))
    width = trial.size(140)
    query, key = (
        trial.array((*batch, heads, queries, width), dtype),
        trial.array((*batch, key_heads, keys, width), dtype),
    )
    value = trial.array((*batch, key_heads, keys, trial.choice([width, trial.size(140)])), dtype)
    scores = (*batch, heads, queries, keys)
    mask = (
        trial.rng.random(trial.broadcastable(scores) or (1,)) < trial.choice([0.1, 0.8]) if trial.chance(0.4) else None
    )
    bias = trial.array(trial.broadcastable(scores), dtype) if trial.chance(0.4) else None
    options = {
        "scale": trial.choice([None, 0.05, -0.1]),
        "softcap": trial.choice([None, None, 2.0]),
        "is_causal": trial.chance(),
        "causal_align": trial.choice(["top_left", "bottom_right"]),
    }

    def reference(query, key, value, bias):
        return references.attention(query, key, value, mask, bias, **options)

    expected, grad, gradients = trial.differentiate(reference, query, key, value, bias)
    options = {"attn_mask": mask, "attn_bias": bias, **options}
    if name != "attention_backward":
        if trial.has_specials and query.size and mask is None and not options["is_causal"] and keys:
            query, place = np.array(query), tuple(map(trial.axis, query.shape))
            query[place], expected[place[:-1]] = np.nan, torch.nan
        result = trial.call(query, key, value, **options)
        return agree_loosely(result if name == "attention" else result.output, expected, dtype)
    saved, needs = trial.call(query, key, value, operator=dnn.attention_with_stats, **options), trial.needs(4)
    # The gradients start from the output as it was rounded, and each score's is a difference of two sums.
    floor = 2 * trial.sum_of(value.shape[-1] * max(queries, 1) * heads)
    found = trial.call(query, key, value, grad, *saved, needs=needs, **options)
    agree_as_needed(found, gradients, [dtype] * 4, needs, floor)
