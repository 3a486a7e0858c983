"""A transposed correlation as a matrix product into *columns*, and then a gather from them.

The product has a column for each tap and output channel, so it is wide even when the channels are few. It is done
for a box of the result at a time, which bounds the memory.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ruda.core.metadata import dense, is_channels_last, narrow
from ruda.dnn.convolution import _matrices as matrices
from ruda.dnn.convolution._images import CHANNELS, WIDTH, Image, Result, is_within
from ruda.dnn.convolution._problems import Correlation
from ruda.kernels import Runtime
from ruda.kernels.dsl import RegisterTile, Value, device, global_id, kernel, minimum, unrolled, where
from ruda.kernels.dsl.arguments import pointer, reach, size
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons import boxes
from ruda.kernels.skeletons.axes import Divisor, Index, Shape, ceil_div, cpu_lanes, cpu_share, gpu_group, lane_numbers
from ruda.kernels.skeletons.gemm import Epilogue, Placement, Slide, emit_gemm

_MOST_BYTES = {"cpu": 2**23, "gpu": 2**24}
# Room around the columns, for vectors that hang over the ends of a row.
_MARGIN = 16
_CPU_VECTORS = 16
# Finding an output's first tap multiplies two numbers of this size.
_MOST_STRIDE = 2**20


@dataclass(frozen=True)
class _Axis:
    """The taps that reach one output are `period` apart, and their inputs go back by `retreat` each."""

    inputs: Value
    kernel: Value
    before: Value
    dilation: Value
    stride: Divisor
    common: Divisor
    period: Divisor
    inverse: Value
    retreat: Value
    reach: Value

    @staticmethod
    def of(slide: Slide, inputs: int, kernel: int, outputs: int) -> _Axis:
        stride, before, dilation = slide
        common = math.gcd(stride, dilation)
        period, retreat = stride // common, dilation // common
        inverse = pow(retreat, -1, period)
        largest = (before + outputs + _CPU_VECTORS * _MARGIN * stride) * max(inverse, 1) + (kernel + period) * dilation
        return _Axis(
            inputs=size(inputs),
            kernel=size(kernel),
            before=size(before),
            dilation=size(dilation),
            stride=Divisor.of(stride),
            common=Divisor.of(common),
            period=Divisor.of(period),
            inverse=size(inverse),
            retreat=size(retreat),
            reach=reach(largest),
        )

    def first(self, output: Index) -> tuple[Value, Value]:
        """The first tap that reaches `output`, or one past the kernel if none does, and its input."""
        multiple, rest = self.common.divmod(output + self.before)
        tap = self.period.divmod(multiple * self.inverse)[1]
        source = self.stride.divmod(output + self.before)[0] - self.stride.divmod(tap * self.dilation)[0]
        return where(rest == 0, tap, self.kernel), source


@dataclass(frozen=True)
class _Gather:
    """`columns` is `[N, G, O, *size, *kernel]`. An item is some vectors of channels, or of one phase of a row."""

    columns: Image
    result: Result
    axes: tuple[_Axis, ...]
    items: Shape
    count: Value
    outputs: Value
    width: Value
    lanes: int
    vectors: int
    along_width: bool

    @device
    def _add(self, total: RegisterTile, firsts: list[tuple[Value, Value]], offset: Index, axis: int) -> None:
        (first, source), each, rank = firsts[axis], self.axes[axis], len(self.axes)
        for tap in range(first, each.kernel, each.period.size):
            at = offset + source * self.columns.strides[3 + axis] + tap * self.columns.strides[3 + rank + axis]
            if self.along_width and axis == rank - 1:
                if (source > -self.lanes) & (source < each.inputs):
                    inside = is_within(source + lane_numbers(self.lanes), each.inputs)
                    total[0, 0] += where(inside, self.columns.load(at, self.lanes), 0)
            elif is_within(source, each.inputs):
                if axis == rank - 1:
                    total[0, 0] += self.columns.load(at, self.lanes)
                else:
                    self._add(total, firsts, at, axis + 1)
            source -= each.retreat

    def _sum(self, start: list[Index], firsts: list[tuple[Value, Value]]) -> Value:
        total = RegisterTile(1, 1, self.columns.data.dtype, self.lanes)
        self._add(total, firsts, self.columns.at([*start, *[0] * (2 * len(firsts))]), 0)
        return total[0, 0]

    @device
    def _along_width(self, number: Index) -> None:
        sample, group, output, *outer, piece = self.items.coordinates(number)
        stride = self.axes[-1].stride
        block, phase = stride.divmod(piece)
        begin, span = block * self.vectors * self.lanes * stride.size + phase, self.lanes * stride.size
        *firsts, (tap, source) = (axis.first(at) for axis, at in zip(self.axes, [*outer, begin], strict=True))
        for column in range(begin, minimum(begin + self.vectors * span, self.width), span):
            total = self._sum([sample, group, output], [*firsts, (tap, source)])
            for lane in unrolled(self.lanes):
                if column + lane * stride.size < self.width:
                    self.result.finish(
                        [sample, group * self.outputs + output, *outer, column + lane * stride.size], total[lane]
                    )
            source += self.lanes

    @device
    def _along_channels(self, number: Index) -> None:
        sample, *position, group, block = self.items.coordinates(number)
        firsts = [axis.first(at) for axis, at in zip(self.axes, position, strict=True)]
        begin = block * self.vectors * self.lanes
        for output in range(begin, minimum(begin + self.vectors * self.lanes, self.outputs), self.lanes):
            total = self._sum([sample, group, output], firsts)
            self.result.finish([sample, group * self.outputs + output, *position], total)

    def item(self, number: Index) -> None:
        (self._along_width if self.along_width else self._along_channels)(number)


@kernel(distinct_buffers=True)
def col2im(gather: _Gather, share: Index) -> None:
    for number in range(global_id() * share, minimum((global_id() + 1) * share, gather.count)):
        gather.item(number)


def _emit_box(plan: Builder, problem: Correlation, workspace: Ref) -> None:
    (groups, outputs, _, *taps), source, out = problem.filters.shape, problem.source, problem.out
    rank, runtime, on_cpu = len(taps), plan.runtime, plan.runtime.schedule == "cpu"
    lanes, vectors = (cpu_lanes(runtime, problem.dtype), _CPU_VECTORS) if on_cpu else (1, 1)
    along_width = not is_channels_last(out) or outputs % lanes != 0
    positions, filters = (0, *range(3, 3 + rank)), (*range(3 + rank, 3 + 2 * rank), 2)
    order = (1, *filters, *positions) if along_width else (1, *positions, *filters)
    layout = dense((source.shape[0], groups, outputs, *source.shape[2:], *taps), problem.dtype, order)
    columns = workspace.view(layout).shifted(_MARGIN)

    batch = matrices.batch_of(columns, 1)
    target = Placement(pointer(columns), batch, *(matrices.axes_of(columns, a) for a in (positions, filters)))
    emit_gemm(plan, matrices.product_of_all_taps(problem, Epilogue(target)))

    samples, _, *sizes = out.shape
    items = (samples, *sizes, groups, ceil_div(outputs, lanes * vectors))
    if along_width:
        stride = problem.slides[-1].stride
        blocks, rest = divmod(sizes[-1], vectors * lanes * stride)
        items = (samples, groups, outputs, *sizes[:-1], blocks * stride + min(rest, stride))
    count = math.prod(items)
    gather = _Gather(
        columns=Image.of(columns, 2 + rank if along_width else 2),
        result=Result.of(problem, WIDTH if along_width else CHANNELS),
        axes=tuple(map(_Axis.of, problem.slides, source.shape[2:], taps, sizes)),
        items=Shape.of(items),
        count=size(count),
        outputs=size(outputs),
        width=size(sizes[-1]),
        lanes=lanes,
        vectors=vectors,
        along_width=along_width,
    )
    share, group = (cpu_share(runtime, count, 32), 1) if on_cpu else (1, gpu_group(runtime))
    grid = ceil_div(count, share * group)
    plan.launch(col2im, grid, group, 10.0 * columns.size, gather=gather, share=size(share) if on_cpu else 1)


def _inputs_for(slide: Slide, kernel: int, inputs: int, outputs: range) -> range:
    """At least one input, and all that reach these outputs."""
    first = (outputs.start + slide.before - (kernel - 1) * slide.dilation) // slide.stride
    first = min(max(first, 0), inputs - 1)
    return range(first, min((outputs[-1] + slide.before) // slide.stride + 1, inputs))


def _elements(problem: Correlation, box: Sequence[int]) -> int:
    """The most that the columns hold for a box of samples and outputs of this size."""
    each = zip(problem.slides, problem.kernel, problem.source.shape[2:], box[1:], strict=True)
    inputs = math.prod(min((m - 1 + (k - 1) * slide.dilation) // slide.stride + 2, n) for slide, k, n, m in each)
    return box[0] * inputs * problem.filters.size // max(problem.filters.shape[2], 1)


def _box(runtime: Runtime, problem: Correlation) -> list[int] | None:
    box = [problem.out.shape[0], *problem.out.shape[2:]]
    while _elements(problem, box) * problem.dtype.itemsize > _MOST_BYTES[runtime.schedule]:
        if max(box) <= 1:
            return None
        # Samples share no inputs, so they are parted first.
        axis = 0 if box[0] > 1 else box.index(max(box))
        box[axis] = ceil_div(box[axis], 2)
    return box


def refusal(runtime: Runtime, problem: Correlation) -> str | None:
    if max(slide.stride for slide in problem.slides) > _MOST_STRIDE:
        return f"it needs strides of at most {_MOST_STRIDE}"
    if _box(runtime, problem) is None:
        return f"the columns for one output would take more than {_MOST_BYTES[runtime.schedule] >> 20} MiB"
    return None


def repeats(runtime: Runtime, problem: Correlation) -> float:
    """About how many boxes take each input, since they overlap by the reach of the kernel."""
    box, whole = _box(runtime, problem), [problem.out.shape[0], *problem.out.shape[2:]]
    assert box is not None
    return math.prod(map(ceil_div, whole, box)) * _elements(problem, box) / _elements(problem, whole)


def _part(problem: Correlation, samples: range, outputs: Sequence[range]) -> Correlation:
    """The work for one box of the result."""
    source, axes = problem.source, (0, *range(2, problem.out.ndim))
    inputs = list(map(_inputs_for, problem.slides, problem.kernel, source.shape[2:], outputs))
    slides = tuple(
        slide._replace(before=slide.before + to.start - origin.start * slide.stride)
        for slide, origin, to in zip(problem.slides, inputs, outputs, strict=True)
    )
    part = problem.with_outputs(lambda image: narrow(image, axes, [samples, *outputs]))
    return part._replace(source=narrow(source, axes, [samples, *inputs]), slides=slides)


def _each_batch(plan: Builder, problem: Correlation, batches: list[range]) -> Iterable[range]:
    """Few are planned if the others can be shifted copies, which takes one distance for all views of an array."""
    strides = {image: image.strides[0] for image in (problem.source, problem.out, *problem.operands)}
    moves = {(x.array, x.dtype, stride) for x, stride in (*strides.items(), (problem.filters, 0))}
    if len(moves) > len({array for array, *_ in moves}):
        return batches
    return (samples for samples, _ in plan.slices(problem.out.shape[0], len(batches[0]), strides))


def emit(plan: Builder, problem: Correlation) -> None:
    box, out = _box(plan.runtime, problem), problem.out
    assert box is not None
    axes = (0, *range(2, out.ndim))
    workspace = plan.empty(dense((_elements(problem, box) + 2 * _MARGIN,), problem.dtype))
    batches, *cuts = ([cut for (cut,) in boxes([out.shape[axis]], side)] for axis, side in zip(axes, box, strict=True))
    for samples in _each_batch(plan, problem, batches):
        for outputs in itertools.product(*cuts):
            _emit_box(plan, _part(problem, samples, outputs), workspace)
