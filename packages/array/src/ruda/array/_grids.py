"""Coordinates of grids."""

from ruda.array._array import Array
from ruda.array._operands import ArrayLike, arrays
from ruda.array._views import broadcast_arrays, reshape, row_major_copy
from ruda.core import OptionError


def _on_axis(x: Array, axis: int, rank: int) -> Array:
    return reshape(x, [x.size if n == axis else 1 for n in range(rank)])


def meshgrid(*xi: ArrayLike, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Array, ...]:
    """For each vector, its value at every point of their grid. With "xy", the first runs along axis 1."""
    if indexing not in ("xy", "ij"):
        raise OptionError(f'meshgrid: indexing must be "xy" or "ij", got {indexing!r}')
    rank = len(xi)
    axes = [1, 0, *range(2, rank)] if indexing == "xy" and rank > 1 else range(rank)
    lines = tuple(_on_axis(x, axis, rank) for x, axis in zip(arrays(*xi), axes, strict=True))
    grids = lines if sparse else broadcast_arrays(*lines)
    return tuple(map(row_major_copy, grids)) if copy else grids
