"""A broadcasting product of strided matrices, described to the GEMM skeleton."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

from ruda.core import Metadata
from ruda.core._dtypes import float32
from ruda.core._metadata import dense, expand
from ruda.dnn._gemm.fusion import AddThenActivate
from ruda.dnn._gemm.tensor_cores import Job, Layouts
from ruda.kernels import Runtime
from ruda.kernels._skeletons.axes import Axes, stride_of
from ruda.kernels._skeletons.gemm import Epilogue, Placement, Product, Strided, plan_gemm, tensor
from ruda.kernels._skeletons.gemm.tensor import Recipe, Strategy
from ruda.kernels._skeletons.steps import Step
from ruda.kernels.dsl._arguments import array, size

_A, _B, _BIAS, _OUT = range(4)


def _product(a: Metadata, b: Metadata, bias: Metadata | None, formula: AddThenActivate, out: Metadata) -> Product:
    batch = out.shape[:-2]
    a, b = expand(a, batch + a.shape[-2:]), expand(b, batch + b.shape[-2:])
    depth = a.shape[-1]

    # The last batch axes that share one b are just more rows of a.
    split = len(batch)
    while split and (batch[split - 1] == 1 or b.strides[split - 1] == 0):
        split -= 1

    def batches(layout: Metadata) -> Axes:
        return Axes.coarse(layout.shape[:split], layout.strides[:split])

    def rows(layout: Metadata) -> Axes:
        return Axes.of(layout.shape[split:-1], layout.strides[split:-1])

    def columns(layout: Metadata) -> Axes:
        return Axes.of(layout.shape[-1:], layout.strides[-1:])

    def placement(place: int, layout: Metadata) -> Placement:
        return Placement(array(place, layout), batches(layout), rows(layout), columns(layout))

    addends = () if bias is None else (placement(_BIAS, expand(bias, out.shape)),)
    return Product(
        left=Strided(array(_A, a), batches(a), rows(a), stride_of(a.strides[-1] if depth > 1 else 1)),
        right=Strided(array(_B, b), batches(b), columns(b), stride_of(b.strides[-2] if depth > 1 else 1)),
        epilogue=Epilogue(placement(_OUT, out), addends, formula),
        batches=size(math.prod(out.shape[:split])),
        rows=size(math.prod(out.shape[split:-1])),
        columns=size(out.shape[-1]),
        run=size(depth),
    )


class Multiplying(Job):
    """`out = formula(a @ b, bias)`. `a` and `b` have at least two axes, and are not yet broadcast."""

    def __init__(self, a: Metadata, b: Metadata, bias: Metadata | None, formula: AddThenActivate, out: Metadata):
        self.operands, self.out, self._factors, self._rest = (a, b, bias), out, (a, b), (bias, formula, out)
        self.product = _product(a, b, *self._rest)

    def order(self, place: int) -> Sequence[int]:
        """That of the original, where whole chunks can lie along its lines. Otherwise they lie along the depth."""
        factor, (_, *lines, depth) = self._factors[place], self.product.sizes()
        *batch, rows, columns = range(factor.ndim)
        is_by_columns = abs(factor.strides[-2]) < abs(factor.strides[-1])
        if 1 in (lines[place], depth) or (lines[_A] != self.out.shape[-2] and place == _A):
            is_by_columns = place == _B
        return (*batch, columns, rows) if is_by_columns else (*batch, rows, columns)

    def products(self, factors: Layouts, strategy: Strategy) -> list[Product]:
        return [_product(factors[_A], factors[_B], *self._rest)]

    def plan(self, runtime: Runtime, factors: Layouts, recipe: Recipe) -> Step:
        return tensor.plan(runtime, self.products(factors, recipe.strategy)[0], recipe)

    def plan_plain(self, runtime: Runtime) -> Step:
        return plan_gemm(runtime, self.product)

    def trial(self) -> tuple[Hashable, Job]:
        """It has several tiles and more slabs than stages, and a ragged last one of each."""
        dtype = self._factors[_A].dtype
        orders = [(0, 1) if order[-1] > order[-2] else (1, 0) for order in map(self.order, (_A, _B))]
        a, b = dense((264, 392), dtype, orders[0]), dense((392, 272), dtype, orders[1])
        form = "".join("NT"[order[0]] for order in orders)
        return f"{dtype} matmul {form}", Multiplying(a, b, None, AddThenActivate(), dense((264, 272), float32))
