"""Describes a correlation, transposed or not, or a weight gradient to the direct kernels of a schedule.

A CPU has several, and takes the one that is expected to cost least. A cost is a multiple of the time that the
multiply-adds alone would take.
"""

import math

from ruda.core.metadata import dense, is_channels_last, is_dense
from ruda.dnn._gemm.fusion import AddThenActivate
from ruda.dnn.convolution._direct import (
    cpu,
    cpu_depthwise,
    cpu_depthwise_planar,
    cpu_planar,
    cpu_planar_weights,
    cpu_window_weights,
    gpu,
    layout,
)
from ruda.dnn.convolution._direct.cpu_planes import is_planar
from ruda.dnn.convolution._direct.walk import Lanes
from ruda.dnn.convolution._phases import emit_by_phase
from ruda.dnn.convolution._problems import Correlation, WeightGradient
from ruda.kernels import Runtime
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons import emit_sum
from ruda.kernels.skeletons.axes import cpu_lanes, round_up
from ruda.kernels.skeletons.map import copied, emit_map

# Half filters with no more elements than this are widened as they are packed.
_MOST_WIDENED = 2**20
_MOST_PARTIAL_BYTES = 2**24
# In multiply-adds: transposing an element of an image, and the two launches that do it.
_TRANSPOSE_COST, _LAUNCHES_COST = 64, 2**21
# Strips of short and of long rows of taps, and of a weight gradient whose partial sums do not stay in the first cache.
_STRIP_COST, _WIDE_STRIP_COST, _SPILLED_COST, _MOST_CACHED_SUMS = 1.3, 1.7, 2.4, 2**15
_PLANAR_WEIGHTS_COST = 3.5


def _idle_lanes(runtime: Runtime, problem: Correlation) -> float:
    """The lanes of the vectors across the channels, for each that is used."""
    lanes, (_, outputs, inputs, *_) = layout.choose_lanes(runtime, problem, problem.dtype), problem.filters.shape
    narrowness = cpu_lanes(runtime, problem.dtype) / lanes.size
    if not lanes.per_group:
        return narrowness * round_up(outputs, lanes.size) / outputs
    # Unless one load and a shuffle spread a vector's inputs over its groups, each group takes its own.
    return narrowness * (1 if layout.is_shuffled(lanes, inputs) else max(lanes.size / outputs / 2, 1))


def _strips_cost(runtime: Runtime, problem: Correlation) -> float:
    return (_WIDE_STRIP_COST if problem.kernel[-1] > 3 else _STRIP_COST) * _idle_lanes(runtime, problem)


def _in_planes(problem: Correlation) -> Correlation:
    """The sums alone, on new planar images."""
    source, out = (Ref.new(dense(image.shape, problem.dtype)) for image in (problem.source, problem.out))
    return problem._replace(source=source, out=out, operands=(), formula=AddThenActivate())


def planes_cost(runtime: Runtime, problem: Correlation) -> float:
    """That of the planar kernel, with that of transposing channels-last images for it. It may be infinite."""
    if runtime.schedule != "cpu" or is_planar(runtime, problem):
        return cpu_planar.relative_cost(runtime, problem)
    if problem.source.dtype != problem.dtype or problem.filters.shape[1] == 1:
        return math.inf
    moves = _TRANSPOSE_COST * (problem.source.size + problem.out.size) + _LAUNCHES_COST * runtime.limits.compute_units
    return cpu_planar.relative_cost(runtime, _in_planes(problem)) + moves / problem.products


def pads_planes(runtime: Runtime, problem: Correlation) -> bool:
    """Whether it gets the planar kernel, which multiplies zeros where inputs are missing. The others leave them out."""
    if cpu_depthwise_planar.takes(runtime, problem, problem.dtype):
        return False
    return planes_cost(runtime, problem) < (math.inf if is_planar(runtime, problem) else _strips_cost(runtime, problem))


def _emit_in_planes(plan: Builder, problem: Correlation) -> None:
    source, sums = (
        copied(plan, problem.source, order=range(problem.out.ndim)),
        plan.empty(dense(problem.out.shape, problem.dtype)),
    )
    cpu_planar.emit(plan, _in_planes(problem)._replace(source=source, out=sums))
    emit_map(plan, problem.formula, problem.out, [sums, *problem.operands])


def _emit_packed(plan: Builder, problem: Correlation, lanes: Lanes) -> Ref:
    """The filters, or a copy of them, from which a vector of output channels is one load."""
    filters, order = problem.filters, layout.filter_order(problem.filters.ndim, lanes.per_group > 0)
    if lanes.size == 1 or (is_dense(filters, order) and filters.offset % lanes.size == 0):
        return filters
    packed = copied(plan, filters, problem.dtype if filters.size <= _MOST_WIDENED else filters.dtype, order)
    plan.prepare(packed)
    return packed


def emit(plan: Builder, problem: Correlation) -> None:
    if pads_planes(plan.runtime, problem):
        (cpu_planar.emit if is_planar(plan.runtime, problem) else _emit_in_planes)(plan, problem)
        return
    lanes = layout.choose_lanes(plan.runtime, problem, problem.dtype)

    def launch(part: Correlation) -> None:
        part = layout.with_strip_axis(part, lanes)
        walk = layout.walk_of(plan.runtime, part, lanes, part.dtype)
        (cpu if plan.runtime.schedule == "cpu" else gpu).emit(plan, part, walk)

    problem = problem._replace(filters=_emit_packed(plan, problem, lanes))
    if cpu_depthwise.takes(plan.runtime, problem, problem.dtype):
        cpu_depthwise.emit(plan, problem)
    elif cpu_depthwise_planar.takes(plan.runtime, problem, problem.dtype):
        cpu_depthwise_planar.emit(plan, problem)
    elif all(slide.stride == 1 for slide in problem.slides):
        emit_by_phase(plan, problem, launch)
    else:
        launch(problem)


def _partial_sums_cost(runtime: Runtime, problem: WeightGradient) -> float:
    """That of a weight gradient by any other kernel than the one with windows."""
    if cpu_planar_weights.takes(runtime, problem):
        return _PLANAR_WEIGHTS_COST
    has_vectors = is_channels_last(problem.source) and is_channels_last(problem.grad)
    is_cached = problem.out.size <= _MOST_CACHED_SUMS and problem.out.shape[-1] > 1
    cost = (_STRIP_COST if is_cached else _SPILLED_COST) * _idle_lanes(runtime, problem.forward())
    return cost if has_vectors else 2 * _SPILLED_COST * cost


def weight_gradient_cost(runtime: Runtime, problem: WeightGradient) -> float:
    """On a CPU."""
    return min(cpu_window_weights.relative_cost(runtime, problem), _partial_sums_cost(runtime, problem))


def emit_weight_gradient(plan: Builder, problem: WeightGradient) -> None:
    """Each chunk of the positions gives partial sums, which are then added in order."""
    runtime, dtype, forward = plan.runtime, problem.dtype, problem.forward()
    most_chunks = max(_MOST_PARTIAL_BYTES // (problem.out.size * dtype.itemsize), 1)
    if cpu_depthwise.takes(runtime, forward, dtype):
        partials = cpu_depthwise.emit_partial_sums(plan, forward, dtype, most_chunks)
    elif cpu_depthwise_planar.takes(runtime, forward, dtype):
        partials = cpu_depthwise_planar.emit_partial_sums(plan, forward, dtype, most_chunks)
    elif cpu_window_weights.relative_cost(runtime, problem) < _partial_sums_cost(runtime, problem):
        cpu_window_weights.emit(plan, problem)
        return
    elif cpu_planar_weights.takes(runtime, problem):
        forward = forward.with_height()
        partials = cpu_planar_weights.emit_partial_sums(plan, forward, dtype)
    else:
        lanes = layout.choose_lanes(runtime, forward, dtype)
        forward = layout.with_strip_axis(forward, lanes)
        walk = layout.walk_of(runtime, forward, lanes, dtype)
        partials = (cpu if runtime.schedule == "cpu" else gpu).emit_partial_sums(plan, forward, walk, most_chunks)
    emit_sum(plan, partials, forward.filters, [0])
