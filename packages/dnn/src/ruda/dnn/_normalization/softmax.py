"""Softmax and its logarithm."""

import functools
import math
import operator as op
from collections.abc import Callable
from typing import Any

from ruda.core import Metadata
from ruda.core._metadata import dense, memory_order
from ruda.core._shapes import as_axis
from ruda.dnn._operands import PLANS, Plan, float_type, hashable
from ruda.kernels import Runtime, Tensor
from ruda.kernels._skeletons.reduce import Row, plan_reduce
from ruda.kernels._tensor.creation import TensorLike, tensors
from ruda.kernels.dsl import Value, exp, log, maximum


def softmax(x: TensorLike, axis: int = -1) -> Tensor:
    """`exp(x) / sum(exp(x))` along `axis`, without overflow.

    >>> softmax([1000.0, 1000.0]).numpy()
    array([0.5, 0.5], dtype=float32)
    """
    (x,) = tensors("softmax", x=x)
    return _plan(x._runtime, "softmax", _softmax, x._layout, hashable(axis))(x)


def log_softmax(x: TensorLike, axis: int = -1) -> Tensor:
    """The logarithm of `softmax`, accurate where that would round to zero."""
    (x,) = tensors("log_softmax", x=x)
    return _plan(x._runtime, "log_softmax", _log_softmax, x._layout, hashable(axis))(x)


def _top_and_total(row: Row) -> tuple[Value, Value]:
    top = row.reduce(maximum, -math.inf)
    return top, row.reduce(op.add, 0, lambda x: exp(x - top))


def _softmax(row: Row) -> None:
    top, total = _top_and_total(row)
    scale = 1 / total
    row.rewrite(lambda x: exp(x - top) * scale)


def _log_softmax(row: Row) -> None:
    top, total = _top_and_total(row)
    shift = log(total)
    row.rewrite(lambda x: x - top - shift)


@functools.lru_cache(maxsize=PLANS)
def _plan(runtime: Runtime, operator: str, program: Callable[[Row], None], x: Metadata, axis: Any) -> Plan:
    dtype = float_type(operator, x=x)
    along = as_axis(axis, max(x.ndim, 1), operator)
    out = dense(x.shape, dtype, memory_order(x))
    return Plan(runtime, out, plan_reduce(runtime, program, x, out, [along]))
