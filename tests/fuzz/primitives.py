"""Cases for reductions, scans, sorts, indexing and arranging."""

import math

import numpy as np

from ruda import prim
from ruda.core import bfloat16, complex64, float32, int64, uint64
from tests.fuzz.trial import BOOL, COMPLEX, EVERY, FLOATS, INTEGERS, REAL, SIGNED, agree, covers, is_float, wide
from tests.support.arrays import assert_same


def _summed(dtype):
    return dtype if is_float(dtype) or dtype in COMPLEX or dtype == uint64 else int64


def _ranked(trial, least=1, **options):
    return trial.shape(trial.integer(least, 4), **options)


def _factors(trial, shape, dtype):
    """Mostly 1 and -1, so that a product of any length stays in range, and its error small."""
    x = np.array(trial.floats(shape, dtype))
    kept = (trial.rng.random(shape) < 4 / max(x.size, 1)) | ~np.isfinite(wide(x))
    return np.where(kept, x, np.where(trial.rng.random(shape) < 0.9, 1, -1).astype(dtype))


def _magnified(trial, x):
    """In some trials every element is huge or tiny, so that its square is out of range, or a few are outliers."""
    if x.dtype not in (float32, bfloat16, complex64) or not x.size or trial.chance(0.4):
        return x
    if trial.chance():
        return (wide(x) * trial.choice([1e30, 1e20, 1e-25, 1e-30])).astype(x.dtype)
    return (wide(x) * np.where(trial.rng.random(x.shape) < 2 / x.size, trial.choice([1e6, 1e25]), 1)).astype(x.dtype)


def _product_in_order(x, axis, keepdims):
    return np.take(np.cumprod(x, axis), [-1] if keepdims else -1, axis)


def _seesawing(trial, x, axis):
    """Huge factors, each undone by the next along `axis`. Products of every other one are far out of range."""
    if x.dtype not in (float32, bfloat16, complex64) or not isinstance(axis, int) or trial.chance():
        return x
    signs = np.resize([1, -1], x.shape[axis])
    signs[len(signs) // 2 * 2 :] = 0
    return np.moveaxis(np.moveaxis(wide(x), axis, -1) * 2.0 ** (signs * trial.choice([70, -70])), -1, axis).astype(
        x.dtype
    )


@covers("prim", "sum mean prod cumsum cumprod")
def totals(trial, name):
    shape, dtype = trial.shape(), trial.choice(EVERY)
    x = _factors(trial, shape, dtype) if "prod" in name else trial.floats(shape, dtype)
    options = {"axis": trial.axes(x.ndim), "keepdims": trial.chance()}
    if name.startswith("cum"):
        options = {"axis": trial.axis(x.ndim) if x.ndim and trial.chance(0.8) else None}
    x = _seesawing(trial, x, options["axis"]) if "prod" in name else _magnified(trial, x)
    result = float32 if name == "mean" and dtype in INTEGERS + BOOL else _summed(dtype)
    reference, terms = getattr(np, name), wide(x.astype(result))
    if name == "prod" and isinstance(options["axis"], int) and x.size:
        reference = _product_in_order
    scale = abs(reference(abs(terms), **options))
    agree(trial.call(x, **options), reference(terms, **options), result, scale)


@covers("prim", "var std")
def spreads(trial, name):
    x = _magnified(trial, trial.floats(trial.shape(), trial.choice(EVERY)))
    options = {"axis": trial.axes(x.ndim), "keepdims": trial.chance(), "ddof": trial.integer(0, 1)}
    dtype = np.finfo(x.dtype).dtype if x.dtype in COMPLEX else x.dtype if is_float(x.dtype) else float32
    expected = getattr(np, name)(wide(x), **options)
    agree(trial.call(x, **options), expected, dtype, expected)


@covers("prim", "vector_norm")
def vector_norm(trial, name):
    x = _magnified(trial, trial.array(trial.shape(empty=0), trial.choice(EVERY)))
    options, order = (
        {"axis": trial.axes(x.ndim), "keepdims": trial.chance()},
        trial.choice([0, 1, 2, 2, 3, 1.5, np.inf]),
    )
    sizes = abs(x.astype(complex))
    if order == np.inf:
        expected = sizes.max(**options)
    else:
        expected = (sizes**order).sum(**options) ** (1 / order) if order else (sizes != 0).sum(**options) * 1.0
    dtype = np.finfo(x.dtype).dtype if x.dtype in COMPLEX else x.dtype if is_float(x.dtype) else float32
    agree(trial.call(x, ord=order, **options), expected, dtype, expected)


@covers("prim", "logsumexp logcumsumexp")
def sums_of_exponentials(trial, name):
    x = trial.array(_ranked(trial, empty=0), trial.choice(FLOATS), [-np.inf, 200, -200])
    axis, add = trial.axis(x.ndim), np.logaddexp.reduce if name == "logsumexp" else np.logaddexp.accumulate
    agree(trial.call(x, axis), add(wide(x), axis), x.dtype)


@covers("prim", "min max any all argmin argmax cummin cummax")
def extremes(trial, name):
    x = trial.extremes(trial.shape(empty=0.05 * (name in ("any", "all"))), trial.choice(REAL))
    axis = trial.axis(x.ndim) if x.ndim and trial.chance(0.8) else None
    if name.startswith("cum"):
        scan = np.minimum.accumulate if name == "cummin" else np.maximum.accumulate
        return agree(trial.call(x, axis), scan(wide(x).ravel()) if axis is None else scan(wide(x), axis), x.dtype, 0)
    options = {"axis": axis if name.startswith("arg") else trial.axes(x.ndim), "keepdims": trial.chance()}
    expected = np.asarray(getattr(np, name)(wide(x), **options))
    agree(trial.call(x, **options), expected, x.dtype if name in ("min", "max") else expected.dtype, 0)


def _latest(a, b):
    return prim.where(b != 0, b, a)


def _filled(x, axis):
    """What a scan with `_latest` gives. It does not commute, so it shows any change of order."""
    places = np.arange(x.shape[axis]).reshape([-1 if each == axis % x.ndim else 1 for each in range(x.ndim)])
    return np.take_along_axis(x, np.maximum.accumulate(np.where(wide(x) != 0, places, 0), axis), axis)


@covers("prim", "reduce scan")
def own_operators(trial, name):
    x = np.array(trial.array(_ranked(trial, empty=0), trial.choice(REAL)))
    x[trial.rng.random(x.shape) < trial.choice([0.5, 0.999])] = 0
    axis, exclusive, reverse = trial.axis(x.ndim), trial.chance(), trial.chance()
    if name == "reduce":
        if trial.chance(0.3):
            return assert_same(trial.call(x, _latest, 0), _filled(x.ravel(), 0)[-1])
        return assert_same(trial.call(x, _latest, 0, axis), np.take(_filled(x, axis), -1, axis))
    expected = _filled(np.flip(x, axis) if reverse else x, axis)
    if exclusive:
        expected = np.roll(expected, 1, axis)
        np.moveaxis(expected, axis, 0)[0] = 0
    result = trial.call(x, _latest, 0, axis, exclusive=exclusive, reverse=reverse)
    assert_same(result, np.flip(expected, axis) if reverse else expected)


@covers("prim", "sort argsort topk")
def sorts(trial, name):
    x = trial.extremes(_ranked(trial), trial.choice(REAL if name == "topk" else EVERY))
    axis, descending = trial.axis(x.ndim), trial.chance()
    length = x.shape[axis]
    order = np.argsort(np.flip(wide(x), axis) if descending else wide(x), axis, kind="stable")
    order = np.flip(length - 1 - order, axis) if descending else order
    if name == "topk":
        order = np.take(order, np.arange(min(trial.size(length), length)), axis)
        values, indices = trial.call(x, order.shape[axis], axis, largest=descending)
        assert_same(indices, order)
    else:
        values = trial.call(x, axis, descending=descending)
    assert_same(values, order if name == "argsort" else np.take_along_axis(x, order, axis))


@covers("prim", "argkth")
def argkth(trial, name):
    x = trial.extremes(trial.shape(empty=0), trial.choice(REAL))
    k = trial.integer(-x.size, x.size - 1)
    assert_same(trial.call(x, k), np.asarray(np.argsort(wide(x).ravel(), kind="stable")[k]))


def _indices(trial, shape, length):
    dtype = trial.choice([each for each in (*INTEGERS, *[int64] * 6) if np.iinfo(each).max >= length])
    return trial.rng.integers(-length * (dtype.kind == "i"), length, shape).astype(dtype)


def _replaced(shape, axis, sizes):
    axis %= len(shape)
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def _whole(trial, shape, dtype):
    """Small whole numbers, whose sums are exact in any order."""
    x = np.asarray(trial.rng.integers(0, 3, shape)).astype(dtype)
    return np.where(np.isfinite(wide(special := trial.floats(shape, dtype))), x, special)


def _long_sum(trial):
    """Bins and weights. Most weights are alike and go to a few of many bins, which may have an outlier first."""
    count, dtype = trial.integer(trial.budget // 2, trial.budget), trial.choice(FLOATS)
    frequent = trial.rng.integers(0, count, trial.size(9))
    bins = np.where(
        trial.rng.random(count) < 0.9, trial.rng.choice(frequent, count), trial.rng.integers(0, count, count)
    )
    weights = np.full(count, trial.rng.random() / 4)
    weights[0] *= trial.choice([1, 1e4])
    return bins, weights.astype(dtype)


def _summed_by_bin(bins, weights, length):
    sums = np.zeros(length, np.longdouble)
    np.add.at(sums, bins, wide(weights))
    return sums.astype(np.float64)


def _updated(trial, x, *args, **options):
    """In a copy, or in place."""
    if trial.chance():
        return trial.call(x, *args, **options)
    target = trial.view(np.array(x))
    assert trial.call(target, *args, out=target, **options) is target
    return target


@covers("prim", "take index_add")
def by_slices(trial, name):
    if name == "index_add" and trial.chance(0.3):
        (bins, weights), width = _long_sum(trial), trial.choice([1, 1, 2, 9])
        x, source = np.zeros((len(bins), width), weights.dtype), np.repeat(weights[:, None], width, 1)
        expected = np.broadcast_to(_summed_by_bin(bins, weights, len(x))[:, None], x.shape)
        return agree(_updated(trial, x, bins, source, 0), expected, x.dtype, expected)
    x = _whole(trial, _ranked(trial, empty=0), trial.choice(EVERY))
    axis = trial.axis(x.ndim)
    shape = trial.shape(trial.integer(0, 2), max(trial.budget * x.shape[axis] // x.size, 2))
    indices = _indices(trial, shape, x.shape[axis])
    if name == "take":
        return assert_same(trial.call(x, indices, axis), np.take(x, indices.astype(int), axis))
    source, expected = _whole(trial, trial.broadcastable(_replaced(x.shape, axis, shape)), x.dtype), wide(x)
    full = np.broadcast_to(wide(source), _replaced(x.shape, axis, shape))
    np.add.at(expected, (*[slice(None)] * (axis % x.ndim), indices.astype(int)), full)
    agree(_updated(trial, x, indices, source, axis), expected, x.dtype, 0)


@covers("prim", "take_along_axis scatter")
def by_elements(trial, name):
    combine = {"assign": None, "add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}
    reduce = trial.choice(combine)
    x = _whole(trial, _ranked(trial, empty=0), trial.choice(REAL if reduce in ("min", "max") else EVERY))
    axis = trial.axis(x.ndim)
    shape = _replaced(x.shape, axis, trial.shape(1, 2 * x.shape[axis] + 3))
    indices = _indices(trial, shape, x.shape[axis])
    if name == "take_along_axis":
        return assert_same(trial.call(x, indices, axis), np.take_along_axis(x, indices.astype(int), axis))
    source = _factors(trial, shape, x.dtype) if reduce == "mul" else _whole(trial, shape, x.dtype)
    key, expected = _replaced(np.indices(shape, sparse=True), axis, [indices.astype(int)]), wide(x)
    if reduce == "assign":
        expected[key] = wide(source)
    else:
        combine[reduce].at(expected, key, wide(source))
    agree(_updated(trial, x, indices, source, axis, reduce=reduce), expected, x.dtype, abs(expected))


@covers("prim", "index index_put")
def subscripts(trial, name):
    x = _whole(trial, _ranked(trial, empty=0, budget=min(trial.budget, 6000)), trial.choice(EVERY))
    shape, key = trial.shape(trial.integer(1, 2), 30), []
    for n in x.shape[: trial.integer(1, x.ndim)]:
        array = trial.rng.integers(-n, n, trial.broadcastable(shape) or (1,))
        key += trial.choice(
            [[array], [array], [trial.axis(n)], [slice(None, None, trial.choice([1, 2, -1]))], [None, array]]
        )
    key = (trial.rng.random(x.shape[: len(key)]) < 0.5,) if trial.chance(0.2) else tuple(key)
    if name == "index":
        return assert_same(trial.call(x, key), x[key])
    values, accumulate = _whole(trial, trial.broadcastable(x[key].shape), x.dtype), trial.chance()
    expected = wide(x)
    if accumulate:
        np.add.at(expected, key, np.broadcast_to(wide(values), x[key].shape))
    else:
        expected[key] = wide(values)
    agree(trial.call(trial.view(x), key, values, accumulate=accumulate), expected, x.dtype, 0)


@covers("prim", "nonzero compress")
def selections(trial, name):
    x = np.array(trial.extremes(_ranked(trial), trial.choice(EVERY)))
    x[trial.rng.random(x.shape) < trial.choice([0, 0.5, 0.99])] = 0
    if name == "nonzero":
        for found, expected in zip(trial.call(x), np.nonzero(wide(x)), strict=True):
            assert_same(found, expected)
    else:
        axis = trial.choice([None, trial.axis(x.ndim)])
        condition = trial.array((trial.integer(0, x.size if axis is None else x.shape[axis]),), BOOL[0])
        assert_same(trial.call(condition, x, axis), np.compress(condition, x, axis))


@covers("prim", "bincount")
def bincount(trial, name):
    if trial.chance(0.3):
        bins, weights = _long_sum(trial)
        expected = _summed_by_bin(bins, weights, bins.max() + 1)
        return agree(trial.call(bins, weights), expected, weights.dtype, expected)
    dtype, minlength = trial.choice(SIGNED), trial.choice([0, trial.size(300)])
    x = trial.rng.integers(0, min(trial.size(trial.budget), np.iinfo(dtype).max), trial.shape(1)).astype(dtype)
    weights = _whole(trial, x.shape, trial.choice(FLOATS)) if trial.chance() else None
    expected = np.bincount(x, weights if weights is None else wide(weights), minlength)
    agree(trial.call(x, weights, minlength), expected, int64 if weights is None else weights.dtype, 0)


@covers("prim", "unique")
def unique(trial, name):
    x = trial.extremes(trial.shape(), trial.choice(REAL))
    axis, equal_nan = (trial.axis(x.ndim) if x.ndim > 1 and trial.chance() else None, trial.chance())
    _, first, inverse, counts = np.unique(wide(x), True, True, True, axis, equal_nan=equal_nan)
    expected = np.take(x, first, axis), first, inverse.reshape(x.shape if axis is None else -1), counts
    for got, wanted in zip(trial.call(x, True, True, True, axis, equal_nan=equal_nan), expected, strict=True):
        assert_same(got, wanted)


@covers("prim", "isin")
def isin(trial, name):
    x, invert = trial.extremes(trial.shape(), trial.choice(REAL)), trial.chance()
    tests = np.append(trial.extremes(trial.shape(), x.dtype), x.flat[: x.size : 1 + trial.size(x.size)])
    assert_same(trial.call(x, tests, invert=invert), np.isin(wide(x), wide(tests), invert=invert))


@covers("prim", "searchsorted")
def searchsorted(trial, name):
    a, side = trial.extremes(trial.shape(1), trial.choice(REAL)), trial.choice(["left", "right"])
    v, sorter = trial.extremes(trial.shape(), a.dtype), np.argsort(wide(a), kind="stable")
    result = trial.call(a, v, side, sorter) if trial.chance() else trial.call(a[sorter], v, side)
    assert_same(result, np.searchsorted(wide(a), wide(v), side, sorter))


@covers("prim", "concatenate stack")
def joins(trial, name):
    shape, dtype = _ranked(trial), trial.choice(EVERY)
    axis, count = trial.axis(len(shape) + (name == "stack")), trial.integer(1, 4)
    shapes = [
        shape if name == "stack" else _replaced(shape, axis, [trial.integer(0, shape[axis])]) for _ in range(count)
    ]
    arrays = [trial.extremes(each, dtype) for each in shapes]
    assert_same(trial.call(arrays, axis), getattr(np, name)(arrays, axis))


@covers("prim", "flip")
def flip(trial, name):
    x = trial.extremes(trial.shape(), trial.choice(EVERY))
    axis = trial.axes(x.ndim)
    assert_same(trial.call(x, axis), np.flip(x, axis))


@covers("prim", "convolve")
def convolve(trial, name):
    dtype, mode = trial.choice(EVERY), trial.choice(["full", "same", "valid"])
    a, v = (trial.floats((trial.integer(1, most),), dtype) for most in trial.choice([(60, 999), (999, 60), (99, 99)]))
    expected = np.convolve(*((wide(x) if is_float(dtype) or dtype in COMPLEX else x) for x in (a, v)), mode)
    agree(trial.call(a, v, mode), expected, dtype, floor=trial.sum_of(min(len(a), len(v))))


@covers("prim", "roll")
def roll(trial, name):
    x = trial.extremes(_ranked(trial), trial.choice(EVERY))
    axis = trial.choice([None, [trial.axis(x.ndim) for _ in range(trial.integer(1, 3))]])
    shift = trial.integers(len(axis or [0]), -40, 40)
    assert_same(trial.call(x, shift, axis), np.roll(x, shift, axis))


@covers("prim", "pad")
def pad(trial, name):
    x = trial.extremes(_ranked(trial, empty=0), trial.choice(EVERY))
    most = 9 if math.prod(n + 18 for n in x.shape) < 10**6 else 1
    widths = [trial.integers(2, 0, most * trial.chance(0.7)) for _ in x.shape]
    modes = "reflect", "symmetric", "edge", "wrap"
    options = trial.choice([{"constant_values": 1}, *({"mode": mode} for mode in modes)])
    assert_same(trial.call(x, widths, **options), np.pad(x, widths, **options))
