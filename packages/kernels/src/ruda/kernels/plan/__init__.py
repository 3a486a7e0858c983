"""Plans: what a call of an operator will launch, as plain data. `docs/contributors/architecture.md` is the guide."""

from ruda.kernels.plan._builder import Builder
from ruda.kernels.plan._cache import plans
from ruda.kernels.plan._data import Array, Call, InOut, Out, Plan, Ref, Scalar
from ruda.kernels.plan._executor import Executor
from ruda.kernels.plan._recording import Recording
from ruda.kernels.plan._replay import Replay
from ruda.kernels.plan._tracers import is_tracing, refuse_if_traced, traced_draw, untraced

__all__ = [
    "Array",
    "Builder",
    "Call",
    "Executor",
    "InOut",
    "Out",
    "Plan",
    "Recording",
    "Ref",
    "Replay",
    "Scalar",
    "is_tracing",
    "plans",
    "refuse_if_traced",
    "traced_draw",
    "untraced",
]
