"""Images and filters as the operands of the GEMM skeleton. Each group is a batch."""

import math
from collections.abc import Sequence

from ruda.core import Metadata
from ruda.core.dtypes import DType
from ruda.core.metadata import dense
from ruda.dnn.convolution._problems import Correlation
from ruda.kernels.dsl.arguments import pointer
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.axes import Axes, stride_of
from ruda.kernels.skeletons.gemm import Epilogue, Patches, Placement, Product, Strided, View, emit_panels, panel_view


def batch_of(layout: Metadata, axis: int = 0) -> Axes:
    return Axes.coarse([layout.shape[axis]], [layout.strides[axis]])


def groups_of(image: Metadata, groups: int) -> Axes:
    return Axes.coarse((groups,), (image.shape[1] // groups * image.strides[1],))


def positions_of(image: Metadata) -> Axes:
    return axes_of(image, (0, *range(2, image.ndim)))


def count_positions(image: Metadata) -> int:
    return image.shape[0] * math.prod(image.shape[2:])


def placement(image: Ref, groups: int) -> Placement:
    """A row for each position, and a column for each channel."""
    columns = Axes.of((image.shape[1] // groups,), image.strides[1:2])
    return Placement(pointer(image), groups_of(image, groups), positions_of(image), columns)


def pixels(image: Ref, groups: int) -> Strided:
    """A line for each position, that runs along the channels."""
    step = stride_of(image.strides[1] if image.shape[1] > groups else 1)
    return Strided(pointer(image), groups_of(image, groups), positions_of(image), step)


def sampled(problem: Correlation) -> Ref | None:
    """The source at each output position, if that is all that a patch holds."""
    source, outputs = problem.source, problem.out.shape[2:]
    for slide, kernel, count, length in zip(problem.slides, problem.kernel, outputs, source.shape[2:], strict=True):
        if kernel > 1 or slide.before or slide.reach(count, 1)[1] > length:
            return None
    steps = (slide.stride * stride for slide, stride in zip(problem.slides, source.strides[2:], strict=True))
    return source._replace(shape=source.shape[:2] + outputs, strides=(*source.strides[:2], *steps))


def patches(problem: Correlation) -> View:
    """A line for each output position."""
    groups = problem.filters.shape[0]
    if (single := sampled(problem)) is not None:
        return pixels(single, groups)
    return Patches.of(problem.source, problem.kernel, problem.out.shape[2:], problem.slides, groups)


def filters(problem: Correlation) -> Strided:
    """A line for each output channel."""
    if problem.panels is None:
        return filter_lines(problem.filters, (1,), range(3, problem.filters.ndim))
    return panel_view(problem.panels)


def emit_filter_panels(plan: Builder, lines: Strided, shape: Sequence[int], width: int, dtype: DType) -> Ref:
    """A copy of the `lines` of filters whose `shape` is `[G, O, C, *kernel]`, as `[G, panel, *kernel, C, width]`."""
    groups, outputs, inputs, *kernel = shape
    packed = emit_panels(plan, lines, (groups, outputs, math.prod(kernel), inputs), width, dtype)
    return packed.view(dense((*packed.shape[:2], *kernel, inputs, width), dtype))


def axes_of(layout: Metadata, axes: Sequence[int]) -> Axes:
    return Axes.of([layout.shape[axis] for axis in axes], [layout.strides[axis] for axis in axes])


def filter_lines(layout: Ref, lines: Sequence[int], taps: Sequence[int] = ()) -> Strided:
    """Filters `[G, O, C, *kernel]`, with these axes as the lines and these as the taps."""
    step = stride_of(layout.strides[2] if layout.shape[2] > 1 else 1)
    return Strided(pointer(layout), batch_of(layout), axes_of(layout, lines), step, axes_of(layout, taps))


def product_of_all_taps(problem: Correlation, epilogue: Epilogue) -> Product:
    """For a transposed problem: input positions by taps and output channels."""
    (groups, outputs, inputs, *kernel), source = problem.filters.shape, problem.source
    right = filter_lines(problem.filters, (*range(3, problem.filters.ndim), 1))
    sizes = groups, count_positions(source), math.prod(kernel) * outputs, inputs
    return Product.of(pixels(source, groups), right, epilogue, sizes)
