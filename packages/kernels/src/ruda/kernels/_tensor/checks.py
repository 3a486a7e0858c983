"""Checks of values on the device, which do not wait for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ruda.core.arguments import broadcast_shapes
from ruda.core.dtypes import int32
from ruda.core.metadata import expand, subscript
from ruda.kernels._tensor.operator import operator
from ruda.kernels._tensor.tensor import Tensor
from ruda.kernels.dsl import Value, where
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.fold import Reducer, State, emit_fold, pairwise


@dataclass(frozen=True)
class _AnyFails(Reducer):
    holds: Callable[..., Value]

    def enter(self, *elements: Any) -> State:
        return (where(self.holds(*elements), 0, 1).astype(int32),)

    def merge(self, states: Sequence[State], in_order: bool) -> State:
        return pairwise(states, lambda a, b: (a[0] | b[0],))


@operator
def _require(
    plan: Builder, holds: Callable[..., Value], operands: Sequence[Ref], message: str, spoils: Sequence[Ref]
) -> None:
    shape = broadcast_shapes([x.shape for x in operands], plan.name)
    record = plan.check(message.replace("{", "{{").replace("}", "}}"), of_index=False, spoils=spoils)
    # The fold's result is the record's first word, which says whether the fault happened.
    inputs, happened = [expand(x, shape) for x in operands], subscript(record, 0)
    emit_fold(plan, _AnyFails((int32,), (0,), holds), inputs, happened, range(len(shape)))


def require(holds: Callable[..., Value], *operands: Tensor, message: str, spoils: Sequence[Tensor] = ()) -> None:
    """Queue a check that the formula `holds` at each position of the broadcast operands.

    If it does not, this thread's next read raises a RuntimeError with `message`. So does every read of the tensors in
    `spoils`, and of what is computed from them. Write those first: overwriting a tensor mends it.
    """
    _require(holds, operands, message, spoils)
