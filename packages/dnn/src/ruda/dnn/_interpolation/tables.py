"""A band as windows, whose bounds and weights a kernel looks up."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ruda.core.dtypes import DType, int32, int64
from ruda.core.metadata import dense
from ruda.dnn._interpolation.filters import Band, Resize, transposed
from ruda.kernels import Runtime
from ruda.kernels._runtime.array import DeviceArray
from ruda.kernels._runtime.pool import Storage
from ruda.kernels.dsl import Pointer, Value, maximum, minimum
from ruda.kernels.dsl.arguments import array, size
from ruda.kernels.skeletons.window.spans import Axis, Span, clamped_taps

# A plan keeps tables up to this size. Of larger ones there is room for a few, and the rest are made again.
_MOST_KEPT_BYTES = 2**16
_LARGE_TABLES = 12


@dataclass(frozen=True)
class _Listed:
    """With `taps`, `bounds` has each window's start. Without, it has the start and the stop."""

    bounds: Pointer
    weights: Pointer | None
    length: Value
    pitch: Value
    taps: int | None

    def span(self, position: Value) -> Span:
        if self.taps is None:
            start, stop = (self.bounds[2 * position + end].astype(position.dtype) for end in (0, 1))
            span, first = Span(start, stop), position * self.pitch
        else:
            origin, first = self.bounds[position].astype(position.dtype), position * self.taps
            taps = clamped_taps(origin, self.taps, self.length) if self.taps > 1 else (origin,)
            span = Span(maximum(origin, 0), minimum(origin + self.taps, self.length), taps=taps)
        weights = self.weights
        return span if weights is None else span._replace(weight=lambda tap, _: (weights + first)[tap])


def _band(resize: Resize, is_adjoint: bool) -> Band:
    return transposed(resize.band(), resize.length) if is_adjoint else resize.band()


def _contents(resize: Resize, band: Band, dtype: DType) -> list[NDArray[Any]]:
    bounds = band.starts if band.stops is None else np.stack((band.starts, band.stops), 1)
    weights = band.weights[:1] if resize.mode.startswith("nearest") else band.weights
    return [bounds.astype(int32 if max(resize.length, resize.outputs) < 2**31 else int64), weights.astype(dtype)]


def _upload(runtime: Runtime, contents: NDArray[Any]) -> DeviceArray:
    """A table is part of a plan, like its kernels, so it stays outside the pool unless memory is short."""
    buffer = runtime._allocate(contents.nbytes)
    storage = runtime._new_storage(contents.nbytes) if buffer is None else Storage(buffer, contents.nbytes)
    runtime._upload(storage, 0, contents.reshape(-1).view(np.uint8))
    return DeviceArray._over(runtime, storage, dense(contents.shape, contents.dtype))


@functools.lru_cache(maxsize=_LARGE_TABLES)
def _large_tables(runtime: Runtime, resize: Resize, is_adjoint: bool, dtype: DType) -> list[DeviceArray]:
    return [_upload(runtime, table) for table in _contents(resize, _band(resize, is_adjoint), dtype)]


def listed(
    runtime: Runtime, resize: Resize, is_adjoint: bool, dtype: DType, place: int
) -> tuple[Axis, Callable[[], Sequence[DeviceArray]]]:
    """The windows, and what gives the two arrays that they need from `place` on. `dtype` is that of the weights."""
    band, length = _band(resize, is_adjoint), resize.outputs if is_adjoint else resize.length
    contents, pitch = _contents(resize, band, dtype), band.weights.shape[1]
    bounds, weights = (array(place + at, dense(table.shape, table.dtype)) for at, table in enumerate(contents))
    window = _Listed(
        bounds, None if resize.mode.startswith("nearest") else weights, size(length), size(pitch),
        pitch if band.stops is None else None,
    )  # fmt: skip
    starts, stops = band.starts, band.starts + pitch if band.stops is None else band.stops

    def reach(count: int) -> int:
        return min(int((stops[count - 1 :] - starts[: len(starts) - count + 1]).max()), length)

    axis = Axis(window, float((stops - starts).mean()), functools.cache(reach))
    if sum(table.nbytes for table in contents) > _MOST_KEPT_BYTES:
        return axis, functools.partial(_large_tables, runtime, resize, is_adjoint, dtype)
    tables = [_upload(runtime, table) for table in contents]
    return axis, lambda: tables
