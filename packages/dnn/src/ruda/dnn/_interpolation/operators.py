"""`interpolate` and its adjoint."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ruda.core import Metadata, OptionError, ShapeError
from ruda.core.arguments import PerAxis, per_axis, spread
from ruda.core.dtypes import compute_type
from ruda.dnn._interpolation.filters import Resize
from ruda.dnn._interpolation.tables import listed
from ruda.dnn._operands import (
    PLANS,
    Plan,
    as_alignment,
    as_flag,
    check_image,
    check_image_grad,
    float_type,
    hashable,
    resized_like,
)
from ruda.dnn._pooling import means
from ruda.dnn._pooling.folds import Sum
from ruda.kernels import Runtime, Tensor, TensorLike, tensors
from ruda.kernels.skeletons.steps import Step
from ruda.kernels.skeletons.window import plan_separable
from ruda.kernels.skeletons.window.spans import UNCHANGED

Factors: TypeAlias = float | Sequence[float]

# The number of spatial axes that each mode is for, if its name says so.
_RANKS = {
    "nearest": None, "nearest-exact": None, "area": None, "linear": 1, "bilinear": 2, "trilinear": 3, "bicubic": 2,
    "lanczos3": None,
}  # fmt: skip
_UNFILTERED = ("nearest", "nearest-exact", "area")
_REAL = (int, float, np.integer, np.floating)


def interpolate(
    x: TensorLike,
    size: PerAxis | None = None,
    *,
    scale_factor: Factors | None = None,
    mode: str = "nearest",
    align_corners: bool = False,
    antialias: bool = False,
) -> Tensor:
    """Resize the one to three spatial axes of `[N, C, ...]` to `size`, or by `scale_factor`.

    `mode` is "nearest", "nearest-exact", "area", "linear", "bilinear", "trilinear", "bicubic" or "lanczos3". For the
    last five, `align_corners` lines up the centres of the corner pixels instead of their edges, and `antialias`
    widens the filter by as much as the image shrinks.

    >>> interpolate([[[0.0, 4.0]]], scale_factor=2, mode="linear").numpy().tolist()
    [[[0.0, 1.0, 3.0, 4.0]]]
    """
    operator = "interpolate"
    (x,) = tensors(operator, x=x)
    options = (
        _factors(operator, scale_factor),
        hashable(mode),
        as_alignment(operator, align_corners),
        as_flag(operator, "antialias", antialias),
    )
    return _plan(x._runtime, operator, x._layout, None, hashable(size), *options)(x)


def interpolate_backward(
    x: TensorLike,
    grad: TensorLike,
    *,
    scale_factor: Factors | None = None,
    mode: str = "nearest",
    align_corners: bool = False,
    antialias: bool = False,
) -> Tensor:
    """The gradient of `x`, `[N, C, ...]`, from that of the result: the exact adjoint of `interpolate`.

    `x` gives only its shape, type and memory format. Pass `scale_factor` if the forward call had one.

    >>> interpolate_backward([[[0.0, 4.0]]], [[[1.0, 1.0, 1.0]]]).numpy().tolist()
    [[[2.0, 1.0]]]
    """
    operator = "interpolate_backward"
    x, grad = tensors(operator, x=x, grad=grad)
    options = (
        _factors(operator, scale_factor),
        hashable(mode),
        as_alignment(operator, align_corners),
        as_flag(operator, "antialias", antialias),
    )
    return _plan(x._runtime, operator, x._layout, grad._layout, None, *options)(grad)


def _factors(operator: str, given: Any) -> tuple[float, ...] | None:
    if given is None:
        return None
    plain = given.tolist() if hasattr(given, "tolist") else given
    entries = plain if isinstance(plain, tuple | list) else (plain,)
    if all(type(each) is not bool and isinstance(each, _REAL) and 0 < each < 2**48 for each in entries):
        return tuple(map(float, entries))
    raise OptionError(f"{operator}: scale_factor must be a positive number below 2**48, or one per axis; got {given!r}")


def _check_mode(operator: str, x: Metadata, mode: Any, align_corners: bool, antialias: bool) -> None:
    if not 3 <= x.ndim <= 5:
        raise ShapeError(f"{operator}: x must be [N, C] and 1 to 3 spatial axes, but its shape is {x.shape}")
    check_image(operator, x, x.ndim - 2)
    if mode not in _RANKS:
        raise OptionError(f"{operator}: mode must be one of {', '.join(map(repr, _RANKS))}; got {mode!r}")
    if _RANKS[mode] not in (None, x.ndim - 2):
        suitable = ", ".join(repr(name) for name, rank in _RANKS.items() if rank in (None, x.ndim - 2))
        raise ShapeError(
            f"{operator}: mode {mode!r} is for {_RANKS[mode]} spatial axes, but x has shape {x.shape}; "
            f"use one of {suitable}"
        )
    if mode in _UNFILTERED and (align_corners or antialias):
        option = "align_corners" if align_corners else "antialias"
        raise OptionError(f"{operator}: {option}=True is for the linear, bicubic and lanczos3 modes, not {mode!r}")


def _sizes(operator: str, x: Metadata, size: Any, factors: tuple[float, ...] | None) -> tuple[int, ...]:
    if (size is None) == (factors is None):
        raise OptionError(f"{operator}: give either size or scale_factor; got {'neither' if size is None else 'both'}")
    if factors is None:
        return per_axis(size, x.ndim - 2, 1, operator, "size")
    sizes = tuple(math.floor(length * factor) for length, factor in zip(x.shape[2:], factors, strict=True))
    if 0 in sizes:
        raise ShapeError(f"{operator}: scale_factor {factors} leaves nothing of x, {x.shape[2:]}; use a larger one")
    return sizes


def _plan_filters(runtime: Runtime, x: Metadata, out: Metadata, resizes: Sequence[Resize], is_adjoint: bool) -> Step:
    axes = [UNCHANGED] * len(resizes)
    getters: list[Callable[[], Sequence[Any]]] = []
    for number, resize in enumerate(resizes):
        if out.size and not resize.is_identity:
            axes[number], tables = listed(runtime, resize, is_adjoint, compute_type(x.dtype), 2 + 2 * len(getters))
            getters.append(tables)
    step = plan_separable(runtime, Sum(), x, out, axes)
    return lambda arrays: step((*arrays, *[table for tables in getters for table in tables()]))


@functools.lru_cache(maxsize=PLANS)
def _plan(
    runtime: Runtime, operator: str, x: Metadata, grad: Metadata | None, size: Any,
    factors: tuple[float, ...] | None, mode: Any, align_corners: bool, antialias: bool,
) -> Plan:  # fmt: skip
    float_type(operator, x=x)
    _check_mode(operator, x, mode, align_corners, antialias)
    factors = None if factors is None else spread(factors, x.ndim - 2, operator, "scale_factor")
    if grad is None:
        sizes = _sizes(operator, x, size, factors)
        source, out = x, resized_like(runtime, operator, x, sizes)
    else:
        check_image_grad(operator, x, grad, _sizes(operator, x, None, factors) if factors else None)
        check_image(operator, grad, x.ndim - 2, "grad")
        source, out, sizes = grad, resized_like(runtime, operator, x, x.shape[2:]), grad.shape[2:]
    if mode == "area":
        return Plan(runtime, out, (means.plan_adaptive_gradient if grad else means.plan_adaptive)(runtime, source, out))
    along = zip(x.shape[2:], sizes, factors or [None] * len(sizes), strict=True)
    resizes = [Resize(mode, *axis, align_corners, antialias) for axis in along]
    return Plan(runtime, out, _plan_filters(runtime, source, out, resizes, grad is not None))
