"""BLAS's `alpha * a @ b + beta * c`, with the sums scaled before they are rounded."""

import functools
from dataclasses import dataclass

from ruda.core import Metadata
from ruda.core._dtypes import DType, compute_type
from ruda.dnn._gemm.fusion import AddThenActivate
from ruda.dnn._gemm.matmul import _plan
from ruda.dnn._gemm.method import Method
from ruda.dnn._operands import PLANS, Plan
from ruda.kernels import Runtime
from ruda.kernels.dsl import Value
from ruda.kernels.dsl._arguments import fixed
from ruda.kernels.tune._plans import cleared_by_tuning


@dataclass(frozen=True, kw_only=True)
class _ScaleThenAdd(AddThenActivate):
    alpha: Value
    beta: Value

    def __call__(self, total: Value, *addends: Value) -> Value:
        return super().__call__(self.alpha * total, *(self.beta * addend for addend in addends))


@cleared_by_tuning
@functools.lru_cache(maxsize=PLANS)
def plan_scaled(
    runtime: Runtime, a: Metadata, b: Metadata, c: Metadata | None, scales: tuple[float, float], dtype: DType
) -> Plan:
    """For matrices or batches of them. `scales` are alpha and beta, and the plan takes `a`, `b` and `c`."""
    alpha, beta = (fixed(scale, compute_type(dtype)) for scale in scales)
    return _plan(runtime, "addmm", a, b, c, _ScaleThenAdd(alpha=alpha, beta=beta), dtype, Method())
