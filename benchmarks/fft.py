"""Fourier transforms, beside the faster of `torch.fft` and `scipy.fft` with all workers."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch

from benchmarks.method import Setting, Workload, either_peer, upload
from ruda import fft

_LENGTHS = (256, 1024, 4096, 1000, 1920, 1009)
_WHOLE = ((2**20,), (1024, 1024), (128, 128, 128))


def _with_scipy(name: str, *arguments: Any) -> Any:
    import scipy.fft

    return getattr(scipy.fft, name)(*arguments, workers=-1)


def transforms(setting: Setting, batch: int, lengths: tuple[int, ...]) -> Iterator[Workload]:
    """Complex to complex, real to complex and back, over the last axes of `[batch, *lengths]`."""
    axes, points = tuple(range(-len(lengths), 0)), math.prod(lengths)
    real = setting.normal(batch, *lengths)
    operands = {"fft": torch.complex(real, setting.normal(batch, *lengths)), "rfft": real}
    operands["irfft"] = torch.fft.rfftn(real, dim=axes).contiguous()
    for kind, x in operands.items():
        name, options = (kind, (lengths[0], -1)) if len(lengths) == 1 else (f"{kind}n", (lengths, axes))
        peers = either_peer(
            lambda a, name=name, options=options: getattr(torch.fft, name)(a, *options),
            lambda a, name=name, options=options: _with_scipy(name, a, *options),
            x,
        )
        ours, numbers = (
            functools.partial(getattr(fft, name), upload(x), *options),
            batch * points * (1 + (kind == "fft")),
        )
        title = f"{name}, {batch} of {'×'.join(map(str, lengths))}"
        yield Workload(title, ours, peers, 2.5 * numbers * math.log2(points), 2 * real.element_size() * numbers)


def workloads(setting: Setting) -> Iterator[Workload]:
    if setting.dtype != torch.bfloat16:
        for n in _LENGTHS:
            yield from transforms(setting, 2**22 * setting.scale // n, (n,))
        for lengths in _WHOLE:
            yield from transforms(setting, setting.scale, lengths)
