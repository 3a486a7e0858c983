"""`interpolate` and its adjoint."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from ruda.core import Metadata, OptionError, ShapeError
from ruda.core.arguments import PerAxis, per_axis, spread
from ruda.dnn._interpolation.plan import Filter, emit_resize
from ruda.dnn._operands import as_alignment, as_flag, check_image, check_image_grad, float_type, resized_like
from ruda.kernels import Tensor, TensorLike, operator
from ruda.kernels.plan import Builder, Ref

Factors: TypeAlias = float | Sequence[float]

# The number of spatial axes that each mode is for, if its name says so.
_RANKS = {
    "nearest": None,
    "nearest-exact": None,
    "area": None,
    "linear": 1,
    "bilinear": 2,
    "trilinear": 3,
    "bicubic": 2,
    "lanczos3": None,
}
_UNFILTERED = ("nearest", "nearest-exact", "area")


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

    - "nearest" reads input `i * in // out` exactly. PyTorch rounds in float32, so from 26 to 22 its output 11 reads
      input 12, and ours 13. "nearest-exact" reads the input under the output's centre.
    - "area" is the adaptive average. "linear", "bilinear" and "trilinear" are for one, two and three axes.
    - "bicubic", in 2-D, is Keys' cubic with a = -0.75, or -0.5 with `antialias`.
    - "lanczos3" is a windowed sinc over six inputs. Taps outside the image are dropped, and the rest add up to 1.

    >>> interpolate([[[0.0, 4.0]]], scale_factor=2, mode="linear").numpy().tolist()
    [[[0.0, 1.0, 3.0, 4.0]]]
    """
    return _interpolate(x, size, scale_factor, (mode, align_corners, antialias))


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
    return _interpolate_backward(x, grad, scale_factor, (mode, align_corners, antialias))


def _checked(operator: str, x: Metadata, scale_factor: Any, how: Filter) -> tuple[tuple[float, ...] | None, Filter]:
    """A factor for each spatial axis, if one was given; and `how`, with proper flags."""
    factors = scale_factor if isinstance(scale_factor, tuple) else () if scale_factor is None else (scale_factor,)
    if not all(type(each) is not bool and isinstance(each, int | float) and 0 < each < 2**48 for each in factors):
        wanted = "a positive number below 2**48, or one per axis"
        raise OptionError(f"{operator}: scale_factor must be {wanted}; got {scale_factor!r}")
    mode, align_corners, antialias = how[0], as_alignment(operator, how[1]), as_flag(operator, "antialias", how[2])
    float_type(operator, x=x)
    if not 3 <= x.ndim <= 5:
        raise ShapeError(f"{operator}: x must be [N, C] and 1 to 3 spatial axes, but its shape is {x.shape}")
    check_image(operator, x, x.ndim - 2)
    if not isinstance(mode, str) or mode not in _RANKS:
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
    scales = None if scale_factor is None else spread(tuple(map(float, factors)), x.ndim - 2, operator, "scale_factor")
    return scales, (mode, align_corners, antialias)


def _sizes(operator: str, x: Metadata, size: Any, factors: tuple[float, ...] | None) -> tuple[int, ...]:
    if (size is None) == (factors is None):
        raise OptionError(f"{operator}: give either size or scale_factor; got {'neither' if size is None else 'both'}")
    if factors is None:
        return per_axis(size, x.ndim - 2, 1, operator, "size")
    sizes = tuple(math.floor(length * factor) for length, factor in zip(x.shape[2:], factors, strict=True))
    if 0 in sizes:
        raise ShapeError(f"{operator}: scale_factor {factors} leaves nothing of x, {x.shape[2:]}; use a larger one")
    return sizes


@operator
def _interpolate(plan: Builder, x: Ref, size: Any, scale_factor: Any, how: Filter) -> Ref:
    factors, how = _checked(plan.name, x, scale_factor, how)
    out = resized_like(plan, x, _sizes(plan.name, x, size, factors))
    emit_resize(plan, x, out, factors, how, is_adjoint=False)
    return out


@operator
def _interpolate_backward(plan: Builder, x: Ref, grad: Ref, scale_factor: Any, how: Filter) -> Ref:
    factors, how = _checked(plan.name, x, scale_factor, how)
    check_image_grad(plan.name, x, grad, _sizes(plan.name, x, None, factors) if factors else None)
    check_image(plan.name, grad, x.ndim - 2, "grad")
    out = resized_like(plan, x, x.shape[2:])
    emit_resize(plan, grad, out, factors, how, is_adjoint=True)
    return out
