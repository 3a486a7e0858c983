"""From the caller's layouts to those that a schedule's kernels take."""

import math

from ruda.core.dtypes import compute_type
from ruda.core.metadata import channels_last_order, dense, reshape
from ruda.dnn._grid_sampling import cpu, gpu
from ruda.dnn._grid_sampling.points import TAPS, Options, Sampling
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons import axes, emit_copy, emit_fill
from ruda.kernels.skeletons.window import as_dense, with_adjacent_channels


def _sampling(plan: Builder, x: Ref, grid: Ref, samples: Ref, options: Options) -> Sampling:
    """The grid is copied unless it is contiguous. Samples whose layout does not suit get new memory, not yet filled."""
    # Transposing an image, so that a CPU can take a vector of its channels, does not pay for a few samples of it.
    is_sparse = x.strides[1] != 1 and samples.size * TAPS[options.mode] ** (x.ndim - 2) * 8 < x.size
    lanes, shape = 1, (*samples.shape[:2], math.prod(samples.shape[2:]))
    if plan.runtime.schedule == "cpu" and x.shape[1] >= 4 and not is_sparse:
        lanes = min(axes.cpu_lanes(plan.runtime, x.dtype), axes.power_of_two_below(x.shape[1]))
    flat = reshape(samples, shape) if lanes == 1 or samples.strides[1] == 1 else None
    if flat is None:
        flat = plan.empty(dense(shape, samples.dtype, (0, 2, 1) if lanes > 1 or x.strides[1] == 1 else None))
    return Sampling(as_dense(plan, grid), flat, options, lanes)


def _stand_in(sampling: Sampling, samples: Ref) -> Ref | None:
    """The memory that `_sampling` made instead of `samples`, if any, in their shape."""
    return None if sampling.samples.array is samples.array else reshape(sampling.samples, samples.shape)


def _emit_reading(plan: Builder, sampling: Sampling, x: Ref, grid_grad: Ref | None) -> None:
    x = with_adjacent_channels(plan, x) if sampling.lanes > 1 else x
    (cpu if plan.runtime.schedule == "cpu" else gpu).emit_reading(plan, sampling, x, grid_grad)


def emit_forward(plan: Builder, x: Ref, grid: Ref, out: Ref, options: Options) -> None:
    """Sample `x` at the points of `grid`. `out` is not empty."""
    sampling = _sampling(plan, x, grid, out, options)
    _emit_reading(plan, sampling, x, None)
    if staged := _stand_in(sampling, out):
        emit_copy(plan, out, staged)


def emit_backward(
    plan: Builder, x: Ref, grid: Ref, grad: Ref, gradients: tuple[Ref | None, Ref | None], options: Options
) -> None:
    """Write the `gradients` of `x` and `grid` that are not None."""
    x_grad, grid_grad = gradients
    if grid_grad and (not grad.size or options.mode == "nearest"):
        emit_fill(plan, grid_grad, 0)
        grid_grad = None
    if x_grad and not grad.size:
        emit_fill(plan, x_grad, 0)
        x_grad = None
    if not (x_grad or grid_grad):
        return
    sampling = _sampling(plan, x, grid, grad, options)
    if staged := _stand_in(sampling, grad):
        emit_copy(plan, staged, grad)
    if grid_grad:
        _emit_reading(plan, sampling, x, grid_grad)
    if x_grad and plan.runtime.schedule == "cpu":
        order = channels_last_order(x.ndim) if sampling.lanes > 1 else None
        wanted = (dense(x.shape, x.dtype, order) if order else x_grad.layout)._replace(dtype=compute_type(x.dtype))
        sums = x_grad if wanted == x_grad.layout else plan.empty(wanted)
        cpu.emit_scatter(plan, sampling, sums)
        if sums is not x_grad:
            emit_copy(plan, x_grad, sums)
    elif x_grad:
        uncopied = [old for old, new in ((grid, sampling.grid), (grad, sampling.samples)) if old.array is new.array]
        spare_bytes = sum(each.size * each.dtype.itemsize for each in (x, x_grad, *uncopied))
        gpu.emit_scatter(plan, sampling, x_grad, spare_bytes)
