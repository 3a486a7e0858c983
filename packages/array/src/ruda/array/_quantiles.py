"""Medians and quantiles, read from sorted lines. `overwrite_input` only permits, so the input is never written."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ruda import prim
from ruda.array._array import Array
from ruda.array._averages import weights_along
from ruda.array._domains import FRACTION, NOT_NEGATIVE, POSITIVE, Domain
from ruda.array._operands import ArrayLike, arrays, common_type, default, stored, taken
from ruda.array._reductions import Axes, mean_type, reduced_axes, reduced_shape
from ruda.core import DTypeError, OptionError, ShapeError
from ruda.core.dtypes import COMPLEX_PART, SCALARS, DType, category, compute_type, float64, int64
from ruda.kernels import Tensor, full

_PERCENTAGE = Domain(lambda x: (x >= 0) & (x <= 100), "be from 0 to 100")


def _lines(a: Tensor, axes: tuple[int, ...]) -> Tensor:
    """With the `axes` as one, which comes last."""
    kept = [axis for axis in range(a.ndim) if axis not in axes]
    return a.permute(*kept, *axes).reshape(*reduced_shape(a, axes, False), math.prod(a.shape[axis] for axis in axes))


def _count_of_numbers(lines: Tensor) -> Tensor:
    return prim.sum(prim.equal(lines, lines), -1, keepdims=True)


@prim.elementwise
def _halfway(low: Any, high: Any, last: Any) -> Any:
    """NaNs sort last."""
    return prim.where(last == last, prim.where(low == high, low, (low + high) / 2), last)


def _median(name: str, a: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    axes, dtype = reduced_axes(name, a, axis), mean_type(name, a)
    if not a.size:
        return full(reduced_shape(a, axes, keepdims), math.nan, dtype, runtime=a.runtime)
    lines = prim.sort(_lines(a, axes))
    if name == "nanmedian" and category(a.dtype) >= 2:
        count = _count_of_numbers(lines)
        low, high = (prim.take_along_axis(lines, rank // 2) for rank in (count - 1, count))
        found = _halfway(low, high, low)
    else:
        length = lines.shape[-1]
        found = _halfway(*(taken(lines[..., rank], dtype) for rank in ((length - 1) // 2, length // 2, -1)))
    return found.reshape(reduced_shape(a, axes, keepdims))  # type: ignore[no-any-return]


def median(
    a: ArrayLike, axis: Axes = None, out: Array | None = None, overwrite_input: bool = False, keepdims: bool = False
) -> Array:
    """The middle element over `axis`, or the mean of the middle two; or NaN if there is one."""
    return stored("median", _median("median", taken(a), axis, keepdims), out)


def nanmedian(
    a: ArrayLike, axis: Axes = None, out: Array | None = None, overwrite_input: bool = False, keepdims: bool = False
) -> Array:
    """`median` of the elements that are not NaN."""
    return stored("nanmedian", _median("nanmedian", taken(a), axis, keepdims), out)


def _times(n: Any, q: Any) -> Any:
    """`abs` changes nothing, but keeps a compiler from fusing the product with a sum, which would round otherwise."""
    return abs(n * q)


def _plotting_position(alpha: float, beta: float) -> Callable[[Any, Any], Any]:
    return lambda n, q: _times(n, q) + (alpha + q * (1 - alpha - beta)) - 1


def _averaged_rank(n: Any, q: Any) -> Any:
    rank = _times(n, q) - 1
    return prim.floor(rank) + prim.where(rank == prim.floor(rank), 0.5, 1.0).astype(q.dtype)


class _Method(NamedTuple):
    """`ranks` gives, of a count and a fraction, the ranks of two neighbours and the weight of the second."""

    ranks: Any
    interpolates: bool


def _method(rank_of: Callable[[Any, Any], Any], interpolates: bool = True) -> _Method:
    def ranks(count: Any, q: Any) -> Any:
        rank = rank_of(count.astype(q.dtype), q)
        low, last = prim.floor(rank), prim.maximum(count.astype(int64) - 1, 0)
        return *(prim.clip(low.astype(int64) + step, 0, last) for step in (0, 1)), rank - low

    return _Method(prim.elementwise(ranks), interpolates)


# The first nine are Hyndman and Fan's.
_METHODS = {
    "inverted_cdf": _method(lambda n, q: prim.ceil(_times(n, q) - 1), False),
    "averaged_inverted_cdf": _method(_averaged_rank),
    "closest_observation": _method(lambda n, q: prim.rint(n * q) - 1, False),
    "interpolated_inverted_cdf": _method(_plotting_position(0, 1)),
    "hazen": _method(_plotting_position(1 / 2, 1 / 2)),
    "weibull": _method(_plotting_position(0, 0)),
    "linear": _method(lambda n, q: _times(n - 1, q)),
    "median_unbiased": _method(_plotting_position(1 / 3, 1 / 3)),
    "normal_unbiased": _method(_plotting_position(3 / 8, 3 / 8)),
    "lower": _method(lambda n, q: prim.floor((n - 1) * q), False),
    "higher": _method(lambda n, q: prim.ceil((n - 1) * q), False),
    "midpoint": _method(lambda n, q: (prim.floor((n - 1) * q) + prim.ceil((n - 1) * q)) / 2),
    "nearest": _method(lambda n, q: prim.rint((n - 1) * q), False),
}


@prim.elementwise
def _between(low: Any, high: Any, weight: Any) -> Any:
    low, high = low.astype(weight.dtype), high.astype(weight.dtype)
    return prim.where(weight < 0.5, low + (high - low) * weight, high - (high - low) * (1 - weight))


@prim.elementwise
def _unless_nan(found: Any, last: Any) -> Any:
    return prim.where(last == last, found, last.astype(found.dtype))


def _weighted(name: str, lines: Tensor, weights: Tensor, fractions: Tensor) -> tuple[Tensor, Tensor]:
    """The sorted lines, and the first rank in each at which the running share of the weights reaches each fraction."""
    order = prim.argsort(lines)
    lines, weights = prim.take_along_axis(lines, order), prim.take_along_axis(weights, order)
    weights = prim.where(prim.isnan(lines), 0, weights) if name.startswith("nan") else weights
    running = prim.cumsum(weights, -1, dtype=fractions.dtype)
    POSITIVE.check(name, "the sum of the weights", prim.where(prim.isnan(lines[..., 0]), 1, running[..., -1]))
    shares = (running / running[..., -1:])[..., None, :]
    return lines, prim.sum((shares < fractions[:, None]) | (shares == 0), -1)


def _fractions(name: str, q: ArrayLike, a: Tensor) -> tuple[Array, DType]:
    """`q` in the widest float type; and the type of what is interpolated."""
    wide, is_percentage = default(float64, a.runtime), name.endswith("percentile")
    (_PERCENTAGE if is_percentage else FRACTION).check(name, "q", q)
    if isinstance(q, SCALARS):
        found = taken(full((), q / 100 if is_percentage else q, wide, runtime=a.runtime))
    else:
        q = taken(q, None, a.runtime)
        found = taken(taken(q, wide) / 100 if is_percentage else q, wide)
    if found.ndim > 2:
        raise ShapeError(f"{name}: q must have at most two axes, but its shape is {found.shape}")
    is_weak = not isinstance(q, Tensor | np.generic)
    return found, common_type(a, 1.0 if is_weak else q if category(q.dtype) == 2 else wide)


def _quantile(name: str, a: Any, q: Any, axis: Axes, *, method: str, keepdims: bool, weights: ArrayLike) -> Tensor:
    a = arrays(a, q)[0] if isinstance(q, Tensor) else taken(a)
    if a.dtype in COMPLEX_PART:
        raise DTypeError(f"{name}: a must be real, got {a.dtype}")
    if method not in _METHODS:
        raise OptionError(f"{name}: method must be one of {', '.join(_METHODS)}, got {method!r}")
    if weights is not None and method != "inverted_cdf":
        raise OptionError(f"{name}: weights need method='inverted_cdf', got {method!r}")
    if method == "linear" and isinstance(q, int) and name.endswith("quantile"):
        method = "lower"  # It is an end, which NumPy gives in the type of `a`.
    (q, dtype), axes, (ranks, interpolates) = _fractions(name, q, a), reduced_axes(name, a, axis), _METHODS[method]
    shape, fractions = (*q.shape, *reduced_shape(a, axes, keepdims)), q.reshape(-1)
    if not a.size:
        return full(shape, math.nan, dtype, runtime=a.runtime)
    has_nans, lines = category(a.dtype) == 2, _lines(a, axes)
    if weights is None:
        lines = prim.sort(lines)
        count = _count_of_numbers(lines) if has_nans and name.startswith("nan") else lines.shape[-1]
        low, high, weight = ranks(count, fractions.reshape(*[1] * (lines.ndim - 1), q.size))
    else:
        NOT_NEGATIVE.check(name, "weights", weights)
        weights = weights_along(name, a, weights, None if axis is None else axes).expand(a.shape)
        lines, low = _weighted(name, lines, _lines(weights, axes), fractions)
    found = prim.take_along_axis(lines, low)
    if interpolates:
        found = taken(_between(found, prim.take_along_axis(lines, high), taken(weight, compute_type(dtype))), dtype)
    if has_nans and not name.startswith("nan"):
        found = _unless_nan(found, lines[..., -1:])
    return found.permute(found.ndim - 1, *range(found.ndim - 1)).reshape(shape)


def _with_numpys_signature(name: str, doc: str) -> Callable[..., Array]:
    def function(
        a: ArrayLike,
        q: ArrayLike,
        axis: Axes = None,
        out: Array | None = None,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
        *,
        weights: ArrayLike = None,
    ) -> Array:
        return stored(name, _quantile(name, a, q, axis, method=method, keepdims=keepdims, weights=weights), out)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


quantile = _with_numpys_signature(
    "quantile", "What the fractions `q` of the elements over `axis` lie below, by any of NumPy's methods."
)
percentile = _with_numpys_signature("percentile", "`quantile`, for `q` from 0 to 100.")
nanquantile = _with_numpys_signature("nanquantile", "`quantile` of the elements that are not NaN.")
nanpercentile = _with_numpys_signature("nanpercentile", "`percentile` of the elements that are not NaN.")
