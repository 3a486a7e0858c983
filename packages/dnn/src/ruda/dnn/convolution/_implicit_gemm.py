"""Correlations and weight gradients as matrix products over views, with no im2col matrix."""

import math

from ruda.core import Metadata
from ruda.dnn.convolution import _matrices as matrices
from ruda.dnn.convolution._phases import plan_by_phase
from ruda.dnn.convolution._problems import GRAD, OUT, SOURCE, WEIGHT_GRAD, Correlation, WeightGradient
from ruda.kernels import Runtime
from ruda.kernels._skeletons.axes import Axes, Divisor
from ruda.kernels._skeletons.gemm import Epilogue, Placement, Product, Slide, Strided, Transposed, plan_gemm
from ruda.kernels._skeletons.gemm.epilogue import unchanged
from ruda.kernels._skeletons.steps import Step
from ruda.kernels.dsl._arguments import array, size


def _dense_product(problem: Correlation) -> Product:
    """Output positions by output channels."""
    groups, outputs, inputs = problem.filters.shape[:3]
    addends = tuple(matrices.placement(*addend, groups) for addend in problem.addends().items())
    return Product(
        left=matrices.patches(problem),
        right=matrices.filters(problem),
        epilogue=Epilogue(matrices.placement(OUT, problem.out, groups), addends, problem.formula),
        batches=size(groups),
        rows=size(matrices.count_positions(problem.out)),
        columns=size(outputs),
        run=size(inputs),
        taps=math.prod(problem.kernel),
    )


def tiles_the_result(problem: Correlation) -> bool:
    """Whether each input of a transposed problem has a block of outputs to itself, and the blocks are all there is."""
    each = zip(problem.slides, problem.kernel, problem.source.shape[2:], problem.out.shape[2:], strict=True)
    return problem.transposed and all(slide == Slide(k, 0, 1) and m == n * k for slide, k, n, m in each)


def _tiling_product(problem: Correlation) -> Product:
    """Input positions by taps and output channels, which is every phase at once."""
    (groups, outputs, inputs, *kernel), source = problem.filters.shape, problem.source

    def blocks(place: int, image: Metadata) -> Placement:
        sample, channel, *spatial = image.strides
        rows = Axes.of((source.shape[0], *source.shape[2:]), (sample, *map(int.__mul__, spatial, kernel)))
        columns = Axes.of((*kernel, outputs), (*spatial, channel))
        return Placement(array(place, image), matrices.groups_of(image, groups), rows, columns)

    addends = tuple(blocks(*addend) for addend in problem.addends().items())
    return Product(
        left=matrices.pixels(SOURCE, source, groups),
        right=matrices.filter_lines(problem.filters, (*range(3, problem.filters.ndim), 1)),
        epilogue=Epilogue(blocks(OUT, problem.out), addends, problem.formula),
        batches=size(groups),
        rows=size(matrices.count_positions(source)),
        columns=size(math.prod(kernel) * outputs),
        run=size(inputs),
    )


def plan(runtime: Runtime, problem: Correlation, tiling: str | None = None) -> Step:
    if tiles_the_result(problem):
        return plan_gemm(runtime, _tiling_product(problem), tiling)
    return plan_by_phase(runtime, problem, lambda phase: plan_gemm(runtime, _dense_product(phase), tiling))


def _channels(place: int, image: Metadata, groups: int) -> Strided | Transposed:
    """A line for each channel, that runs over all positions."""
    pixels, count = matrices.pixels(place, image, groups), image.shape[1] // groups
    if pixels.lines.stride is None:
        return Transposed(pixels, Divisor.of(count), has_taps=False)
    return Strided(pixels.data, pixels.batch, Axes.of((count,), image.strides[1:2]), pixels.lines.stride)


def plan_weight_gradient(runtime: Runtime, problem: WeightGradient, tiling: str | None = None) -> Step:
    """Output channels by taps and input channels. The depth is every position, which the skeleton splits."""
    out, forward = problem.out, problem.forward()
    groups, outputs, inputs, *kernel = out.shape
    if (single := matrices.sampled(forward)) is not None:
        right = _channels(SOURCE, single, groups)
    else:
        right = Transposed(matrices.patches(forward), Divisor.of(inputs), has_taps=True)
    rows, columns = matrices.axes_of(out, (1,)), matrices.axes_of(out, (*range(3, out.ndim), 2))
    result = Placement(array(WEIGHT_GRAD, out), Axes.coarse((groups,), out.strides[:1]), rows, columns)
    product = Product(
        left=_channels(GRAD, problem.grad, groups),
        right=right,
        epilogue=Epilogue(result, (), unchanged),
        batches=size(groups),
        rows=size(outputs),
        columns=size(math.prod(kernel) * inputs),
        run=size(matrices.count_positions(problem.grad)),
    )
    return plan_gemm(runtime, product, tiling)
