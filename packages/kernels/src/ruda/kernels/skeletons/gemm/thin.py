"""Thin products: a few rows times a large matrix, as in decoding. The matrix is read once, in place."""

from __future__ import annotations

from typing import NamedTuple

from ruda.kernels.dsl import Pointer, Value, constant, minimum
from ruda.kernels.skeletons.axes import Index, is_unit
from ruda.kernels.skeletons.gemm.product import Product
from ruda.kernels.skeletons.gemm.views import Strided, Transposed, View

# Each of these numbers of rows has kernels of its own, which serve fewer rows too.
_ROWS = 1, 4, 8
_LEAST_K, _LEAST_COLUMNS = 16, 16


class ThinProduct(NamedTuple):
    """`product` has at most `rows` rows. Its right operand is contiguous along K if it `is_k_major`, else along N."""

    product: Product
    rows: int
    is_k_major: bool

    @staticmethod
    def of(product: Product) -> ThinProduct | None:
        """The product, transposed if it is the columns that are few. None if it is not thin."""
        _, rows, columns, k = product.sizes()
        if columns < rows:
            product, rows, columns = product.transposed(), columns, rows
        left, right = product.left, product.right
        if not (isinstance(left, Strided) and isinstance(right, Strided)) or left.panel or right.panel:
            return None
        if product.taps > 1 or not 0 < rows <= _ROWS[-1] or k < _LEAST_K:
            return None
        is_n_major = right.lines.stride is not None and is_unit(right.lines.stride) and columns >= _LEAST_COLUMNS
        if not (is_unit(right.step) or is_n_major):
            return None
        return ThinProduct(product, next(most for most in _ROWS if rows <= most), is_unit(right.step))


def line_of(view: View | Transposed, batch: Value, line: Index) -> Pointer:
    """The first element of a row of the left operand, or of a column of the right one."""
    assert isinstance(view, Strided)
    return view.data + view.run(view.locate(batch, constant(line, batch.dtype)), 0)[0]


def left_row(product: Product, batch: Value, row: Index) -> Pointer:
    """Rows past the end repeat the last one. Their sums are never stored."""
    return line_of(product.left, batch, minimum(row, product.rows - 1))
