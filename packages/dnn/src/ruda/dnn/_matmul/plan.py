"""A broadcasting product of strided matrices, described to the GEMM skeleton."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from ruda.core import Metadata, UnsupportedError
from ruda.core.arguments import broadcast_shapes
from ruda.core.dtypes import DType, float32
from ruda.core.metadata import dense, expand, with_axis
from ruda.dnn._gemm import tensor_cores
from ruda.dnn._gemm.fusion import AddThenActivate, Fusion, followed_by
from ruda.dnn._gemm.method import Method
from ruda.dnn._gemm.tensor_cores import Factors, GemmProblem
from ruda.kernels.dsl.arguments import pointer
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.axes import Axes, stride_of
from ruda.kernels.skeletons.gemm import Epilogue, Placement, Product, Strided, emit_gemm, tensor, tilings
from ruda.kernels.skeletons.gemm.tensor import Recipe, Strategy
from ruda.kernels.skeletons.map import FusedMap
from ruda.kernels.tune import Choice, Emit, LocalTuner, layout_class, select, size_class

# Smaller matrices, however many, would fill a tensor-core tile mostly with padding.
_LEAST_TENSOR_SUMS, _LEAST_TENSOR_K = 512, 16
# With fewer rows, the kernels for thin products keep up with memory, and need no second launch to fill the device.
_LEAST_TENSOR_ROWS = 5
_TUNER = LocalTuner("matmul")


def _product(a: Ref, b: Ref, operands: Sequence[Ref], formula: Fusion, out: Ref) -> Product:
    batch = out.shape[:-2]
    a, b = expand(a, batch + a.shape[-2:]), expand(b, batch + b.shape[-2:])
    k = a.shape[-1]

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

    def placement(x: Ref) -> Placement:
        return Placement(pointer(x), batches(x), rows(x), columns(x))

    left = Strided(pointer(a), batches(a), rows(a), stride_of(a.strides[-1] if k > 1 else 1))
    right = Strided(pointer(b), batches(b), columns(b), stride_of(b.strides[-2] if k > 1 else 1))
    sizes = math.prod(out.shape[:split]), math.prod(out.shape[split:-1]), out.shape[-1], k
    return Product.of(left, right, Epilogue(placement(out), tuple(map(placement, operands)), formula), sizes)


class MatmulProblem(GemmProblem):
    """`out = formula(a @ b, *operands)`. Those have its shape. `a` and `b` have two axes or more, not yet broadcast."""

    def __init__(self, a: Ref, b: Ref, operands: Sequence[Ref], formula: Fusion, out: Ref):
        self.factors, self.operands, self.formula, self.out = (a, b), operands, formula, out
        self.product = _product(a, b, operands, formula, out)

    def order(self, side: int) -> Sequence[int]:
        """That of the original, where whole chunks can lie along its lines. Otherwise they lie along K."""
        factor, (_, *lines, k) = self.factors[side], self.product.sizes()
        *batch, rows, columns = range(factor.ndim)
        is_by_columns = abs(factor.strides[-2]) < abs(factor.strides[-1])
        if 1 in (lines[side], k) or (side == 0 and lines[0] != self.out.shape[-2]):
            is_by_columns = side == 1
        return (*batch, columns, rows) if is_by_columns else (*batch, rows, columns)

    def products(self, factors: Factors, strategy: Strategy) -> list[Product]:
        return [_product(*factors, self.operands, self.formula, self.out)]

    def emit(self, plan: Builder, factors: Factors, recipe: Recipe) -> None:
        tensor.emit(plan, self.products(factors, recipe.strategy)[0], recipe)

    def emit_plain(self, plan: Builder, tiling: str | None = None) -> None:
        emit_gemm(plan, self.product, tiling)

    def trial(self) -> tuple[str, GemmProblem]:
        """It has several tiles and more steps along K than stages, and a ragged last one of each."""
        dtype = self.factors[0].dtype
        orders = [(0, 1) if order[-1] > order[-2] else (1, 0) for order in map(self.order, (0, 1))]
        layouts = dense((264, 392), dtype, orders[0]), dense((392, 272), dtype, orders[1]), dense((264, 272), float32)
        a, b, out = map(Ref.new, layouts)
        form = "".join("NT"[order[0]] for order in orders)
        return f"{dtype} matmul {form}", MatmulProblem(a, b, (), AddThenActivate(), out)


def as_matrices(operator: str, a: Ref, b: Ref) -> tuple[Ref, Ref, tuple[int, ...]]:
    """The factors, with a vector as a row or a column; and the shape of their product, which drops that axis."""
    batch = broadcast_shapes([a.shape[:-2], b.shape[:-2]], f"{operator}, in the batch axes")
    kept = a.shape[-2:-1] + b.shape[1:][-1:]
    return a if a.ndim > 1 else with_axis(a, 0), b if b.ndim > 1 else with_axis(b, 1), batch + kept


def product_shape(a: Metadata, b: Metadata) -> tuple[int, ...]:
    """For factors from `as_matrices`."""
    return *broadcast_shapes([a.shape[:-2], b.shape[:-2]], "matmul"), a.shape[-2], b.shape[-1]


def _with_dropped_axes(x: Ref, has_rows: bool, has_columns: bool) -> Ref:
    """An array of the result's shape, with the axes back that the factors which are vectors dropped."""
    x = x if has_columns else with_axis(x, x.ndim)
    return x if has_rows else with_axis(x, x.ndim - 1)


def emit_matmul(
    plan: Builder,
    factors: Factors,
    dtype: DType,
    method: Method,
    bias: Ref | None = None,
    formula: AddThenActivate | None = None,
    epilogue: FusedMap | None = None,
) -> Ref:
    """`epilogue(formula(a @ b, bias))`, with NumPy's rules for vectors and batches."""
    a, b = factors
    mapped, dtype = ((), dtype) if epilogue is None else (epilogue.operands, epilogue.dtype)
    operands = [_with_dropped_axes(x, a.ndim > 1, b.ndim > 1) for x in mapped]
    a, b, shape = as_matrices(plan.name, a, b)
    out = plan.empty(dense(product_shape(a, b), dtype))
    if bias is not None:
        operands.insert(0, expand(bias, out.shape, plan.name))
    emit_problem(plan, MatmulProblem(a, b, operands, followed_by(formula or AddThenActivate(), epilogue), out), method)
    return out.view(dense(shape, dtype))


def emit_problem(plan: Builder, problem: MatmulProblem, method: Method) -> None:
    if isinstance(method.strategy, Strategy):
        _force(plan, problem, method.strategy, method.precision)
    else:
        _choose(plan, problem, method)


def _force(plan: Builder, problem: MatmulProblem, strategy: Strategy, precision: str) -> None:
    forced: Emit | str = tensor.device_refusal(plan.runtime, strategy, problem.factors[0].dtype, precision) or (
        tensor_cores.force(plan.runtime, problem, strategy, precision)
        if all(problem.product.sizes())
        else problem.emit_plain
    )
    if isinstance(forced, str):
        raise UnsupportedError(f'{plan.name}: strategy "{strategy}" cannot take this problem: {forced}')
    forced(plan)


def _choose(plan: Builder, problem: MatmulProblem, method: Method) -> None:
    product, dtype, operands = problem.product, problem.out.dtype, (*problem.factors, *problem.operands)
    batches, m, n, k = sizes = product.sizes()
    candidates: dict[str, Emit] = {"heuristic": problem.emit_plain}
    if all(sizes):
        candidates |= {
            name: functools.partial(problem.emit_plain, tiling=name) for name in tilings(plan.runtime, product.dtype)
        }
        is_wide = min(m, n) >= _LEAST_TENSOR_ROWS and m * n >= _LEAST_TENSOR_SUMS and k >= _LEAST_TENSOR_K
        suits = is_wide and batches * m * n * k >= tensor_cores.LEAST_PRODUCTS
        more, best = tensor_cores.offers(plan, problem, method.precision, suits)
        candidates = {**({best: more[best], **more} if best else {}), **candidates, **more}
    cost = problem.formula.cost_class(product.dtype)
    layouts, is_steady = map(layout_class, operands), plan.is_steady(problem.factors[1])
    key = tuple(map(size_class, sizes)), *layouts, dtype, cost, is_steady, method.precision
    select(plan, _TUNER, key, Choice(candidates, operands, [problem.out], method.tolerance(dtype)), tune=method.tune)
