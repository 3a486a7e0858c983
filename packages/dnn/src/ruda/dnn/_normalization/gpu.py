"""Batch norm with running statistics on a GPU, in one launch. A thread uses its coefficients for several vectors."""

import math
from dataclasses import dataclass

from ruda.core.metadata import is_dense
from ruda.dnn._normalization.running import Channels, Parameters, affine, are_pixels
from ruda.kernels.dsl import Pointer, Value, global_id, kernel, minimum, unrolled, where
from ruda.kernels.dsl.arguments import pointer, size
from ruda.kernels.plan import Builder, Ref, Scalar
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.axes import Divisor, ceil_div

_VECTORS = 4


@dataclass(frozen=True)
class _Blocks:
    """`count` blocks of `length` elements cover the `total`, and a `team` of threads shares each.

    A block is a plane of one of the `planes` channels or, if that is None, a few pixels.
    """

    count: Value
    length: Value
    total: Value
    team: Divisor
    planes: Divisor | None


@kernel(distinct_buffers=True)
def batch_norm_gpu(x: Pointer, out: Pointer, channels: Channels, blocks: _Blocks, lanes: int) -> None:
    block, member = blocks.team.divmod(global_id())
    if block >= blocks.count:
        return
    start, first = block * blocks.length, member * lanes
    length = minimum(blocks.length, blocks.total - start)
    if blocks.planes is None:
        mean, scale, bias = channels.coefficients(first, lanes)
    else:
        mean, scale, bias = channels.coefficients(blocks.planes.divmod(block)[1], 1)
    wanted = [first + i * blocks.team.size * lanes for i in unrolled(_VECTORS)]
    # Past the end of its block, a thread takes its first vector again. All its loads come before its first store.
    offsets = [start + where(offset < length, offset, first) for offset in wanted]
    values = [axes.load_lanes(x, offset, 1, lanes, True) for offset in offsets]
    for offset, value in zip(offsets, values, strict=True):
        axes.store_lanes(out, offset, 1, affine(value, mean, scale, bias), lanes, True)


def emit(plan: Builder, x: Ref, out: Ref, parameters: Parameters, eps: Scalar) -> bool:
    """False, and no launch, if the layout does not suit."""
    by_pixels = are_pixels(x, out)
    if not (by_pixels or (is_dense(x) and is_dense(out))):
        return False
    run, lanes = x.shape[1] if by_pixels else math.prod(x.shape[2:]), axes.GPU_ACCESS_BYTES // x.dtype.itemsize
    in_vectors = not by_pixels or all(axes.is_aligned(each, 0, lanes) for each in parameters if each is not None)
    if run % lanes or x.offset % lanes or not in_vectors:
        lanes = 1
    length = _VECTORS * run if by_pixels else run
    count, team, group = ceil_div(x.size, length), ceil_div(length, _VECTORS * lanes), axes.gpu_group(plan.runtime)
    planes = None if by_pixels else Divisor.of(x.shape[1])
    plan.launch(
        batch_norm_gpu,
        ceil_div(count * team, group),
        group,
        100.0 * x.size,
        x=pointer(x),
        out=pointer(out),
        channels=Channels.of(parameters, eps, aligned=by_pixels),
        blocks=_Blocks(size(count), size(length), size(x.size), Divisor.of(team), planes),
        lanes=lanes,
    )
    return True
