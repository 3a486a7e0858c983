"""Losses over classes: cross-entropy, negative log-likelihood and CTC."""

from typing import Any

import torch

from ruda import dnn, prim
from ruda.core import DTypeError, ShapeError
from ruda.core.dtypes import FLOATS, compute_type, int64, uint8
from ruda.kernels import Tensor, arange, empty, ones, zeros
from ruda.kernels.dsl import where
from ruda.torch._aten.indexing import unsigned
from ruda.torch._aten.widened import composed_in_float32
from ruda.torch._dispatch import define, native, rerouted
from ruda.torch._folds import Fold
from ruda.torch._layouts import like
from ruda.torch._tracing import are_traceable, empty_in_order, order_of

NONE, MEAN, SUM = range(3)

_composed_cross_entropy = composed_in_float32("cross_entropy_loss")


def _fake_losses(logits: torch.Tensor, target: torch.Tensor, ignored: int) -> torch.Tensor:
    return logits.new_empty(target.shape, dtype=torch.promote_types(logits.dtype, torch.float32))


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    *operands, ctx.ignored = inputs
    ctx.save_for_backward(*operands)


def _differentiate(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
    logits, target = ctx.saved_tensors
    if torch.is_grad_enabled():
        losses = torch.ops.aten.nll_loss_nd(logits.log_softmax(1, dtype=grad.dtype), target, None, NONE, ctx.ignored)
        return torch.autograd.grad(losses, logits, grad, create_graph=True)[0], None, None
    return _GRADIENT(logits, target, grad, ctx.ignored), None, None


_LOSSES = define("cross_entropy(Tensor logits, Tensor target, int ignored) -> Tensor", _fake_losses)
_GRADIENT = define(
    "cross_entropy_backward(Tensor logits, Tensor target, Tensor grad, int ignored) -> Tensor",
    lambda logits, *rest: empty_in_order(logits, logits.shape, order_of(logits)),
)
torch.library.register_autograd(_LOSSES, _differentiate, setup_context=_save)


@native("ruda::cross_entropy")
def sample_losses(logits: Tensor, target: Tensor, ignored: int) -> Tensor:
    """A loss for each sample, without a stored softmax. Those of a half type are float32."""
    return dnn.cross_entropy(logits, target, ignore_index=ignored, out_dtype=compute_type(logits.dtype))


@native("ruda::cross_entropy_backward", None)
def sample_losses_backward(logits: Tensor, target: Tensor, grad: Tensor, ignored: int) -> Tensor:
    return dnn.cross_entropy_backward(logits, target, grad, ignore_index=ignored)


@rerouted("cross_entropy_loss")
def cross_entropy(
    logits: torch.Tensor, target: torch.Tensor, weight: Any, reduction: int, ignored: int, smoothing: float
) -> Any:
    is_plain = weight is None and not smoothing and are_traceable(logits, target)
    fits = logits.ndim > 1 and logits.numel() and target.shape == logits.shape[:1] + logits.shape[2:]
    if not (is_plain and fits and logits.is_floating_point() and target.dtype == torch.int64):
        return _composed_cross_entropy(logits, target, weight, reduction, ignored, smoothing)
    losses: torch.Tensor = _LOSSES(logits, target, ignored)
    if reduction == NONE:
        return losses.to(logits.dtype)
    total = losses.sum()
    return (total / (target != ignored).sum() if reduction == MEAN else total).to(logits.dtype)


def _nll_samples(x: Tensor, target: Tensor, weight: Tensor | None, ignored: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each sample: whether it counts, its class and its weight. A lone sample becomes a batch of one."""
    shape = x.shape[:1] + x.shape[2:] if x.ndim > 1 else (1,)
    if not x.ndim or (target.shape != shape and (x.ndim > 1 or target.ndim)):
        raise ShapeError(f"size mismatch (got input: {x.shape}, target: {target.shape})")
    classes = x.shape[x.ndim > 1]
    if weight is not None and weight.shape != (classes,):
        raise ShapeError(f"weight must have an element for each of the {classes} classes, got shape {weight.shape}")
    if x.dtype not in FLOATS or target.dtype not in (int64, uint8) or (weight is not None and weight.dtype != x.dtype):
        raise DTypeError(
            f"input and weight must be of one float dtype, and target int64; got {x.dtype}, {target.dtype}"
        )
    counts, labels = _counted((target.astype(int64) if target.dtype == uint8 else target).reshape(shape), ignored)
    weight = ones((), x.dtype, runtime=x.runtime).expand(classes) if weight is None else weight
    return counts, labels, prim.take(weight, unsigned(labels), 0)


@prim.elementwise
def _counted(target: Any, ignored: Any) -> tuple[Any, Any]:
    return target != ignored, where(target != ignored, target, 0)


_total_weight = Fold(lambda weight, counts: where(counts, weight, 0))
_total_loss = Fold(lambda x, weight, counts: where(counts, -x * weight, 0))


@native("nll_loss_forward nll_loss2d_forward", like(1))
def nll_loss(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> tuple[Tensor, Tensor]:
    counts, labels, weights = _nll_samples(x, target, weight, ignored)
    picked = prim.take_along_axis(x if x.ndim > 1 else x[None], unsigned(labels)[:, None], 1)[:, 0]
    if reduction == NONE and x.ndim > 1:
        return prim.where(counts, -picked * weights, 0), zeros((), x.dtype, runtime=x.runtime)
    total = _total_loss(picked, weights, counts, axes=None, dtype=compute_type(x.dtype))
    total_weight = _total_weight(weights, counts, axes=None, dtype=total.dtype)
    loss = prim.divide(total, total_weight if reduction == MEAN else 1, out=empty((), x.dtype, runtime=x.runtime))
    return loss, total_weight.astype(x.dtype)


@prim.elementwise
def _nll_gradient(label: Any, position: Any, counts: Any, weight: Any, grad: Any) -> Any:
    return where(counts & (label == position), -weight * grad, 0)


@native("nll_loss_backward nll_loss2d_backward")
def nll_loss_backward(grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, *rest: Any) -> Tensor:
    """The total weight is computed again, since a half type has rounded the forward pass's, or overflowed."""
    (reduction, ignored, _), wide = rest, compute_type(x.dtype)
    counts, labels, weights = _nll_samples(x, target, weight, ignored)
    if reduction == MEAN:
        grad = grad.astype(wide) / _total_weight(weights, counts, axes=None, dtype=wide)
    out = empty(x.shape if x.ndim > 1 else (1, *x.shape), x.dtype, runtime=x.runtime)
    positions = arange(out.shape[1], runtime=x.runtime).reshape(out.shape[1], *[1] * (out.ndim - 2))
    labels, *samples = (each.expand(labels.shape)[:, None] for each in (labels, counts, weights, grad))
    _nll_gradient(labels, positions, *samples, out=out)
    return out.reshape(x.shape)


@native("_ctc_loss _ctc_loss.Tensor")
def ctc_loss(log_probs: Tensor, targets: Tensor, frames: Any, lengths: Any, blank: int, zero_infinity: bool) -> Any:
    """The backward pass makes its own lattice, and PyTorch zeroes the infinities."""
    losses = dnn.ctc_loss(log_probs, targets, frames, lengths, blank=blank)
    return losses, empty(0, log_probs.dtype, runtime=log_probs.runtime)


@native("_ctc_loss_backward _ctc_loss_backward.Tensor", like(1))
def ctc_loss_backward(
    grad: Tensor, log_probs: Tensor, targets: Tensor, frames: Any, lengths: Any, *rest: Any
) -> Tensor:
    *_, blank, zero_infinity = rest
    return dnn.ctc_loss_backward(log_probs, targets, frames, lengths, grad, blank=blank, zero_infinity=zero_infinity)
