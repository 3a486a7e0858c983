"""The parametric ReLU and its gradients."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ruda.core import DTypeError, Metadata, ShapeError
from ruda.core.arguments import checked_needs
from ruda.core.dtypes import FLOATS, float32, float64
from ruda.core.metadata import dense, memory_order, select_axes
from ruda.kernels import Runtime, Tensor, TensorLike, tensors
from ruda.kernels.dsl import Value, where
from ruda.kernels.skeletons.fold import Monoid, State, plan_fold
from ruda.kernels.skeletons.map import plan_map
from ruda.kernels.skeletons.steps import picking
from ruda.prim._activations import scale_negatives
from ruda.prim._plans import PLANS, Plan, allocated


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


def _slopes(name: str, x: Metadata, alpha: Metadata, **others: Metadata) -> Metadata:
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


def _like(x: Metadata) -> Metadata:
    return dense(x.shape, x.dtype, memory_order(x))


@functools.lru_cache(maxsize=PLANS)
def _plan(runtime: Runtime, x: Metadata, alpha: Metadata) -> Plan:
    runtime._check_size("prelu", x)
    step = plan_map(runtime, scale_negatives, _like(x), [x, _slopes("prelu", x, alpha)])
    return Plan(runtime, _like(x), picking(step, 2, 0, 1))


def prelu(x: TensorLike, alpha: TensorLike) -> Tensor:
    """`x` with its negative elements scaled by `alpha`, which holds one slope or one for each channel (axis 1).

    Each operand has a float type of its own, and the result has that of `x`.

    >>> prelu([[-1.0, -2.0], [3.0, -4.0]], [0.5, 0.25]).numpy()
    array([[-0.5, -0.5],
           [ 3. , -1. ]], dtype=float32)
    """
    x, alpha = tensors("prelu", x=x, alpha=alpha)
    return _plan(x._runtime, x._layout, alpha._layout)(x, alpha)


@functools.lru_cache(maxsize=PLANS)
def _plan_backward(
    runtime: Runtime, x: Metadata, alpha: Metadata, grad: Metadata, needs_x: bool, needs_alpha: bool
) -> tuple[list[Metadata | None], Callable[[Sequence[Any]], None] | None]:
    """The layouts of the gradients, and a step that takes `[x, grad, alpha, *gradients]`."""
    slopes = _slopes("prelu_backward", x, alpha, grad=grad)
    if grad.shape != x.shape:
        raise ShapeError(f"prelu_backward: grad must have the shape of x, {x.shape}, but it has {grad.shape}")
    of_x, of_alpha = _like(x) if needs_x else None, _like(alpha) if needs_alpha else None
    runtime._check_size("prelu_backward", of_x)
    if of_alpha is None:
        return [of_x, None], of_x and picking(plan_map(runtime, _x_gradient, of_x, [x, grad, slopes]), 3, 0, 1, 2)
    dtype = float64 if float64 in (x.dtype, alpha.dtype, grad.dtype) else float32
    is_shared = alpha.size == 1
    reducer, sums = _SlopeGradient((dtype,), (0,), operator.add, dtype), select_axes(of_alpha, [] if is_shared else [0])
    summed = [axis for axis in range(x.ndim) if is_shared or axis != 1]
    step = plan_fold(runtime, reducer, [x, grad, slopes][: 2 + needs_x], sums, summed, of_x)
    return [of_x, of_alpha], step if needs_x else picking(step, 0, 1, 4)


def prelu_backward(
    x: TensorLike, alpha: TensorLike, grad: TensorLike, *, needs: Sequence[bool] = (True, True)
) -> PReLUGradients:
    """The gradients of `prelu` for `x` and `alpha`, given `grad`, which has the shape of `x` and any float type.

    The slope applies where `x < 0`, so at zero the gradient of `x` is `grad`. A gradient that `needs` leaves out
    is None, and is neither computed nor allocated.
    """
    needs = checked_needs("prelu_backward", needs, PReLUGradients._fields)
    x, alpha, grad = tensors("prelu_backward", x=x, alpha=alpha, grad=grad)
    runtime = x._runtime
    layouts, step = _plan_backward(runtime, x._layout, alpha._layout, grad._layout, *needs)
    gradients = allocated(runtime, layouts)
    if step is not None:
        step((x, grad, alpha, *gradients))
    return PReLUGradients(*gradients)
