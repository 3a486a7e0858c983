"""The convolution of two sequences of any type, as a fold over windows. Their lengths cause no compile."""

from dataclasses import dataclass
from typing import Any

from ruda.core import OptionError, ShapeError, result_type
from ruda.core.dtypes import int64
from ruda.core.metadata import dense, narrow, subscript
from ruda.kernels import Tensor, TensorLike, operator
from ruda.kernels.dsl import Value, where
from ruda.kernels.dsl.arguments import fixed
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons import Position, State, boxes, emit_copy, emit_fill, emit_fold
from ruda.kernels.skeletons.fold import Dot
from ruda.kernels.skeletons.map import copied

# A fold of long sums stores about one partial sum for every thousand terms, so this many need some 16 MiB.
_MOST_TERMS = 2**30


@dataclass(frozen=True)
class _Overlap(Dot):
    """Only the terms from `first` to before `last` count. A zero of the padding times an infinity would be NaN."""

    first: Value
    last: Value

    def enter(self, *elements: Any) -> State:
        is_inside = (elements[2] >= self.first) & (elements[2] < self.last)
        return tuple(where(is_inside, member, 0) for member in super().enter(*elements))


@operator
def _convolve(plan: Builder, a: Ref, v: Ref, mode: str) -> Ref:
    if (a.ndim, v.ndim) != (1, 1) or not (a.size and v.size):
        raise ShapeError(f"{plan.name}: a and v must be vectors that are not empty, got shapes {a.shape} and {v.shape}")
    dtype, (x, weights) = result_type(a, v), (a, v) if a.size >= v.size else (v, a)
    n, k = x.size, weights.size
    paddings = {"full": (k - 1, k - 1), "same": (k // 2, (k - 1) // 2), "valid": (0, 0)}
    if mode not in paddings:
        raise OptionError(f'{plan.name}: mode must be "full", "same" or "valid", got {mode!r}')
    before, after = paddings[mode]
    padded, out = (
        plan.empty(dense((before + n + after,), dtype)),
        plan.empty(dense((before + n + after - k + 1,), dtype)),
    )
    emit_copy(plan, subscript(padded, slice(before, before + n)), x)
    for margin in (slice(before), slice(before + n, None)) if before else ():
        emit_fill(plan, subscript(padded, margin), 0)
    weights = copied(plan, subscript(weights, slice(None, None, -1)), dtype)
    terms = [each._replace(shape=(out.size, k), strides=(step, 1)) for each, step in ((padded, 1), (weights, 0))]
    dot = Dot.of(dtype)
    for (rows,) in boxes(out.shape, _MOST_TERMS // k):
        windows = [narrow(each, [0], [rows]) for each in terms]
        first, last = (fixed(at - rows.start, int64) for at in (before, before + n))
        reducer = _Overlap(dot.types, dot.identity, dot.op, dot.dtype, first, last)
        emit_fold(plan, reducer, [*windows, Position((1, 1))], narrow(out, [0], [rows]), [1])
    return out


def convolve(a: TensorLike, v: TensorLike, mode: str = "full") -> Tensor:
    """`out[i] = sum(a[j] * v[i - j])` for two vectors, as by `numpy.convolve`. Integers wrap around.

    `mode` keeps every `i` at which they overlap ("full"), the middle ones, as many as the longer has ("same"), or those
    at which the shorter lies within the longer ("valid").
    """
    return _convolve(a, v, mode)
