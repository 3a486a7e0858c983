"""Products so small or so narrow that they would fill a GEMM's tile with padding. Each sum is taken by itself."""

import math
from dataclasses import dataclass
from typing import Any

from ruda.core import Metadata
from ruda.core.dtypes import DType
from ruda.core.metadata import dense, expand, subscript, with_axis
from ruda.dnn._matmul.plan import product_shape
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.fold import Dot, emit_fold
from ruda.kernels.skeletons.map import emit_map

# The kernels for thin products need a matrix with both sides this long.
_LEAST_THIN_SIDE = 16
_MOST_SUMS, _LEAST_BATCH = 16, 64
# With fewer terms the speed does not matter, and a GEMM saves the launch of an epilogue.
_LEAST_TERMS = 2**12
# Up to this length a sum is one formula, with a kernel of its own. A longer one is a fold.
_MOST_UNROLLED = 8


def suits(a: Metadata, b: Metadata) -> bool:
    """For a dot product, many tiny products, or a vector times a narrow matrix."""
    *batch, m, n = product_shape(a, b)
    count, k = math.prod(b.shape[:-2]), a.shape[-1]
    # Matrices that share one `b` are one tall matrix.
    rows = math.prod(batch) * m // max(count, 1)
    if rows * n == 1 or (rows * n <= _MOST_SUMS and count >= _LEAST_BATCH):
        return True
    return 1 in (rows, n) and min(rows * n, k) < _LEAST_THIN_SIDE and count * rows * n * k >= _LEAST_TERMS


@dataclass(frozen=True)
class _Unrolled:
    """A short sum as a formula of its pairs of factors."""

    dot: Dot

    def __call__(self, *factors: Any) -> Any:
        terms = list(map(self.dot.enter, factors[::2], factors[1::2]))
        return self.dot.finish(self.dot.merge(terms, True))


def emit(plan: Builder, a: Ref, b: Ref, dtype: DType) -> Ref:
    *batch, m, n = shape = product_shape(a, b)
    k, dot, out = a.shape[-1], Dot.of(a.dtype), plan.empty(dense(shape, dtype))
    # The first factor leads a fold's walk, so it must be one that varies along the result's last long axis.
    ordered = [with_axis(a, a.ndim), with_axis(b, b.ndim - 2)][:: 1 if n == 1 and a.size >= b.size else -1]
    factors = [expand(x, (*batch, m, k, n)) for x in ordered]
    if 0 < k <= _MOST_UNROLLED:
        emit_map(plan, _Unrolled(dot), out, [subscript(x, (..., i, slice(None))) for i in range(k) for x in factors])
    else:
        emit_fold(plan, dot, factors, out, [len(shape) - 1])
    return out
