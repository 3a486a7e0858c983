"""Sums over any axes, on the fold skeleton."""

import operator
from collections.abc import Sequence

from ruda.core import Metadata
from ruda.core._dtypes import compute_type
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels._skeletons.fold import Monoid, plan_fold
from ruda.kernels._skeletons.steps import Step


def plan_sum(runtime: Runtime, x: Metadata, out: Metadata, reduced: Sequence[int]) -> Step:
    """`out` has the axes of `x`, a float array, that are not `reduced`. The step takes `[x, out]`."""
    dtype = compute_type(x.dtype)
    return plan_fold(runtime, Monoid((dtype,), (0,), operator.add, dtype), [x], out, reduced)
