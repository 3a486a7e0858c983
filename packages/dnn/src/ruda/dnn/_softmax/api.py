"""Softmax, its logarithm, and their gradients.

Each public function calls one operator. That checks the operands, makes room for the result, and hands a program for
one row to the rows skeleton, which has the kernels for a CPU and a GPU. It runs once for each layout and axis.
"""

from ruda.core.arguments import as_axis
from ruda.dnn._operands import check_shape, float_type
from ruda.dnn._softmax.plan import log_softmax_gradient_row, log_softmax_row, softmax_gradient_row, softmax_row
from ruda.kernels import Tensor, TensorLike, operator
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons import emit_rows


def softmax(x: TensorLike, axis: int = -1) -> Tensor:
    """`exp(x) / sum(exp(x))` along `axis`, without overflow.

    A row that is all `-inf` gives NaN, as in PyTorch. The result keeps the order of the axes of `x` in memory.

    >>> softmax([1000.0, 1000.0]).numpy()
    array([0.5, 0.5], dtype=float32)
    """
    return _softmax(x, axis)


@operator
def _softmax(plan: Builder, x: Ref, axis: int) -> Ref:
    float_type(plan.name, x=x)
    reduced, out = _row_axes(plan, x, axis), plan.empty_like(x)
    emit_rows(plan, softmax_row, {"x": x, "out": out}, reduced)
    return out


def log_softmax(x: TensorLike, axis: int = -1) -> Tensor:
    """The logarithm of `softmax`, accurate where that would round to zero."""
    return _log_softmax(x, axis)


@operator
def _log_softmax(plan: Builder, x: Ref, axis: int) -> Ref:
    float_type(plan.name, x=x)
    reduced, out = _row_axes(plan, x, axis), plan.empty_like(x)
    emit_rows(plan, log_softmax_row, {"x": x, "out": out}, reduced)
    return out


def softmax_backward(output: TensorLike, grad: TensorLike, *, axis: int = -1) -> Tensor:
    """The gradient of `softmax` for its input, from its `output` and a `grad` of that shape."""
    return _softmax_backward(output, grad, axis)


@operator
def _softmax_backward(plan: Builder, output: Ref, grad: Ref, axis: int) -> Ref:
    _check_grad(plan, output, grad)
    reduced, out = _row_axes(plan, output, axis), plan.empty_like(output)
    emit_rows(plan, softmax_gradient_row, {"y": output, "grad": grad, "out": out}, reduced, folds=1)
    return out


def log_softmax_backward(output: TensorLike, grad: TensorLike, *, axis: int = -1) -> Tensor:
    """The gradient of `log_softmax` for its input, from its `output` and a `grad` of that shape."""
    return _log_softmax_backward(output, grad, axis)


@operator
def _log_softmax_backward(plan: Builder, output: Ref, grad: Ref, axis: int) -> Ref:
    _check_grad(plan, output, grad)
    reduced, out = _row_axes(plan, output, axis), plan.empty_like(output)
    emit_rows(plan, log_softmax_gradient_row, {"y": output, "grad": grad, "out": out}, reduced, folds=1)
    return out


def _row_axes(plan: Builder, x: Ref, axis: int) -> list[int]:
    """The axes that a row spans. As in PyTorch, a 0-d tensor is a row of one element."""
    return [as_axis(axis, max(x.ndim, 1), plan.name)]


def _check_grad(plan: Builder, output: Ref, grad: Ref) -> None:
    float_type(plan.name, output=output, grad=grad)
    check_shape(plan.name, "grad", grad, output.shape, "output")
