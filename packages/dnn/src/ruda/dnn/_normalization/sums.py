"""Several sums of terms of the same arrays, in one pass over them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ruda.core.dtypes import compute_type
from ruda.core.metadata import expand, select_axes
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons import Reducer, State, emit_fold, pairwise


@dataclass(frozen=True)
class _Sums(Reducer):
    terms: Callable[..., State]
    chosen: tuple[int, ...]

    def enter(self, *elements: Any) -> State:
        terms = self.terms(*elements)
        return tuple(terms[index] for index in self.chosen)

    def merge(self, states: Sequence[State], in_order: bool) -> State:
        return pairwise(states, lambda a, b: tuple(p + q for p, q in zip(a, b, strict=True)))

    def finish(self, state: State) -> State:
        return state


def emit_broadcast_fold(
    plan: Builder, reducer: Reducer, inputs: Sequence[Ref], outputs: Sequence[Ref], reduced: Sequence[int]
) -> None:
    """`emit_fold`, for inputs that broadcast to the first, and outputs that keep the `reduced` axes with size 1."""
    kept = [axis for axis in range(inputs[0].ndim) if axis not in reduced]
    spread = [expand(x, inputs[0].shape) for x in inputs]
    emit_fold(plan, reducer, spread, [select_axes(out, kept) for out in outputs], reduced)


def emit_sums(
    plan: Builder,
    terms: Callable[..., State],
    inputs: Sequence[Ref],
    outputs: Sequence[Ref | None],
    reduced: Sequence[int],
) -> None:
    """Each output that is not None gets the sum of its member of `terms(*inputs)` over the `reduced` axes."""
    wanted = {index: out for index, out in enumerate(outputs) if out is not None}
    if count := len(wanted):
        reducer = _Sums((compute_type(inputs[0].dtype),) * count, (0,) * count, terms, tuple(wanted))
        emit_broadcast_fold(plan, reducer, inputs, list(wanted.values()), reduced)
