"""The description of a product that an operator hands to the skeleton."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ruda.core.dtypes import DType, compute_type, promote, uint32
from ruda.kernels.dsl import Value
from ruda.kernels.dsl.arguments import on_host, size
from ruda.kernels.skeletons.axes import is_unit
from ruda.kernels.skeletons.gemm.epilogue import Epilogue
from ruda.kernels.skeletons.gemm.views import Transposed, View


@dataclass(frozen=True)
class Product:
    """For each batch, row and column, the sum over `taps` runs of `run` elements of left times right."""

    left: View | Transposed
    right: View | Transposed
    epilogue: Epilogue
    batches: Value
    rows: Value
    columns: Value
    run: Value
    taps: int = 1

    @staticmethod
    def of(
        left: View | Transposed, right: View | Transposed, epilogue: Epilogue, sizes: Sequence[int], taps: int = 1
    ) -> Product:
        """`sizes` are the batches, M, N and the run. K is `taps` runs."""
        batches, rows, columns, run = map(size, sizes)
        return Product(left, right, epilogue, batches, rows, columns, run, taps)

    @property
    def dtype(self) -> DType:
        """The type of the sums. Integer operands must be unsigned, so that theirs wrap around."""
        dtype = compute_type(promote(self.left.data.dtype, self.right.data.dtype))
        return uint32 if dtype.itemsize < 4 else dtype

    def transposed(self) -> Product:
        epilogue = self.epilogue.transposed()
        return replace(self, left=self.right, right=self.left, epilogue=epilogue, rows=self.columns, columns=self.rows)

    def by_rows(self) -> Product:
        """Vectors lie along the columns, so those should be the output's contiguous axis."""
        strides = self.epilogue.out.rows.strides
        return self.transposed() if strides and is_unit(strides[-1]) else self

    def sizes(self) -> tuple[int, int, int, int]:
        """On the host: the batches, M, N and K."""
        return on_host(self.batches), on_host(self.rows), on_host(self.columns), self.taps * on_host(self.run)

    def work(self) -> float:
        batches, rows, columns, k = self.sizes()
        return float(batches * (rows + 16) * (columns + 16) * (k + 16))
