"""Correlations and weight gradients of one group, as jobs for the tensor cores."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace

from ruda.core import Metadata
from ruda.core.dtypes import float32
from ruda.core.metadata import channels_last_order, dense
from ruda.dnn._gemm.tensor_cores import LEAST_PRODUCTS, Job, Layouts
from ruda.dnn.convolution import _implicit_gemm as implicit
from ruda.dnn.convolution._phases import phases, plan_by_phase
from ruda.dnn.convolution._problems import FILTERS, GRAD, SOURCE, WEIGHT_GRAD, Correlation, WeightGradient
from ruda.kernels import Runtime
from ruda.kernels.skeletons.axes import Divisor, round_up
from ruda.kernels.skeletons.gemm import Patches, Product, Slide, Strided, Transposed, tensor
from ruda.kernels.skeletons.gemm.tensor import Recipe, Strategy
from ruda.kernels.skeletons.map import plan_map, unchanged
from ruda.kernels.skeletons.steps import Step, through_scratch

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
    return Patches.of(SOURCE, problem.source, problem.kernel, problem.out.shape[2:], problem.slides, 1)


def _trial(like: Correlation) -> Correlation:
    """It has padding, several tiles and slabs, and a ragged last one of each."""
    rank, dtype = len(like.slides), like.source.dtype
    size, order = {1: (150,), 2: (11, 13)}.get(rank, (*[1] * (rank - 3), 4, 5, 7)), channels_last_order(rank + 2)
    inner = (2, *range(3, rank + 3), 1) if like.transposed else (1, *range(3, rank + 3), 2)
    filters = dense((1, 136, 72, *[1] * (rank - 1), 3), dtype, (0, *inner))
    source, out = dense((2, 72, *size), dtype, order), dense((2, 136, *size), float32, order)
    slides = (*[Slide(1, 0, 1)] * (rank - 1), Slide(1, 1, 1))
    return Correlation(source, filters, None, None, out, slides, transposed=like.transposed)


class Correlating(Job):
    def __init__(self, problem: Correlation) -> None:
        self._problem, self.operands, self.out = problem, problem.operands, problem.out

    def order(self, place: int) -> Sequence[int]:
        return channels_last_order(self.out.ndim) if place == SOURCE else by_taps_order(self._problem.filters.ndim)

    def _on(self, factors: Layouts) -> Correlation:
        return self._problem._replace(source=factors[SOURCE], filters=factors[FILTERS])

    @staticmethod
    def _product(phase: Correlation, strategy: Strategy) -> Product:
        product = implicit.dense_product(phase)
        is_uneven = isinstance(product.left, Strided) and product.left.lines.stride is None
        return replace(product, left=_windows(phase)) if strategy.is_tma and is_uneven else product

    def products(self, factors: Layouts, strategy: Strategy) -> list[Product]:
        problem = self._on(factors)
        if implicit.tiles_the_result(problem):
            return [implicit.tiling_product(problem)]
        return [self._product(phase, strategy) for phase in phases(problem)]

    def plan(self, runtime: Runtime, factors: Layouts, recipe: Recipe) -> Step:
        problem = self._on(factors)
        if implicit.tiles_the_result(problem):
            return tensor.plan(runtime, implicit.tiling_product(problem), recipe)
        return plan_by_phase(
            runtime, problem, lambda each: tensor.plan(runtime, self._product(each, recipe.strategy), recipe)
        )

    def plan_plain(self, runtime: Runtime) -> Step:
        return implicit.plan(runtime, self._problem)

    def trial(self) -> tuple[Hashable, Job]:
        problem = self._problem
        kind = f"{len(problem.slides)}-D {problem.source.dtype} {'transposed ' * problem.transposed}convolution"
        return kind, Correlating(_trial(problem))


class WeightGrading(Job):
    def __init__(self, problem: WeightGradient) -> None:
        self._problem, self.operands, self.out = problem, problem.operands, problem.out

    def order(self, place: int) -> Sequence[int]:
        return channels_last_order(self._problem.source.ndim)

    def _widened(self, factors: Layouts, strategy: Strategy) -> tuple[Product, Metadata]:
        """A chunk or a box must lie within one tap, so the result may get more channels than the source has."""
        problem = self._problem._replace(source=factors[SOURCE], grad=factors[GRAD])
        if isinstance(implicit.weight_product(problem).right, Strided):
            return implicit.weight_product(problem), problem.out
        groups, outputs, inputs, *kernel = problem.out.shape
        unit = (tensor.ROW_BYTES if strategy.is_tma else tensor.CHUNK_BYTES) // problem.source.dtype.itemsize
        order = (0, 1, *range(3, problem.out.ndim), 2)
        out = (
            dense((groups, outputs, round_up(inputs, unit), *kernel), self.out.dtype, order)
            if inputs % unit
            else self.out
        )
        right = Transposed(_windows(problem.forward()), Divisor.of(out.shape[2]), has_taps=True)
        return replace(implicit.weight_product(problem._replace(out=out)), right=right), out

    def products(self, factors: Layouts, strategy: Strategy) -> list[Product] | None:
        product, out = self._widened(factors, strategy)
        # Threads read the added channels, which only a copy is sure to have room for.
        overruns = out != self.out and not strategy.is_tma and factors[SOURCE] is self._problem.source
        return None if overruns else [product]

    def plan(self, runtime: Runtime, factors: Layouts, recipe: Recipe) -> Step:
        product, out = self._widened(factors, recipe.strategy)
        step = tensor.plan(runtime, product, recipe)
        if out == self.out:
            return step
        crop = plan_map(runtime, unchanged, self.out, [out._replace(shape=self.out.shape)])
        return through_scratch(runtime, step, WEIGHT_GRAD, out, after=crop)

    def plan_plain(self, runtime: Runtime) -> Step:
        return implicit.plan_weight_gradient(runtime, self._problem)

    def trial(self) -> tuple[Hashable, Job]:
        small = _trial(self._problem.forward())
        dtype = small.source.dtype
        problem = WeightGradient(
            small.source, small.out._replace(dtype=dtype), small.filters._replace(dtype=float32), small.slides
        )
        return f"{len(small.slides)}-D {dtype} weight gradient", WeightGrading(problem)
