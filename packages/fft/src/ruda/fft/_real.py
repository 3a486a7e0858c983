"""Real transforms with the spectrum in two tensors, and the gradients of real transforms."""

from ruda.core import DTypeError, ShapeError
from ruda.core.dtypes import COMPLEX_PART, FLOATS
from ruda.fft._calls import check_real, one_axis, run, scale_of
from ruda.fft._plans import Transform
from ruda.fft._transforms import Norm
from ruda.kernels import Tensor, TensorLike, tensors
from ruda.kernels._tensor import copying
from ruda.kernels._tensor.creation import empty_like


def rfft_split(x: TensorLike, *, n: int | None = None, axis: int = -1, norm: Norm = None) -> tuple[Tensor, Tensor]:
    """`rfft` as two real tensors `[..., n // 2 + 1, ...]`: the real parts, and the imaginary parts."""
    (x,) = tensors("rfft_split", x=x)
    check_real("rfft_split", "x", x)
    axes = one_axis("rfft_split", x.shape, n, axis, False)
    real, imag = run(
        "rfft_split", Transform(axes, False, True, scale_of("rfft_split", norm, axes, False), split=True), [x]
    )
    return real, imag


def irfft_split(
    real: TensorLike, imag: TensorLike, *, n: int | None = None, axis: int = -1, norm: Norm = None
) -> Tensor:
    """`irfft` of the spectrum whose parts are two real tensors `[..., m, ...]`. Gives `[..., n, ...]`."""
    name = "irfft_split"
    real, imag = tensors(name, real=real, imag=imag)
    check_real(name, "real", real)
    check_real(name, "imag", imag)
    if real.shape != imag.shape:
        raise ShapeError(f"{name}: imag must have the shape of real, {real.shape}, got {imag.shape}")
    axes = one_axis(name, real.shape, n, axis, True)
    return run(name, Transform(axes, True, True, scale_of(name, norm, axes, True), split=True), [real, imag])[0]


def _gradient(operator: str, x: Tensor, grad: Tensor, forward: Transform, adjoint: Transform) -> Tensor:
    """What the forward cropped has no gradient, and what it padded has nowhere to send one."""
    if x.dtype not in (*FLOATS, *COMPLEX_PART):
        raise DTypeError(f"{operator}: x is {x.dtype}, which has no gradient; cast it to a float type")
    expected, ((axis, _),) = forward.shape_after(x.shape, 0), forward.axes
    if grad.shape != expected:
        raise ShapeError(f"{operator}: grad must have the result's shape {expected}, got {grad.shape}")
    (whole,) = run(operator, adjoint, [grad])
    if whole.shape == x.shape and whole.dtype == x.dtype:
        return whole
    out, kept, before = empty_like(x), min(x.shape[axis], whole.shape[axis]), (slice(None),) * axis
    source = whole if x.dtype in COMPLEX_PART else whole.real
    copying.write(out[(*before, slice(kept))], source[(*before, slice(kept))])
    if kept < x.shape[axis]:
        copying.fill(out[(*before, slice(kept, None))], 0)
    return out


def rfft_backward(
    x: TensorLike, grad: TensorLike, *, n: int | None = None, axis: int = -1, norm: Norm = None
) -> Tensor:
    """The gradient of `x`, given `grad` `[..., n // 2 + 1, ...]` for `rfft(x)`. `x` gives only its shape and type.

    As in PyTorch, a complex gradient holds that of the real part plus `1j` times that of the imaginary part.
    """
    name = "rfft_backward"
    x, grad = tensors(name, x=x, grad=grad)
    check_real(name, "x", x)
    axes = one_axis(name, x.shape, n, axis, False)
    forward = Transform(axes, False, True, scale_of(name, norm, axes, False))
    # An inverse transform counts each bin twice, but for those at the edges.
    return _gradient(name, x, grad, forward, Transform(axes, True, True, forward.scale / 2, edge=2.0))


def irfft_backward(
    x: TensorLike, grad: TensorLike, *, n: int | None = None, axis: int = -1, norm: Norm = None
) -> Tensor:
    """The gradient of `x`, given real `grad` `[..., n, ...]` for `irfft(x)`. `x` gives only its shape and type."""
    name = "irfft_backward"
    x, grad = tensors(name, x=x, grad=grad)
    check_real(name, "grad", grad)
    axes = one_axis(name, x.shape, n, axis, True)
    forward = Transform(axes, True, True, scale_of(name, norm, axes, True))
    return _gradient(name, x, grad, forward, Transform(axes, False, True, forward.scale * 2, edge=0.5))
