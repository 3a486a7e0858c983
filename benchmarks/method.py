"""How one workload is timed: alternately with its peer, since the machine's speed drifts."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ruda.core import bfloat16, float32
from ruda.kernels import Tensor, asarray, get_runtime, synchronize

ROUNDS = 7
_PAUSE = 0.03
_TIMING = 0.02
_TOLERANCE = {torch.float32: 1e-4, torch.complex64: 1e-4, torch.bfloat16: 3e-2}


class Setting(NamedTuple):
    """Where the peer runs, and the type and batch scale of the workloads."""

    device: torch.device
    dtype: torch.dtype = torch.float32
    scale: int = 1

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, device=self.device).to(self.dtype)


class Workload(NamedTuple):
    """`peers` are other libraries' ways of doing it, of which the fastest counts. The first is PyTorch's.

    Our result is checked against the first's, or against `expected` if that one is too inexact.
    """

    name: str
    ours: Callable[..., Tensor | torch.Tensor]
    peers: Sequence[Callable[[], Any]]
    flops: float
    bytes: float = 0
    expected: Callable[[], Any] | None = None


@dataclass(frozen=True)
class Row:
    """Times are in seconds. `ratio` is the peer's time over ours, and `share` is of the machine's limit."""

    group: str
    name: str
    ours: float
    peer: float | None = None
    ratio: float | None = None
    share: float | None = None


class Limits(NamedTuple):
    flops: float
    bandwidth: float


def _shares_memory_with(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and get_runtime().device.backend == "cuda"


def upload(tensor: torch.Tensor) -> Tensor:
    if not _shares_memory_with(tensor):
        return asarray(tensor.cpu())
    # The CUDA array interface has no bfloat16.
    return asarray(tensor.float()).astype(bfloat16) if tensor.dtype == torch.bfloat16 else asarray(tensor).copy()


def _download(tensor: Tensor | torch.Tensor, beside: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, torch.Tensor):
        return tensor.cpu().to(beside.device)
    widened = tensor.astype(float32) if tensor.dtype == bfloat16 else tensor
    return torch.as_tensor(widened if _shares_memory_with(beside) else widened.numpy(), device=beside.device)


def either_peer(
    with_torch: Callable[..., torch.Tensor], with_numpy: Callable[..., Any] | None, *operands: torch.Tensor
) -> list[Callable[[], Any]]:
    """PyTorch's call on `operands`, and NumPy's on the same memory if that is the host's."""
    if with_numpy is None or operands[0].device.type != "cpu":
        return [lambda: with_torch(*operands)]
    arrays = [operand.numpy() for operand in operands]
    return [lambda: with_torch(*operands), lambda: with_numpy(*arrays)]


def our_dtype(setting: Setting) -> Any:
    return bfloat16 if setting.dtype == torch.bfloat16 else float32


def _wait_for_peer() -> None:
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()


def seconds(call: Callable[[], object], wait: Callable[[], None], repeats: int) -> float:
    # PyTorch's idle threads spin for a while, and would steal a core from whoever comes next.
    time.sleep(0 if torch.cuda.is_initialized() else _PAUSE)  # type: ignore[no-untyped-call]
    call()
    wait()
    began = time.perf_counter()
    for _ in range(repeats):
        call()
    wait()
    return (time.perf_counter() - began) / repeats


def _check(workload: Workload) -> None:
    expected = (workload.expected or workload.peers[0])()
    reference = expected.to(torch.promote_types(expected.dtype, torch.float64))
    error = float((_download(workload.ours(), expected).to(reference.dtype) - reference).norm() / reference.norm())
    if not error <= _TOLERANCE.get(expected.dtype, 0):
        raise SystemExit(f"{workload.name}: our result differs from PyTorch's by {error:.1e}")


@torch.inference_mode()
def measure(group: str, workload: Workload, limits: Limits) -> Row:
    _check(workload)
    repeats = max(round(_TIMING / seconds(workload.ours, synchronize, 2)), 1)
    peer = min(workload.peers, key=lambda call: min(seconds(call, _wait_for_peer, repeats) for _ in range(2)))
    rounds = [
        (seconds(workload.ours, synchronize, repeats), seconds(peer, _wait_for_peer, repeats)) for _ in range(ROUNDS)
    ]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    ideal = max(workload.flops / limits.flops, workload.bytes / limits.bandwidth)
    get_runtime().empty_cache()
    return Row(group, workload.name, ours, theirs, statistics.median(b / a for a, b in rounds), ideal / ours or None)
