"""Batch norm with running statistics on a CPU, in one launch that seldom takes a channel's square root."""

import math
from dataclasses import dataclass

from ruda.core.dtypes import bool_
from ruda.core.metadata import is_dense, subscript
from ruda.dnn._normalization.running import Channels, Parameters, affine, are_pixels, scale_of
from ruda.kernels.dsl import Pointer, Value, constant, group_id, kernel, local_array, minimum
from ruda.kernels.dsl.arguments import fixed, pointer, scalar, size
from ruda.kernels.plan import Builder, Ref, Scalar
from ruda.kernels.skeletons import Row, axes, emit_rows
from ruda.kernels.skeletons.streams import LINE_BYTES, Stream, is_worth_streaming

# Planes of these sizes go one at a time, with their coefficients in registers.
SMALL_PLANES = range(16, 1024)
_LEAST_ELEMENTS, _LEAST_PIXELS = 2**14, 16
_HELD_BYTES = 2**15


@dataclass(frozen=True)
class _Pixels:
    """`count` pixels of `width` channels each. A work-group takes `share` of them."""

    count: Value
    width: Value
    share: Value
    streaming: Value


@kernel(distinct_buffers=True)
def batch_norm_cpu(x: Pointer, out: Stream, channels: Channels, pixels: _Pixels, held: int, lanes: int) -> None:
    """For channels-last images. The last vector of a pixel steps back over the one before."""
    width, scales = pixels.width, local_array(channels.eps.dtype, held)
    for column in range(0, width, lanes):
        channel = minimum(column, width - lanes)
        scales.store(channel, constant(channels.coefficients(channel, lanes)[1], scales.dtype, lanes))
    for pixel in range(group_id() * pixels.share, minimum((group_id() + 1) * pixels.share, pixels.count)):
        for column in range(0, width, lanes):
            channel = minimum(column, width - lanes)
            (mean, _, bias), offset = channels.coefficients(channel, lanes), pixel * width + channel
            value = affine(x.load(offset, lanes), mean, scales.load(channel, lanes), bias)
            out.store(offset, value, 1, lanes, streaming=pixels.streaming)


def _emit_pixels(plan: Builder, x: Ref, out: Ref, parameters: Parameters, eps: Scalar) -> bool:
    runtime, width = plan.runtime, x.shape[1]
    native = axes.cpu_lanes(runtime, x.dtype)
    held = min(_HELD_BYTES, runtime.limits.local_bytes // 2) // eps.dtype.itemsize
    if not native <= width <= held:
        return False
    count, double = x.size // width, min(2 * native, 16)
    share = axes.cpu_share(runtime, count, max(_LEAST_ELEMENTS // width, _LEAST_PIXELS))
    streaming = width * x.dtype.itemsize % LINE_BYTES == 0 and is_worth_streaming([x, out])
    plan.launch(
        batch_norm_cpu,
        axes.ceil_div(count, share),
        1,
        100.0 * x.size,
        x=pointer(x),
        out=Stream.of(out),
        channels=Channels.of(parameters, eps),
        pixels=_Pixels(size(count), size(width), size(share), fixed(streaming, bool_)),
        held=held,
        lanes=native if width % double else double,
    )
    return True


@dataclass(frozen=True)
class _Plane:
    eps: Value

    def __call__(self, row: Row) -> None:
        own = row.own
        mean, scale, bias = own.mean, scale_of(own.variance, self.eps, own.weight), own.bias
        row.rewrite(lambda at: {"out": affine(at.x, mean, scale, bias)})


def _emit_planes(plan: Builder, x: Ref, out: Ref, parameters: Parameters, eps: Scalar) -> bool:
    is_large = math.prod(x.shape[2:]) >= SMALL_PLANES.stop
    # A row is never split among cores, so a few large planes go a line at a time.
    first = 3 if is_large and math.prod(x.shape[:2]) < 4 * plan.runtime.limits.compute_units else 2
    if math.prod(x.shape[first:]) < SMALL_PLANES.start or (is_large and x.strides[-1] != 1):
        return False
    key = (slice(None), *[None] * (x.ndim - 2))
    columns = {name: each and subscript(each, key) for name, each in parameters._asdict().items()}
    emit_rows(plan, _Plane(scalar(eps)), {"out": out, "x": x, **columns}, range(first, x.ndim), folds=0)
    return True


def emit(plan: Builder, x: Ref, out: Ref, parameters: Parameters, eps: Scalar) -> bool:
    """False, and no launch, if the layout does not suit."""
    if are_pixels(x, out) and _emit_pixels(plan, x, out, parameters, eps):
        return True
    return is_dense(out) and _emit_planes(plan, x, out, parameters, eps)
