"""Every tensor-core strategy that the device has, forced in turn. Other devices, and float32, have no rows."""

import functools
from collections.abc import Iterator

from benchmarks import conv, matmul
from benchmarks.method import Setting, Workload, our_dtype
from ruda.kernels import get_runtime
from ruda.kernels.skeletons.gemm.tensor import strategies

_LAYER = conv.Layer(256, 256, (28, 28), 3)


def workloads(setting: Setting) -> Iterator[Workload]:
    usable = strategies(get_runtime(), our_dtype(setting), "strict", unasked=False)
    if not usable:
        return
    side = 256 * setting.scale
    problems = {"matmul": matmul.product(setting, 1, side, side, side)}
    for name, which in (("conv", "forward"), ("dgrad", "x"), ("wgrad", "weight")):
        (problems[name],) = conv.workloads([_LAYER], which)(setting)
    for name, problem in problems.items():
        for strategy in usable:
            yield problem._replace(name=f"{name}, {strategy}", ours=functools.partial(problem.ours, strategy=strategy))
