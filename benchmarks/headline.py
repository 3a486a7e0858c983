"""One or two workloads of each kind that a network spends its time in, for a first look at a device."""

import itertools
from collections.abc import Iterator

from benchmarks import attention, conv, matmul, norms
from benchmarks.method import Setting, Workload

_LAYERS = [conv.Layer(256, 256, (14, 14), 3), conv.Layer(1024, 256, (14, 14))]


def _named(kind: str, found: Iterator[Workload], count: int) -> Iterator[Workload]:
    return (each._replace(name=f"{kind} {each.name}".lstrip()) for each in itertools.islice(found, count))


def workloads(setting: Setting) -> Iterator[Workload]:
    yield from _named("matmul", matmul.workloads(setting), 2)
    yield from _named("conv", conv.workloads(_LAYERS)(setting), 2)
    yield from _named("attention", attention.forward(setting), 2)
    yield from _named("dgrad", conv.workloads(_LAYERS, "x")(setting), 1)
    yield from _named("wgrad", conv.workloads(_LAYERS, "weight")(setting), 1)
    yield from _named("attention backward", attention.backward(setting), 1)
    yield from _named("", norms.workloads(setting), 2)
