"""Layers with few input channels, whose runs would be too short for a matrix product.

In a channels-last image that is padded in memory, the taps along the width and the channels are one run. So such a
layer is a correlation whose kernel is 1 wide, over a view with that many more channels, in which neighbours overlap.
"""

from collections.abc import Callable

from ruda.core import Metadata
from ruda.core.dtypes import DType, compute_type
from ruda.core.metadata import channels_last_order, dense
from ruda.dnn.convolution._problems import FILTERS, SOURCE, STILL, WEIGHT_GRAD, Correlation, WeightGradient, part
from ruda.kernels import Runtime
from ruda.kernels.skeletons.map import plan_map, unchanged
from ruda.kernels.skeletons.steps import Step, in_order, shifted, through_scratch

_MOST_CHANNELS = 8


def _padded(runtime: Runtime, problem: Correlation) -> Metadata:
    """Just the columns that are read. A CPU reads halves faster once they are widened."""
    source = problem.source
    low, high = problem.slides[-1].reach(problem.out.shape[-1], problem.kernel[-1])
    dtype: DType = compute_type(source.dtype) if runtime.schedule == "cpu" else source.dtype
    return dense((*source.shape[:-1], high - low), dtype, channels_last_order(source.ndim))


def is_stem(runtime: Runtime, problem: Correlation) -> bool:
    groups, _, inputs = problem.filters.shape[:3]
    if problem.transposed or groups > 1 or inputs > _MOST_CHANNELS:
        return False
    padded, room = _padded(runtime, problem), sum(x.size * x.dtype.itemsize for x in (problem.source, problem.out))
    return problem.kernel[-1] > 1 and problem.slides[-1].dilation == 1 and padded.size * padded.dtype.itemsize <= room


def _plan_padding(runtime: Runtime, source: Metadata, padded: Metadata, before: int) -> Step:
    """The step takes `[padded, source]`."""
    columns, steps = range(padded.shape[-1]), []
    inside = columns[before : before + source.shape[-1]]
    for picked in filter(None, (columns[:before], inside, columns[before + len(inside) :])):
        target, inputs = part(padded, [-1], [picked]), [part(source, [-1], [range(len(inside))])]
        launch = (
            plan_map(runtime, unchanged, target, inputs) if picked is inside else plan_map(runtime, _zero, target, [])
        )
        steps.append(shifted(launch, {0: target.offset}))
    return in_order(*steps)


def _zero() -> float:
    return 0.0


def _merged_filters(filters: Metadata) -> tuple[Metadata, Metadata]:
    """A layout for `filters` with the channels last, and its view with the last taps among the channels."""
    groups, outputs, inputs, *kernel = filters.shape
    order = (0, 1, *range(3, filters.ndim), 2)
    merged = dense((groups, outputs, kernel[-1] * inputs, *kernel[:-1], 1), filters.dtype, order)
    return dense(filters.shape, filters.dtype, order), merged


def _with_padding(runtime: Runtime, problem: Correlation, plan: Callable[[Metadata], Step]) -> Step:
    padded, (stride, before, _) = _padded(runtime, problem), problem.slides[-1]
    samples, channels, *sizes = padded.shape
    overlapping = padded._replace(
        shape=(samples, problem.kernel[-1] * channels, *sizes[:-1], problem.out.shape[-1]),
        strides=(*padded.strides[:-1], stride * channels),
    )
    pad = _plan_padding(runtime, problem.source, padded, before)
    return through_scratch(runtime, plan(overlapping), SOURCE, padded, before=pad)


def plan(runtime: Runtime, problem: Correlation, plan_merged: Callable[[Correlation], Step]) -> Step:
    ordered, filters = _merged_filters(problem.filters)
    merged = problem._replace(filters=filters, slides=(*problem.slides[:-1], STILL))
    if problem.panels is not None:
        *outer, width, inputs, lines = problem.panels.shape
        merged = merged._replace(panels=dense((*outer, 1, width * inputs, lines), problem.panels.dtype))
    step = _with_padding(runtime, problem, lambda source: plan_merged(merged._replace(source=source)))
    if problem.panels is not None or ordered == problem.filters:
        return step
    return through_scratch(
        runtime, step, FILTERS, ordered, before=plan_map(runtime, unchanged, ordered, [problem.filters])
    )


def plan_weight_gradient(
    runtime: Runtime, problem: WeightGradient, plan_merged: Callable[[WeightGradient], Step]
) -> Step:
    ordered, out = _merged_filters(problem.out)
    merged = problem._replace(out=out, slides=(*problem.slides[:-1], STILL))
    step = _with_padding(runtime, problem.forward(), lambda source: plan_merged(merged._replace(source=source)))
    if ordered == problem.out:
        return step
    return through_scratch(
        runtime, step, WEIGHT_GRAD, ordered, after=plan_map(runtime, unchanged, problem.out, [ordered])
    )
