"""Arrays whose elements follow from their positions: coordinates, and identity and triangular matrices."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import ruda.array as xp
from ruda.array._array import Array
from ruda.array._operands import Device, downloaded, uploaded
from ruda.core.arguments import as_shape


def _open_grid(vectors: Sequence[Array]) -> tuple[Array, ...]:
    return xp.meshgrid(*vectors, copy=False, sparse=True, indexing="ij")


def _dense_grid(vectors: Sequence[Array]) -> Array:
    return xp.stack(xp.meshgrid(*vectors, copy=False, indexing="ij"))


def indices(dimensions: Sequence[int], dtype: Any = int, sparse: bool = False) -> Any:
    """The index along each axis of an array of that shape: stacked, or if `sparse` a tuple that broadcasts."""
    vectors = [xp.arange(size, dtype=dtype) for size in as_shape(dimensions, "indices")]
    return _open_grid(vectors) if sparse else _dense_grid(vectors) if vectors else xp.empty(0, dtype)


def fromfunction(function: Callable[..., Any], shape: Sequence[int], *, dtype: Any = float, **kwargs: Any) -> Any:
    """What `function` gives for the `indices` of `shape`."""
    return function(*indices(shape, dtype), **kwargs)


def _on_host(span: slice) -> slice:
    return slice(*map(downloaded, (span.start, span.stop, span.step)))


class _Grid:
    """Coordinates from slices. An imaginary step is a number of points, among which is the stop.

    A bound that is an array is read.
    """

    def __init__(self, assemble: Callable[[Sequence[Array]], Any]) -> None:
        self._assemble = assemble

    def __getitem__(self, key: slice | tuple[slice, ...]) -> Any:
        # One axis is short beside the grid, and NumPy's rounds differently alone and among several.
        found: Any = np.ogrid[_on_host(key) if isinstance(key, slice) else tuple(map(_on_host, key))]
        if isinstance(key, slice):
            return uploaded(found)
        return self._assemble([uploaded(x.reshape(-1)) for x in found])


mgrid, ogrid = _Grid(_dense_grid), _Grid(_open_grid)


def eye(
    N: int, M: int | None = None, k: int = 0, dtype: Any = None, order: Any = "C", *, device: Device = None
) -> Array:
    """An `N` by `M` matrix of zeros, with ones on the diagonal that lies `k` above the main one."""
    out, k = xp.zeros(as_shape((N, N if M is None else M), "eye"), dtype, order, device=device), operator.index(k)
    corner = out[max(-k, 0) :, max(k, 0) :]
    corner.as_strided([min(corner.shape)], [sum(corner.strides)])[...] = 1
    return out


def identity(n: int, dtype: Any = None) -> Array:
    """The identity matrix of `n` rows."""
    return eye(n, dtype=dtype)


def tri(N: int, M: int | None = None, k: int = 0, dtype: Any = None) -> Array:
    """An `N` by `M` matrix with ones on and below the diagonal `k`, and zeros above."""
    return xp.tril(xp.ones((), dtype).expand(as_shape((N, N if M is None else M), "tri")), k)
