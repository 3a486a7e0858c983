"""Elementwise operators, PReLU and reductions, beside the faster of PyTorch and NumPy."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from benchmarks.method import Setting, Workload, either_peer, upload
from ruda import prim
from ruda.kernels import Tensor


def streaming(
    name: str, ours: Callable[..., Tensor], with_torch: Callable[..., torch.Tensor],
    with_numpy: Callable[..., Any] | None, *operands: torch.Tensor,
) -> Workload:  # fmt: skip
    """A workload that reads each operand once and writes its result once."""
    uploaded = [upload(operand) for operand in operands]
    traffic = sum(operand.nbytes for operand in operands) + with_torch(*operands).nbytes
    return Workload(name, lambda: ours(*uploaded), either_peer(with_torch, with_numpy, *operands), 0, traffic)


def workloads(setting: Setting) -> Iterator[Workload]:
    x = setting.normal(4096 * setting.scale, 4096)
    yield streaming("relu", prim.relu, torch.relu, lambda a: np.maximum(a, 0), x)
