"""Which problems Winograd takes, at what cost, and their launches on either schedule."""

from ruda.dnn.convolution._phases import emit_by_phase, phases
from ruda.dnn.convolution._problems import Correlation
from ruda.dnn.convolution._winograd import cpu_blocking, gpu
from ruda.kernels.plan import Builder

TILES = (4, 2)


def geometry_refusal(kernel: tuple[int, ...], strides: tuple[int, ...]) -> str | None:
    if max(strides) > 1:
        return f"it needs a stride of 1, not {strides}"
    if 3 not in kernel[-2:] or not set(kernel[-2:]) <= {1, 3}:
        return f"it needs a kernel that ends in 3×3, 1×3 or 3×1, not {kernel}"
    return None


def refusal(plan: Builder, problem: Correlation, tile: int) -> str | None:
    if reason := geometry_refusal(problem.kernel, tuple(slide.stride for slide in problem.slides)):
        return reason
    of_schedule = cpu_blocking.refusal if plan.runtime.schedule == "cpu" else gpu.refusal
    return of_schedule(plan, phases(problem)[0].with_height(), tile)


def relative_cost(plan: Builder, problem: Correlation, tile: int) -> float:
    """An estimate of the time, as a share of the implicit GEMM's."""
    of_schedule = cpu_blocking.relative_cost if plan.runtime.schedule == "cpu" else gpu.relative_cost
    return of_schedule(plan, phases(problem)[0].with_height(), tile)


def emit(plan: Builder, problem: Correlation, tile: int) -> None:
    of_schedule = cpu_blocking.emit if plan.runtime.schedule == "cpu" else gpu.emit
    emit_by_phase(plan, problem, lambda phase: of_schedule(plan, phase.with_height(), tile))
