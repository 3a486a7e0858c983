"""The module `torch.ruda`, which has the names of `torch.cuda` that make sense for one device with one queue.

Beside its functions, it has `Event`, `Stream`, `OutOfMemoryError`, `synchronize`, `stream`, `set_stream` and
`set_device`.
"""

import contextlib
import functools
import sys
from typing import Any

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from ruda.core import DeviceError
from ruda.kernels import get_runtime
from ruda.kernels.graph import Trace
from ruda.kernels.plan import Recording
from ruda.torch import _generators, _streams
from ruda.torch._guard import Guard
from ruda.torch._memory import *  # noqa: F403
from ruda.torch._native import answer_for_the_guard
from ruda.torch._tensors import is_initialized as is_initialized
from ruda.torch._tensors import runtime
from ruda.torch._tracing import hide_from_dynamo

Event, Stream, OutOfMemoryError = _streams.CudaStyleEvent, _streams.Stream, torch.OutOfMemoryError
current_stream = default_stream = _streams.current_stream
set_stream, stream, synchronize, set_device = _streams.set_stream, _streams.stream, _streams.synchronize, _streams.check
default_generators = (_generators.default,)
# Checkpointing restores the generator only if this is set.
_initialized = True


def _next_seed(generator: torch.Generator | None = None) -> int:
    """In a trace it is a variable, which each replay draws anew."""
    Recording.abandon()
    draw = functools.partial(_generators.drawn, generator)
    return trace.draw(draw) if (trace := Trace.current()) else draw()


@hide_from_dynamo
def manual_seed(seed: int) -> None:
    _generators.default.manual_seed(int(seed) % 2**64)


@hide_from_dynamo
def seed() -> None:
    _generators.default.seed()


@hide_from_dynamo
def initial_seed() -> int:
    return _generators.default.initial_seed()


manual_seed_all, seed_all = manual_seed, seed


@hide_from_dynamo
def get_rng_state(device: Any = None) -> torch.Tensor:
    return _generators.default.get_state()


@hide_from_dynamo
def set_rng_state(new_state: torch.Tensor, device: Any = None) -> None:
    _generators.default.set_state(new_state)


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state()]


def set_rng_state_all(new_states: list[torch.Tensor]) -> None:
    set_rng_state(*new_states)


@hide_from_dynamo
def is_available() -> bool:
    """Programs on the CPU ask too, as at each optimiser's step, so asking does not put the device in use."""
    try:
        if not is_initialized():
            get_runtime()
    except DeviceError:
        return False
    return True


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def init() -> None:
    runtime()


def device(device: Any) -> contextlib.AbstractContextManager[None]:
    set_device(device)
    return contextlib.nullcontext()


@hide_from_dynamo
def clear_errors() -> None:
    runtime().clear_errors()


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


_setup_privateuseone_for_python_backend(backend_module=sys.modules[__name__], device_guard=Guard())
answer_for_the_guard()
