"""Counts of elements in bins."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import ruda.array as xp
from ruda import prim
from ruda.array._array import Array
from ruda.array._domains import Domain
from ruda.array._operands import ArrayLike, arrays, common_type, default, runtime_of, taken, wrapped
from ruda.core import DTypeError, OptionError, ShapeError
from ruda.core.arguments import as_count
from ruda.core.dtypes import COMPLEX_PART, DType, category, float64, int64
from ruda.kernels import Tensor, arange, zeros

_RISING = Domain(lambda a, b: a <= b, "rise")
_FINITE_RANGE = Domain(lambda a, b: (a <= b) & (abs(a) < math.inf) & (abs(b) < math.inf), "be finite, and rise")
_APART = Domain(lambda a, b: a < b, "be finite, and wide enough for that many bins")


def bincount(x: ArrayLike, /, weights: ArrayLike = None, minlength: int = 0) -> Array:
    """How often each integer from 0 to the largest occurs in `x`, or the float64 sum of its `weights`.

    It waits for that largest value. Under `jit` it gives exactly `minlength` bins; a value beyond is an IndexError.
    """
    runtime = runtime_of(x, weights)
    if weights is not None:
        if (weights := taken(weights, None, runtime)).dtype in COMPLEX_PART:
            raise DTypeError(f"bincount: weights must be real, got {weights.dtype}")
        weights = taken(weights, default(float64, runtime))
    x = taken(x, int64 if isinstance(x, list | tuple) and not x else None, runtime)
    return wrapped(prim.bincount(x, weights, minlength))


@prim.elementwise
def _edge(i: Any, count: Any, low: Any, high: Any) -> Any:
    """As `linspace` rounds it: `abs` only keeps a compiler from fusing the product with the sum."""
    low, high = prim.where(low == high, low - 0.5, low), prim.where(low == high, high + 0.5, high)
    return prim.where(i == count, high, abs(i.astype(low.dtype) * ((high - low) / count.astype(low.dtype))) + low)


def _even_edges(name: str, x: Tensor, count: int, range: Any, dtype: DType | None) -> Array:
    """Without a `dtype`, they have that of their ends. They are made on the host, if those are there."""
    ends = range if range is not None else (xp.min(x), xp.max(x)) if x.size else (0, 1)
    if any(isinstance(end, Tensor) for end in ends):
        given = arrays(*ends)
        wide = common_type(*given, 1.0)
        steps = wrapped(arange(count + 1, runtime=x.runtime))
        edges = taken(_edge(steps, count, *(taken(end, wide) for end in given)), dtype)
        _APART.check(name, "the range", edges[:-1], edges[1:])
        return edges
    _FINITE_RANGE.check(name, "range", *ends)
    low, high = ends if ends[0] < ends[1] else (ends[0] - 0.5, ends[1] + 0.5)
    on_host = np.linspace(low, high, count + 1, dtype=dtype)
    _APART.check(name, "range", on_host[:-1], on_host[1:])
    return taken(on_host, default(on_host.dtype, x.runtime), x.runtime)


def _given_edges(name: str, x: Tensor, bins: ArrayLike) -> Array:
    edges = taken(bins, None, x.runtime)
    if edges.ndim != 1 or not edges.size:
        raise ShapeError(f"{name}: the edges in bins must have one axis and some elements, got shape {edges.shape}")
    _RISING.check(name, "the edges in bins", bins[:-1], bins[1:])
    return edges


def _is_count(bins: Any) -> bool:
    return not isinstance(bins, Sequence) and not getattr(bins, "ndim", 0)


def _count(name: str, bins: Any) -> int:
    if not hasattr(bins, "__index__"):
        raise DTypeError(f"{name}: bins must be an integer or the edges, got {bins!r}")
    return as_count(bins.__index__(), 1, name, "bins")


def _span(x: Tensor) -> float:
    return float(xp.max(x)) - float(xp.min(x))


def _freedman_diaconis(x: Tensor) -> float:
    low, high = xp.percentile(x, [25, 75]).numpy()
    return float(2 * (high - low) * x.size ** (-1 / 3))


def _doane(x: Tensor) -> float:
    n, deviation = x.size, float(xp.std(x))
    if n <= 2 or not deviation:
        return 0
    skew = float(xp.mean(((x - xp.mean(x)) / deviation) ** 3))
    return _span(x) / (1 + math.log2(n) + math.log2(1 + abs(skew) / math.sqrt(6 * (n - 2) / ((n + 1) * (n + 3)))))


_WIDTHS: dict[str, Callable[[Tensor], float]] = {
    "auto": lambda x: min(max(_freedman_diaconis(x), _WIDTHS["sqrt"](x) / 2), _WIDTHS["sturges"](x)),
    "doane": _doane,
    "fd": _freedman_diaconis,
    "rice": lambda x: _span(x) / (2 * x.size ** (1 / 3)),
    "scott": lambda x: (24 * math.sqrt(math.pi) / x.size) ** (1 / 3) * float(xp.std(x)),
    "sqrt": lambda x: _span(x) / math.sqrt(x.size),
    "sturges": lambda x: _span(x) / (math.log2(x.size) + 1),
}


def _estimated_count(name: str, x: Tensor, rule: str, range: Any) -> int:
    if rule not in _WIDTHS:
        raise OptionError(f"{name}: the rule in bins must be one of {', '.join(_WIDTHS)}, got {rule!r}")
    low, high = _even_edges(name, x, 1, range, None).numpy().tolist()
    x = x if range is None else prim.compress((x >= low) & (x <= high), x)
    width = _WIDTHS[rule](x) if x.size else 0
    return math.ceil((high - low) / (width if category(x.dtype) == 2 else max(width, 1))) if width else 1


def _line_and_edges(name: str, a: ArrayLike, bins: Any, range: Any, weights: ArrayLike) -> tuple[Tensor, Array]:
    x = taken(a, None, runtime_of(a, bins, weights)).reshape(-1)
    if isinstance(bins, str):
        if weights is not None:
            raise DTypeError(f"{name}: a rule for the number of bins cannot take weights")
        bins = _estimated_count(name, x, bins, range)
    if not _is_count(bins):
        return x, _given_edges(name, x, bins)
    return x, _even_edges(name, x, _count(name, bins), range, common_type(x, *(() if range is None else range), 1.0))


def histogram_bin_edges(a: ArrayLike, bins: Any = 10, range: Any = None, weights: ArrayLike = None) -> Array:
    """The edges that `histogram` would use."""
    return _line_and_edges("histogram_bin_edges", a, bins, range, weights)[1]


@prim.elementwise
def _cell(outer: Any, count: Any, place: Any, x: Any, last: Any) -> Any:
    """The last bin includes its right edge."""
    return outer * count + place - (x == last).astype(int64)


def _totals(name: str, columns: Sequence[Tensor], edges: Sequence[Tensor], weights: Tensor | None) -> Array:
    """Outliers and NaNs go to one more bin at each end of each axis, which is then cut off."""
    if weights is not None and weights.shape != columns[0].shape:
        raise ShapeError(f"{name}: weights must have shape {columns[0].shape}, got {weights.shape}")
    cells, shape = 0, [each.size + 1 for each in edges]
    for x, each in zip(columns, edges, strict=True):
        cells = _cell(cells, each.size + 1, prim.searchsorted(each, x, "right"), x, each[-1:])
    totals = zeros(math.prod(shape), int64 if weights is None else weights.dtype, runtime=columns[0].runtime)
    prim.index_add(totals, cells, 1 if weights is None else weights, 0, out=totals)
    return wrapped(totals.reshape(shape)[(slice(1, -1),) * len(shape)].contiguous())


def _density(totals: Array, edges: Sequence[Tensor]) -> Array:
    found: Tensor = totals
    for axis, each in enumerate(edges):
        widths = taken(each[1:] - each[:-1], default(float64, each.runtime))
        found = found / widths.reshape(widths.size, *[1] * (len(edges) - 1 - axis))
    return wrapped(found / xp.sum(totals))


def histogram(
    a: ArrayLike, bins: Any = 10, range: Any = None, density: bool | None = None, weights: ArrayLike = None
) -> tuple[Array, Array]:
    """The number of elements in each bin, or the sum of their `weights`; and the edges.

    `bins` is their number, their edges, or one of NumPy's rules other than "stone". Only a rule waits for the values.
    """
    a = taken(a, None, runtime_of(a, bins, weights))
    if weights is not None and (weights := taken(weights, None, a.runtime)).shape != a.shape:
        raise ShapeError(f"histogram: weights must have the shape of a, {a.shape}, got {weights.shape}")
    x, edges = _line_and_edges("histogram", a, bins, range, weights)
    totals = _totals("histogram", [x], [edges], None if weights is None else weights.reshape(-1))
    return _density(totals, [edges]) if density else totals, edges


def histogramdd(
    sample: ArrayLike, bins: Any = 10, range: Any = None, density: bool | None = None, weights: ArrayLike = None
) -> tuple[Array, list[Array]]:
    """A float64 `histogram` of points: the rows of an array, or a list with an array for each coordinate."""
    if isinstance(sample, list | tuple) and not (sample and _is_count(sample[0])):
        columns: Sequence[Tensor] = arrays(*sample)
    else:
        columns = [points] if (points := taken(sample)).ndim < 2 else list(points.swapaxes(0, 1))
    if not columns or any(x.shape != (columns[0].size,) for x in columns):
        raise ShapeError(f"histogramdd: needs 1-D coordinates of one length, got {[x.shape for x in columns]}")
    columns = [taken(x, common_type(*columns)) for x in columns]
    bins, range = [bins] * len(columns) if _is_count(bins) else bins, [None] * len(columns) if range is None else range
    if not len(bins) == len(range) == len(columns):
        raise OptionError(f"histogramdd: bins and range need an entry for each of the {len(columns)} coordinates")
    edges = [
        _even_edges("histogramdd", x, _count("histogramdd", own), ends, None)
        if _is_count(own)
        else _given_edges("histogramdd", x, own)
        for x, own, ends in zip(columns, bins, range, strict=True)
    ]
    wide = default(float64, runtime := columns[0].runtime)
    totals = taken(
        _totals("histogramdd", columns, edges, None if weights is None else taken(weights, wide, runtime)), wide
    )
    return _density(totals, edges) if density else totals, edges


def histogram2d(
    x: ArrayLike,
    y: ArrayLike,
    bins: Any = 10,
    range: Any = None,
    density: bool | None = None,
    weights: ArrayLike = None,
) -> tuple[Array, Array, Array]:
    """`histogramdd` of two coordinates, and the edges of each. One list of more than two edges serves both."""
    bins = bins if _is_count(bins) or len(bins) == 2 else [bins, bins]
    totals, (x_edges, y_edges) = histogramdd([x, y], bins, range, density, weights)
    return totals, x_edges, y_edges
