"""Scans, gathers and scatters, beside the faster of PyTorch and NumPy."""

from collections.abc import Iterator

import numpy as np
import torch

from benchmarks.method import Setting, Workload, either_peer, upload
from ruda import prim


def cumsum(name: str, host: torch.Tensor, axis: int) -> Workload:
    x = upload(host)
    # PyTorch's running sums of bfloat16 round at every step, so they cannot check ours.
    peers = [lambda: host.float().cumsum(axis).to(host.dtype)] * (host.dtype != torch.float32)
    peers += either_peer(lambda a: a.cumsum(axis), lambda a: a.cumsum(axis), host)
    return Workload(f"cumsum, {name}", lambda: prim.cumsum(x, axis), peers, 0, 2 * host.nbytes)


def take(name: str, host: torch.Tensor, indices: torch.Tensor) -> Workload:
    x, at = upload(host), upload(indices)
    peers = either_peer(lambda a, i: a.index_select(0, i), lambda a, i: a.take(i, 0), host, indices)
    if host.ndim == 1:
        peers.append(lambda: host.take(indices))
    traffic = indices.nbytes + 2 * len(indices) * host[0].nbytes
    return Workload(f"take, {name}", lambda: prim.take(x, at, 0), peers, 0, traffic)


def _index_add(name: str, setting: Setting, shape: tuple[int, ...], indices: torch.Tensor) -> Workload:
    host, added = setting.normal(*shape), setting.normal(len(indices), *shape[1:])
    x, at, source = upload(host), upload(indices), upload(added)
    peers = [lambda: host.float().index_add(0, indices, added.float()).to(host.dtype)] * (host.dtype != torch.float32)
    peers.append(lambda: host.index_add(0, indices, added))
    if host.ndim == 1:
        peers.append(lambda: host.scatter_add(0, indices, added))
    traffic = indices.nbytes + added.nbytes + 2 * host.nbytes
    return Workload(f"index_add, {name}", lambda: prim.index_add(x, at, source, 0), peers, 0, traffic)


def _along_rows(host: torch.Tensor, indices: torch.Tensor) -> Iterator[Workload]:
    x, at = upload(host), upload(indices)
    peers = either_peer(lambda a, i: a.gather(1, i), lambda a, i: np.take_along_axis(a, i, 1), host, indices)
    traffic = indices.nbytes + 2 * host.nbytes
    yield Workload("take_along_axis, last axis", lambda: prim.take_along_axis(x, at, 1), peers, 0, traffic)
    peers = [lambda: host.scatter_add(1, indices, host)]
    yield Workload("scatter-add, last axis", lambda: prim.scatter(x, at, x, 1, reduce="add"), peers, 0, traffic)


def workloads(setting: Setting) -> Iterator[Workload]:
    rows, count = 4096 * setting.scale, 2**24 * setting.scale
    matrix = setting.normal(rows, 4096)

    def below(bound: int, *shape: int) -> torch.Tensor:
        return torch.randint(bound, shape, device=setting.device)

    yield cumsum("last axis", matrix, 1)
    yield cumsum("first axis", matrix, 0)
    yield cumsum("all axes", matrix.view(-1), 0)
    yield take("elements", matrix.view(-1), below(count, count // 4))
    yield take("rows of 256", matrix.view(-1, 256), below(count // 256, count // 256))
    yield from _along_rows(matrix, below(4096, rows, 4096))
    yield _index_add("elements", setting, (count // 4,), below(count // 4, count // 4))
    yield _index_add("elements into 1000 bins", setting, (1000,), below(1000, count // 4))
    yield _index_add("rows of 256", setting, (count // 1024, 256), below(count // 1024, count // 256))
