"""How one workload is timed: alternately with its peer, since the machine's speed drifts."""

import contextlib
import dataclasses
import functools
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ruda.core import DeviceError, bfloat16, float32, float64
from ruda.kernels import Tensor, asarray, get_runtime, synchronize
from ruda.kernels.check import Roofline

ROUNDS = 7
_PAUSE, _MOST_PAUSES = 0.03, 30
_TIMING = 0.02
_TOLERANCE = {
    torch.float64: 1e-12,
    torch.complex128: 1e-12,
    torch.float32: 1e-4,
    torch.complex64: 1e-4,
    torch.bfloat16: 3e-2,
}

# Times one side once, and returns the seconds.
Timer = Callable[[], float]

# The names of what has failed so far in this run.
failures: list[str] = []


class WrongResultError(Exception):
    pass


class Setting(NamedTuple):
    """Where the peer runs, the type and batch scale of the workloads, and the text that a wanted row's name has."""

    device: torch.device
    dtype: torch.dtype = torch.float32
    scale: int = 1
    pattern: str = ""
    rounds: int = ROUNDS
    seed: int = 0

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, device=self.device).to(self.dtype)


class Workload(NamedTuple):
    """`peers` are other libraries' ways of doing it, of which the fastest counts. The first is PyTorch's.

    Our result is checked against the first's, or against `expected` if that one is too inexact.
    Peers with `peer_names` are each checked, timed in every round and reported.
    """

    name: str
    ours: Callable[..., Tensor | torch.Tensor]
    peers: Sequence[Callable[[], Any]]
    flops: float
    bytes: float = 0
    expected: Callable[[], Any] | None = None
    peer_names: Sequence[str] = ()


@dataclasses.dataclass(frozen=True)
class Row:
    """Times are in seconds. `ratio` is the peer's time over ours, and `share` is of the machine's limit.

    `peer` is the fastest peer's time, and `peers` has each named one's. With `as_rate`, they are shown as rates.
    """

    group: str
    name: str
    ours: float
    peer: float | None = None
    ratio: float | None = None
    share: float | None = None
    peers: dict[str, float] = dataclasses.field(default_factory=dict)
    as_rate: bool = False


def _shares_memory_with(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and get_runtime().device.backend == "cuda"


def upload(tensor: torch.Tensor) -> Tensor:
    return asarray(tensor).copy() if _shares_memory_with(tensor) else asarray(tensor.cpu())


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
    return {torch.bfloat16: bfloat16, torch.float64: float64}.get(setting.dtype, float32)


def _wait_for_peer() -> None:
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()


def left_out(peer: str, reason: str) -> None:
    print(f"benchmarks: {peer} is left out of the peers, since {reason}", file=sys.stderr)


def pause() -> None:
    """Waits until this process is idle. A library's threads spin after a call, and would steal a core from the next."""
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return
    for _ in range(_MOST_PAUSES):
        before = time.process_time()
        time.sleep(_PAUSE)
        if time.process_time() - before < _PAUSE / 2:
            return


def seconds(call: Callable[[], object], wait: Callable[[], None], repeats: int) -> float:
    pause()
    call()
    wait()
    began = time.perf_counter()
    for _ in range(repeats):
        call()
    wait()
    return (time.perf_counter() - began) / repeats


def repeats_for(call: Callable[[], object], wait: Callable[[], None]) -> int:
    """How many calls make a timing long enough."""
    return max(round(_TIMING / seconds(call, wait, 2)), 1)


def check(name: str, result: Tensor | torch.Tensor, expected: torch.Tensor, dtype: torch.dtype | None = None) -> None:
    """Raises unless `result` is `expected`, to the precision of `dtype`, which by default is that one's."""
    reference = expected.to(torch.promote_types(expected.dtype, torch.float64))
    error = float((_download(result, expected).to(reference.dtype) - reference).norm() / reference.norm())
    if not error <= _TOLERANCE.get(dtype or expected.dtype, 0):
        raise WrongResultError(f"{name}: the result differs from the reference by {error:.1e}")


@contextlib.contextmanager
def carrying_on(name: str) -> Iterator[None]:
    """Reports a failure, after which the run goes on unless the device is lost."""
    try:
        yield
    except Exception as error:
        failures.append(name)
        detail = "" if isinstance(error, WrongResultError) else "".join(traceback.format_tb(error.__traceback__, -3))
        print(f"FAILED {name}\n{detail}{type(error).__name__}: {error}", flush=True)
        try:
            get_runtime()._wait(None)
        except DeviceError as loss:
            raise SystemExit(f"benchmarks: {loss}") from None


def row_of(group: str, name: str, ours: Sequence[float], peers: Mapping[str, Sequence[float]]) -> Row:
    """Of each side's time in each round, those of the round that has the median ratio against the fastest peer."""
    fastest = min(peers.values(), key=statistics.median)
    ratios = [b / a for a, b in zip(ours, fastest, strict=True)]
    middle = ratios.index(statistics.median_low(ratios))
    named = {peer: times[middle] for peer, times in peers.items() if peer}
    return Row(group, name, ours[middle], fastest[middle], ratios[middle], peers=named)


def compare(group: str, name: str, ours: Timer, peers: Mapping[str, Timer], rounds: int) -> Row:
    """Times the sides in turn, `rounds` times over. A peer's name may be empty."""
    our_times, *others = zip(*([timer() for timer in (ours, *peers.values())] for _ in range(rounds)), strict=True)
    return row_of(group, name, our_times, dict(zip(peers, others, strict=True)))


def _check_sides(workload: Workload) -> None:
    expected = (workload.expected or workload.peers[0])()
    check(workload.name, workload.ours(), expected)
    for name, peer in zip(workload.peer_names, workload.peers, strict=False):
        check(f"{workload.name}, on {name}", torch.as_tensor(peer()), expected)


@torch.inference_mode()
def measure(group: str, workload: Workload, limits: Roofline | None, rounds: int = ROUNDS) -> Row:
    _check_sides(workload)
    repeats = repeats_for(workload.ours, synchronize)
    ours = functools.partial(seconds, workload.ours, synchronize, repeats)
    timers: list[Timer] = [functools.partial(seconds, peer, _wait_for_peer, repeats) for peer in workload.peers]
    peers = dict(zip(workload.peer_names, timers, strict=False)) or {"": min(timers, key=lambda t: min(t(), t()))}
    row = compare(group, workload.name, ours, peers, rounds)
    ideal = max(workload.flops / limits.flops, workload.bytes / limits.bandwidth) if limits else 0
    get_runtime().empty_cache()
    return dataclasses.replace(row, share=ideal / row.ours or None)


def measure_each(group: str, workloads: Iterable[Workload], limits: Roofline | None, rounds: int) -> Iterator[Row]:
    with carrying_on(f"the rest of {group}"):
        for workload in workloads:
            with carrying_on(f"{group}: {workload.name}"):
                yield measure(group, workload, limits, rounds)
