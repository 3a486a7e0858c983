"""Describes a correlation, transposed or not, or a weight gradient to the direct kernels of a schedule."""

from ruda.core.metadata import is_dense
from ruda.dnn.convolution._direct import cpu, cpu_depthwise, cpu_planar, gpu, layout
from ruda.dnn.convolution._direct.walk import Lanes
from ruda.dnn.convolution._phases import emit_by_phase
from ruda.dnn.convolution._problems import Correlation, WeightGradient
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons import emit_sum
from ruda.kernels.skeletons.map import copied

# Half filters with no more elements than this are widened as they are packed.
_MOST_WIDENED = 2**20
_MOST_PARTIAL_BYTES = 2**24


def _emit_packed(plan: Builder, problem: Correlation, lanes: Lanes) -> Ref:
    """The filters, or a copy of them, from which a vector of output channels is one load."""
    filters, order = problem.filters, layout.filter_order(problem.filters.ndim, lanes.per_group > 0)
    if lanes.size == 1 or (is_dense(filters, order) and filters.offset % lanes.size == 0):
        return filters
    packed = copied(plan, filters, problem.dtype if filters.size <= _MOST_WIDENED else filters.dtype, order)
    plan.prepare(packed)
    return packed


def emit(plan: Builder, problem: Correlation) -> None:
    if cpu_planar.takes(plan.runtime, problem):
        cpu_planar.emit(plan, problem)
        return
    lanes = layout.choose_lanes(plan.runtime, problem, problem.dtype)

    def launch(part: Correlation) -> None:
        part = layout.with_strip_axis(part, lanes)
        walk = layout.walk_of(plan.runtime, part, lanes, part.dtype)
        (cpu if plan.runtime.schedule == "cpu" else gpu).emit(plan, part, walk)

    problem = problem._replace(filters=_emit_packed(plan, problem, lanes))
    if cpu_depthwise.takes(plan.runtime, problem):
        cpu_depthwise.emit(plan, problem)
    elif all(slide.stride == 1 for slide in problem.slides):
        emit_by_phase(plan, problem, launch)
    else:
        launch(problem)


def emit_weight_gradient(plan: Builder, problem: WeightGradient) -> None:
    """Each chunk of the positions gives partial sums, which are then added in order."""
    runtime, dtype = plan.runtime, problem.dtype
    if cpu_planar.takes_weight_gradient(runtime, problem):
        forward = problem.forward().with_height()
        partials = cpu_planar.emit_partial_sums(plan, forward, dtype)
    else:
        lanes = layout.choose_lanes(runtime, problem.forward(), dtype)
        forward = layout.with_strip_axis(problem.forward(), lanes)
        walk = layout.walk_of(runtime, forward, lanes, dtype)
        most_chunks = max(_MOST_PARTIAL_BYTES // (problem.out.size * dtype.itemsize), 1)
        partials = (cpu if runtime.schedule == "cpu" else gpu).emit_partial_sums(plan, forward, walk, most_chunks)
    emit_sum(plan, partials, forward.filters, [0])
