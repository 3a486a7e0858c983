"""A resize as windows, whose bounds and weights a kernel looks up in tables."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ruda.core.dtypes import DType, compute_type, int32, int64
from ruda.dnn._interpolation.filters import Band, Resize, transposed
from ruda.dnn._pooling.folds import Sum
from ruda.dnn._pooling.plan import emit_adaptive_mean, emit_adaptive_mean_backward
from ruda.kernels.dsl import Pointer, Value, maximum, minimum
from ruda.kernels.dsl.arguments import pointer, size
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.window import UNCHANGED, Axis, Span, clamped_taps, emit_separable

# `mode`, `align_corners` and `antialias`.
Filter: TypeAlias = tuple[str, bool, bool]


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


# An axis and both of its tables need the same band, which is slow to compute and may be large.
@functools.lru_cache(maxsize=1)
def _band(resize: Resize, is_adjoint: bool) -> Band:
    return transposed(resize.band(), resize.length) if is_adjoint else resize.band()


def _bounds(resize: Resize, is_adjoint: bool) -> NDArray[Any]:
    starts, stops, _ = _band(resize, is_adjoint)
    bounds = starts if stops is None else np.stack((starts, stops), 1)
    return bounds.astype(int32 if max(resize.length, resize.outputs) < 2**31 else int64)


def _weights(resize: Resize, is_adjoint: bool, dtype: DType) -> NDArray[Any]:
    return _band(resize, is_adjoint).weights.astype(dtype)


def _axis(plan: Builder, resize: Resize, is_adjoint: bool, dtype: DType) -> Axis:
    """The windows along one axis, with weights of type `dtype`."""
    band, length = _band(resize, is_adjoint), resize.outputs if is_adjoint else resize.length
    bounds, pitch = pointer(plan.constant(_bounds, resize, is_adjoint)), band.weights.shape[1]
    weights = None if resize.mode.startswith("nearest") else pointer(plan.constant(_weights, resize, is_adjoint, dtype))
    _band.cache_clear()
    window = _Listed(bounds, weights, size(length), size(pitch), pitch if band.stops is None else None)
    starts, stops = band.starts, band.starts + pitch if band.stops is None else band.stops

    def reach(count: int) -> int:
        return min(int((stops[count - 1 :] - starts[: len(starts) - count + 1]).max()), length)

    return Axis(window, float((stops - starts).mean()), functools.cache(reach))


def emit_resize(
    plan: Builder, x: Ref, out: Ref, factors: Sequence[float | None] | None, how: Filter, *, is_adjoint: bool
) -> None:
    """Resize `x` to the shape of `out`; or apply the adjoint of resizing `out` to the shape of `x`."""
    (mode, *flags), (before, after) = how, (out, x) if is_adjoint else (x, out)
    if mode == "area":
        (emit_adaptive_mean_backward if is_adjoint else emit_adaptive_mean)(plan, x, out)
    elif out.size:
        along = zip(before.shape[2:], after.shape[2:], factors or [None] * (x.ndim - 2), strict=True)
        resizes, dtype = [Resize(mode, *axis, *flags) for axis in along], compute_type(x.dtype)
        axes = [UNCHANGED if each.is_identity else _axis(plan, each, is_adjoint, dtype) for each in resizes]
        emit_separable(plan, Sum(), x, out, axes)
