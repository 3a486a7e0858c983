"""Softmax, its logarithm, and their gradients."""

import functools
from collections.abc import Callable
from typing import Any

from ruda.core import Metadata
from ruda.core.arguments import as_axis
from ruda.core.metadata import dense, memory_order
from ruda.dnn._floats import exp_beside_one
from ruda.dnn._operands import PLANS, Plan, check_shape, float_type, hashable
from ruda.kernels import Runtime, Tensor, TensorLike, tensors
from ruda.kernels.dsl import Value, exp, log
from ruda.kernels.skeletons.rows import Row, plan_rows


def softmax(x: TensorLike, axis: int = -1) -> Tensor:
    """`exp(x) / sum(exp(x))` along `axis`, without overflow.

    >>> softmax([1000.0, 1000.0]).numpy()
    array([0.5, 0.5], dtype=float32)
    """
    (x,) = tensors("softmax", x=x)
    return _plan(x._runtime, "softmax", _softmax, hashable(axis), x=x._layout)(x)


def log_softmax(x: TensorLike, axis: int = -1) -> Tensor:
    """The logarithm of `softmax`, accurate where that would round to zero."""
    (x,) = tensors("log_softmax", x=x)
    return _plan(x._runtime, "log_softmax", _log_softmax, hashable(axis), x=x._layout)(x)


def softmax_backward(output: TensorLike, grad: TensorLike, *, axis: int = -1) -> Tensor:
    """The gradient of `softmax` for its input, from its `output` and a `grad` of that shape."""
    return _backward("softmax_backward", _softmax_gradient, output, grad, axis)


def log_softmax_backward(output: TensorLike, grad: TensorLike, *, axis: int = -1) -> Tensor:
    """The gradient of `log_softmax` for its input, from its `output` and a `grad` of that shape."""
    return _backward("log_softmax_backward", _log_softmax_gradient, output, grad, axis)


def _backward(operator: str, program: Callable[[Row], None], output: TensorLike, grad: TensorLike, axis: int) -> Tensor:
    output, grad = tensors(operator, output=output, grad=grad)
    plan = _plan(output._runtime, operator, program, hashable(axis), output=output._layout, grad=grad._layout)
    return plan(output, grad)


def top_and_log_total(row: Row) -> tuple[Value, Value]:
    """The logarithm of the sum of `exp(x)`, in two parts. Added up, a large first would swallow the second."""
    top = row.largest(lambda at: at.x)
    return top, log(row.sum(lambda at: exp_beside_one(at.x - top)))


def _softmax(row: Row) -> None:
    top = row.largest(lambda at: at.x)
    total, power = row.sum_and_keep(lambda at: exp(at.x - top))
    scale = 1 / total
    row.rewrite(lambda at: {"out": power(at) * scale})


def _log_softmax(row: Row) -> None:
    top, shift = top_and_log_total(row)
    row.rewrite(lambda at: {"out": at.x - top - shift})


def _softmax_gradient(row: Row) -> None:
    expected = row.sum(lambda at: at.x * at.grad)
    row.rewrite(lambda at: {"out": at.x * (at.grad - expected)})


def _log_softmax_gradient(row: Row) -> None:
    total = row.sum(lambda at: at.grad)
    row.rewrite(lambda at: {"out": at.grad - exp(at.x) * total})


@functools.lru_cache(maxsize=PLANS)
def _plan(runtime: Runtime, operator: str, program: Callable[[Row], None], axis: Any, **operands: Metadata) -> Plan:
    dtype, (x, *grad) = float_type(operator, **operands), operands.values()
    for layout in grad:
        check_shape(operator, "grad", layout, x.shape, "output")
    along = as_axis(axis, max(x.ndim, 1), operator)
    out = dense(x.shape, dtype, memory_order(x))
    runtime._check_size(operator, out)
    given = {**dict(zip(("x", "grad"), operands.values(), strict=False)), "out": out}
    return Plan(runtime, out, plan_rows(runtime, program, given, [along], folds=1 if grad else 2))
