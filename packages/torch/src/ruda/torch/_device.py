"""The module `torch.ruda`, which has the names of `torch.cuda` that make sense for one device with one queue."""

import contextlib
import functools
import secrets
import sys
from typing import Any

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from ruda.core import DeviceError
from ruda.kernels.graph import Trace
from ruda.kernels.plan import Recording
from ruda.torch._guard import Guard, answer_natively
from ruda.torch._tensors import check_device, runtime
from ruda.torch._tensors import is_initialized as is_initialized
from ruda.torch._tracing import hide_from_dynamo

_MASK = 2**64 - 1
# Checkpointing restores the generator only if this is set.
_initialized = True


class _Generator:
    """Each draw gets a stream of its own, named by the seed and the number of draws before it."""

    seed = torch.initial_seed()
    draws = 0


def _next_seed(generator: torch.Generator | None = None) -> int:
    """In a trace it is a variable, which each replay draws anew."""
    Recording.abandon()
    draw = functools.partial(_drawn, generator)
    return trace.draw(draw) if (trace := Trace.current()) else draw()


def _drawn(generator: torch.Generator | None) -> int:
    if generator is not None:
        return int(torch.randint(2**63 - 1, (), generator=generator, device=generator.device))
    _Generator.draws += 1
    return (_Generator.seed * 0xD1342543DE82EF95 + _Generator.draws * 0x9E3779B97F4A7C15) & _MASK


@hide_from_dynamo
def manual_seed(seed: int) -> None:
    _Generator.seed, _Generator.draws = int(seed) & _MASK, 0


@hide_from_dynamo
def seed() -> None:
    manual_seed(secrets.randbits(64))


@hide_from_dynamo
def initial_seed() -> int:
    return _Generator.seed


manual_seed_all, seed_all = manual_seed, seed


@hide_from_dynamo
def get_rng_state(device: Any = None) -> torch.Tensor:
    state = (_Generator.draws << 64 | _Generator.seed).to_bytes(16, "little")
    return torch.tensor(list(state), dtype=torch.uint8, device="cpu")


@hide_from_dynamo
def set_rng_state(new_state: torch.Tensor, device: Any = None) -> None:
    if (new_state.shape, new_state.dtype) != ((16,), torch.uint8):
        raise RuntimeError(f"set_rng_state: needs the 16 bytes of get_rng_state, got {tuple(new_state.shape)}")
    _Generator.draws, _Generator.seed = divmod(int.from_bytes(bytes(new_state.tolist()), "little"), 2**64)


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state()]


def set_rng_state_all(new_states: list[torch.Tensor]) -> None:
    set_rng_state(*new_states)


@hide_from_dynamo
def is_available() -> bool:
    try:
        runtime()
    except DeviceError:
        return False
    return True


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def set_device(device: Any) -> None:
    if device is not None and device != -1:
        check_device(torch.device("ruda", device) if isinstance(device, int) else torch.device(device))


def device(device: Any) -> contextlib.AbstractContextManager[None]:
    set_device(device)
    return contextlib.nullcontext()


@hide_from_dynamo
def get_device_name(device: Any = None) -> str:
    return runtime().device.name


@hide_from_dynamo
def synchronize(device: Any = None) -> None:
    runtime().synchronize()


@hide_from_dynamo
def clear_errors() -> None:
    runtime().clear_errors()


@hide_from_dynamo
def empty_cache() -> None:
    runtime().empty_cache()


@hide_from_dynamo
def memory_allocated(device: Any = None) -> int:
    return runtime().stats().bytes_in_use


@hide_from_dynamo
def max_memory_allocated(device: Any = None) -> int:
    return runtime().stats().peak_bytes


@hide_from_dynamo
def memory_reserved(device: Any = None) -> int:
    stats = runtime().stats()
    return stats.bytes_in_use + stats.cached_bytes


@hide_from_dynamo
def reset_peak_memory_stats(device: Any = None) -> None:
    runtime().reset_peak()


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


_setup_privateuseone_for_python_backend(backend_module=sys.modules[__name__], device_guard=Guard())
answer_natively()
