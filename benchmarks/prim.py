"""Elementwise operators, PReLU and reductions, beside the faster of PyTorch and NumPy."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np
import torch
from torch.nn import functional as F

from benchmarks.method import Setting, Workload, either_peer, upload
from ruda import prim
from ruda.kernels import Tensor


def streaming(
    name: str,
    ours: Callable[..., Tensor],
    with_torch: Callable[..., torch.Tensor],
    with_numpy: Callable[..., Any] | None,
    *operands: torch.Tensor,
) -> Workload:
    """A workload that reads each operand once and writes its result once."""
    uploaded = [upload(operand) for operand in operands]
    traffic = sum(operand.nbytes for operand in operands) + with_torch(*operands).nbytes
    return Workload(name, lambda: ours(*uploaded), either_peer(with_torch, with_numpy, *operands), 0, traffic)


def _adam(p: Any, m: Any, v: Any, g: Any, rate: Any) -> Any:
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
    return p - rate * m / (prim.sqrt(v) + 1e-8), m, v


def _adam_step(x: torch.Tensor, grad: torch.Tensor) -> Workload:
    """In place, beside PyTorch's own fused kernel. At a late step its bias corrections are 1."""
    p, m, v = x.clone(), torch.zeros_like(x), torch.ones_like(x)
    state, uploaded, step = (upload(p), upload(m), upload(v)), upload(grad), torch.tensor(1e6, device=x.device)
    fused = prim.elementwise(_adam)

    def with_torch() -> torch.Tensor:
        options: Any = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0, "eps": 1e-8}
        torch._fused_adam_([p], [grad], [m], [v], [], [step], amsgrad=False, maximize=False, **options)
        return p

    return Workload("Adam step", lambda: fused(*state, uploaded, 1e-3, out=state)[0], [with_torch], 0, 7 * x.nbytes)


def _real_of_product(a: Any, b: Any) -> Any:
    """A view, since results are checked as real numbers."""
    return (a * b).real


def _elementwise(setting: Setting) -> Iterator[Workload]:
    x, y = (setting.normal(4096 * setting.scale, 4096) for _ in range(2))
    yield streaming("add", prim.add, torch.add, np.add, x, y)
    yield streaming("add, a row broadcast", prim.add, torch.add, np.add, x, y[0])
    yield streaming("add, one operand transposed", prim.add, torch.add, np.add, x, y.reshape(4096, -1).T)
    pixels = x[: len(x) // 3 * 3].reshape(-1, 3)
    yield streaming("multiply, 3 channels broadcast", prim.multiply, torch.mul, np.multiply, pixels, y[0, :3])
    yield streaming("transposing copy", lambda a: a.contiguous(), lambda a: a.contiguous(), np.ascontiguousarray, x.T)
    yield streaming("where", prim.where, torch.where, np.where, x > 0, x, y)
    yield streaming("greater", prim.greater, torch.gt, np.greater, x, y)
    yield streaming("relu", prim.relu, torch.relu, lambda a: np.maximum(a, 0), x)
    for name in ("exp", "tanh", "sin"):
        yield streaming(name, getattr(prim, name), getattr(torch, name), getattr(np, name), x)
    positive = x.abs() + 0.01
    yield streaming("log", prim.log, torch.log, np.log, positive)
    yield streaming("power 1.7", lambda a: a**1.7, lambda a: a**1.7, lambda a: a**1.7, positive)
    yield streaming("sigmoid", prim.sigmoid, torch.sigmoid, None, x)
    yield streaming("gelu", prim.gelu, F.gelu, None, x)
    yield streaming("gelu_backward", prim.gelu_backward, lambda a, g: torch.ops.aten.gelu_backward(g, a), None, x, y)
    if setting.dtype == torch.float32:
        z = torch.complex(x, y)[: len(x) // 2]
        product = streaming("multiply, complex64", _real_of_product, _real_of_product, _real_of_product, z, z.flip(0))
        yield product._replace(bytes=3 * z.nbytes)
    yield _adam_step(x, y)


def _prelu_gradient(name: str, x: torch.Tensor, alpha: torch.Tensor, grad: torch.Tensor) -> Workload:
    """Both gradients are computed, and that of the slopes is checked."""
    ours = [upload(operand) for operand in (x, alpha, grad)]
    axes = (0, 2, 3) if len(alpha) > 1 else (0, 1, 2, 3)

    def with_torch() -> Any:
        return torch.ops.aten._prelu_kernel_backward(grad, x, alpha[:, None, None])[1].sum(axes).reshape(-1)

    return Workload(name, lambda: cast(Tensor, prim.prelu_backward(*ours).alpha), [with_torch], 0, 3 * x.nbytes)


def _prelu(setting: Setting) -> Iterator[Workload]:
    cases = (
        ("one slope", 64, 1, False),
        ("NCHW", 64, 64, False),
        ("NCHW 55×55", 55, 64, False),
        ("NHWC", 64, 64, True),
    )
    for name, side, slopes, channels_last in cases:
        layout = torch.channels_last if channels_last else torch.contiguous_format
        x, grad = (
            setting.normal(64 * setting.scale, 64, side, side).contiguous(memory_format=layout) for _ in range(2)
        )
        alpha = setting.normal(slopes)
        yield streaming(f"prelu, {name}", prim.prelu, F.prelu, None, x, alpha)
        yield _prelu_gradient(f"prelu_backward, {name}", x, alpha, grad)


def reduction(name: str, x: torch.Tensor, axis: int | tuple[int, ...] | None) -> Workload:
    def with_torch(a: torch.Tensor) -> Any:
        if name == "var":
            return torch.var(a, axis, correction=0)
        return getattr(torch, "amax" if name == "max" else name)(a, axis)

    title = f"{name} of {'×'.join(map(str, x.shape))}, {'all axes' if axis is None else f'axis {axis}'}"
    return streaming(title, lambda a: getattr(prim, name)(a, axis), with_torch, lambda a: getattr(np, name)(a, axis), x)


def _reductions(setting: Setting) -> Iterator[Workload]:
    x = setting.normal(4096 * setting.scale, 4096)
    for name, axis in itertools.product(("sum", "max", "argmax", "var"), (None, 0, 1)):
        yield reduction(name, x, axis)
    for width, axis in itertools.product((3, 32, 1001), (0, 1)):
        yield reduction("sum", x.flatten()[: x.numel() // width * width].reshape(-1, width), axis)
    yield reduction("mean", x.reshape(-1, 64, 32, 32), (0, 2, 3))


def workloads(setting: Setting) -> Iterator[Workload]:
    return itertools.chain(_elementwise(setting), _prelu(setting), _reductions(setting))
