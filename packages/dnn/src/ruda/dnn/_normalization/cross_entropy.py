"""Cross-entropy, fused with its softmax."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from ruda.core import DTypeError, Metadata, OptionError, ShapeError
from ruda.core.arguments import as_axis
from ruda.core.dtypes import FLOATS, compute_type, int64
from ruda.core.metadata import dense, memory_order, select_axes, with_axis
from ruda.dnn._floats import exp_beside_one
from ruda.dnn._normalization.softmax import top_and_log_total
from ruda.dnn._operands import PLANS, Plan, check_shape, float_type, hashable, layout_of
from ruda.kernels import Runtime, Tensor, TensorLike, tensors
from ruda.kernels.dsl import Pointer, Value, device, exp, log, unrolled, where
from ruda.kernels.dsl.arguments import fixed
from ruda.kernels.skeletons.faults import record, report, reporting
from ruda.kernels.skeletons.rows import Row, plan_rows


def cross_entropy(
    logits: TensorLike, target: TensorLike, *, ignore_index: int = -100, axis: int | None = None
) -> Tensor:
    """The loss of each sample, `-log_softmax(logits)[target]`, for `logits` `[C]`, `[N, C]` or `[N, C, ...]`.

    `target` holds integer classes, and has the shape of `logits` without the classes' axis, as the result does. That
    axis is 1 unless `axis` says otherwise. A sample whose class is `ignore_index` has no loss. A float `target` of the
    shape of `logits` holds each class's probability instead.

    >>> cross_entropy([[0.0, 0.0], [5.0, 1.0]], [1, -100]).numpy()
    array([0.6931472, 0.       ], dtype=float32)
    """
    logits, target = tensors("cross_entropy", logits=logits, target=target)
    options = hashable(ignore_index), hashable(axis)
    return _plan(logits._runtime, "cross_entropy", logits._layout, target._layout, None, *options)(logits, target, None)


def cross_entropy_backward(
    logits: TensorLike, target: TensorLike, grad: TensorLike, *, ignore_index: int = -100, axis: int | None = None
) -> Tensor:
    """The gradient of `cross_entropy` for `logits`, given a `grad` for each sample's loss."""
    operator = "cross_entropy_backward"
    logits, target, grad = tensors(operator, logits=logits, target=target, grad=grad)
    layouts = logits._layout, target._layout, grad._layout
    return _plan(logits._runtime, operator, *layouts, hashable(ignore_index), hashable(axis))(logits, target, grad)


def unrounded_cross_entropy(logits: Tensor, target: Tensor, grad: Tensor | None, ignore_index: int) -> Tensor:
    """The losses, or with a `grad` their gradient. For a mean of halves, the losses and `grad` are float32."""
    layouts = logits._layout, target._layout, layout_of(grad)
    return _plan(logits._runtime, "cross_entropy", *layouts, ignore_index, None, unrounded=True)(logits, target, grad)


@dataclass(frozen=True)
class _WithClasses:
    ignored: Value
    fault: Pointer

    @device
    def _class(self, row: Row) -> Value:
        """-1 for a sample that is ignored, or whose class is out of range."""
        given, classes = row.own.target, row.problem.length
        label: Value = given.astype(int64)
        # A uint64 past the largest int64 has wrapped, and could now pass for the ignored class.
        is_ignored = (label == self.ignored) & (label >= 0) if given.dtype.kind == "u" else label == self.ignored
        in_range = (label >= 0) & (label < classes)
        is_bad = ~in_range & ~is_ignored & row.speaks
        for lane in unrolled(label.lanes):
            if is_bad[lane]:
                report(self.fault, label[lane], classes)
        return where(in_range & ~is_ignored, label, -1).astype(classes.dtype)

    def __call__(self, row: Row) -> None:
        label, top = self._class(row), row.largest(lambda at: at.x)
        if not row.has("grad"):
            total, chosen = row.sums(2, lambda at: (exp_beside_one(at.x - top), where(at.position == label, at.x, 0)))
            row.write(out=where(label >= 0, log(total) - (chosen - top), 0))
            return
        total, power = row.sum_and_keep(lambda at: exp(at.x - top))
        grad = row.own.grad
        scale = grad / total
        row.rewrite(lambda at: {"out": where(label >= 0, power(at) * scale - where(at.position == label, grad, 0), 0)})


def _with_probabilities(row: Row) -> None:
    top, shift = top_and_log_total(row)
    if not row.has("grad"):
        row.write(out=row.sum(lambda at: at.target * (shift - (at.x - top))))
        return
    mass, grad = row.sum(lambda at: at.target), row.own.grad
    row.rewrite(lambda at: {"out": (exp(at.x - top - shift) * mass - at.target) * grad})


@functools.lru_cache(maxsize=PLANS)
def _plan(
    runtime: Runtime,
    operator: str,
    logits: Metadata,
    target: Metadata,
    grad: Metadata | None,
    ignored: Any,
    axis: Any,
    *,
    unrounded: bool = False,
) -> Plan:
    has_classes = target.dtype not in FLOATS
    dtype = float_type(
        operator, ["grad"] if unrounded else [], logits=logits, grad=grad, target=None if has_classes else target
    )
    if has_classes and target.dtype.kind not in "iu":
        raise DTypeError(f"{operator}: target is {target.dtype}; give integer classes, or float probabilities")
    if type(ignored) is not int or not np.iinfo(int64).min <= ignored <= np.iinfo(int64).max:
        raise OptionError(f"{operator}: ignore_index must be an integer of at most 64 bits, got {ignored!r}")
    if not logits.ndim:
        raise ShapeError(f"{operator}: logits must have an axis of classes, but its shape is ()")
    along = min(logits.ndim - 1, 1) if axis is None else as_axis(axis, logits.ndim, operator)
    samples = select_axes(logits, [other for other in range(logits.ndim) if other != along])
    without = f"logits {logits.shape} without axis {along}"
    if has_classes:
        check_shape(operator, "target", target, samples.shape, without)
    else:
        check_shape(operator, "a float target, of probabilities,", target, logits.shape, "logits")
    if grad is not None:
        check_shape(operator, "grad", grad, samples.shape, without)
    losses = dense(samples.shape, compute_type(dtype) if unrounded else dtype)
    out = losses if grad is None else dense(logits.shape, dtype, memory_order(logits))
    runtime._check_size(operator, out)
    operands = {
        "x": logits,
        "target": with_axis(target, along) if has_classes else target,
        "grad": grad and with_axis(grad, along),
        "out": with_axis(out, along) if grad is None else out,
    }
    if not has_classes:
        return Plan(runtime, out, plan_rows(runtime, _with_probabilities, operands, [along]))
    step = plan_rows(runtime, _WithClasses(fixed(ignored, int64), record(len(operands))), operands, [along])
    message = f"{operator}: target holds {{value}}, which is neither ignore_index nor one of the {{bound}} classes"
    return Plan(runtime, out, reporting(runtime, step, message))
