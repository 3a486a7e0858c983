"""A formula and a reduction in one kernel, so that the broadcast of their operands is never stored."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ruda import prim
from ruda.core.arguments import broadcast_shapes
from ruda.core.dtypes import DType, compute_type
from ruda.core.metadata import dense, expand, narrow
from ruda.kernels import Tensor, operator
from ruda.kernels.dsl import Value
from ruda.kernels.dsl.arguments import fixed
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.fold import Reducer, State, emit_fold, pairwise

# A launch stores at most one partial result for every 64 terms, so this many need at most 32 MiB.
_MOST_TERMS = 2**28


def blocks(count: int, each: int, most: int) -> Iterator[slice]:
    """Cuts `count` rows of `each` elements into runs of at most `most` elements, or of one row."""
    step = max(most // max(each, 1), 1)
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


@dataclass(frozen=True, eq=False)
class Fold:
    """`finish(total, *numbers)`, where `total` combines `term(*operands)` along some axes, starting from 0."""

    term: Callable[..., Any]
    finish: Callable[..., Any] | None = None
    combine: Callable[..., Any] = prim.add

    def __call__(self, *operands: Tensor | float, axes: Sequence[int] | None, dtype: DType, divisor: int = 1) -> Tensor:
        """The first operand leads the walk: it should be the one that varies along the result's last axis."""
        tensors = [x for x in operands if isinstance(x, Tensor)]
        numbers = [None if isinstance(x, Tensor) else x for x in operands]
        return _fold(self, tensors, numbers, axes, dtype, divisor)


def _parts(inputs: list[Ref], out: Ref, reduced: Sequence[int]) -> Iterator[tuple[list[Ref], Ref]]:
    """The inputs and the result of each launch."""
    if inputs[0].size <= _MOST_TERMS or out.size == 1:
        yield inputs, out
        return
    longest = out.shape.index(max(out.shape))
    axis = [axis for axis in range(inputs[0].ndim) if axis not in reduced][longest]
    for run in blocks(out.shape[longest], inputs[0].size // out.shape[longest], _MOST_TERMS):
        span = [range(run.start, run.stop)]
        yield from _parts([narrow(x, [axis], span) for x in inputs], narrow(out, [longest], span), reduced)


@dataclass(frozen=True)
class _Folding(Reducer):
    """`numbers` has None for each tensor among the operands."""

    fold: Fold
    numbers: tuple[Value | None, ...]
    divisor: Value | None

    def enter(self, *elements: Any) -> State:
        rest = iter(elements)
        return (self.fold.term(*(next(rest) if x is None else x for x in self.numbers)).astype(self.types[0]),)

    def merge(self, states: Sequence[State], in_order: bool) -> State:
        return pairwise(states, lambda a, b: (self.fold.combine(a[0], b[0]),))

    def finish(self, state: State) -> Any:
        total = state[0] if self.divisor is None else state[0] / self.divisor
        return self.fold.finish(total, *(x for x in self.numbers if x is not None)) if self.fold.finish else total


@operator
def _fold(
    plan: Builder,
    fold: Fold,
    tensors: Sequence[Ref],
    numbers: Sequence[float | None],
    axes: Sequence[int] | None,
    dtype: DType,
    divisor: int,
) -> Ref:
    shape, wide = broadcast_shapes([x.shape for x in tensors], plan.name), compute_type(dtype)
    reduced = tuple(range(len(shape)) if axes is None else (axis % len(shape) for axis in axes))
    out = plan.empty(dense([n for axis, n in enumerate(shape) if axis not in reduced], dtype))
    values = tuple(None if number is None else fixed(number, wide) for number in numbers)
    reducer = _Folding((wide,), (0,), fold, values, fixed(divisor, wide) if wide.kind == "f" else None)
    for inputs, part in _parts([expand(x, shape) for x in tensors], out, reduced) if out.size else ():
        emit_fold(plan, reducer, inputs, part, reduced)
    return out
