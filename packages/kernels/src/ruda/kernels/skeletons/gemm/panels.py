"""A right operand that is packed ahead of time, into panels `[batch, panel, tap, run, line]` that are read in place."""

from __future__ import annotations

import math
from dataclasses import replace

from ruda.core.dtypes import DType, float16, uint32
from ruda.core.metadata import dense
from ruda.kernels.dsl import Pointer, Value, constant, global_id, group_id, kernel, minimum
from ruda.kernels.dsl.arguments import index, on_host, pointer, size
from ruda.kernels.dsl.intrinsics import recast
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.axes import Axes, Divisor, Shape, ceil_div, cpu_lanes, gpu_group, round_up
from ruda.kernels.skeletons.gemm.cpu_packing import KBlock, Packer
from ruda.kernels.skeletons.gemm.product import Product
from ruda.kernels.skeletons.gemm.views import Strided
from ruda.kernels.skeletons.pairs import SINGLE, Steps


@kernel(distinct_buffers=True)
def gemm_pack_cpu(
    view: Strided, packer: Packer, out: Pointer, panels: Divisor, lines: Value, whole: KBlock, width: int, lanes: int
) -> None:
    batch, panel = panels.divmod(group_id())
    out = recast(out, uint32) if packer.steps.are_pairs else out
    target = out + group_id() * whole.taps * packer.steps.covering(whole.length) * width
    packer.pack(view, batch, (panel * width, minimum((panel + 1) * width, lines)), whole, target, width, lanes)


@kernel(distinct_buffers=True)
def gemm_pack_gpu(view: Strided, out: Pointer, shape: Shape, count: Value, lines: Value, width: int) -> None:
    if global_id() < count:
        batch, panel, tap, k, within = shape.coordinates(global_id())
        line = constant(minimum(panel * width + within, lines - 1), lines.dtype)
        out[global_id()] = view.data[view.run(view.locate(batch, line), tap)[0] + k * view.step]


def emit_panels(
    plan: Builder, view: Strided, sizes: tuple[int, int, int, int], width: int, dtype: DType, steps: Steps = SINGLE
) -> Ref:
    """The panels of `view`, whose `sizes` are its batches, lines, taps and run.

    The lines that fill each batch's last panel hold values that must not be used. If the `steps` are pairs, the run
    is padded to whole ones, and only a kernel that takes such steps can read the panels.
    """
    (batches, lines, taps, run), runtime = sizes, plan.runtime
    packed = plan.empty(dense((batches, ceil_div(lines, width), taps, round_up(run, steps.k), width), dtype))
    shared = dict(view=view, out=pointer(packed), lines=size(lines), width=width)
    if runtime.schedule == "cpu":
        plan.launch(
            gemm_pack_cpu,
            batches * packed.shape[1] if packed.size else 0,
            1,
            100.0 * packed.size,
            packer=Packer.of(view, taps, run, steps),
            panels=Divisor.of(packed.shape[1]),
            whole=KBlock(0, size(taps), 0, size(run)),
            lanes=cpu_lanes(runtime, dtype),
            **shared,
        )
    else:
        group, count = gpu_group(runtime), packed.size
        plan.launch(
            gemm_pack_gpu,
            ceil_div(count, group),
            group,
            count,
            shape=Shape.of(packed.shape),
            count=size(count),
            **shared,
        )
    return packed


def panel_view(packed: Ref) -> Strided:
    """The right operand that `emit_panels` has stored. Its taps may have any number of axes."""
    batches, panels, *taps, run, width = packed.shape
    return Strided(
        pointer(packed),
        batch=Axes.coarse((batches,), packed.strides[:1]),
        lines=Axes(Shape.of((panels, width)), (index(packed.strides[1]), 1)),
        step=width,
        taps=Axes.of((math.prod(taps),), (run * width,)),
        panel=width,
    )


def with_prepared_panels(plan: Builder, product: Product, width: int, steps: Steps) -> Product:
    """`product` on panels of its right operand, which are kept from call to call.

    Halves stay halves, but for float16 in short vectors, which the inner loop could widen only by calling a built-in.
    """
    view, (batches, _, columns, _) = product.right, product.sizes()
    assert isinstance(view, Strided)
    is_shared = not any(map(on_host, view.batch.strides))
    sizes = 1 if is_shared else batches, columns, product.taps, on_host(product.run)
    widens = view.data.dtype.kind == "u" or (view.data.dtype == float16 and cpu_lanes(plan.runtime, float16) < 8)
    packed = emit_panels(plan, view, sizes, width, product.dtype if widens else view.data.dtype, steps)
    plan.prepare(packed)
    return replace(product, right=panel_view(packed))
