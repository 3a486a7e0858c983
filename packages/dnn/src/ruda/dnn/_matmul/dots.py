"""Products so small or so narrow that they would fill a GEMM's tile with padding. Each sum is a fold of its own."""

import math

from ruda.core import Metadata
from ruda.core.dtypes import INTEGERS, DType
from ruda.core.metadata import dense, expand, with_axis
from ruda.dnn._matmul.plan import product_shape
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.fold import Dot, emit_fold
from ruda.kernels.skeletons.streams import as_bits

# The kernels for thin products need a matrix with both sides this long.
_LEAST_THIN_SIDE = 16
_MOST_SUMS, _LEAST_BATCH = 16, 64
# With fewer terms the speed does not matter, and a GEMM saves the launch of an epilogue.
_LEAST_TERMS = 2**12


def suits(a: Metadata, b: Metadata) -> bool:
    """For a dot product, many tiny products, or a vector times a narrow matrix."""
    *batch, m, n = product_shape(a, b)
    count, k = math.prod(b.shape[:-2]), a.shape[-1]
    # Matrices that share one `b` are one tall matrix.
    rows = math.prod(batch) * m // max(count, 1)
    if rows * n == 1 or (rows * n <= _MOST_SUMS and count >= _LEAST_BATCH):
        return True
    return 1 in (rows, n) and min(rows * n, k) < _LEAST_THIN_SIDE and count * rows * n * k >= _LEAST_TERMS


def emit(plan: Builder, a: Ref, b: Ref, dtype: DType) -> Ref:
    *batch, m, n = shape = product_shape(a, b)
    out, terms = plan.empty(dense(shape, dtype)), (*batch, m, a.shape[-1], n)
    # The first factor leads the walk, so it must be one that varies along the result's last long axis.
    factors = [with_axis(a, a.ndim), with_axis(b, b.ndim - 2)][:: 1 if n == 1 and a.size >= b.size else -1]
    arrays = [*(expand(x, terms) for x in factors), out]
    *factors, target = map(as_bits, arrays) if dtype in INTEGERS else arrays
    emit_fold(plan, Dot.of(factors[0].dtype), factors, target, [len(terms) - 2])
    return out
