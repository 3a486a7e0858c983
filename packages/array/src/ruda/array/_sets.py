"""Distinct elements, and arrays as sets. All but `isin` wait for the size of their result."""

from typing import Any, NamedTuple

from ruda import prim
from ruda.array._array import Array
from ruda.array._operands import ArrayLike, arrays, common_type, promoted, taken, wrapped
from ruda.core import OptionError
from ruda.core.dtypes import int64, uint64
from ruda.kernels import Tensor


class UniqueAllResult(NamedTuple):
    values: Array
    indices: Array
    inverse_indices: Array
    counts: Array


class UniqueCountsResult(NamedTuple):
    values: Array
    counts: Array


class UniqueInverseResult(NamedTuple):
    values: Array
    inverse_indices: Array


def unique(
    ar: ArrayLike,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    """The distinct elements, or slices along `axis`, which are always sorted.

    If asked, also where each first occurs, which of them each of `ar` is, and how often each occurs.
    """
    return prim.unique(taken(ar), return_index, return_inverse, return_counts, axis, equal_nan=equal_nan)


def unique_all(x: ArrayLike, /) -> UniqueAllResult:
    """All that `unique` can give. Each NaN is distinct."""
    return UniqueAllResult(*unique(x, True, True, True, equal_nan=False))


def unique_counts(x: ArrayLike, /) -> UniqueCountsResult:
    """The sorted distinct elements, and how often each occurs. Each NaN is distinct."""
    return UniqueCountsResult(*unique(x, return_counts=True, equal_nan=False))


def unique_inverse(x: ArrayLike, /) -> UniqueInverseResult:
    """The sorted distinct elements, and which of them each of `x` is. Each NaN is distinct."""
    return UniqueInverseResult(*unique(x, return_inverse=True, equal_nan=False))


def unique_values(x: ArrayLike, /) -> Array:
    """The sorted distinct elements. Each NaN is distinct."""
    return wrapped(unique(x, equal_nan=False))


def isin(
    element: ArrayLike,
    test_elements: ArrayLike,
    assume_unique: bool = False,
    invert: bool = False,
    *,
    kind: str | None = None,
) -> Array:
    """Whether each of `element` is among `test_elements`. It needs neither `assume_unique` nor `kind`."""
    if kind not in (None, "sort", "table"):
        raise OptionError(f"isin: kind must be None, 'sort' or 'table', got {kind!r}")
    x, tests = arrays(element, test_elements)
    if {x.dtype.kind, tests.dtype.kind} == {"i", "u"} and uint64 in (x.dtype, tests.dtype):
        # No type holds both. Numbers are equal if their 64 bits are, and the first of those is clear.
        x, tests = taken(x, int64), taken(tests, int64)
        return wrapped(prim.not_equal(prim.logical_and(prim.isin(x, tests), prim.greater_equal(x, 0)), bool(invert)))
    return wrapped(prim.isin(x, taken(tests, common_type(x, tests)), invert=invert))


def _joined(ar1: Tensor, ar2: Tensor) -> Tensor:
    return prim.concatenate([each.reshape(-1) for each in promoted(ar1, ar2)])


def _distinct(assume_unique: bool, *operands: ArrayLike) -> list[Tensor]:
    return [each.reshape(-1) if assume_unique else unique(each) for each in arrays(*operands)]


def union1d(ar1: ArrayLike, ar2: ArrayLike) -> Array:
    """The sorted distinct elements that are in either array."""
    return wrapped(unique(_joined(*arrays(ar1, ar2))))


def intersect1d(ar1: ArrayLike, ar2: ArrayLike, assume_unique: bool = False, return_indices: bool = False) -> Any:
    """The sorted distinct elements that are in both arrays, and if asked where each first occurs in them."""
    ar1, ar2 = promoted(*arrays(ar1, ar2))
    if not return_indices:
        values = unique(ar1)
        return prim.compress(isin(values, ar2), values)
    (values, first), (others, second) = (unique(each, return_index=True) for each in (ar1, ar2))
    is_shared = isin(values, others)
    return (*(prim.compress(is_shared, each) for each in (values, first)), prim.compress(isin(others, values), second))


def setdiff1d(ar1: ArrayLike, ar2: ArrayLike, assume_unique: bool = False) -> Array:
    """The distinct elements of `ar1` that are not in `ar2`. They are sorted, unless `assume_unique`."""
    ar1, ar2 = arrays(ar1, ar2)
    (values,) = _distinct(assume_unique, ar1)
    return wrapped(prim.compress(isin(values, ar2, invert=True), values))


def setxor1d(ar1: ArrayLike, ar2: ArrayLike, assume_unique: bool = False) -> Array:
    """The sorted distinct elements that are in just one of the arrays."""
    values, counts = unique_counts(_joined(*_distinct(assume_unique, ar1, ar2)))
    return wrapped(prim.compress(prim.equal(counts, 1), values))
