"""The transforms: those that NumPy has, real ones with the spectrum in two tensors, and the gradients of real ones."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from ruda.core import DTypeError, ShapeError
from ruda.core.dtypes import COMPLEX_PART, FLOATS
from ruda.core.metadata import narrow, subscript
from ruda.fft._arguments import check_real, one_axis, scale_of, several_axes
from ruda.fft._plan import Transform, emit_transform
from ruda.kernels import Tensor, TensorLike, operator
from ruda.kernels.plan import Builder, Out, Ref
from ruda.kernels.skeletons.map import emit_copy, emit_fill
from ruda.kernels.skeletons.streams import as_parts

Norm: TypeAlias = Literal["backward", "ortho", "forward"] | None
Sizes: TypeAlias = Sequence[int] | None


def _of_one_axis(name: str, x: Ref, n: Any, axis: Any, norm: Any, *, inverse: bool, real: bool = True) -> Transform:
    axes = one_axis(name, x.shape, n, axis, real and inverse)
    return Transform(axes, inverse, real, scale_of(name, norm, axes, inverse))


@operator(in_place=True)
def _along_one(
    plan: Builder, x: Ref, n: Any, axis: Any, norm: Any, out: Out | None, *, inverse: bool, real: bool = False
) -> Ref:
    if real and not inverse:
        check_real(plan.name, "x", x, f", or call {plan.name[1:]}")
    return emit_transform(plan, _of_one_axis(plan.name, x, n, axis, norm, inverse=inverse, real=real), [x], out)[0]


@operator(in_place=True)
def _along_several(
    plan: Builder, x: Ref, s: Any, axes: Any, norm: Any, out: Out | None, *, inverse: bool, real: bool = False
) -> Ref:
    name = plan.name
    if real and not inverse:
        check_real(name, "x", x, f", or call {name[1:]}")
    lengths = several_axes(name, x.shape, s, axes, real and inverse)
    if real and not lengths:
        raise ShapeError(f"{name}: needs at least one axis to transform, got shape {x.shape} and axes {axes!r}")
    ordered = tuple(lengths if real and inverse else reversed(lengths))
    return emit_transform(plan, Transform(ordered, inverse, real, scale_of(name, norm, ordered, inverse)), [x], out)[0]


def fft(
    x: TensorLike, n: int | None = None, axis: int = -1, norm: Norm = None, *, out: TensorLike | None = None
) -> Tensor:
    """The discrete Fourier transform along `axis`: `[..., m, ...]` to complex `[..., n, ...]`.

    `x` is cropped or padded with zeros to `n`, which is `m` by default. Every length is exact. `norm` says which
    direction is divided by `n`: "backward" (the default) or "forward"; with "ortho" both are, by its root.
    Double precision stays double, and every other type gives complex64.

    >>> fft([1.0, 2.0, 3.0, 4.0]).numpy().tolist()
    [(10+0j), (-2+2j), (-2+0j), (-2-2j)]
    """
    return _along_one.named("fft")(x, n, axis, norm, out, inverse=False)


def ifft(
    x: TensorLike, n: int | None = None, axis: int = -1, norm: Norm = None, *, out: TensorLike | None = None
) -> Tensor:
    """The inverse of `fft`, with the same arguments: `[..., m, ...]` to complex `[..., n, ...]`."""
    return _along_one.named("ifft")(x, n, axis, norm, out, inverse=True)


def rfft(
    x: TensorLike, n: int | None = None, axis: int = -1, norm: Norm = None, *, out: TensorLike | None = None
) -> Tensor:
    """The bins of `fft` from 0 to `n // 2`, for real `x`: `[..., m, ...]` to complex `[..., n // 2 + 1, ...]`.

    >>> rfft([1.0, 2.0, 3.0, 4.0]).numpy().tolist()
    [(10+0j), (-2+2j), (-2+0j)]
    """
    return _along_one.named("rfft")(x, n, axis, norm, out, inverse=False, real=True)


def irfft(
    x: TensorLike, n: int | None = None, axis: int = -1, norm: Norm = None, *, out: TensorLike | None = None
) -> Tensor:
    """The inverse of `rfft`: `[..., m, ...]` to real `[..., n, ...]`, where `n` is `2 * (m - 1)` by default.

    `x` is cropped or padded to `n // 2 + 1` bins. The imaginary part of the first bin is ignored, and so is that
    of the last if `n` is even.
    """
    return _along_one.named("irfft")(x, n, axis, norm, out, inverse=True, real=True)


def fft2(
    x: TensorLike, s: Sizes = None, axes: Sizes = (-2, -1), norm: Norm = None, *, out: TensorLike | None = None
) -> Tensor:
    """`fftn`, by default over the last two axes: `[..., h, w]` to complex `[..., *s]`."""
    return _along_several.named("fft2")(x, s, axes, norm, out, inverse=False)


def ifft2(
    x: TensorLike, s: Sizes = None, axes: Sizes = (-2, -1), norm: Norm = None, *, out: TensorLike | None = None
) -> Tensor:
    """`ifftn`, by default over the last two axes: `[..., h, w]` to complex `[..., *s]`."""
    return _along_several.named("ifft2")(x, s, axes, norm, out, inverse=True)


def rfft2(
    x: TensorLike, s: Sizes = None, axes: Sizes = (-2, -1), norm: Norm = None, *, out: TensorLike | None = None
) -> Tensor:
    """`rfftn`, by default over the last two axes: real `[..., h, w]` to complex `[..., s[0], s[1] // 2 + 1]`."""
    return _along_several.named("rfft2")(x, s, axes, norm, out, inverse=False, real=True)


def irfft2(
    x: TensorLike, s: Sizes = None, axes: Sizes = (-2, -1), norm: Norm = None, *, out: TensorLike | None = None
) -> Tensor:
    """`irfftn`, by default over the last two axes: `[..., h, w]` to real `[..., *s]`."""
    return _along_several.named("irfft2")(x, s, axes, norm, out, inverse=True, real=True)


def fftn(
    x: TensorLike, s: Sizes = None, axes: Sizes = None, norm: Norm = None, *, out: TensorLike | None = None
) -> Tensor:
    """`fft` along each of `axes`, which get the lengths `s`. A length of -1 keeps that of `x`.

    By default `axes` are the last `len(s)`, or all of them.
    """
    return _along_several.named("fftn")(x, s, axes, norm, out, inverse=False)


def ifftn(
    x: TensorLike, s: Sizes = None, axes: Sizes = None, norm: Norm = None, *, out: TensorLike | None = None
) -> Tensor:
    """The inverse of `fftn`, with the same arguments and shapes."""
    return _along_several.named("ifftn")(x, s, axes, norm, out, inverse=True)


def rfftn(
    x: TensorLike, s: Sizes = None, axes: Sizes = None, norm: Norm = None, *, out: TensorLike | None = None
) -> Tensor:
    """`fftn` of real `x`, with only `s[-1] // 2 + 1` bins along the last of `axes`."""
    return _along_several.named("rfftn")(x, s, axes, norm, out, inverse=False, real=True)


def irfftn(
    x: TensorLike, s: Sizes = None, axes: Sizes = None, norm: Norm = None, *, out: TensorLike | None = None
) -> Tensor:
    """The inverse of `rfftn`: real, of lengths `s`. By default `m` bins on the last axis give `2 * (m - 1)`."""
    return _along_several.named("irfftn")(x, s, axes, norm, out, inverse=True, real=True)


@operator
def _rfft_split(plan: Builder, x: Ref, n: Any, axis: Any, norm: Any) -> tuple[Ref, ...]:
    check_real(plan.name, "x", x)
    return emit_transform(plan, _of_one_axis(plan.name, x, n, axis, norm, inverse=False)._replace(split=True), [x])


def rfft_split(x: TensorLike, *, n: int | None = None, axis: int = -1, norm: Norm = None) -> tuple[Tensor, Tensor]:
    """`rfft` as two real tensors `[..., n // 2 + 1, ...]`: the real parts, and the imaginary parts."""
    real, imag = _rfft_split(x, n, axis, norm)
    return real, imag


@operator
def _irfft_split(plan: Builder, real: Ref, imag: Ref, n: Any, axis: Any, norm: Any) -> Ref:
    check_real(plan.name, "real", real)
    check_real(plan.name, "imag", imag)
    if real.shape != imag.shape:
        raise ShapeError(f"{plan.name}: imag must have the shape of real, {real.shape}, got {imag.shape}")
    transform = _of_one_axis(plan.name, real, n, axis, norm, inverse=True)._replace(split=True)
    return emit_transform(plan, transform, [real, imag])[0]


def irfft_split(
    real: TensorLike, imag: TensorLike, *, n: int | None = None, axis: int = -1, norm: Norm = None
) -> Tensor:
    """`irfft` of the spectrum whose parts are two real tensors `[..., m, ...]`. Gives `[..., n, ...]`."""
    return _irfft_split(real, imag, n, axis, norm)


@operator
def _gradient(plan: Builder, x: Ref, grad: Ref, n: Any, axis: Any, norm: Any, *, inverse: bool) -> Ref:
    """The gradient of `x` for a real transform along one axis: its adjoint, cropped or padded to the shape of `x`."""
    check_real(plan.name, *(("grad", grad) if inverse else ("x", x)))
    forward = _of_one_axis(plan.name, x, n, axis, norm, inverse=inverse)
    if x.dtype not in (*FLOATS, *COMPLEX_PART):
        raise DTypeError(f"{plan.name}: x is {x.dtype}, which has no gradient; cast it to a float type")
    expected, ((axis, _),) = forward.shape_after(x.shape, 0), forward.axes
    if grad.shape != expected:
        raise ShapeError(f"{plan.name}: grad must have the result's shape {expected}, got {grad.shape}")
    # An inverse transform counts each bin twice, but for those at the edges.
    weight = 2.0 if inverse else 0.5
    adjoint = forward._replace(inverse=not inverse, scale=forward.scale * weight, edge=1 / weight)
    (whole,) = emit_transform(plan, adjoint, [grad])
    if whole.shape == x.shape and whole.dtype == x.dtype:
        return whole
    if whole.dtype in COMPLEX_PART and x.dtype not in COMPLEX_PART:
        whole = subscript(as_parts(whole), (..., 0))
    out, kept = plan.empty_like(x), min(x.shape[axis], whole.shape[axis])
    emit_copy(plan, narrow(out, [axis], [range(kept)]), narrow(whole, [axis], [range(kept)]))
    if kept < x.shape[axis]:
        emit_fill(plan, narrow(out, [axis], [range(kept, x.shape[axis])]), 0)
    return out


def rfft_backward(
    x: TensorLike, grad: TensorLike, *, n: int | None = None, axis: int = -1, norm: Norm = None
) -> Tensor:
    """The gradient of `x`, given `grad` `[..., n // 2 + 1, ...]` for `rfft(x)`. `x` gives only its shape and type.

    As in PyTorch, a complex gradient holds that of the real part plus `1j` times that of the imaginary part.
    """
    return _gradient.named("rfft_backward")(x, grad, n, axis, norm, inverse=False)


def irfft_backward(
    x: TensorLike, grad: TensorLike, *, n: int | None = None, axis: int = -1, norm: Norm = None
) -> Tensor:
    """The gradient of `x`, given real `grad` `[..., n, ...]` for `irfft(x)`. `x` gives only its shape and type."""
    return _gradient.named("irfft_backward")(x, grad, n, axis, norm, inverse=True)
