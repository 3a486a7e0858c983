"""From the caller's layouts to those that a schedule's kernels take."""

import functools
from collections.abc import Callable

from ruda.core import Metadata
from ruda.core.dtypes import compute_type
from ruda.core.metadata import channels_last_order, dense, is_dense, reshape
from ruda.dnn._grid_sampling import cpu, gpu, gpu_scatter
from ruda.dnn._grid_sampling.points import TAPS, Options
from ruda.dnn._script import plan_clear
from ruda.kernels import Runtime
from ruda.kernels.skeletons.steps import Step, in_order, picking
from ruda.kernels.skeletons.window.layouts import in_layouts

# The places of a step's arrays. The samples are the result going forward, and its gradient going backward.
X, GRID, SAMPLES, X_GRAD, GRID_GRAD = range(5)


def _flattened(samples: Metadata) -> Metadata | None:
    """`[N, C, points]`, if that is a view."""
    points = samples.size // (samples.shape[0] * samples.shape[1])
    return reshape(samples, (*samples.shape[:2], points))


def _channels_last(layout: Metadata) -> Metadata:
    return dense(layout.shape, layout.dtype, channels_last_order(layout.ndim))


def _lanes(runtime: Runtime, x: Metadata, samples: Metadata, options: Options) -> int:
    """How many channels a CPU takes at a time. Transposing an image does not pay for a few samples of it."""
    is_sparse = x.strides[1] != 1 and samples.size * TAPS[options.mode] ** (x.ndim - 2) * 8 < x.size
    return 1 if runtime.schedule != "cpu" or is_sparse else cpu.channel_lanes(runtime, x)


def _reader(runtime: Runtime, lanes: int) -> Callable[..., Step]:
    return functools.partial(cpu.plan_reading, lanes=lanes) if runtime.schedule == "cpu" else gpu.plan_reading


def _suitable(x: Metadata, grid: Metadata, samples: Metadata, lanes: int) -> tuple[list[Metadata], Metadata]:
    """Layouts for the three, and that of the samples with one spatial axis."""
    x, samples = (each if lanes == 1 or each.strides[1] == 1 else _channels_last(each) for each in (x, samples))
    if _flattened(samples) is None:
        samples = _channels_last(samples) if x.strides[1] == 1 else dense(samples.shape, samples.dtype)
    flat = _flattened(samples)
    assert flat is not None
    return [x, grid if is_dense(grid) else dense(grid.shape, grid.dtype), samples], flat


def plan_forward(runtime: Runtime, x: Metadata, grid: Metadata, out: Metadata, options: Options) -> Step:
    if not out.size:
        return in_order()
    lanes = _lanes(runtime, x, out, options)
    wanted, flat = _suitable(x, grid, out, lanes)
    step = _reader(runtime, lanes)(runtime, *wanted[:SAMPLES], flat, None, options)
    return in_layouts(runtime, step, [x, grid, out], wanted, SAMPLES)


def plan_backward(
    runtime: Runtime, x: Metadata, grid: Metadata, grad: Metadata, x_grad: Metadata | None,
    grid_grad: Metadata | None, options: Options,
) -> Step:  # fmt: skip
    steps: list[Step] = []
    if grid_grad and (not grad.size or options.mode == "nearest"):
        steps, grid_grad = [picking(plan_clear(runtime, grid_grad), GRID_GRAD, GRID_GRAD)], None
    if x_grad and not grad.size:
        steps, x_grad = [*steps, picking(plan_clear(runtime, x_grad), X_GRAD, X_GRAD)], None
    if not (x_grad or grid_grad):
        return in_order(*steps)
    lanes, is_cpu = _lanes(runtime, x, grad, options), runtime.schedule == "cpu"
    wanted, flat = _suitable(x, grid, grad, lanes)
    # Each gradient's own copies are gone before the other's are made.
    if grid_grad:
        reading = _reader(runtime, lanes)(runtime, *wanted[:SAMPLES], flat, grid_grad, options)
        steps.append(picking(in_layouts(runtime, reading, [x], [wanted[X]]), X, GRID, SAMPLES, GRID_GRAD))
    if x_grad and is_cpu:
        sums = (_channels_last(x_grad) if lanes > 1 else x_grad)._replace(dtype=compute_type(x.dtype))
        scatter = cpu.plan_scatter(runtime, wanted[GRID], flat, sums, options, lanes)
        scatter = in_layouts(runtime, scatter, [grid, grad, x_grad], [grid, grad, sums], written=2)
        steps.append(picking(scatter, GRID, SAMPLES, X_GRAD))
    elif x_grad:
        uncopied = [old for old, new in zip((grid, grad), wanted[GRID:], strict=True) if old == new]
        spare_bytes = sum(each.size * each.dtype.itemsize for each in (x, x_grad, *uncopied))
        scatter = gpu_scatter.plan_scatter(runtime, wanted[GRID], flat, x_grad, options, spare_bytes)
        steps.append(picking(scatter, GRID, SAMPLES, X_GRAD))
    return in_layouts(runtime, in_order(*steps), [x, grid, grad], [x, *wanted[GRID:]])
