"""Whole models with no `torch.compile`, on the ruda device and on PyTorch's own."""

import copy
import functools
from collections.abc import Iterator

from benchmarks import models
from benchmarks.method import Setting, Workload


def workloads(setting: Setting) -> Iterator[Workload]:
    """The peer also gets channels-last images and weights, if that is faster. Ours are as the user made them."""
    for name, module, x in models.cases(models.INFERENCE, setting):
        peers = [
            functools.partial(
                models.hidden_state,
                copy.deepcopy(module).to(setting.device, memory_format=layout),
                x.to(setting.device, memory_format=layout),
            )
            for layout in models.formats(x)
        ]
        yield Workload(name, functools.partial(models.hidden_state, module.to("ruda"), x.to("ruda")), peers, 0)
