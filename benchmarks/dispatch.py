"""What a small warm operator on the PyTorch device costs the calling thread, beside PyTorch's own call on the CPU."""

import functools
import importlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import functional

from benchmarks.method import ROUNDS, Row, row_of
from ruda.kernels import synchronize

# Fewer than fill the queue, so that the thread never waits for the device.
_CALLS = 100
_OPERATORS: dict[str, Callable[[Any, Any, Any], Any]] = {
    "mul": lambda x, weight, bias: x * x,
    "linear": functional.linear,
    "layer norm": lambda x, weight, bias: functional.layer_norm(x, (64,), bias, bias),
    "cat": lambda x, weight, bias: torch.cat((x, x), -1),
    "mean": lambda x, weight, bias: x.mean(-1, keepdim=True),
    "silu": lambda x, weight, bias: functional.silu(x),
}


def _thread_seconds(call: Callable[[], object]) -> float:
    call()
    synchronize()
    began = time.thread_time()
    for _ in range(_CALLS):
        call()
    return (time.thread_time() - began) / _CALLS


def rows() -> Iterator[Row]:
    importlib.import_module("ruda.torch")
    operands = torch.randn(1, 8, 64), torch.randn(64, 64), torch.randn(64)
    moved = [x.to("ruda") for x in operands]
    for name, function in _OPERATORS.items():
        calls = functools.partial(function, *moved), functools.partial(function, *operands)
        with torch.inference_mode():
            torch.testing.assert_close(calls[0]().cpu(), calls[1](), atol=1e-4, rtol=1e-4)
            rounds = [tuple(map(_thread_seconds, calls)) for _ in range(5 * ROUNDS)]
        ours, peer = zip(*rounds, strict=True)
        yield row_of("dispatch", name, ours, {"": peer})
