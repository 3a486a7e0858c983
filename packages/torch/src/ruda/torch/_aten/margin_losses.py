"""Hinge losses between each sample's target classes and its other classes."""

from typing import Any

from ruda import prim
from ruda.core import DTypeError, OptionError, ShapeError
from ruda.core.dtypes import FLOATS, bool_, compute_type, int64
from ruda.kernels import Tensor, arange, empty, zeros
from ruda.kernels.dsl import Value, where
from ruda.torch._aten.embeddings import require_below
from ruda.torch._aten.losses import MEAN, NONE
from ruda.torch._dispatch import native
from ruda.torch._folds import Fold

# With more pairs of classes than this, it pays to wait for the length of the longest list of labels.
_MANY_PAIRS = 2**24


def _batched(x: Tensor, target: Tensor) -> Tensor:
    if x.ndim > 2 or x.shape[-1:] == (0,):
        raise ShapeError(f"expected a non-empty vector or a matrix with optional 0-dim batch size, got {x.shape}")
    if x.dtype not in FLOATS or target.dtype != int64:
        raise DTypeError(f"the input must be of a float dtype and the target int64, got {x.dtype} and {target.dtype}")
    return x if x.ndim == 2 else x.reshape(1, x.size)


def _divisor(scores: Tensor, reduction: int) -> int:
    return max(scores.size, 1) if reduction == MEAN else scores.shape[1]


def _margin_operands(x: Tensor, target: Tensor, p: Any, margin: Any, weight: Tensor | None) -> tuple[Any, ...]:
    """The operands of `_hinge`, for each sample and class."""
    scores = _batched(x, target)
    count, classes = scores.shape
    if p not in (1, 2):
        raise OptionError(f"only p == 1 and p == 2 are supported, got {p}")
    if target.ndim > 1 or target.size != count:
        raise ShapeError(f"inconsistent target size, expected {count} but got {target.shape}")
    if weight is not None and (weight.ndim > 1 or weight.size != classes):
        raise ShapeError(f"inconsistent weight size, expected {classes} but got {weight.shape}")
    labels = prim.clip(target.reshape(count, 1), 0, classes - 1)
    weights = 1.0 if weight is None else prim.take(weight.reshape(classes), labels)
    positions = arange(classes, runtime=x.runtime)
    return scores, prim.take_along_axis(scores, labels, 1), positions, labels, weights, float(margin), float(p)


def _hinge(score: Value, chosen: Value, position: Value, label: Value, *parameters: Value) -> Value:
    weight, margin, p = parameters
    excess = margin - chosen + score
    return where((excess > 0) & (position != label), weight * where(p == 1, excess, excess * excess), 0)


def _hinge_slope(score: Value, chosen: Value, position: Value, label: Value, *parameters: Value) -> Value:
    weight, margin, p = parameters
    excess = margin - chosen + score
    return where((excess > 0) & (position != label), weight * where(p == 1, 1, 2 * excess), 0)


_total_hinge, _total_slope = Fold(_hinge), Fold(_hinge_slope)


@prim.elementwise
def _margin_gradient(grad: Value, divisor: Value, total: Value, *operands: Value) -> Value:
    position, label = operands[2:4]
    return where(position == label, -total, _hinge_slope(*operands)) / divisor * grad


@native("multi_margin_loss")
def multi_margin_loss(x: Tensor, target: Tensor, p: Any, margin: Any, weight: Any, reduction: int) -> Tensor:
    scores, *operands = _margin_operands(x, target, p, margin, weight)
    axes = [1] if reduction == NONE and target.ndim else None
    loss = _total_hinge(scores, *operands, axes=axes, dtype=x.dtype, divisor=_divisor(scores, reduction))
    require_below(target, scores.shape[1], "target", loss)
    return loss


@native("multi_margin_loss_backward")
def multi_margin_loss_backward(grad: Tensor, x: Tensor, target: Tensor, *options: Any) -> Tensor:
    scores, *operands = _margin_operands(x, target, *options[:-1])
    totals = _total_slope(scores, *operands, axes=[1], dtype=compute_type(x.dtype))
    out, divisor = empty(scores.shape, x.dtype, runtime=x.runtime), float(_divisor(scores, options[-1]))
    _margin_gradient(grad.reshape(grad.size, 1), divisor, totals[:, None], scores, *operands, out=out)
    require_below(target, scores.shape[1], "target", out)
    return out.reshape(x.shape)


def _label_operands(x: Tensor, target: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Each sample's labels; and the operands of `_label_hinge`, for each sample, label and class.

    A list of labels ends at the first -1. From there on, its entries repeat its first one.
    """
    scores = _batched(x, target)
    if target.ndim > 2 or (target.shape != x.shape if x.ndim == 2 else target.ndim > 1 or target.size != x.size):
        raise ShapeError(f"inconsistent target size: {target.shape} for input of size: {x.shape}")
    labels, classes = target.reshape(scores.shape), scores.shape[1]
    is_listed = prim.cummin(labels >= 0, 1)
    if scores.size * classes > _MANY_PAIRS:
        longest = max(int(prim.sum(prim.any(is_listed, 0))), 1)
        labels, is_listed = labels[:, :longest], is_listed[:, :longest]
    labels = prim.clip(prim.where(is_listed, labels, labels[:, :1]), 0, classes - 1)
    is_target = prim.scatter(zeros(scores.shape, bool_, runtime=x.runtime), labels, is_listed[:, :1], 1)
    chosen = prim.take_along_axis(scores, labels, 1)
    return labels, [scores[:, None], is_target[:, None], chosen[..., None], is_listed[..., None]]


def _label_hinge(score: Value, is_target: Value, chosen: Value, is_listed: Value) -> Value:
    excess = 1 - chosen + score
    return where((excess > 0) & is_listed & ~is_target, excess, 0)


_total_label_hinge, _count_label_hinges = Fold(_label_hinge), Fold(lambda *operands: _label_hinge(*operands) > 0)


def _require_labels(target: Tensor, classes: int, *spoils: Tensor) -> None:
    require_below(prim.where(target == -1, 0, target), classes, "each target but -1", *spoils)


@native("multilabel_margin_loss_forward")
def multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    _, operands = _label_operands(x, target)
    scores, is_target = operands[0][:, 0], operands[1].astype(x.dtype).reshape(target.shape)
    # Summing over the labels first keeps the partial results as small as the input.
    totals = _total_label_hinge(*operands, axes=[1], dtype=compute_type(x.dtype))
    axes = [1] if reduction == NONE and x.ndim == 2 else None
    loss = _total(totals, axes=axes, dtype=x.dtype, divisor=_divisor(scores, reduction))
    _require_labels(target, scores.shape[1], loss, is_target)
    return loss, is_target


_total = Fold(lambda x: x)
_scaled = prim.elementwise(lambda counts, divisor, grad: counts / divisor * grad)


@native("multilabel_margin_loss_backward")
def multilabel_margin_loss_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int, is_target: Any) -> Tensor:
    """Each active hinge adds 1 to its other class, and takes 1 from its target class."""
    labels, operands = _label_operands(x, target)
    counts, losses = (_count_label_hinges(*operands, axes=[axis], dtype=compute_type(x.dtype)) for axis in (1, 2))
    prim.scatter(counts, labels, -losses, 1, reduce="add", out=counts)
    out = empty(counts.shape, x.dtype, runtime=x.runtime)
    _scaled(counts, float(_divisor(counts, reduction)), grad.reshape(grad.size, 1), out=out)
    _require_labels(target, counts.shape[1], out)
    return out.reshape(x.shape)
