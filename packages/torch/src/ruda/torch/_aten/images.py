"""Pooling, resizing and sampling."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ruda import dnn, prim
from ruda.core import OptionError, UnsupportedError
from ruda.core.dtypes import FLOATS, HALVES, float32
from ruda.core.metadata import image_like
from ruda.kernels import Tensor, arange, operator
from ruda.kernels.plan import Builder, Ref
from ruda.torch._aten.indexing import take_backward
from ruda.torch._dispatch import native
from ruda.torch._layouts import contiguous, image
from ruda.torch._tensors import as_image, viewed

_WINDOW = ("kernel_size", "stride", "padding")
_MAXIMUM, _AVERAGE = (
    (*_WINDOW, "dilation", "ceil_mode"),
    (*_WINDOW, "ceil_mode", "count_include_pad", "divisor_override"),
)


def _pooling(name: str, rank: int, names: Sequence[str], is_backward: bool) -> Callable[..., Any]:
    """ATen gives a gradient before `x`, and indices after the options. An image may lack its batch axis."""

    def run(*arguments: Any) -> Any:
        tensors, options = ([each for each in arguments if isinstance(each, Tensor) == kind] for kind in (True, False))
        grad, (x, *indices) = tensors[:is_backward], tensors[is_backward:]
        is_batched = x.ndim != rank + 1
        x, *others = (each if is_batched else each[None] for each in (x, *grad, *indices))
        options = [each[0] if isinstance(each, list) and len(each) == 1 else each for each in options]
        results = getattr(dnn, name)(
            x if is_backward else as_image(x), *others, **dict(zip(names, options, strict=True))
        )
        if is_batched:
            return results
        return tuple(each[0] for each in results) if isinstance(results, tuple) else results[0]

    return run


for _rank in (2, 3):
    for _theirs, _ours, _options in [
        (f"max_pool{_rank}d_with_indices", f"max_pool{_rank}d_with_indices", _MAXIMUM),
        (f"avg_pool{_rank}d", f"avg_pool{_rank}d", _AVERAGE),
        (f"_adaptive_avg_pool{_rank}d", f"adaptive_avg_pool{_rank}d", ()),
        (f"adaptive_max_pool{_rank}d", f"adaptive_max_pool{_rank}d_with_indices", ()),
    ]:
        _keeps_format = _rank == 2 or _theirs.startswith("max")
        native(_theirs, image(0) if _keeps_format else contiguous)(
            _pooling(_ours, _rank, _options or ("output_size",), False)
        )
        native(f"{_theirs}_backward", image(1) if _keeps_format else contiguous)(
            _pooling(f"{_ours}_backward", _rank, _options, True)
        )


def _stand_in(grad: Tensor, shape: Sequence[int]) -> Tensor:
    """An `x` that gives a backward function its shape, type and format. It is never read."""
    return viewed(grad, image_like(grad.layout, shape))


def _float32_sources(is_centred: bool, length: int, count: int, scale: float | None) -> NDArray[np.int64]:
    step = np.float32(1 / scale) if scale else np.float32(length) / np.float32(count)
    return np.minimum(((np.arange(count) + 0.5 * is_centred) * step).astype(np.float32).astype(np.int64), length - 1)


@operator
def _nearest_sources(plan: Builder, like: Ref, mode: str, length: int, count: int, scale: float | None) -> Any:
    """What each output reads by PyTorch's float32 arithmetic, or None if that is what exact quotients give."""
    is_centred = mode == "nearest-exact"
    if not is_centred and count in (length, 2 * length):
        return None
    exact = (2 * np.arange(count) + is_centred) * length // (2 * count)
    is_exact = (_float32_sources(is_centred, length, count, scale) == exact).all()
    return None if is_exact else plan.constant(_float32_sources, is_centred, length, count, scale)


def _nearest_steps(mode: str, like: Tensor, shape: Sequence[int], size: Sequence[int], scales: Sequence[Any]) -> Any:
    """The size to which `interpolate` takes the image, and the axes that are then left to `take`."""
    found = map(functools.partial(_nearest_sources, like, mode), shape[2:], size, scales)
    listed = {axis: sources for axis, sources in enumerate(found, 2) if sources is not None}
    return [shape[axis] if axis in listed else n for axis, n in enumerate(size, 2)], listed


def _nearest_wide(mode: str, x: Tensor, size: list[int], scales: Sequence[Any]) -> Tensor:
    """Float32 cannot hold these elements, so their positions are resized instead."""
    for axis, (count, scale) in enumerate(zip(size, scales, strict=True), 2):
        positions = arange(x.shape[axis], dtype=float32, runtime=x.runtime)
        x = prim.take(x, _nearest(mode, positions[None, None], [count], scale)[0, 0].astype("int32"), axis)
    return x


def _nearest(mode: str, x: Tensor, size: list[int], *scales: float | None) -> Tensor:
    if x.dtype not in FLOATS and x.dtype.itemsize > 2:
        return _nearest_wide(mode, x, size, scales)
    first, listed = _nearest_steps(mode, x, x.shape, size, scales)
    result = dnn.interpolate(as_image(x if x.dtype in FLOATS else x.astype("float32")), first, mode=mode)
    for axis, sources in listed.items():
        result = prim.take(result, sources, axis)
    return result if x.dtype in FLOATS else result.astype(x.dtype)


def _nearest_backward(mode: str, grad: Tensor, size: list[int], shape: list[int], *scales: float | None) -> Tensor:
    listed = _nearest_steps(mode, grad, shape, size, scales)[1]
    sums = grad.astype(float32) if listed and grad.dtype in HALVES else grad
    for axis, sources in listed.items():
        sums = take_backward(sums, sources, axis, shape[axis])
    sums = dnn.interpolate_backward(_stand_in(sums, shape), sums, mode=mode)
    return sums if sums.dtype == grad.dtype else sums.astype(grad.dtype)


def _factors(shape: Sequence[int], size: list[int], align_corners: bool, scales: Sequence[Any]) -> Any:
    if align_corners or not any(scales):
        return None
    if not all(scales) or [math.floor(n * scale) for n, scale in zip(shape[2:], scales, strict=True)] != size:
        raise UnsupportedError(f"the scales {scales} must give the output size {size}")
    return scales


def _filter(options: dict[str, Any], x: Tensor, size: list[int], align_corners: bool, *scales: Any) -> Tensor:
    factors = _factors(x.shape, size, align_corners, scales)
    sizes = None if factors else size
    return dnn.interpolate(as_image(x), sizes, scale_factor=factors, align_corners=align_corners, **options)


def _filter_backward(
    options: dict[str, Any], grad: Tensor, size: list[int], shape: list[int], align_corners: bool, *scales: Any
) -> Tensor:
    x, factors = _stand_in(grad, shape), _factors(shape, size, align_corners, scales)
    return dnn.interpolate_backward(x, grad, scale_factor=factors, align_corners=align_corners, **options)


for _rank in (1, 2, 3):
    for _theirs, _mode in {
        f"upsample_nearest{_rank}d": "nearest",
        f"_upsample_nearest_exact{_rank}d": "nearest-exact",
    }.items():
        native(_theirs, image(0))(functools.partial(_nearest, _mode))
        native(f"{_theirs}_backward", image(0) if _rank == 2 else contiguous)(
            functools.partial(_nearest_backward, _mode)
        )
for _theirs, _mode in {
    "upsample_linear1d": "linear",
    "upsample_bilinear2d": "bilinear",
    "upsample_trilinear3d": "trilinear",
    "upsample_bicubic2d": "bicubic",
    "_upsample_bilinear2d_aa": "bilinear",
    "_upsample_bicubic2d_aa": "bicubic",
    "_upsample_lanczos2d_aa": "lanczos3",
}.items():
    _filtering = {"mode": _mode, "antialias": _theirs.endswith("_aa")}
    native(_theirs, image(0))(functools.partial(_filter, _filtering))
    native(f"{_theirs}_backward", contiguous if _mode == "bicubic" else image(0))(
        functools.partial(_filter_backward, _filtering)
    )


def _sampling(mode: int, padding: int, align_corners: bool) -> dict[str, Any]:
    if mode not in range(3) or padding not in range(3):
        raise OptionError(f"there is no interpolation mode {mode} or no padding mode {padding}")
    names = ("bilinear", "nearest", "bicubic")[mode], ("zeros", "border", "reflection")[padding]
    return {"mode": names[0], "padding_mode": names[1], "align_corners": align_corners}


@native("grid_sampler_2d grid_sampler_3d")
def grid_sample(x: Tensor, grid: Tensor, *options: Any) -> Tensor:
    return dnn.grid_sample(x, grid, **_sampling(*options))


@native("grid_sampler_2d_backward grid_sampler_3d_backward")
def grid_sample_backward(grad: Tensor, x: Tensor, grid: Tensor, *options: Any) -> Any:
    return dnn.grid_sample_backward(x, grid, grad, **_sampling(*options[:-1]), needs=options[-1])
