"""Correlations and weight gradients as matrix products over views, with no im2col matrix."""

import math

from ruda.core.metadata import channels_last_order
from ruda.dnn.convolution import _cpu_stems, _stems
from ruda.dnn.convolution import _matrices as matrices
from ruda.dnn.convolution._phases import emit_by_phase
from ruda.dnn.convolution._problems import Correlation, WeightGradient
from ruda.kernels import Runtime
from ruda.kernels.dsl.arguments import pointer
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.axes import Axes, Divisor
from ruda.kernels.skeletons.gemm import (
    Epilogue,
    Placement,
    Product,
    Slide,
    Strided,
    Transposed,
    emit_gemm,
    panel_format,
)
from ruda.kernels.skeletons.map import copied, emit_copy
from ruda.kernels.skeletons.pairs import Steps

# Smaller stems do not repay the launches that pad them.
_LEAST_STEM_PRODUCTS = 2**22
# Nor, in the forward pass, do channels-last ones whose runs would be no longer than this.
_SHORT_STEM = 12
# A CPU gathers planar patches slowly. A channels-last copy pays once each input is used this often.
_LEAST_USES, _LEAST_CHANNELS = 512, 32


def dense_product(problem: Correlation) -> Product:
    """Output positions by output channels."""
    groups, outputs, inputs = problem.filters.shape[:3]
    operands = tuple(matrices.placement(x, groups) for x in problem.operands)
    epilogue = Epilogue(matrices.placement(problem.out, groups), operands, problem.formula)
    sizes = groups, matrices.count_positions(problem.out), outputs, inputs
    return Product.of(matrices.patches(problem), matrices.filters(problem), epilogue, sizes, math.prod(problem.kernel))


def tiles_the_result(problem: Correlation) -> bool:
    """Whether each input of a transposed problem has a block of outputs to itself, and the blocks are all there is."""
    each = zip(problem.slides, problem.kernel, problem.source.shape[2:], problem.out.shape[2:], strict=True)
    return problem.transposed and all(slide == Slide(k, 0, 1) and m == n * k for slide, k, n, m in each)


def tiling_product(problem: Correlation) -> Product:
    """Every phase at once, for a problem that `tiles_the_result`."""
    (groups, outputs, _, *kernel), source = problem.filters.shape, problem.source

    def blocks(image: Ref) -> Placement:
        sample, channel, *spatial = image.strides
        rows = Axes.of((source.shape[0], *source.shape[2:]), (sample, *map(int.__mul__, spatial, kernel)))
        columns = Axes.of((*kernel, outputs), (*spatial, channel))
        return Placement(pointer(image), matrices.groups_of(image, groups), rows, columns)

    operands = tuple(map(blocks, problem.operands))
    return matrices.product_of_all_taps(problem, Epilogue(blocks(problem.out), operands, problem.formula))


def _is_worth_padding(runtime: Runtime, problem: Correlation) -> bool:
    return problem.products >= _LEAST_STEM_PRODUCTS and _stems.is_stem(runtime, problem)


def _is_worth_transposing(runtime: Runtime, problem: Correlation) -> bool:
    is_gathered = runtime.schedule == "cpu" and problem.source.strides[1] != 1 and max(problem.kernel) > 1
    is_reused = problem.products >= _LEAST_USES * problem.source.size and problem.filters.shape[2] >= _LEAST_CHANNELS
    return is_gathered and is_reused and not tiles_the_result(problem)


def _emit_channels_last(plan: Builder, source: Ref) -> Ref:
    return copied(plan, source, order=channels_last_order(source.ndim))


def _with_coalesced_filters(plan: Builder, problem: Correlation) -> Correlation:
    """A GPU reads filters where they are, slowly if the taps lie between the channels. Steady ones go in panels."""
    filters, runtime = problem.filters, plan.runtime
    if runtime.schedule == "cpu" or problem.panels or 1 in filters.strides[1:3] or not plan.is_steady(filters):
        return problem
    width, dtype = panel_format(runtime, filters.shape[1], filters.dtype)
    panels = matrices.emit_filter_panels(plan, matrices.filters(problem), filters.shape, width, dtype)
    plan.prepare(panels)
    return problem._replace(panels=panels)


def emit(plan: Builder, problem: Correlation, tiling: str | None = None) -> None:
    repays_packing = problem.products >= _LEAST_STEM_PRODUCTS or problem.has_steady_filters(plan)
    has_pairs = Steps.of(plan.runtime, problem.source.dtype).are_pairs and _is_worth_padding(plan.runtime, problem)
    if tiling is None and repays_packing and not has_pairs and _cpu_stems.takes(plan.runtime, problem):
        _cpu_stems.emit(plan, problem)
        return
    is_read_well = problem.source.strides[1] == 1 and problem.kernel[-1] * problem.filters.shape[2] <= _SHORT_STEM
    if problem.products >= _LEAST_STEM_PRODUCTS and _stems.is_patch_embedding(problem):
        problem = _stems.emit_patches(plan, problem)
    elif has_pairs or (not is_read_well and _is_worth_padding(plan.runtime, problem)):
        filters = problem.filters if problem.panels else _stems.with_channels_last(plan, problem.filters)
        if filters != problem.filters:
            emit_copy(plan, filters, problem.filters)
            plan.prepare(filters)
        problem = _stems.emit_merged(plan, problem._replace(filters=filters))
    elif _is_worth_transposing(plan.runtime, problem):
        problem = problem._replace(source=_emit_channels_last(plan, problem.source))
    if tiles_the_result(problem):
        emit_gemm(plan, tiling_product(problem), tiling)
    else:
        emit_by_phase(
            plan, problem, lambda phase: emit_gemm(plan, dense_product(_with_coalesced_filters(plan, phase)), tiling)
        )


def _channels(image: Ref, groups: int) -> Strided | Transposed:
    """A line for each channel, that runs over all positions."""
    pixels, count = matrices.pixels(image, groups), image.shape[1] // groups
    if pixels.lines.stride is None:
        return Transposed(pixels, Divisor.of(count), has_taps=False)
    return Strided(pixels.data, pixels.batch, Axes.of((count,), image.strides[1:2]), pixels.lines.stride)


def weight_product(problem: WeightGradient) -> Product:
    """Output channels by taps and input channels. K is every position, which the skeleton splits."""
    out, forward = problem.out, problem.forward()
    groups, outputs, inputs, *kernel = out.shape
    if (single := matrices.sampled(forward)) is not None:
        right = _channels(single, groups)
    else:
        right = Transposed(matrices.patches(forward), Divisor.of(inputs), has_taps=True)
    rows, columns = matrices.axes_of(out, (1,)), matrices.axes_of(out, (*range(3, out.ndim), 2))
    result = Placement(pointer(out), matrices.batch_of(out), rows, columns)
    sizes = groups, outputs, math.prod(kernel) * inputs, matrices.count_positions(problem.grad)
    return Product.of(_channels(problem.grad, groups), right, Epilogue(result), sizes)


def emit_weight_gradient(plan: Builder, problem: WeightGradient, tiling: str | None = None) -> None:
    out = sums = problem.out
    if _is_worth_padding(plan.runtime, problem.forward()):
        sums = _stems.with_channels_last(plan, out)
        merged = _stems.emit_merged(plan, problem._replace(out=sums).forward())
        problem = WeightGradient(merged.source, problem.grad, merged.filters, merged.slides)
    # Without a stride, the positions of a planar row are adjacent, and are packed as fast as they would be copied.
    elif problem.slides[-1].stride > 1 and _is_worth_transposing(plan.runtime, problem.forward()):
        problem = problem._replace(source=_emit_channels_last(plan, problem.source))
    emit_gemm(plan, weight_product(problem), tiling)
    if sums != out:
        emit_copy(plan, out, sums)
