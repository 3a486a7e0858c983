"""What `ruda check` tries of the kernel language, tensors and `jit`."""

import operator
from typing import Any

import numpy as np

from ruda.core import bfloat16, float16, float32, int64
from ruda.kernels import Tensor, empty, empty_like, jit
from ruda.kernels.check import SINGLE_AND_DOUBLE, Case, Timing
from ruda.kernels.dsl import (
    Pointer,
    Value,
    barrier,
    global_id,
    group_id,
    group_reduce,
    group_size,
    kernel,
    local_array,
    local_id,
)

_GROUP = 64


@kernel
def centre_and_reverse(x: Pointer, out: Pointer, columns: Value, most: int) -> None:
    row, start, total = local_array(x.dtype, most), group_id() * columns, 0 * x[0]
    for column in range(local_id(), columns, group_size()):
        row[column] = x[start + column]
        total += row[column]
    barrier()
    mean = group_reduce(total, operator.add) / columns
    for column in range(local_id(), columns, group_size()):
        out[start + column] = row[columns - 1 - column] - mean


def _centre_and_reverse(x: Tensor) -> Tensor:
    out, (rows, columns) = empty_like(x), x.shape
    centre_and_reverse.launch(x, out, columns, 1024, grid=rows, group=min(_GROUP, x.runtime.limits.group_items))
    return out


@kernel
def collatz_steps(x: Pointer, out: Pointer, size: Value) -> None:
    i = global_id()
    if i < size:
        n, steps = x[i], 0
        # The bound keeps wrong arithmetic from hanging the device.
        while n != 1 and steps < 1000:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            steps += 1
        out[i] = steps


def _collatz_steps(x: Tensor) -> Tensor:
    out, group = empty(x.shape, np.int32), min(_GROUP, x.runtime.limits.group_items)
    collatz_steps.launch(x, out, x.size, grid=-(-x.size // group), group=group)
    return out


def _collatz_in_numpy(n: Any) -> Any:
    steps = np.zeros_like(n)
    for _ in range(1000):
        steps += n != 1
        n = np.where(n == 1, 1, np.where(n % 2 == 0, n // 2, 3 * n + 1))
    return steps


def _diffuse(u: Any, rate: float) -> Any:
    """Each step reads its neighbours' last results, so it is a launch of its own, and their order matters."""
    for _ in range(6):
        u = u[1:-1] + rate * (u[2:] - 2 * u[1:-1] + u[:-2])
    return u


def _replay(u: Tensor, v: Tensor) -> list[Tensor]:
    step = jit(_diffuse)
    first = step(u, 0.1)
    # Only kernels that have compiled are queued as one list.
    u.runtime.synchronize()
    return [first, step(v, 0.2), step(u, 0.05)]


FAMILIES = {
    "language": [
        Case(
            "kernels.dsl.group_reduce",
            "local memory, 37×1001",
            [(37, 1001)],
            _centre_and_reverse,
            lambda x: x[:, ::-1] - x.mean(1, keepdims=True),
            SINGLE_AND_DOUBLE,
            is_quick=True,
        ),
        Case(
            "kernels.dsl.kernel",
            "divergent loops",
            [lambda _: 1 + np.arange(1003) * 17_000_023],
            _collatz_steps,
            _collatz_in_numpy,
            [int64],
        ),
    ],
    "tensors": [
        Case(
            "kernels.Tensor.contiguous",
            "views of 301×517",
            [(301, 517)],
            lambda x: (x.permute(1, 0).contiguous(), x[::-1, 1::3].contiguous()),
            lambda x: (x.T, x[::-1, 1::3]),
            tolerance=lambda _: 0,
        ),
        Case(
            "kernels.Tensor.astype",
            "rounding 100,003 to halves",
            [(100_003,)],
            lambda x: (x.astype(float16), x.astype(bfloat16)),
            lambda x: [x.astype(float32).astype(half).astype(float) for half in (float16, bfloat16)],
            tolerance=lambda _: 0,
            is_quick=True,
        ),
    ],
    "jit": [
        Case(
            "kernels.jit",
            "a replayed stencil on 70,001",
            [(70_001,), (70_001,)],
            _replay,
            lambda u, v: [_diffuse(u, 0.1), _diffuse(v, 0.2), _diffuse(u, 0.05)],
        )
    ],
}
TIMINGS = [Timing("kernels.Tensor + Tensor", operator.add, lambda scale: [(scale * 2**16,)] * 2)]
