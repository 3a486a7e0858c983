"""Whole functions as lists of operators: traced once, optimised, and replayed. See `docs/contributors/graphs.md`."""

from ruda.kernels.graph._compiled import Compiled
from ruda.kernels.graph._trace import Trace
from ruda.kernels.plan._tracers import TraceError

__all__ = ["Compiled", "Trace", "TraceError"]
