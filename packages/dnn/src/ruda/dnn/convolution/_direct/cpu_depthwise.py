"""Depthwise layers with small kernels, for channels-last images on a CPU.

An output has so few terms that finding its inputs would cost more than adding them. So the channels are the innermost
loop, around which all addresses are fixed. Every strip is whole, since the last of a row steps back over the one
before, and so only the inputs at a strip's two ends can be padding.
"""

from __future__ import annotations

from dataclasses import dataclass

from ruda.core.dtypes import DType, int64
from ruda.dnn.convolution._direct.layout import fits_strip, strip_of
from ruda.dnn.convolution._direct.walk import Axis, Strip, reach_of
from ruda.dnn.convolution._images import CHANNELS, Image, Result, is_within
from ruda.dnn.convolution._problems import Correlation
from ruda.kernels import Runtime
from ruda.kernels.dsl import Pointer, RegisterTile, Value, device, group_id, kernel, maximum, minimum, unrolled
from ruda.kernels.dsl.arguments import size
from ruda.kernels.dsl.intrinsics import as_value
from ruda.kernels.plan import Builder
from ruda.kernels.skeletons.axes import Divisor, Index, ceil_div, cpu_lanes, cpu_share
from ruda.kernels.skeletons.streams import LINE_BYTES

_LEAST_TASK_PRODUCTS = 2**16
# Wider rows of taps do not fit the registers beside the sums, and one running sum takes all the rows.
_MOST_WIDTH, _MOST_HEIGHT = 3, 64


@dataclass(frozen=True)
class _Depthwise:
    """Of a strip's inputs, only the first and the last `margin` may lie outside the image."""

    source: Image
    filters: Image
    result: Result
    down: Axis
    across: Axis
    strip: Strip
    margin: int
    height: Value
    channels: Value
    dtype: DType
    lanes: int
    reach: Value

    def _prefetch(self, start: Pointer, channel: Index, pixels: int) -> None:
        """A vector of channels asks for its share of some pixels, in the order of memory."""
        for ahead in range(0, pixels * self.lanes, LINE_BYTES // start.dtype.itemsize):
            (start + channel * pixels).prefetch(ahead)

    @device
    def _add_line(self, sums: RegisterTile, inputs: Pointer, first: Value, weights: Pointer) -> None:
        """Add one row of taps. `first` is the column of the first of the `inputs`."""
        strip, last = self.strip, self.strip.reads[-1][0]
        taps = [weights.load(k * self.filters.strides[-1], self.lanes) for k in unrolled(strip.kernel)]
        for distance, uses in strip.reads:
            if self.margin <= distance <= last - self.margin or is_within(first + distance, self.across.inputs):
                value = inputs.load(distance * as_value(self.source.strides[-1]).astype(int64), self.lanes)
                for output, tap in uses:
                    sums[output, 0] += value * taps[tap]

    @device
    def row(self, sample: Index, y: Index) -> None:
        """Compute and store one row of outputs."""
        strip, source, out, down = self.strip, self.source, self.result.out, self.down
        top = y * down.stride.size - down.before
        low, high = maximum(-top, 0), minimum(self.height, down.inputs - top)
        for start in range(0, self.across.outputs, strip.length):
            x = minimum(start, self.across.outputs - strip.length)
            first = x * self.across.stride.size - self.across.before
            corner = source.data + source.at([sample, 0, top + low, first])
            upcoming = source.data + source.at([sample, 0, top + self.height - 1, first + strip.reads[-1][0] + 1])
            for at in range(0, self.channels.astype(int64), self.lanes):
                channel = minimum(at, self.channels - self.lanes)
                self._prefetch(out.data + out.at([sample, 0, y, x + strip.length]), channel, strip.length)
                for back in range(down.stride.size):
                    self._prefetch(upcoming + -back * source.strides[-2], channel, strip.advance)
                sums = RegisterTile(strip.length, 1, self.dtype, self.lanes)
                inputs, weights = corner + channel, self.filters.data + self.filters.at([channel, 0, 0, low, 0])
                for _ in range(low, high):
                    self._add_line(sums, inputs, first, weights)
                    inputs, weights = inputs + source.strides[-2], weights + self.filters.strides[-2]
                for output in unrolled(strip.length):
                    self.result.finish([sample, channel, y, x + output], sums[output, 0])


@kernel(distinct_buffers=True)
def depthwise_cpu(layer: _Depthwise, height: Divisor, rows: Value, share: Value) -> None:
    for row in range(group_id() * share, minimum((group_id() + 1) * share, rows)):
        layer.row(*height.divmod(row))


def takes(runtime: Runtime, problem: Correlation) -> bool:
    """Whether it is such a layer in two dimensions, with a whole vector, a whole strip and a row for each core."""
    (groups, *channels), source, out = problem.filters.shape[:3], problem.source, problem.out
    if runtime.schedule != "cpu" or problem.transposed or out.ndim != 4 or channels != [1, 1]:
        return False
    has_vectors = source.strides[1] == out.strides[1] == 1 and groups >= cpu_lanes(runtime, problem.dtype)
    has_rows = out.shape[0] * out.shape[2] >= runtime.limits.compute_units and problem.slides[0].dilation == 1
    is_small = problem.kernel[0] <= _MOST_HEIGHT and problem.kernel[1] <= _MOST_WIDTH and fits_strip(problem, 1)
    if not (has_vectors and has_rows and is_small):
        return False
    return out.shape[3] >= strip_of(runtime, problem, 1)[0].length > 1


def emit(plan: Builder, problem: Correlation) -> None:
    """The filters have their groups side by side."""
    runtime, source, (samples, channels, height, width) = plan.runtime, problem.source, problem.out.shape
    low, high = problem.slides[1].reach(width, problem.kernel[1])
    down, across = map(Axis.of, problem.slides, source.shape[2:], (height, width))
    layer = _Depthwise(
        source=Image.of(source, CHANNELS),
        filters=Image.of(problem.filters, 0),
        result=Result.of(problem, CHANNELS),
        down=down,
        across=across,
        strip=strip_of(runtime, problem, 1)[0],
        margin=max(-low, high - source.shape[3], problem.kernel[1] // 2),
        height=size(problem.kernel[0]),
        channels=size(channels),
        dtype=problem.dtype,
        lanes=cpu_lanes(runtime, problem.dtype),
        reach=reach_of(problem),
    )
    rows = samples * height
    share = cpu_share(runtime, rows, _LEAST_TASK_PRODUCTS * rows // problem.products)
    arguments = {"layer": layer, "height": Divisor.of(height), "rows": size(rows), "share": size(share)}
    plan.launch(depthwise_cpu, ceil_div(rows, share), 1, 4.0 * problem.products, **arguments)
