"""Sorts and top-k, beside the faster of PyTorch and NumPy."""

from collections.abc import Iterator

import numpy as np
import torch

from benchmarks.method import Setting, Workload, either_peer, upload
from ruda import prim


def sort(name: str, keys: torch.Tensor) -> Workload:
    x = upload(keys)
    return Workload(f"sort, {name}", lambda: prim.sort(x), either_peer(lambda a: a.sort().values, np.sort, keys), 0)


def argsort(name: str, keys: torch.Tensor) -> Workload:
    x = upload(keys)
    peers = either_peer(lambda a: a.argsort(stable=True), lambda a: np.argsort(a, kind="stable"), keys)
    return Workload(f"stable argsort, {name}", lambda: prim.argsort(x), peers, 0)


def top_ten(name: str, keys: torch.Tensor) -> Workload:
    x = upload(keys)
    peers = either_peer(lambda a: a.topk(10).values, lambda a: np.argpartition(a, -10)[..., -10:], keys)
    return Workload(f"top-10, {name}", lambda: prim.topk(x, 10).values, peers, 0, keys.nbytes)


def workloads(setting: Setting) -> Iterator[Workload]:
    count, rows = 2**22 * setting.scale, 4096 * setting.scale
    floats, matrix = setting.normal(count), setting.normal(rows, 1024)
    inputs = {f"{count} floats": floats, f"{rows} rows of 1024": matrix}
    if setting.dtype == torch.float32:
        inputs[f"{count} int32"] = torch.randint(-(2**31), 2**31, (count,), dtype=torch.int32, device=setting.device)
        inputs[f"{rows // 32} rows of 32001"] = setting.normal(rows // 32, 32001)
    for make in (sort, argsort):
        for name, keys in inputs.items():
            yield make(name, keys)
    for name, keys in inputs.items():
        if keys.is_floating_point():
            yield top_ten(name, keys)
