"""Goes through a problem a block of output positions at a time, in bounded memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from ruda.core import Metadata
from ruda.core.dtypes import DType, compute_type
from ruda.core.metadata import channels_last_order, dense, narrow, split_axis
from ruda.dnn import _gpu_scatter
from ruda.dnn._deformable import cpu, gpu
from ruda.dnn._deformable.geometry import Geometry
from ruda.dnn._deformable.products import emit_output
from ruda.dnn._deformable.samples import Interpolation, Sampler
from ruda.kernels import Runtime
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons import boxes
from ruda.kernels.skeletons.window import as_dense, with_adjacent_channels

# Some images, rows and columns of the output: whole images, or rows of one, or a part of one row.
Block: TypeAlias = Sequence[range]

# The axes of a block in an image, and in one that has an axis for the weight groups.
POSITIONS, GROUPED_POSITIONS = (0, 2, 3), (0, 3, 4)
CHANNELS_LAST = channels_last_order(4)
# Grouped weights with their axes in the order of the columns.
WEIGHT_ORDER = (0, 1, 3, 4, 2)

# A block's columns should stay in a CPU's last cache, but a product of few rows spends its time on the weights.
_CPU_BYTES_PER_CORE, _CPU_LEAST_POSITIONS = 2**21, 2**10
# Each block adds to the time that planning takes, so beyond about this many they outgrow the cache instead.
_CPU_MOST_BLOCKS = 2**8
# What a block may take besides its share of the operands. The GEMM skeleton may take 32 MiB more.
BLOCK_BYTES = 12 * 2**20
# What copies and sums of whole images may take, unless one image needs more.
IMAGE_BYTES = 8 * 2**20
# Half weights up to this size are widened once, and so share the kernels of float32.
_WIDENED_BYTES = 2**20


def nbytes(x: Metadata | None) -> int:
    return 0 if x is None else x.size * x.dtype.itemsize


def grouped(x: Ref, axis: int, groups: int) -> Ref:
    return split_axis(x, axis, groups, x.shape[axis] // groups)


class DeformProblem(NamedTuple):
    """`weight` and `result`, which is the output or its gradient, have an axis for the weight groups."""

    geometry: Geometry
    x: Ref
    offset: Ref
    mask: Ref | None
    weight: Ref
    result: Ref

    @staticmethod
    def of(geometry: Geometry, x: Ref, offset: Ref, weight: Ref, mask: Ref | None, result: Ref) -> DeformProblem:
        weight, result = grouped(weight, 0, geometry.groups), grouped(result, 1, geometry.groups)
        return DeformProblem(geometry, x, offset, mask, weight, result)

    @property
    def dtype(self) -> DType:
        """The type of every intermediate value."""
        return compute_type(self.x.dtype)

    @property
    def spare_bytes(self) -> int:
        """What scratch memory may grow by with the problem, beyond one copy each of `x` and `weight`."""
        return nbytes(self.offset) + nbytes(self.result) + nbytes(self.mask)

    def pixel_bytes(self, runtime: Runtime, scatters: bool) -> int:
        """The scratch memory for one pixel of `x`, or of the sums of its gradient."""
        starts = self.geometry.offset_groups * _gpu_scatter.PIXEL_BYTES if scatters and runtime.schedule == "gpu" else 0
        return self.x.shape[1] * self.dtype.itemsize + starts

    def _block_positions(self, runtime: Runtime, scatters: bool) -> int:
        geometry, (images, outputs, height, width) = self.geometry, self.geometry.out_shape
        each = (geometry.taps * self.x.shape[1] + outputs) * self.dtype.itemsize
        if scatters and runtime.schedule == "gpu":
            each += geometry.taps * geometry.offset_groups * _gpu_scatter.point_bytes(2, 2, self.dtype)
        most = min(BLOCK_BYTES + self.spare_bytes // 3, runtime.limits.allocation_bytes) // each
        if runtime.schedule == "gpu":
            return most
        cached = _CPU_BYTES_PER_CORE * runtime.limits.compute_units // each
        return min(most, max(cached, _CPU_LEAST_POSITIONS, images * height * width // _CPU_MOST_BLOCKS))

    def blocks(self, runtime: Runtime, scatters: bool = False) -> Iterator[tuple[range, Iterator[Block]]]:
        """Some images, and the blocks that cover them. If it `scatters`, they leave room for the gradient of `x`."""
        images, _, height, width = self.geometry.out_shape
        # With a large stride, an image takes more memory than its columns.
        image_bytes = self.x.shape[2] * self.x.shape[3] * self.pixel_bytes(runtime, scatters)
        most_images = max((IMAGE_BYTES + self.spare_bytes // 2) // (2 * image_bytes), 1)
        most = min(self._block_positions(runtime, scatters), most_images * height * width)
        return itertools.groupby(boxes((images, height, width), most), lambda block: block[0])

    def columns(self, plan: Builder, block: Block) -> Ref:
        """New memory for a block's samples, as the products take them."""
        columns = plan.empty(dense((*map(len, block), self.geometry.taps, self.x.shape[1]), self.dtype))
        return grouped(columns, 4, self.geometry.groups)

    def ordered_weight(self, plan: Builder) -> Ref:
        """The weights in the order of the columns, which every block then reads in long runs."""
        return as_dense(plan, self.weight, WEIGHT_ORDER, self.dtype if nbytes(self.weight) <= _WIDENED_BYTES else None)

    def sampler(self, block: Block, image: Metadata, first_pixel: Sequence[int] = (0, 0)) -> Sampler:
        """A block's samples of `image`, which is a window on `x` or on its gradient, from `first_pixel`."""
        origin = self.geometry.origin([along.start for along in block[1:]], first_pixel)
        mask = self.mask and narrow(self.mask, POSITIONS, block)
        return Sampler.of(self.geometry, narrow(self.offset, POSITIONS, block), mask, image, origin)


def emit_forward(plan: Builder, problem: DeformProblem, bias: Ref | None) -> None:
    """`bias` is broadcast to the shape of the output."""
    schedule, weight = cpu if plan.runtime.schedule == "cpu" else gpu, problem.ordered_weight(plan)
    bias = bias and grouped(bias, 1, problem.geometry.groups)
    for images, blocks in problem.blocks(plan.runtime):
        pixels = with_adjacent_channels(plan, narrow(problem.x, [0], [images]))
        for block in blocks:
            columns, out = problem.columns(plan, block), narrow(problem.result, GROUPED_POSITIONS, block)
            schedule.emit_interpolate(plan, problem.sampler(block, pixels), Interpolation.of(pixels, columns))
            emit_output(plan, columns, weight, out, bias and narrow(bias, GROUPED_POSITIONS, block))
