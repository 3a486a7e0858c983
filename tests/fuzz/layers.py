"""Cases for norms, softmax and the losses."""

import math

import numpy as np
import torch
from torch.nn import functional as F

from ruda import dnn
from ruda.core import float32, float64
from tests.fuzz.trial import FLOATS, SIGNED, agree, agree_as_needed, agree_loosely, at_least_single, covers, wide
from tests.support.arrays import exact

EPS = 0.01


def _statistics(x, axes, is_centred):
    mean = x.mean(axes, keepdim=True) if is_centred else 0
    return mean, (((x - mean) ** 2).mean(axes, keepdim=True) + EPS).rsqrt()


def _far_from_one(trial, x, may_overflow):
    """With a mean far beyond the spread or, unless a variance is to be stored, with squares beyond float32."""
    if may_overflow and trial.chance():
        return x * x.dtype.type(trial.choice([3e30, 1e-25]))
    return x + x.dtype.type(1e3 if x.dtype == float64 else 1e5)


@covers(
    "dnn",
    " ".join(
        f"{n}_norm{form}" for n in ("layer", "rms", "group", "batch") for form in ("", "_with_stats", "_backward")
    ),
)
def norms(trial, name):
    kind, dtype = name.partition("_")[0], trial.choice(FLOATS)
    shape = trial.shape(trial.integer(1 + (kind in ("group", "batch")), 4), empty=0)
    x, running, fixed = trial.floats(shape, dtype), {}, None
    if kind in ("layer", "rms"):
        options = {"axis": trial.axis(x.ndim)}
        first = options["axis"] % x.ndim
        grouped, axes, spread = shape, tuple(range(first, x.ndim)), shape[first:]
    else:
        grouped, axes, spread = shape, (0, *range(2, x.ndim)), (shape[1], *[1] * (x.ndim - 2))
        options = {"training": x.size > shape[1] and trial.chance(0.7)}
    if kind == "group":
        options = {"groups": trial.choice([n for n in range(1, shape[1] + 1) if shape[1] % n == 0])}
        grouped, axes = (shape[0], options["groups"], -1), (2,)
    if options.get("training", True) and dtype in (float32, float64) and trial.chance(0.4):
        x = _far_from_one(trial, x, may_overflow=kind != "batch")
    own = trial.choice([dtype, at_least_single(dtype)])
    weight, bias = (trial.maybe(spread if "axis" in options else spread[:1], own) for _ in range(2))
    if kind == "batch":
        before = trial.array(spread[:1], own), abs(trial.array(spread[:1], own))
        running = {
            key: trial.view(np.array(each)) for key, each in zip(("running_mean", "running_var"), before, strict=True)
        }
        if not options["training"]:
            fixed = exact(before[0]).reshape(spread), (exact(before[1]) + EPS).rsqrt().reshape(spread)

    def reference(x, weight, bias):
        mean, rstd = fixed or _statistics(x.reshape(grouped), axes, kind != "rms")
        result = ((x.reshape(grouped) - mean) * rstd).reshape(shape)
        result = result if weight is None else result * weight.reshape(spread)
        return result if kind == "rms" else result + bias.reshape(spread)

    expected, grad, gradients = trial.differentiate(reference, x, weight, np.zeros(spread) if bias is None else bias)
    args = (x, weight) if kind == "rms" else (x, weight, bias)
    forward = trial.operator if name.endswith("norm") else getattr(dnn, f"{kind}_norm_with_stats")
    result = trial.call(*args, operator=forward, eps=EPS, **options, **running)
    output, *saved = [result] if name.endswith("norm") else result
    agree_loosely(output, expected, dtype)
    if options.get("training"):
        batch = wide(x).mean(axes), wide(x).var(axes, ddof=1)
        for tensor, old, new in zip(running.values(), before, batch, strict=True):
            agree_loosely(tensor, 0.9 * wide(old) + 0.1 * new, own)
    if name.endswith("stats") and not trial.has_specials:
        statistics = (fixed or _statistics(exact(x).reshape(grouped), axes, True if kind != "rms" else None))[
            -len(saved) :
        ]
        for got, each in zip(saved, statistics, strict=True):
            agree(got.reshape(-1), each.flatten(), at_least_single(dtype))
    if name.endswith("backward"):
        needs, parameter = trial.needs(len(args)), dtype if weight is None else own
        gradients[2] = gradients[2].reshape(spread if "axis" in options else spread[:1])
        found = trial.call(x, weight, grad, *saved, needs=needs, **options)
        floor = EPS**-0.5 + trial.sum_of(x.size / math.prod(spread))
        agree_as_needed(found, gradients[: len(args)], (dtype, parameter, parameter)[: len(args)], needs, floor)


def _with_huge_logits(trial, x):
    return (x * trial.choice([1, 1, 1, 3e5, 3e9])).astype(x.dtype) if x.dtype in (float32, float64) else x


@covers("dnn", "softmax log_softmax softmax_backward log_softmax_backward")
def softmax(trial, name):
    x = trial.array(trial.shape(trial.integer(1, 4)), trial.choice(FLOATS), [np.nan, np.inf, -np.inf, -np.inf, 1e3])
    x = _with_huge_logits(trial, x)
    axis, forward = trial.axis(x.ndim), name.removesuffix("_backward")
    expected = getattr(F, forward)(exact(x), axis).numpy()
    if name == forward:
        return agree(trial.call(x, axis), expected, x.dtype, floor=1.0 * (name == "log_softmax"))
    output, grad = expected.astype(x.dtype), trial.array(x.shape, x.dtype)
    y, dy = wide(output), wide(grad)
    expected = (
        y * (dy - (y * dy).sum(axis, keepdims=True))
        if forward == "softmax"
        else dy - np.exp(y) * dy.sum(axis, keepdims=True)
    )
    agree(trial.call(output, grad, axis=axis), expected, x.dtype)


@covers("dnn", "cross_entropy cross_entropy_backward")
def cross_entropy(trial, name):
    shape, dtype = trial.shape(trial.integer(2, 4), empty=0), trial.choice(FLOATS)
    if trial.chance(0.3):
        logits, target, ignored = trial.array(shape, dtype, [1e3]), trial.rng.random(shape).astype(dtype), -100
    else:
        logits = trial.array(shape, dtype, [-np.inf, 1e3] + [np.nan] * (name == "cross_entropy"))
        target, ignored = trial.rng.integers(0, shape[1], (shape[0], *shape[2:])), trial.choice([-100, 0])
        target[trial.rng.random(target.shape) < 0.2] = ignored
    logits = _with_huge_logits(trial, logits)
    labels = exact(target) if target.dtype == dtype else torch.from_numpy(target)
    expected, grad, (logits_grad,) = trial.differentiate(
        lambda x: F.cross_entropy(x, labels, ignore_index=ignored, reduction="none"), logits
    )
    if name == "cross_entropy":
        return agree_loosely(trial.call(logits, target, ignore_index=ignored), expected, dtype)
    # A row of nothing but -inf has no gradient, which PyTorch says with a NaN even if the row is ignored.
    got, is_defined = trial.call(logits, target, grad, ignore_index=ignored), ~logits_grad.isnan()
    agree(got, torch.where(is_defined, logits_grad, exact(got.numpy())), dtype)


@covers("dnn", "ctc_loss ctc_loss_backward ctc_alpha_beta")
def ctc(trial, name):
    (frames, batch), classes = trial.shape(2, min(trial.budget, 600), empty=0), 1 + trial.size(40)
    longest, blank, dtype = trial.size(max(frames // 2, 2)), trial.integer(0, classes - 1), trial.choice(FLOATS)
    log_probs = exact(trial.array((frames, batch, classes), dtype)).log_softmax(2).numpy().astype(dtype)
    targets = (blank + trial.rng.integers(1, classes, (batch, longest))) % classes
    lengths = trial.rng.integers(1, frames + 1, batch), trial.rng.integers(0, longest + 1, batch)
    if trial.chance(0.3):
        targets = targets[np.arange(longest) < lengths[1][:, None]]
    counts = [torch.from_numpy(each) for each in (targets, *lengths)]
    loss = F.ctc_loss(exact(log_probs), *counts, blank, "none")
    _, grad, (expected,) = trial.differentiate(lambda x: F.ctc_loss(x, *counts, blank, "none", True), log_probs)
    if trial.has_specials:
        log_probs[np.arange(frames)[:, None] >= lengths[0]] = trial.choice([np.nan, np.inf, 6e4])
    args = log_probs, *(each.astype(trial.choice(SIGNED[1:])) for each in (targets, *lengths))
    if name == "ctc_loss_backward":
        # A log-probability of a path has an error in proportion to its size, and the posterior inherits that.
        floor = 1 + float(loss.nan_to_num(posinf=0).max()) / 20
        return agree(trial.call(*args, grad, blank=blank), expected, dtype, floor=floor)
    result = trial.call(*args, blank=blank)
    agree(result if name == "ctc_loss" else result[2], loss, dtype)


@covers(
    "dnn", "embedding_bag embedding_bag_with_stats embedding_bag_weight_backward embedding_bag_sample_weights_backward"
)
def embedding_bag(trial, name):
    (height, width), dtype = trial.shape(2, empty=0), trial.choice(FLOATS)
    entries, count = trial.size(trial.budget // width), trial.size(40)
    mode = "sum" if "sample" in name else trial.choice(["sum", "mean", "max"])
    table, integers = trial.array((height, width), dtype), trial.choice(SIGNED[2:])
    indices = trial.rng.integers(0, height, entries).astype(integers)
    offsets = np.sort([0, *trial.rng.integers(0, entries + 1, count - 1)]).astype(integers)
    factors = trial.array((entries,), dtype) if "sample" in name or (mode == "sum" and trial.chance()) else None
    options = {"mode": mode, "padding_idx": trial.choice([None, trial.axis(height)])}

    def reference(table, factors):
        given = torch.from_numpy(indices), table, torch.from_numpy(offsets)
        return F.embedding_bag(*given, per_sample_weights=factors, **options)

    expected, grad, gradients = trial.differentiate(reference, table, factors)
    forward = trial.operator if name == "embedding_bag" else dnn.embedding_bag_with_stats
    result = trial.call(indices, table, offsets, factors, operator=forward, **options)
    output, *saved = [result] if name == "embedding_bag" else result
    agree(output, expected, dtype, floor=trial.sum_of(entries))
    if "sample" in name:
        found = trial.call(indices, table, grad, saved[0], padding_idx=options["padding_idx"])
        agree(found, gradients[1], dtype, floor=trial.sum_of(width))
    elif name.endswith("backward"):
        found = trial.call(indices, factors, grad, *saved, num_embeddings=height, **options)
        agree(found, gradients[0], dtype, floor=trial.sum_of(entries))
