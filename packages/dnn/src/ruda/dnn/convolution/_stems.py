"""Layers with few input channels, whose runs would be too short for a matrix product.

In a channels-last image that is padded in memory, the taps along the width and the channels are one run. So such a
layer is a correlation whose kernel is 1 wide, over a view with that many more channels, in which neighbours overlap.
"""

import math

from ruda.core import Metadata
from ruda.core.dtypes import compute_type
from ruda.core.metadata import channels_last_order, dense, is_dense, narrow
from ruda.dnn.convolution._problems import STILL, Correlation
from ruda.kernels import Runtime
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.gemm import Slide
from ruda.kernels.skeletons.map import copied, emit_copy, emit_fill
from ruda.kernels.skeletons.pairs import Steps

_MOST_CHANNELS = 8


def _padded(runtime: Runtime, problem: Correlation) -> Metadata:
    """Just the columns that are read. A CPU reads halves faster once they are widened, unless it takes pairs."""
    source = problem.source
    low, high = problem.slides[-1].reach(problem.out.shape[-1], problem.kernel[-1])
    widens = runtime.schedule == "cpu" and not Steps.of(runtime, source.dtype).are_pairs
    dtype = compute_type(source.dtype) if widens else source.dtype
    return dense((*source.shape[:-1], high - low), dtype, channels_last_order(source.ndim))


def is_stem(runtime: Runtime, problem: Correlation) -> bool:
    groups, _, inputs = problem.filters.shape[:3]
    if problem.transposed or groups > 1 or inputs > _MOST_CHANNELS:
        return False
    padded, room = _padded(runtime, problem), sum(x.size * x.dtype.itemsize for x in (problem.source, problem.out))
    return problem.kernel[-1] > 1 and problem.slides[-1].dilation == 1 and padded.size * padded.dtype.itemsize <= room


def _emit_overlapping(plan: Builder, problem: Correlation) -> Ref:
    """A padded copy of the source, viewed with a column for each output and the taps along it among the channels."""
    source, padded = problem.source, plan.empty(_padded(plan.runtime, problem))
    (stride, before, _), (samples, channels, *sizes, width) = problem.slides[-1], padded.shape
    inside = range(width)[before : before + source.shape[-1]]
    for margin in filter(None, (range(inside.start), range(inside.stop, width))):
        emit_fill(plan, narrow(padded, [-1], [margin]), 0)
    if inside:
        emit_copy(plan, narrow(padded, [-1], [inside]), narrow(source, [-1], [range(len(inside))]))
    return padded._replace(
        shape=(samples, problem.kernel[-1] * channels, *sizes, problem.out.shape[-1]),
        strides=(*padded.strides[:-1], stride * channels),
    )


def _order(filters: Metadata) -> tuple[int, ...]:
    return (0, 1, *range(3, filters.ndim), 2)


def with_channels_last(plan: Builder, filters: Ref) -> Ref:
    """`filters` if they are dense with the input channels last, and else an array of their shape that is."""
    ordered = dense(filters.shape, filters.dtype, _order(filters))
    return filters if ordered == filters.layout else plan.empty(ordered)


def emit_merged(plan: Builder, problem: Correlation) -> Correlation:
    """Pad the source, and give the same work with a kernel that is 1 wide. The filters have their channels last."""
    filters, panels = problem.filters, problem.panels
    groups, outputs, inputs, *kernel, width = filters.shape
    merged = dense((groups, outputs, width * inputs, *kernel, 1), filters.dtype, _order(filters))
    if panels is not None:
        longer = dense((*panels.shape[:-3], 1, width * inputs, panels.shape[-1]), panels.dtype)
        panels = panels._replace(shape=longer.shape, strides=longer.strides)
    return problem._replace(
        source=_emit_overlapping(plan, problem),
        filters=filters._replace(shape=merged.shape, strides=merged.strides),
        slides=(*problem.slides[:-1], STILL),
        panels=panels,
    )


def is_patch_embedding(problem: Correlation) -> bool:
    """Whether the windows of a planar stem lie side by side, so that a matrix of them is no larger than the image."""
    filters, source = problem.filters, problem.source
    each = zip(problem.slides, problem.kernel, source.shape[2:], problem.out.shape[2:], strict=True)
    is_tiled = all(slide == Slide(k, 0, 1) and k * outputs <= inputs for slide, k, inputs, outputs in each)
    has_rows = source.strides[-1] == 1 and problem.panels is None and is_dense(filters, range(filters.ndim))
    is_narrow = filters.shape[0] == 1 and filters.shape[2] <= _MOST_CHANNELS and problem.kernel[-1] > 1
    return is_tiled and has_rows and is_narrow and not problem.transposed


def emit_patches(plan: Builder, problem: Correlation) -> Correlation:
    """Copy each window into one run, and give the same work as a pointwise layer."""
    source, kernel, (samples, _, *sizes) = problem.source, problem.kernel, problem.out.shape
    sample, channel, *steps = source.strides
    shape = (samples, *sizes, source.shape[1], *kernel)
    windows = source._replace(shape=shape, strides=(sample, *map(int.__mul__, steps, kernel), channel, *steps))
    terms, rank = math.prod(problem.filters.shape[2:]), len(kernel)
    image = dense((samples, terms, *sizes), source.dtype, channels_last_order(source.ndim))
    filters = dense((1, problem.filters.shape[1], terms, *[1] * rank), problem.filters.dtype)
    return problem._replace(
        source=copied(plan, windows, order=range(len(shape))).view(image),
        filters=problem.filters._replace(shape=filters.shape, strides=filters.strides),
        slides=(STILL,) * rank,
    )
