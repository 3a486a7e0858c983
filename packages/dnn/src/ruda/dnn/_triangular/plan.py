"""A triangular system is halved until its diagonal blocks fit one kernel. The rest of the work is matrix products."""

import math
from dataclasses import dataclass
from typing import Any

from ruda.core.dtypes import HALVES, bool_, float32
from ruda.core.metadata import dense, expand, narrow, subscript
from ruda.dnn._gemm.fusion import AddThenActivate
from ruda.dnn._gemm.method import Method
from ruda.dnn._matmul.plan import emit_matmul
from ruda.dnn._triangular import cpu, gpu
from ruda.dnn._triangular.block import Block, Matrices
from ruda.kernels.dsl import Value
from ruda.kernels.dsl.arguments import fixed, size
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons import boxes, emit_copy, scratch_allowance
from ruda.kernels.skeletons.axes import Divisor, ceil_div, round_up
from ruda.kernels.skeletons.map import copied

_ALL, _REVERSED = slice(None), slice(None, None, -1)


@dataclass(frozen=True)
class _SubtractFromAddend(AddThenActivate):
    def __call__(self, total: Value, *addends: Value) -> Value:
        return addends[0] - total


def _part(x: Ref, rows: slice, columns: slice = _ALL) -> Ref:
    return subscript(x, (..., rows, columns))


class _Solver:
    """Its methods write `x`, and take operands that have the batch axes of that."""

    def __init__(self, plan: Builder, x: Ref, upper: bool, unitriangular: bool) -> None:
        self._plan, self._upper, self._unitriangular = plan, upper, unitriangular
        self._schedule: Any = cpu if plan.runtime.schedule == "cpu" else gpu
        self.tiling = self._schedule.tiling(plan.runtime, x.dtype, *x.shape[-2:])

    def _substitute(self, a: Ref, b: Ref, x: Ref) -> None:
        if self._upper:  # Read backwards, the triangle is a lower one.
            a, b, x = _part(a, _REVERSED, _REVERSED), _part(b, _REVERSED), _part(x, _REVERSED)
        *batch, n, k = x.shape
        panels, is_unit = ceil_div(k, self.tiling.columns), fixed(self._unitriangular, bool_)
        block = Block(Matrices.of(a), Matrices.of(b), Matrices.of(x), size(n), size(k), Divisor.of(panels), is_unit)
        grid, work = math.prod(batch) * panels, x.size * (n + 8.0)
        self._plan.launch(self._schedule.substitute, grid, self.tiling.group, work, block=block, tiling=self.tiling)

    def solve(self, a: Ref, b: Ref, x: Ref) -> None:
        if (n := a.shape[-1]) <= self.tiling.rows:
            return self._substitute(a, b, x)
        middle = round_up(n // 2, self.tiling.rows)
        first, second = (slice(middle, n), slice(middle)) if self._upper else (slice(middle), slice(middle, n))
        self.solve(_part(a, first, first), _part(b, first), _part(x, first))
        coupling = _part(a, second, first)
        factors = coupling if a.dtype == x.dtype else self._widened(coupling), _part(x, first)
        rest = emit_matmul(self._plan, factors, x.dtype, Method(), _part(b, second), _SubtractFromAddend())
        self.solve(_part(a, second, second), rest, _part(x, second))

    def _widened(self, a: Ref) -> Ref:
        distinct = subscript(a, tuple(_ALL if stride else slice(1) for stride in a.strides))
        return expand(copied(self._plan, distinct, float32), a.shape)


def emit_solve(plan: Builder, a: Ref, b: Ref, x: Ref, *, upper: bool, unitriangular: bool) -> None:
    """Write the `x` of `a @ x = b`, which is not empty. The batch axes of `a` and `b` broadcast to its own."""
    *batch, n, k = x.shape
    solver, room = _Solver(plan, x, upper, unitriangular), scratch_allowance(x)
    a, b = expand(a, (*batch, n, n)), expand(b, x.shape)
    if x.dtype not in HALVES or n <= solver.tiling.rows:
        return solver.solve(a, b, x)
    # Later blocks need the earlier ones unrounded. Those, and what remains of `b`, take 8 bytes for each element.
    axes = [*range(len(batch)), x.ndim - 1]
    for box in boxes([*batch, k], room // (8 * n)):
        part = narrow(x, axes, box)
        wide = plan.empty(dense(part.shape, float32))
        solver.solve(narrow(a, axes[:-1], box[:-1]), narrow(b, axes, box), wide)
        emit_copy(plan, part, wide)
