"""Correlations and weight gradients of one group, as matrix products for the tensor cores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ruda.core.dtypes import DType, float32
from ruda.core.metadata import channels_last_order, dense
from ruda.dnn._gemm.tensor_cores import LEAST_PRODUCTS, Factors, GemmProblem
from ruda.dnn.convolution import _implicit_gemm as implicit
from ruda.dnn.convolution._phases import emit_by_phase, phases
from ruda.dnn.convolution._problems import Correlation, WeightGradient
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.axes import Divisor, round_up
from ruda.kernels.skeletons.gemm import Patches, Product, Slide, Strided, Transposed, tensor
from ruda.kernels.skeletons.gemm.tensor import ConvAlgorithm as ConvAlgorithm
from ruda.kernels.skeletons.gemm.tensor import Recipe
from ruda.kernels.skeletons.gemm.tensor import Strategy as Strategy
from ruda.kernels.skeletons.gemm.tensor import TileKind as TileKind
from ruda.kernels.skeletons.map import emit_copy

# With fewer pairs of channels, nearly all of a tile would be padding.
_LEAST_CHANNEL_PAIRS = 64


def suits(problem: Correlation) -> bool:
    _, outputs, inputs = problem.filters.shape[:3]
    return problem.products >= LEAST_PRODUCTS and outputs * inputs >= _LEAST_CHANNEL_PAIRS


def by_taps_order(axes: int) -> tuple[int, ...]:
    """For `[G, O, C, *kernel]`: a matrix for each tap."""
    return (0, *range(3, axes), 1, 2)


def _windows(problem: Correlation) -> Patches:
    """TMA finds even a window of one tap by its position, where the rows are not evenly spaced."""
    return Patches.of(problem.source, problem.kernel, problem.out.shape[2:], problem.slides, 1)


def _trial(like: Correlation, filter_type: DType, out_type: DType) -> Correlation:
    """A small problem of this kind, with padding, several tiles and steps along K, and a ragged last one of each."""
    rank, dtype = len(like.slides), like.source.dtype
    size, order = {1: (150,), 2: (11, 13)}.get(rank, (*[1] * (rank - 3), 4, 5, 7)), channels_last_order(rank + 2)
    inner = (2, *range(3, rank + 3), 1) if like.transposed else (1, *range(3, rank + 3), 2)
    filters = Ref.new(dense((1, 136, 72, *[1] * (rank - 1), 3), filter_type, (0, *inner)))
    source, out = Ref.new(dense((2, 72, *size), dtype, order)), Ref.new(dense((2, 136, *size), out_type, order))
    slides = (*[Slide(1, 0, 1)] * (rank - 1), Slide(1, 1, 1))
    return Correlation(source, filters, out, slides, transposed=like.transposed)


class CorrelationGemm(GemmProblem):
    """The factors are the source and the filters."""

    def __init__(self, problem: Correlation) -> None:
        self._problem, self.factors, self.out = problem, (problem.source, problem.filters), problem.out

    def order(self, side: int) -> Sequence[int]:
        return channels_last_order(self.out.ndim) if side == 0 else by_taps_order(self._problem.filters.ndim)

    def _on(self, factors: Factors) -> Correlation:
        return self._problem._replace(source=factors[0], filters=factors[1])

    @staticmethod
    def _product(phase: Correlation, strategy: Strategy) -> Product:
        product = implicit.dense_product(phase)
        is_uneven = isinstance(product.left, Strided) and product.left.lines.stride is None
        return replace(product, left=_windows(phase)) if strategy.is_tma and is_uneven else product

    def products(self, factors: Factors, strategy: Strategy) -> list[Product]:
        problem = self._on(factors)
        if implicit.tiles_the_result(problem):
            return [implicit.tiling_product(problem)]
        return [self._product(phase, strategy) for phase in phases(problem)]

    def emit(self, plan: Builder, factors: Factors, recipe: Recipe) -> None:
        problem = self._on(factors)
        if implicit.tiles_the_result(problem):
            tensor.emit(plan, implicit.tiling_product(problem), recipe)
        else:
            emit_by_phase(plan, problem, lambda phase: tensor.emit(plan, self._product(phase, recipe.strategy), recipe))

    def emit_plain(self, plan: Builder) -> None:
        implicit.emit(plan, self._problem)

    def trial(self) -> tuple[str, GemmProblem]:
        problem = self._problem
        kind = f"{len(problem.slides)}-D {problem.source.dtype} {'transposed ' * problem.transposed}convolution"
        return kind, CorrelationGemm(_trial(problem, filter_type=problem.source.dtype, out_type=float32))


class WeightGradientGemm(GemmProblem):
    """The factors are the source and the gradient."""

    def __init__(self, problem: WeightGradient) -> None:
        self._problem, self.factors, self.out = problem, (problem.source, problem.grad), problem.out

    def order(self, side: int) -> Sequence[int]:
        return channels_last_order(self._problem.source.ndim)

    def _widened(self, factors: Factors, strategy: Strategy) -> tuple[Product, Ref]:
        """A chunk or a box must lie within one tap, so the result may get more channels than the source has."""
        problem = self._problem._replace(source=factors[0], grad=factors[1])
        if isinstance(implicit.weight_product(problem).right, Strided):
            return implicit.weight_product(problem), problem.out
        groups, outputs, inputs, *kernel = problem.out.shape
        unit = (tensor.ROW_BYTES if strategy.is_tma else tensor.CHUNK_BYTES) // problem.source.dtype.itemsize
        order = (0, 1, *range(3, problem.out.ndim), 2)
        wider = dense((groups, outputs, round_up(inputs, unit), *kernel), self.out.dtype, order)
        out = Ref.new(wider) if inputs % unit else self.out
        right = Transposed(_windows(problem.forward()), Divisor.of(out.shape[2]), has_taps=True)
        return replace(implicit.weight_product(problem._replace(out=out)), right=right), out

    def products(self, factors: Factors, strategy: Strategy) -> list[Product] | None:
        product, out = self._widened(factors, strategy)
        # Threads read the added channels, which only a copy is sure to have room for.
        overruns = out != self.out and not strategy.is_tma and factors[0] == self._problem.source
        return None if overruns else [product]

    def emit(self, plan: Builder, factors: Factors, recipe: Recipe) -> None:
        product, out = self._widened(factors, recipe.strategy)
        tensor.emit(plan, product, recipe)
        if out != self.out:
            emit_copy(plan, self.out, out._replace(shape=self.out.shape))

    def emit_plain(self, plan: Builder) -> None:
        implicit.emit_weight_gradient(plan, self._problem)

    def trial(self) -> tuple[str, GemmProblem]:
        dtype = self._problem.source.dtype
        small = _trial(self._problem.forward(), filter_type=float32, out_type=dtype)
        problem = WeightGradient(small.source, small.out, small.filters, small.slides)
        return f"{len(small.slides)}-D {dtype} weight gradient", WeightGradientGemm(problem)
