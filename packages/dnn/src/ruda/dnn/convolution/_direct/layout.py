"""Chooses the lanes and the strip of a direct kernel, and the order of its filters."""

import math
from collections import defaultdict

from ruda.core.dtypes import DType
from ruda.core.metadata import is_channels_last
from ruda.dnn.convolution._direct.walk import Axis, Lanes, Strip, Walk, reach_of
from ruda.dnn.convolution._images import CHANNELS, WIDTH, Image
from ruda.dnn.convolution._problems import Correlation
from ruda.kernels import Runtime
from ruda.kernels.dsl.arguments import size
from ruda.kernels.skeletons.axes import (
    GPU_ACCESS_BYTES,
    Divisor,
    Shape,
    ceil_div,
    cpu_lanes,
    is_aligned,
    power_of_two_below,
)

# Beyond these, a strip's code would be long, and its taps go to the run-time loop.
_MOST_STRIP_TAPS, _MOST_STRIP_STRIDE, _MOST_STRIP_DILATION = 16, 4, 2**10
_MOST_SHUFFLED_CHANNELS = 8


def _cpu_lanes(runtime: Runtime, problem: Correlation, dtype: DType) -> Lanes:
    (groups, outputs, *_), native = problem.filters.shape, cpu_lanes(runtime, dtype)
    many = min(native, power_of_two_below(groups * outputs))
    if many > outputs and many % outputs == 0:
        return Lanes(many, per_group=outputs)
    return Lanes(min(native, power_of_two_below(outputs)))


def _gpu_lanes(problem: Correlation, dtype: DType) -> Lanes:
    groups, outputs, inputs = problem.filters.shape[:3]
    if not is_channels_last(problem.source):
        return Lanes(1, along_width=True)
    lanes = GPU_ACCESS_BYTES // dtype.itemsize
    if all(is_aligned(image, CHANNELS, lanes) for image in (problem.out, *problem.operands)):
        if outputs % lanes == 0:
            return Lanes(lanes)
        if outputs == inputs == 1 and groups % lanes == 0 and is_aligned(problem.source, CHANNELS, lanes):
            return Lanes(lanes, per_group=1)
    return Lanes(1)


def choose_lanes(runtime: Runtime, problem: Correlation, dtype: DType) -> Lanes:
    return _cpu_lanes(runtime, problem, dtype) if runtime.schedule == "cpu" else _gpu_lanes(problem, dtype)


def is_shuffled(lanes: Lanes, inputs: int) -> bool:
    """Whether the inputs of all the groups of a vector are one load."""
    span = lanes.size // lanes.per_group * inputs if lanes.per_group else 0
    return 0 < span <= lanes.size and span.bit_count() == 1 and inputs <= _MOST_SHUFFLED_CHANNELS


def fits_strip(problem: Correlation, axis: int) -> bool:
    """Whether the geometry along a spatial axis can be compiled in."""
    stride, _, dilation = problem.slides[axis]
    return (
        problem.kernel[axis] <= _MOST_STRIP_TAPS and dilation <= _MOST_STRIP_DILATION and stride <= _MOST_STRIP_STRIDE
    )


def with_strip_axis(problem: Correlation, lanes: Lanes) -> Correlation:
    """`problem`, with an axis of size 1 for the strip if the one that it would lie along does not suit it."""
    axis = len(problem.slides) - 1 - lanes.along_width
    return problem if axis >= 0 and fits_strip(problem, axis) else problem.with_axis(axis + 1)


def strip_of(runtime: Runtime, problem: Correlation, axis: int) -> tuple[Strip, int]:
    """The strip along an axis, and how far before the image the first strip's inputs are counted from."""
    stride, before, dilation = problem.slides[axis]
    kernel, outputs = problem.kernel[axis], problem.out.shape[2 + axis]
    lengths = (4,) if runtime.schedule == "gpu" else (8, 7)
    if problem.transposed and stride > 1:
        lengths = (lengths[0] // stride * stride,)
    length = min(lengths, key=lambda n: ceil_div(outputs, n) * (n + 2)) if outputs > 1 or problem.transposed else 1
    reads = defaultdict(list)
    for output in range(length):
        for tap in range(kernel):
            if not problem.transposed:
                reads[output * stride + tap * dilation].append((output, tap))
            elif (spread := output + before % stride - tap * dilation) % stride == 0:
                reads[spread // stride].append((output, tap))
    advance, start = (length // stride, -(before // stride)) if problem.transposed else (length * stride, before)
    return Strip(axis, length, kernel, advance, tuple((at, tuple(reads[at])) for at in sorted(reads))), start


def walk_of(runtime: Runtime, problem: Correlation, lanes: Lanes, dtype: DType) -> Walk:
    """`problem` has been through `with_strip_axis`."""
    (groups, outputs, inputs, *kernel), source = problem.filters.shape, problem.source
    samples, _, *sizes = problem.out.shape
    strip, start = strip_of(runtime, problem, len(kernel) - 1 - lanes.along_width)
    slides, counts = list(problem.slides), list(sizes)
    slides[strip.axis] = slides[strip.axis]._replace(before=start)
    counts[strip.axis] = ceil_div(sizes[strip.axis], strip.length)
    length = groups * outputs if lanes.per_group else outputs
    per_group = length // lanes.size
    outer = kernel[: strip.axis] + kernel[strip.axis + 1 :]
    on_gpu = runtime.schedule == "gpu"
    return Walk(
        source=Image.of(source, WIDTH if lanes.along_width else CHANNELS, on_gpu and lanes.per_group > 0),
        axes=tuple(map(Axis.of, slides, source.shape[2:], sizes)),
        strip=strip,
        lanes=lanes,
        transposed=problem.transposed,
        dtype=dtype,
        inputs=inputs if inputs == 1 or (is_shuffled(lanes, inputs) and source.strides[1] == 1) else size(inputs),
        outputs=lanes.per_group or size(outputs),
        grid=Shape.of((samples, *counts)),
        sites=size(samples * math.prod(counts)),
        units=size(per_group * (1 if lanes.per_group else groups)),
        units_per_group=Divisor.of(per_group),
        outer=Shape.of(outer),
        outer_taps=size(math.prod(outer)),
        length=size(length),
        may_be_ragged=lanes.size > 1 and not on_gpu,
        reach=reach_of(problem),
    )


def filter_order(axes: int, across_groups: bool) -> tuple[int, ...]:
    """The order in memory that puts the output channels of `[G, O, C, *kernel]` side by side."""
    return (*range(3, axes), 2, 0, 1) if across_groups else (0, *range(3, axes), 2, 1)
