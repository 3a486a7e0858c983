"""Cross-entropy, fused with its softmax."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ruda.core import DTypeError, OptionError, ShapeError
from ruda.core.arguments import as_axis
from ruda.core.dtypes import FLOATS, int64
from ruda.core.metadata import dense, with_axis
from ruda.dnn._floats import exp_beside_one
from ruda.dnn._operands import check_shape, float_type, result_type
from ruda.dnn._softmax.plan import log_sum_exp
from ruda.kernels import Tensor, TensorLike, operator
from ruda.kernels.dsl import Pointer, Value, device, exp, log, unrolled, where
from ruda.kernels.dsl.arguments import fixed, pointer
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons import Row, emit_rows, report


def cross_entropy(
    logits: TensorLike, target: TensorLike, *, ignore_index: int = -100, axis: int | None = None, out_dtype: Any = None
) -> Tensor:
    """The loss of each sample, `-log_softmax(logits)[target]`, for `logits` `[C]`, `[N, C]` or `[N, C, ...]`.

    `target` holds integer classes, and has the shape of `logits` without the classes' axis, as the result does. That
    axis is 1 unless `axis` says otherwise. A sample whose class is `ignore_index` has no loss. A float `target` of the
    shape of `logits` holds each class's probability instead. `out_dtype` stores the losses in another float type, such
    as float32 for a mean over half logits.

    Any other class out of range raises IndexError at the next read. There are no class weights and no label smoothing;
    for the latter, pass smoothed probabilities.

    >>> cross_entropy([[0.0, 0.0], [5.0, 1.0]], [1, -100]).numpy()
    array([0.6931472, 0.       ], dtype=float32)
    """
    return _cross_entropy(logits, target, ignore_index, axis, out_dtype)


@operator
def _cross_entropy(plan: Builder, logits: Ref, target: Ref, ignore_index: int, axis: int | None, out_dtype: Any) -> Ref:
    axis, samples = _check(plan.name, logits, target, None, ignore_index, axis)
    out = plan.empty(dense(samples, result_type(plan.name, out_dtype, logits.dtype)))
    _emit(plan, logits, target, {"out": with_axis(out, axis)}, ignore_index, axis)
    return out


def cross_entropy_backward(
    logits: TensorLike, target: TensorLike, grad: TensorLike, *, ignore_index: int = -100, axis: int | None = None
) -> Tensor:
    """The gradient of `cross_entropy` for `logits`, given a `grad` for each sample's loss.

    `grad` may be float32 beside half logits.
    """
    return _cross_entropy_backward(logits, target, grad, ignore_index, axis)


@operator
def _cross_entropy_backward(
    plan: Builder, logits: Ref, target: Ref, grad: Ref, ignore_index: int, axis: int | None
) -> Ref:
    axis, _ = _check(plan.name, logits, target, grad, ignore_index, axis)
    out = plan.empty_like(logits)
    _emit(plan, logits, target, {"grad": with_axis(grad, axis), "out": out}, ignore_index, axis)
    return out


def _check(
    name: str, logits: Ref, target: Ref, grad: Ref | None, ignore_index: int, axis: int | None
) -> tuple[int, tuple[int, ...]]:
    """The axis of the classes, and the shape without it."""
    has_classes = target.dtype not in FLOATS
    float_type(name, ["grad"], logits=logits, grad=grad, target=None if has_classes else target)
    if has_classes and target.dtype.kind not in "iu":
        raise DTypeError(f"{name}: target is {target.dtype}; give integer classes, or float probabilities")
    if type(ignore_index) is not int or not np.iinfo(int64).min <= ignore_index <= np.iinfo(int64).max:
        raise OptionError(f"{name}: ignore_index must be an integer of at most 64 bits, got {ignore_index!r}")
    if not logits.ndim:
        raise ShapeError(f"{name}: logits must have an axis of classes, but its shape is ()")
    axis = min(logits.ndim - 1, 1) if axis is None else as_axis(axis, logits.ndim, name)
    samples, without = logits.shape[:axis] + logits.shape[axis + 1 :], f"logits {logits.shape} without axis {axis}"
    if has_classes:
        check_shape(name, "target", target, samples, without)
    else:
        check_shape(name, "a float target, of probabilities,", target, logits.shape, "logits")
    if grad is not None:
        check_shape(name, "grad", grad, samples, without)
    return axis, samples


def _emit(plan: Builder, logits: Ref, target: Ref, others: dict[str, Ref], ignore_index: int, axis: int) -> None:
    """The `out` among `others` gets the losses or, if there is a `grad` too, their gradient."""
    if target.dtype in FLOATS:
        emit_rows(plan, _with_probabilities, {"x": logits, "target": target, **others}, [axis])
        return
    message = f"{plan.name}: target holds {{value}}, which is neither ignore_index nor one of the {{bound}} classes"
    program = _WithClasses(fixed(ignore_index, int64), pointer(plan.check(message)))
    emit_rows(plan, program, {"x": logits, "target": with_axis(target, axis), **others}, [axis])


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
        label, row_max = self._class(row), row.largest(lambda at: at.x)
        if not row.has("grad"):
            row_sum, chosen = row.sums(
                2, lambda at: (exp_beside_one(at.x - row_max), where(at.position == label, at.x, 0))
            )
            row.write(out=where(label >= 0, log(row_sum) - (chosen - row_max), 0))
            return
        row_sum, numerator = row.sum_and_keep(lambda at: exp(at.x - row_max))
        grad = row.own.grad
        scale = grad / row_sum
        row.rewrite(
            lambda at: {"out": where(label >= 0, numerator(at) * scale - where(at.position == label, grad, 0), 0)}
        )


def _with_probabilities(row: Row) -> None:
    row_max, log_sum = log_sum_exp(row)
    if not row.has("grad"):
        row.write(out=row.sum(lambda at: at.target * (log_sum - (at.x - row_max))))
        return
    mass, grad = row.sum(lambda at: at.target), row.own.grad
    row.rewrite(lambda at: {"out": (exp(at.x - row_max - log_sum) * mass - at.target) * grad})
