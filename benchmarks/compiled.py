"""Whole models under `torch.compile`, beside the CPU's inference engines, or beside `torch.compile` on CUDA."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from benchmarks import engines, models
from benchmarks.method import Setting, Workload


def _inductor(module: Any, x: torch.Tensor, device: torch.device) -> dict[str, Callable[[], Any]]:
    module, x = copy.deepcopy(module).to(device), x.to(device)
    return {
        name: functools.partial(models.hidden_state, torch.compile(module, backend="inductor", mode=mode), x)
        for name, mode in (("Inductor", None), ("Inductor with CUDA graphs", "reduce-overhead"))
    }


def workloads(setting: Setting) -> Iterator[Workload]:
    for name, module, x in models.cases(models.INFERENCE, setting):
        eager = functools.partial(models.hidden_state, module, x)
        on_cpu = setting.device.type == "cpu"
        peers = engines.load(name, module, x) if on_cpu else _inductor(module, x, setting.device)
        ours = functools.partial(models.hidden_state, torch.compile(copy.deepcopy(module).to("ruda")), x.to("ruda"))
        peers = peers or {"eager PyTorch": eager}
        yield Workload(name, ours, list(peers.values()), 0, expected=eager, peer_names=list(peers))
