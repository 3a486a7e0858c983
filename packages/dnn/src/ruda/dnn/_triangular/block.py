"""What both schedules' kernels are given: a batch of lower triangular systems, each small enough for local memory."""

from __future__ import annotations

from dataclasses import dataclass

from ruda.kernels.dsl import Pointer, Value
from ruda.kernels.dsl.arguments import index, pointer
from ruda.kernels.plan import Ref
from ruda.kernels.skeletons.axes import Axes, Divisor


@dataclass(frozen=True)
class Matrices:
    """A strided batch of matrices. No stride is compiled in."""

    data: Pointer
    batch: Axes
    row_stride: Value
    column_stride: Value

    @staticmethod
    def of(x: Ref) -> Matrices:
        return Matrices(pointer(x), Axes.coarse(x.shape[:-2], x.strides[:-2]), *map(index, x.strides[-2:]))

    def at(self, matrix: Value, row: Value | int = 0, column: Value | int = 0) -> Pointer:
        return self.data + (self.batch.offset(matrix) + row * self.row_stride + column * self.column_stride)


@dataclass(frozen=True)
class Block:
    """`a @ x = b` for `n` rows and `k` columns. A work-group solves one of each system's `panels` of columns."""

    a: Matrices
    b: Matrices
    x: Matrices
    n: Value
    k: Value
    panels: Divisor
    unitriangular: Value
