"""Norms, softmax, cross-entropy and CTC, forward and backward. PyTorch gets the faster of its memory formats."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.nn import functional as F

from benchmarks.conv import channels_last
from benchmarks.method import Setting, Workload, upload
from ruda import dnn

Operator = Callable[..., Any]


def _name(title: str, shape: Sequence[int], note: str = "") -> str:
    return f"{title} {'×'.join(map(str, shape))}{note}"


def _gradient(forward: Operator, operands: Sequence[torch.Tensor], grad: torch.Tensor) -> Callable[[], Any]:
    """PyTorch's backward pass alone, for all the operands. The first gradient is the one that is checked."""
    leaves = [operand.detach().requires_grad_() for operand in operands]
    result = forward(*leaves)
    return lambda: torch.autograd.grad(result, leaves, grad, retain_graph=True)[0]


def norm(
    setting: Setting, kind: str, shape: Sequence[int], peer: Operator, is_channels_last: bool = False, **options: Any
) -> Iterator[Workload]:
    is_image = kind in ("batch", "group")
    x, grad = (setting.normal(shape[0] * setting.scale, *shape[1:]) for _ in range(2))
    parameters = [setting.normal(shape[1 if is_image else -1]) for _ in range(1 if kind == "rms" else 2)]
    formats = [(x, grad), *([(channels_last(x), channels_last(grad))] if is_image else [])]
    our_x, our_grad, *ours = map(upload, (*formats[is_channels_last], *parameters))
    note = " NCHW" * (is_image and not is_channels_last)
    forward, backward = (getattr(dnn, f"{kind}_norm_{part}") for part in ("with_stats", "backward"))
    peers = [functools.partial(peer, each, *parameters) for each, _ in formats]
    name = _name(f"{kind} norm", shape, note)
    yield Workload(name, lambda: forward(our_x, *ours, **options).output, peers, 0, 2 * x.nbytes)
    saved = our_x, ours[0], our_grad, *forward(our_x, *ours, **options)[1:]
    gradients = [_gradient(peer, [each, *parameters], its_grad) for each, its_grad in formats]
    yield Workload(f"{name}, backward", lambda: backward(*saved, **options).x, gradients, 0, 3 * x.nbytes)


def batch_norm(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return F.batch_norm(x, None, None, weight, bias, True)


def _evaluation(setting: Setting, shape: Sequence[int], is_channels_last: bool) -> Workload:
    x, (weight, bias, mean, spread) = setting.normal(shape[0] * setting.scale, *shape[1:]), setting.normal(4, shape[1])
    formats, variance = [x, channels_last(x)], spread.abs() + 0.5
    *ours, running_mean, running_var = map(upload, (formats[is_channels_last], weight, bias, mean, variance))
    return Workload(
        _name("batch norm", shape, " NCHW" * (not is_channels_last) + ", evaluating"),
        functools.partial(dnn.batch_norm, *ours, running_mean=running_mean, running_var=running_var),
        [functools.partial(F.batch_norm, each, mean, variance, weight, bias) for each in formats],
        0,
        2 * x.nbytes,
    )


def _norms(setting: Setting) -> Iterator[Workload]:
    shape: tuple[int, ...]
    for shape in ((8, 512, 768), (8, 3136, 96), (8, 149, 1001)):
        yield from norm(setting, "layer", shape, lambda x, w, b: F.layer_norm(x, w.shape, w, b))
    yield from norm(setting, "rms", (1, 1024, 4096), lambda x, w: F.rms_norm(x, w.shape, w, 1e-6))
    for shape, layout in itertools.product(((8, 64, 112, 112), (8, 512, 28, 28), (8, 2048, 7, 7)), (True, False)):
        yield from norm(setting, "batch", shape, batch_norm, layout, training=True)
        yield _evaluation(setting, shape, layout)
    for (shape, groups), layout in itertools.product((((2, 320, 64, 64), 32), ((8, 512, 3199), 512)), (True, False)):
        yield from norm(
            setting, "group", shape, lambda x, w, b, n=groups: F.group_norm(x, n, w, b), layout, groups=groups
        )


def softmax(setting: Setting, name: str, shape: Sequence[int], axis: int) -> Iterator[Workload]:
    x, grad = (setting.normal(shape[0] * setting.scale, *shape[1:]) for _ in range(2))
    peer, title = functools.partial(getattr(F, name), dim=axis), _name(name, shape, f", axis {axis}" * (axis != -1))
    yield Workload(title, functools.partial(getattr(dnn, name), upload(x), axis), [lambda: peer(x)], 0, 2 * x.nbytes)
    backward = functools.partial(getattr(dnn, f"{name}_backward"), upload(peer(x)), upload(grad), axis=axis)
    yield Workload(f"{title}, backward", backward, [_gradient(peer, [x], grad)], 0, 3 * x.nbytes)


def _cross_entropy(setting: Setting, shape: Sequence[int]) -> Iterator[Workload]:
    x = setting.normal(shape[0] * setting.scale, *shape[1:])
    grad = setting.normal(len(x), *shape[2:])
    target = torch.randint(shape[1], grad.shape, device=setting.device)
    peer, ours = functools.partial(F.cross_entropy, target=target, reduction="none"), (upload(x), upload(target))
    title, backward = _name("cross-entropy", shape), functools.partial(dnn.cross_entropy_backward, *ours, upload(grad))
    yield Workload(title, functools.partial(dnn.cross_entropy, *ours), [lambda: peer(x)], 0, x.nbytes)
    yield Workload(f"{title}, backward", backward, [_gradient(peer, [x], grad)], 0, 2 * x.nbytes)


def _ctc(setting: Setting, frames: int, samples: int, classes: int, labels: int) -> Iterator[Workload]:
    """PyTorch's backward pass starts from the alpha that it saved. Ours computes that again."""
    samples *= math.isqrt(setting.scale)
    log_probs, grad = setting.normal(samples, frames, classes).log_softmax(2).transpose(0, 1), setting.normal(samples)
    targets = torch.randint(1, classes, (samples, labels), device=setting.device)
    lengths = [torch.randint(3 * most // 4, most + 1, (samples,)) for most in (frames, labels)]
    ours = [upload(each.to(setting.device)) for each in (log_probs, targets, *lengths, grad)]

    def peer(x: torch.Tensor) -> torch.Tensor:
        return F.ctc_loss(x, targets, lengths[0], lengths[1], reduction="none")

    title = f"CTC {frames}×{samples}×{classes}, {labels} labels"
    yield Workload(title, functools.partial(dnn.ctc_loss, *ours[:4]), [lambda: peer(log_probs)], 0)
    exact = _gradient(peer, [log_probs.double()], grad.double())
    backward = functools.partial(dnn.ctc_loss_backward, *ours)
    yield Workload(f"{title}, backward", backward, [_gradient(peer, [log_probs], grad)], 0, 0, lambda: exact().float())


def workloads(setting: Setting) -> Iterator[Workload]:
    yield from _norms(setting)
    for shape, axis in (((1, 12, 512, 512), -1), ((8, 12, 197, 197), -1), ((8, 21, 128, 128), 1), ((1024, 4096), 0)):
        yield from softmax(setting, "softmax", shape, axis)
    yield from softmax(setting, "log_softmax", (8, 499, 32), -1)
    yield from softmax(setting, "log_softmax", (128, 30522), -1)
    for logits in ((128, 30522), (256, 1000), (8, 21, 128, 128)):
        yield from _cross_entropy(setting, logits)
    if setting.dtype == torch.float32:
        yield from _ctc(setting, 499, 8, 32, 150)
        yield from _ctc(setting, 250, 8, 5000, 40)
