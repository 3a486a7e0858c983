"""Cross-entropy and CTC. The other losses come from PyTorch's decompositions."""

from typing import Any

import torch

from ruda import dnn
from ruda.kernels import Tensor, empty
from ruda.torch._dispatch import native, rerouted
from ruda.torch._tensors import DEVICE, to_ruda, to_torch

_NONE, _MEAN, _SUM = range(3)


class _CrossEntropy(torch.autograd.Function):
    """A loss for each sample, without a stored softmax."""

    @staticmethod
    def forward(context: Any, logits: torch.Tensor, target: torch.Tensor, ignored: int) -> torch.Tensor:
        context.ignored = ignored
        context.save_for_backward(logits, target)
        return to_torch(dnn.cross_entropy(to_ruda(logits), to_ruda(target), ignore_index=ignored).contiguous())

    @staticmethod
    def backward(context: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        logits, target = context.saved_tensors
        if torch.is_grad_enabled():
            losses = torch.ops.aten.nll_loss_nd(logits.log_softmax(1), target, None, _NONE, context.ignored)
            return torch.autograd.grad(losses, logits, grad, create_graph=True)[0], None, None
        operands = map(to_ruda, (logits, target, grad))
        return to_torch(dnn.cross_entropy_backward(*operands, ignore_index=context.ignored)), None, None


@rerouted("cross_entropy_loss")
def cross_entropy(
    logits: torch.Tensor, target: torch.Tensor, weight: Any, reduction: int, ignored: int, smoothing: float
) -> torch.Tensor | None:
    is_plain = weight is None and not smoothing and not torch._C._are_functorch_transforms_active()
    is_ours = type(logits) is type(target) is torch.Tensor and logits.device == target.device == DEVICE
    fits = logits.ndim > 1 and logits.numel() and target.shape == logits.shape[:1] + logits.shape[2:]
    if not (is_plain and is_ours and fits and logits.is_floating_point() and target.dtype == torch.int64):
        return None
    losses: torch.Tensor = _CrossEntropy.apply(logits, target, ignored)
    if reduction == _NONE:
        return losses
    total = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
    return (total / (target != ignored).sum() if reduction == _MEAN else total).to(losses.dtype)


@native("_ctc_loss _ctc_loss.Tensor")
def ctc_loss(log_probs: Tensor, targets: Tensor, frames: Any, lengths: Any, blank: int, zero_infinity: bool) -> Any:
    """The backward pass makes its own lattice, and PyTorch zeroes the infinities."""
    losses = dnn.ctc_loss(log_probs, targets, frames, lengths, blank=blank)
    return losses, empty(0, log_probs.dtype, runtime=log_probs.runtime)


@native("_ctc_loss_backward _ctc_loss_backward.Tensor", "kept")
def ctc_loss_backward(
    grad: Tensor, log_probs: Tensor, targets: Tensor, frames: Any, lengths: Any, *rest: Any
) -> Tensor:
    *_, blank, zero_infinity = rest
    return dnn.ctc_loss_backward(log_probs, targets, frames, lengths, grad, blank=blank, zero_infinity=zero_infinity)
