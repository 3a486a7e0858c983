"""Joining arrays."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from ruda import prim
from ruda.array import _operands
from ruda.array._array import Array
from ruda.array._operands import ArrayLike, chosen_type, common_type, runtime_of, stored, taken
from ruda.array._views import atleast_1d, atleast_2d, atleast_3d, reshape
from ruda.core import DTypeError, ShapeError
from ruda.kernels import Tensor

Casting: TypeAlias = Literal["no", "equiv", "safe", "same_kind", "unsafe"]


def _listed(function: str, given: Any) -> list[Array]:
    if not isinstance(given, list | tuple | Sequence | Tensor | np.ndarray):
        raise DTypeError(f"{function}: needs a list or a tuple of arrays, got {type(given).__name__}")
    if not len(given):
        raise ShapeError(f"{function}: needs at least one array")
    return _operands.arrays(*given)


def _alike(function: str, given: Any, out: Array | None, dtype: Any, casting: Casting) -> list[Array]:
    """The arrays, in the result's type."""
    parts = _listed(function, given)
    if out is not None and dtype is not None:
        raise DTypeError(f"{function}: takes out or dtype, but not both")
    dtype = getattr(out, "dtype", dtype)
    if dtype is None and len({x.dtype for x in parts}) == 1:
        return parts
    wanted = common_type(*parts) if dtype is None else chosen_type(dtype, parts[0].runtime, function)
    for x in parts:
        if not np.can_cast(x.dtype, wanted, casting):
            raise DTypeError(f"{function}: cannot cast {x.dtype} to {wanted} by the rule {casting!r}")
    return [taken(x, wanted) for x in parts]


def concatenate(
    arrays: Sequence[ArrayLike],
    /,
    axis: int | None = 0,
    out: Array | None = None,
    *,
    dtype: Any = None,
    casting: Casting = "same_kind",
) -> Array:
    """The arrays one after another along `axis`, or flattened and joined if that is None."""
    if axis is None and dtype is None and out is None and isinstance(arrays, list | tuple) and arrays:
        arrays = _operands.promoted(*arrays)  # Only here can Python's numbers be given, which lend only their kind.
    return stored("concatenate", prim.concatenate(_alike("concatenate", arrays, out, dtype, casting), axis), out)


concat = concatenate


def stack(
    arrays: Sequence[ArrayLike],
    axis: int = 0,
    out: Array | None = None,
    *,
    dtype: Any = None,
    casting: Casting = "same_kind",
) -> Array:
    """Arrays of one shape, joined along a new `axis`."""
    return stored("stack", prim.stack(_alike("stack", arrays, out, dtype, casting), axis), out)


def hstack(tup: Sequence[ArrayLike], *, dtype: Any = None, casting: Casting = "same_kind") -> Array:
    """The arrays side by side: along axis 1, or along the only one."""
    parts = [atleast_1d(x) for x in _listed("hstack", tup)]
    return concatenate(parts, int(parts[0].ndim > 1), dtype=dtype, casting=casting)


def vstack(tup: Sequence[ArrayLike], *, dtype: Any = None, casting: Casting = "same_kind") -> Array:
    """The arrays one below another, a vector being a row."""
    return concatenate([atleast_2d(x) for x in _listed("vstack", tup)], 0, dtype=dtype, casting=casting)


def dstack(tup: Sequence[ArrayLike]) -> Array:
    """The arrays one behind another, along axis 2."""
    return concatenate([atleast_3d(x) for x in _listed("dstack", tup)], 2)


def column_stack(tup: Sequence[ArrayLike]) -> Array:
    """The arrays side by side, a vector being a column."""
    return concatenate([x if x.ndim > 1 else reshape(x, (x.size, 1)) for x in _listed("column_stack", tup)], 1)


def append(arr: ArrayLike, values: ArrayLike, axis: int | None = None) -> Array:
    """A copy of `arr` with `values` after it. Without an `axis`, both are flattened."""
    return concatenate(_operands.arrays(arr, values), axis)


def _blocks(nested: Any, depth: int = 0) -> list[tuple[ArrayLike, int]]:
    """Each block, with the number of lists around it."""
    if isinstance(nested, tuple):
        raise DTypeError("block: arrange the blocks in lists, not tuples")
    if not isinstance(nested, list):
        return [(nested, depth)]
    if not nested:
        raise ShapeError("block: a list of blocks is empty")
    return [found for part in nested for found in _blocks(part, depth + 1)]


def block(arrays: Any) -> Array:
    """Nested lists of blocks as one array. The innermost lists run along the last axis."""
    blocks, depths = zip(*_blocks(arrays), strict=True)
    if len(set(depths)) > 1:
        raise ShapeError(f"block: all blocks must lie in as many lists, but they lie in {sorted(set(depths))}")
    runtime = runtime_of(*blocks)
    parts = _alike("block", [taken(x, None, runtime) for x in blocks], None, None, "same_kind")
    rank, waiting = max(depths[0], *(x.ndim for x in parts)), iter(parts)

    def joined(nested: Any, axis: int) -> Array:
        if axis:
            return concatenate([joined(part, axis + 1) for part in nested], axis)
        x = next(waiting)
        return reshape(x, (1,) * (rank - x.ndim) + x.shape, copy=None if depths[0] else True)

    return joined(arrays, -depths[0])
