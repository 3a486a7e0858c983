"""Weighted means, covariances and correlations."""

import math
from collections.abc import Sequence
from typing import Any

import ruda.array as xp
from ruda import prim
from ruda.array._array import Array
from ruda.array._domains import NOT_NEGATIVE, NOT_ZERO, Domain
from ruda.array._operands import ArrayLike, arrays, chosen_type, common_type, taken, wrapped
from ruda.array._reductions import Axes, reduced_axes
from ruda.core import DTypeError, OptionError, ShapeError
from ruda.core.dtypes import COMPLEX_PART, category, float64
from ruda.kernels import Tensor, full

_WHOLE = Domain(lambda x: (x >= 0) & (x % 1 == 0), "be whole numbers, and not negative")


def weights_along(name: str, a: Tensor, weights: ArrayLike, axes: Sequence[int] | None) -> Array:
    """A view that broadcasts to `a`, of weights that have its shape or that of its `axes`."""
    found = taken(weights, None, a.runtime)
    if found.shape == a.shape:
        return found
    if axes is None:
        raise DTypeError(f"{name}: weights have shape {found.shape} but a has {a.shape}, so axis is needed")
    if found.shape != (wanted := tuple(a.shape[axis] for axis in axes)):
        raise ShapeError(f"{name}: weights must have shape {a.shape} or {wanted}, got {found.shape}")
    in_order = found.permute(sorted(range(len(axes)), key=axes.__getitem__))
    return wrapped(in_order.reshape([size if axis in axes else 1 for axis, size in enumerate(a.shape)]))


def average(
    a: ArrayLike, axis: Axes = None, weights: ArrayLike = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    """The mean over `axis` with `weights`, and if `returned` also their sum.

    If that is zero, the next read raises a ValueError, where NumPy has a ZeroDivisionError.
    """
    a = taken(a) if weights is None else arrays(a, weights)[0]
    axes = reduced_axes("average", a, axis)
    if weights is None:
        mean = xp.mean(a, axes, keepdims=keepdims)
        count = math.prod(a.shape[each] for each in axes)
        return (mean, wrapped(full(mean.shape, count, mean.dtype, runtime=a.runtime))) if returned else mean
    weights = weights_along("average", a, weights, None if axis is None else axes)
    dtype = common_type(a, weights) if category(a.dtype) >= 2 else common_type(a, weights, float64)
    weights = taken(weights, dtype)
    total = xp.sum(weights, axes, keepdims=keepdims)
    NOT_ZERO.check("average", "the sum of the weights", total)
    mean = xp.sum(a * weights, axes, keepdims=keepdims) / total
    return (mean, wrapped(total.expand(mean.shape).copy())) if returned else mean


def _observation_weights(label: str, weights: ArrayLike, rows: Tensor) -> Array | None:
    if weights is None:
        return None
    (_WHOLE if label == "fweights" else NOT_NEGATIVE).check("cov", label, weights)
    found = taken(taken(weights, None, rows.runtime), COMPLEX_PART.get(rows.dtype, rows.dtype))
    if found.shape != rows.shape[1:]:
        raise ShapeError(f"cov: {label} must have shape {rows.shape[1:]}, one for each observation, got {found.shape}")
    return found


def _variables(m: ArrayLike, y: ArrayLike, rowvar: bool, dtype: Any) -> Array:
    """A row for each."""
    given = arrays(m) if y is None else arrays(m, y)
    if any(each.ndim > 2 for each in given):
        raise ShapeError(f"cov: needs at most two axes, got {' and '.join(str(each.shape) for each in given)}")
    wanted = chosen_type(dtype, given[0].runtime, "cov", common_type(*given, float64))
    rows = [each.reshape(1, each.size) if each.ndim < 2 else each for each in given]
    is_turned = [not rowvar and given[0].ndim == 2, not rowvar and len(rows[-1]) != 1]
    rows = [taken(each.swapaxes(0, 1) if turn else each, wanted) for each, turn in zip(rows, is_turned, strict=False)]
    return wrapped(rows[0] if y is None else prim.concatenate(rows))


def cov(
    m: ArrayLike,
    y: ArrayLike = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: ArrayLike = None,
    aweights: ArrayLike = None,
    *,
    dtype: Any = None,
) -> Array:
    """The covariance matrix of the rows of `m` and `y`, or without `rowvar` of their columns."""
    if ddof is not None and ddof != int(ddof):
        raise OptionError(f"cov: ddof must be an integer, got {ddof!r}")
    rows, ddof = _variables(m, y, rowvar, dtype), int(not bias) if ddof is None else ddof
    counts, trust = _observation_weights("fweights", fweights, rows), _observation_weights("aweights", aweights, rows)
    weights = trust if counts is None else counts if trust is None else counts * trust
    rows = rows - average(rows, 1, weights, keepdims=True)
    freedom: Any = max(rows.shape[1] - ddof, 0)
    if weights is not None:
        total = xp.sum(weights)
        freedom = xp.maximum(total - (ddof if trust is None else ddof * xp.sum(weights * trust) / total), 0)
    others = rows if weights is None else rows * weights
    found = xp.matmul(rows, (xp.conj(others) if rows.dtype in COMPLEX_PART else others).swapaxes(0, 1)) / freedom
    return wrapped(found.reshape(()) if found.size == 1 else found)


@prim.elementwise
def _correlation(covariance: Any, first: Any, second: Any) -> Any:
    found = covariance / prim.sqrt(first) / prim.sqrt(second)
    if found.dtype in COMPLEX_PART:
        return prim.complex(prim.clip(found.real, -1, 1), prim.clip(found.imag, -1, 1))
    return prim.clip(found, -1, 1)


def corrcoef(x: ArrayLike, y: ArrayLike = None, rowvar: bool = True, *, dtype: Any = None) -> Array:
    """Pearson's correlation of each pair of the variables that `cov` takes."""
    found = cov(x, y, rowvar, dtype=dtype)
    if not found.ndim:
        return wrapped(found / found)
    variances = xp.diagonal(found).real
    return wrapped(_correlation(found, variances[:, None], variances))
