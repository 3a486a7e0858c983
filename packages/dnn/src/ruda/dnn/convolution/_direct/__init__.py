"""Direct kernels. They take every problem, and are the fastest where a group has too few channels for a GEMM."""

from ruda.dnn.convolution._direct.correlate import filter_order, plan
from ruda.dnn.convolution._direct.weights import plan_weight_gradient

__all__ = ["filter_order", "plan", "plan_weight_gradient"]
