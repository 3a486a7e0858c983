"""Takes back the NaNs that a transposed correlation gets from weights that are not finite.

The fast kernels stand zeros in for the inputs that an output lacks, beyond the edges or between the strides. Such a
zero times an infinity or a NaN is NaN, though the definition has no such product. That weight then leaves no output of
its channel and phase finite, so one output of each tells whether there is anything to mend. A fused map may hide a NaN,
so after one the sum of all the weights tells instead.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from ruda.core.dtypes import bool_, compute_type, int32
from ruda.core.metadata import dense
from ruda.dnn._gemm.fusion import AddThenActivate
from ruda.dnn.convolution._direct.walk import Axis, reach_of
from ruda.dnn.convolution._images import Image, Result
from ruda.dnn.convolution._phases import phases
from ruda.dnn.convolution._problems import Correlation
from ruda.kernels.dsl import (
    Pointer,
    Value,
    constant,
    device,
    group_id,
    group_reduce,
    group_size,
    isnan,
    kernel,
    local_id,
    maximum,
    minimum,
)
from ruda.kernels.dsl.arguments import pointer, size
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons import emit_sum
from ruda.kernels.skeletons.axes import Divisor, Index, Shape, ceil_div, cpu_share, gpu_group

_LEAST_CPU_CHANNELS = 2**10


@dataclass(frozen=True)
class _Box:
    shape: Shape
    count: Value

    @staticmethod
    def of(*sizes: int) -> _Box:
        return _Box(Shape.of(sizes), size(math.prod(sizes)))

    @device
    def has_nonfinite(self, image: Image, start: list[Index], is_wanted: Value | bool = True) -> Value:
        """For the whole work-group: whether any element is, among those whose first coordinates are `start`."""
        found = constant(0, int32)
        if is_wanted:
            for flat in range(local_id(), self.count, group_size()):
                value = image.data[image.at([*start, *self.shape.coordinates(flat)])]
                found |= (~(abs(value) < math.inf)).astype(int32)
        return group_reduce(found, maximum) != 0


@dataclass(frozen=True)
class _Mender:
    """`probes` are one output of each phase, and `weights` and `positions` all those of one output channel.

    With the `total` of the weights, the outputs are not looked at.
    """

    source: Image
    filters: Image
    result: Result
    axes: tuple[Axis, ...]
    inputs: Value
    outputs: Divisor
    taps: _Box
    probes: _Box
    total: Pointer | None
    weights: _Box
    positions: _Box
    reach: Value

    @device
    def _sum(self, group: Value, output: Value, sample: Index, position: list[Index]) -> Value:
        total = constant(0, compute_type(self.source.data.dtype))
        for flat in range(self.taps.count):
            tap, inside, found = self.taps.shape.coordinates(flat), constant(True, bool_), []
            for axis, at, k in list(zip(self.axes, position, tap, strict=True)):
                spread = at + axis.before - k * axis.dilation
                coordinate, rest = axis.stride.divmod(maximum(spread, 0))
                inside &= (spread >= 0) & (rest == 0) & (coordinate < axis.inputs)
                found.append(coordinate)
            if inside:
                of_tap = constant(0, total.dtype)
                for channel in range(self.inputs):
                    value = self.source.data[self.source.at([sample, group * self.inputs + channel, *found])]
                    of_tap += value * self.filters.data[self.filters.at([group, output, channel, *tap])]
                total += of_tap
            if isnan(total):
                break
        return total

    @device
    def mend(self, channel: Index) -> None:
        (group, output), out = self.outputs.divmod(channel), self.result.out
        if self.total is None:
            is_spoiled = self.probes.has_nonfinite(out, [0, channel])
        else:
            is_spoiled = ~(abs(self.total[0]) < math.inf)
        if self.weights.has_nonfinite(self.filters, [group, output], is_spoiled):
            for flat in range(local_id(), self.positions.count, group_size()):
                sample, *position = self.positions.shape.coordinates(flat)
                if self.total is not None or isnan(out.data[out.at([sample, channel, *position])]):
                    self.result.finish([sample, channel, *position], self._sum(group, output, sample, position))


@kernel(distinct_buffers=True)
def mend_transposed(mender: _Mender, share: Value, channels: Value) -> None:
    for channel in range(group_id() * share, minimum((group_id() + 1) * share, channels)):
        mender.mend(channel)


def has_padded_phase(problem: Correlation) -> bool:
    for phase in phases(problem):
        sizes = zip(phase.slides, phase.out.shape[2:], phase.kernel, phase.source.shape[2:], strict=True)
        if any(slide.before > 0 or slide.reach(outputs, taps)[1] > inputs for slide, outputs, taps, inputs in sizes):
            return True
    return False


def _emit_total(plan: Builder, problem: Correlation) -> Ref:
    total = plan.empty(dense((), problem.dtype))
    emit_sum(plan, problem.filters, total, range(problem.filters.ndim))
    return total


def emit(plan: Builder, problem: Correlation) -> None:
    """It goes after the launches that write the result."""
    (_, outputs, inputs, *taps), source = problem.filters.shape, problem.source
    samples, channels, *sizes = problem.out.shape
    mender = _Mender(
        source=Image.of(source, None),
        filters=Image.of(problem.filters, None),
        result=Result.of(problem, None),
        axes=tuple(map(Axis.of, problem.slides, source.shape[2:], sizes)),
        inputs=size(inputs),
        outputs=Divisor.of(outputs),
        taps=_Box.of(*taps),
        probes=_Box.of(*(min(slide.stride, n) for slide, n in zip(problem.slides, sizes, strict=True))),
        total=None if problem.formula == AddThenActivate() else pointer(_emit_total(plan, problem)),
        weights=_Box.of(inputs, *taps),
        positions=_Box.of(samples, *sizes),
        reach=reach_of(problem),
    )
    runtime, on_cpu = plan.runtime, plan.runtime.schedule == "cpu"
    share, group = (cpu_share(runtime, channels, _LEAST_CPU_CHANNELS), 1) if on_cpu else (1, gpu_group(runtime))
    grid = ceil_div(channels, share)
    plan.launch(mend_transposed, grid, group, channels, mender=mender, share=size(share), channels=size(channels))
