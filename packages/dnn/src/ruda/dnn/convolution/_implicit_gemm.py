"""Correlations and weight gradients as matrix products over views, with no im2col matrix."""

import math

from ruda.core.metadata import channels_last_order, dense, reshape, select_axes
from ruda.dnn.convolution import _cpu_stems, _stems
from ruda.dnn.convolution import _matrices as matrices
from ruda.dnn.convolution._phases import emit_by_phase
from ruda.dnn.convolution._problems import STILL, Correlation, WeightGradient
from ruda.kernels import Runtime
from ruda.kernels.dsl.arguments import pointer
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons import emit_sum
from ruda.kernels.skeletons.axes import Axes, Divisor, cpu_lanes, round_up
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

# The time of a multiply-add on channels-last images and on planar ones, and its factor in a tile of one vector.
_TILE_COST, _PLANAR_TILE_COST, _ONE_VECTOR_COST = 1.1, 1.45, 1.4
# In multiply-adds: starting a run, packing an element, and storing a sum by itself.
_TAP_COST, _PACK_COST, _SCATTER_COST = 2.5, 32, 64
# A pointwise layer on planes this long is a plain batch of products.
_LONG_PLANE = 2**10
# And with so few channels, on planes this long, its weight gradient is a batch of thin ones.
THIN_CHANNELS, _THIN_PLANE = 8, 2**7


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


def relative_cost(plan: Builder, problem: Correlation) -> float:
    """On a CPU: an estimate of the time, as a multiple of that of the multiply-adds alone."""
    (_, outputs, inputs, *kernel), source, out = problem.filters.shape, problem.source, problem.out
    runtime = plan.runtime
    lanes, terms = cpu_lanes(runtime, problem.dtype), problem.products / out.size
    packing = 0 if problem.has_steady_filters(plan) else _PACK_COST * problem.filters.size / problem.products
    if out.strides[1] == 1:
        is_stem = problem.products >= _LEAST_STEM_PRODUCTS and _stems.is_stem(runtime, problem)
        run = inputs * kernel[-1] if is_stem else math.inf if math.prod(kernel) == 1 else inputs
        width = round_up(outputs, lanes) / outputs * (_ONE_VECTOR_COST if outputs <= lanes else 1)
        return _TILE_COST * width * (1 + _TAP_COST / run) + packing
    if math.prod(kernel) == 1 and source.shape[2:] == out.shape[2:] and math.prod(out.shape[2:]) >= _LONG_PLANE:
        return _TILE_COST
    return _PLANAR_TILE_COST * round_up(outputs, lanes) / outputs + packing + _SCATTER_COST / terms


def _as_planes(problem: WeightGradient) -> WeightGradient | None:
    """A pointwise layer with few channels on one side and long dense planes, with each plane as one row."""
    (groups, outputs, inputs, *kernel), sizes = problem.out.shape, problem.grad.shape[2:]
    is_pointwise = math.prod(kernel) == 1 and set(problem.slides) == {STILL} and problem.source.shape[2:] == sizes
    if not is_pointwise or groups > 1 or min(outputs, inputs) > THIN_CHANNELS or math.prod(sizes) < _THIN_PLANE:
        return None
    source, grad = (reshape(image, (*image.shape[:2], math.prod(sizes))) for image in problem.inputs)
    if source is None or grad is None or not source.strides[2] == grad.strides[2] == 1:
        return None
    return WeightGradient(source, grad, select_axes(problem.out, (0, 1, 2, 3)), (STILL,))


def _emit_by_sample(plan: Builder, planes: WeightGradient) -> None:
    """Each sample is a thin product, which reads both images in place."""
    (samples, inputs, length), outputs = planes.source.shape, planes.grad.shape[1]
    partials = plan.empty(dense((samples, *planes.out.shape), planes.dtype))
    left, right = (
        Strided(pointer(x), matrices.batch_of(x), matrices.axes_of(x, (1,)), 1) for x in (planes.grad, planes.source)
    )
    target = Placement(
        pointer(partials), matrices.batch_of(partials), *(matrices.axes_of(partials, (a,)) for a in (2, 3))
    )
    emit_gemm(plan, Product.of(left, right, Epilogue(target), (samples, outputs, inputs, length)))
    emit_sum(plan, partials, planes.out, [0])


def weight_gradient_cost(problem: WeightGradient) -> float:
    """As `relative_cost`. Each element of each patch is packed, for the output channels to share."""
    if _as_planes(problem) is not None:
        return _TILE_COST
    outputs, terms = problem.out.shape[1], math.prod(problem.out.shape[2:])
    storing = 0 if problem.out.strides[2] == 1 else _SCATTER_COST / matrices.count_positions(problem.grad)
    return _TILE_COST + _PACK_COST * (1 / outputs + 1 / terms) + storing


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
    if plan.runtime.schedule == "cpu" and tiling is None and (planes := _as_planes(problem)) is not None:
        _emit_by_sample(plan, planes)
        return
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
