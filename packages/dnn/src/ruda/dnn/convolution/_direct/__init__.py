"""Direct kernels. They take every problem, and are the fastest where a group has too few channels for a GEMM."""

from ruda.dnn.convolution._direct import correlate, planar, weights
from ruda.dnn.convolution._direct.correlate import filter_order
from ruda.dnn.convolution._problems import Correlation, WeightGradient
from ruda.kernels import Runtime
from ruda.kernels.skeletons.steps import Step

__all__ = ["filter_order", "plan", "plan_weight_gradient", "planar"]


def plan(runtime: Runtime, problem: Correlation) -> Step:
    return planar.plan(runtime, problem) if planar.takes(runtime, problem) else correlate.plan(runtime, problem)


def plan_weight_gradient(runtime: Runtime, problem: WeightGradient) -> Step:
    if planar.takes_weight_gradient(runtime, problem):
        return planar.plan_weight_gradient(runtime, problem)
    return weights.plan_weight_gradient(runtime, problem)
