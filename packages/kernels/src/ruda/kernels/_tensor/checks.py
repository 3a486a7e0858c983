"""Checks of values on the device, which do not wait for it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ruda.core import Metadata
from ruda.core._dtypes import int32, int64
from ruda.core._metadata import dense, expand
from ruda.core._shapes import broadcast_shapes
from ruda.kernels._runtime.array import shared_runtime
from ruda.kernels._runtime.faults import BadValueError
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels._skeletons.faults import pass_on, reporting
from ruda.kernels._skeletons.fold import Reducer, State, pairwise, plan_fold
from ruda.kernels._skeletons.steps import Step
from ruda.kernels._tensor.tensor import Tensor
from ruda.kernels.dsl import Value, where


@dataclass(frozen=True)
class _AnyFails(Reducer):
    holds: Callable[..., Value]

    def enter(self, *elements: Any) -> State:
        return (where(self.holds(*elements), 0, 1).astype(int32),)

    def merge(self, states: Sequence[State], in_order: bool) -> State:
        return pairwise(states, lambda a, b: (a[0] | b[0],))


@functools.lru_cache(maxsize=1024)
def _plan(runtime: Runtime, holds: Callable[..., Value], *operands: Metadata) -> Step:
    """The fold's result is the first word of a fault's record."""
    shape = broadcast_shapes([x.shape for x in operands], "require")
    inputs = [expand(x, shape) for x in operands]
    return plan_fold(runtime, _AnyFails((int32,), (0,), holds), inputs, dense((), int64), range(len(shape)))


def require(holds: Callable[..., Value], *operands: Tensor, message: str, spoils: Sequence[Tensor] = ()) -> None:
    """Queue a check that the formula `holds` at each position of the broadcast operands.

    If it does not, this thread's next read raises a RuntimeError with `message`. So does every read of the tensors in
    `spoils`, and of what is computed from them. Write those first: overwriting a tensor mends it.
    """
    runtime = shared_runtime("require", operands)
    fold = _plan(runtime, holds, *(x._layout for x in operands))

    def check(arrays: Sequence[Any]) -> None:
        pass_on([arrays[-1], *spoils])
        fold(arrays)

    reporting(runtime, check, message.replace("{", "{{").replace("}", "}}"), kind=BadValueError)(operands)
