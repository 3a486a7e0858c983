"""The parametric ReLU and its gradients."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import add
from typing import Any, NamedTuple

from ruda.core import DTypeError, ShapeError
from ruda.core.arguments import checked_needs
from ruda.core.dtypes import FLOATS, float32, float64
from ruda.core.metadata import select_axes
from ruda.kernels import Tensor, TensorLike, operator
from ruda.kernels.dsl import Value, where
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.fold import Monoid, State, emit_fold
from ruda.kernels.skeletons.map import emit_map
from ruda.prim._elementwise.activations import scale_negatives


class PReLUGradients(NamedTuple):
    """Each has the shape and type of what it belongs to, or is None if it was not needed."""

    x: Tensor | None
    alpha: Tensor | None


def _x_gradient(x: Value, grad: Value, slope: Value) -> Value:
    return where(x < 0, grad * slope, grad)


@dataclass(frozen=True)
class _SlopeGradient(Monoid):
    """The gradient of `x` is written beside it, so that `x` and `grad` are read once."""

    def enter(self, *elements: Any) -> State:
        x, grad = (element.astype(self.dtype) for element in elements[:2])
        return (where(x < 0, x * grad, 0),)

    def beside(self, *elements: Any) -> Value:
        return _x_gradient(*elements)


def _slopes(name: str, x: Ref, alpha: Ref, **others: Ref) -> Ref:
    """`alpha` with the shape of `x`, once all is checked."""
    for operand, layout in {"x": x, "alpha": alpha, **others}.items():
        if layout.dtype not in FLOATS:
            raise DTypeError(f"{name}: {operand} is {layout.dtype}; cast it to one of {', '.join(map(str, FLOATS))}")
    if alpha.ndim != 1:
        raise ShapeError(f"{name}: alpha must have one axis, but its shape is {alpha.shape}")
    if alpha.size != 1 and x.ndim < 2:
        raise ShapeError(f"{name}: x of shape {x.shape} has no channels, so alpha must hold 1 slope, not {alpha.size}")
    if alpha.size != 1 and alpha.size != x.shape[1]:
        raise ShapeError(
            f"{name}: alpha holds {alpha.size} slopes but x has {x.shape[1]} channels (shape {x.shape}, axis 1); "
            f"give 1 or {x.shape[1]}"
        )
    strides = tuple(alpha.strides[0] if axis == 1 and alpha.size != 1 else 0 for axis in range(x.ndim))
    return alpha._replace(shape=x.shape, strides=strides)


@operator
def _prelu(plan: Builder, x: Ref, alpha: Ref) -> Ref:
    slopes, out = _slopes(plan.name, x, alpha), plan.empty_like(x)
    emit_map(plan, scale_negatives, out, [x, slopes])
    return out


def prelu(x: TensorLike, alpha: TensorLike) -> Tensor:
    """`x` with its negative elements scaled by `alpha`, which holds one slope or one for each channel (axis 1).

    Each operand has a float type of its own, and the result has that of `x`.

    >>> prelu([[-1.0, -2.0], [3.0, -4.0]], [0.5, 0.25]).numpy()
    array([[-0.5, -0.5],
           [ 3. , -1. ]], dtype=float32)
    """
    return _prelu(x, alpha)


@operator
def _prelu_backward(plan: Builder, x: Ref, alpha: Ref, grad: Ref, needs: Sequence[bool]) -> tuple[Ref | None, ...]:
    needs_x, needs_alpha = checked_needs(plan.name, needs, PReLUGradients._fields)
    slopes = _slopes(plan.name, x, alpha, grad=grad)
    if grad.shape != x.shape:
        raise ShapeError(f"prelu_backward: grad must have the shape of x, {x.shape}, but it has {grad.shape}")
    of_x, of_alpha = plan.empty_like(x) if needs_x else None, plan.empty_like(alpha) if needs_alpha else None
    if of_alpha is not None:
        dtype = float64 if float64 in (x.dtype, alpha.dtype, grad.dtype) else float32
        is_shared = alpha.size == 1
        reducer, sums = _SlopeGradient((dtype,), (0,), add, dtype), select_axes(of_alpha, [] if is_shared else [0])
        summed = [axis for axis in range(x.ndim) if is_shared or axis != 1]
        emit_fold(plan, reducer, [x, grad, slopes][: 2 + needs_x], sums, summed, beside=of_x)
    elif of_x is not None:
        emit_map(plan, _x_gradient, of_x, [x, grad, slopes])
    return of_x, of_alpha


def prelu_backward(
    x: TensorLike, alpha: TensorLike, grad: TensorLike, *, needs: Sequence[bool] = (True, True)
) -> PReLUGradients:
    """The gradients of `prelu` for `x` and `alpha`, given `grad`, which has the shape of `x` and any float type.

    The slope applies where `x < 0`, so at zero the gradient of `x` is `grad`. A gradient that `needs` leaves out
    is None, and is neither computed nor allocated.

    The arithmetic is float32, or float64 if an operand is. For an empty `x` the gradient of `alpha` is zero.
    """
    return PReLUGradients(*_prelu_backward(x, alpha, grad, needs))
