"""What both passes do to go through a problem a block of positions at a time, in bounded memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ruda.core.dtypes import DType, compute_type
from ruda.core.metadata import channels_last_order, dense, is_dense
from ruda.dnn._deformable import cpu, gpu, gpu_scatter
from ruda.dnn._deformable.geometry import Geometry
from ruda.dnn._script import Box, Part, Script, boxes
from ruda.kernels import Runtime

POSITIONS = (0, 2, 3)
CHANNELS_LAST = channels_last_order(4)
# Grouped weights with their axes in the order of the columns.
WEIGHT_ORDER = (0, 1, 3, 4, 2)

# A block's columns should stay in a CPU's last cache, but a product of few rows spends its time on the weights.
_CPU_BYTES_PER_CORE, _CPU_LEAST_POSITIONS = 2**21, 2**10
# What a block may take besides its share of the operands. The GEMM skeleton may take 32 MiB more.
BLOCK_BYTES = 12 * 2**20
# What copies and sums of whole images may take, unless one image needs more.
IMAGE_BYTES = 8 * 2**20
# Half weights up to this size are widened once, and so share the kernels of float32.
_MOST_WIDENED_BYTES = 2**20


class Operands(NamedTuple):
    """`weight` and `result`, which is the output or its gradient, have an axis for the weight groups."""

    geometry: Geometry
    x: Part
    offset: Part
    mask: Part | None
    weight: Part
    result: Part

    @property
    def dtype(self) -> DType:
        """The type of every intermediate value."""
        return compute_type(self.x.layout.dtype)

    @property
    def spare_bytes(self) -> int:
        """What scratch memory may grow by with the problem, beyond one copy each of `x` and `weight`."""
        return self.offset.nbytes + self.result.nbytes + (self.mask.nbytes if self.mask else 0)


def _block_positions(runtime: Runtime, operands: Operands, scatters: bool) -> int:
    geometry, itemsize = operands.geometry, operands.dtype.itemsize
    each = (geometry.taps * operands.x.shape[1] + geometry.out_shape[1]) * itemsize
    if scatters and runtime.schedule == "gpu":
        each += geometry.taps * geometry.offset_groups * gpu_scatter.bytes_per_sample(operands.dtype)
    most = min(BLOCK_BYTES + operands.spare_bytes // 3, runtime.limits.allocation_bytes) // each
    if runtime.schedule == "gpu":
        return most
    return min(most, max(_CPU_BYTES_PER_CORE * runtime.limits.compute_units // each, _CPU_LEAST_POSITIONS))


class Blocks:
    """Blocks are whole images, or rows of one, or a part of one row."""

    def __init__(self, script: Script, operands: Operands, scatters: bool = False) -> None:
        self._script, self._operands = script, operands
        self._on_cpu = script.runtime.schedule == "cpu"
        geometry, x = operands.geometry, operands.x
        images, _, height, width = geometry.out_shape
        # With a large stride, an image takes more memory than its columns.
        image_bytes = x.layout.size // images * operands.dtype.itemsize
        most_images = max((IMAGE_BYTES + operands.spare_bytes // 2) // (2 * image_bytes), 1)
        most = min(_block_positions(script.runtime, operands, scatters), most_images * height * width)
        self._boxes = list(boxes((images, height, width), most))
        self.largest = self._boxes[0].shape
        self._columns = script.scratch(dense((*self.largest, geometry.taps, x.shape[1]), operands.dtype))
        self._copy: Part | None = None

    def __iter__(self) -> Iterator[tuple[Box, list[Box]]]:
        """Some images, and the blocks that cover them."""
        for images, blocks in itertools.groupby(self._boxes, lambda box: Box(box.start[:1], box.shape[:1])):
            yield images, list(blocks)

    def columns(self, block: Box) -> Part:
        """As the products take them."""
        return self._columns.front((0, 1, 2), block.shape).grouped(4, self._operands.geometry.groups)

    def pixels(self, images: Box) -> Part:
        """These images of `x`, with adjacent channels."""
        x = self._operands.x.cut((0,), images)
        if x.layout.strides[1] == 1 or x.shape[1] == 1:
            return x
        self._copy = self._copy or self._script.scratch(dense(x.shape, x.layout.dtype, CHANNELS_LAST))
        copy = self._copy.front((0,), images.shape)
        self._script.copy(copy, x)
        return copy

    def weight(self) -> Part:
        """The weights in the order of the columns, which every block then reads in long runs."""
        weight = self._operands.weight
        dtype = self._operands.dtype if weight.nbytes <= _MOST_WIDENED_BYTES else weight.layout.dtype
        if dtype == weight.layout.dtype and is_dense(weight.layout, WEIGHT_ORDER):
            return weight
        copy = self._script.scratch(dense(weight.shape, dtype, WEIGHT_ORDER))
        self._script.copy(copy, weight)
        return copy

    def interpolate(
        self, block: Box, pixels: Part, fills: bool, offset_grad: Part | None = None, mask_grad: Part | None = None
    ) -> None:
        geometry, _, offset, mask, _, _ = self._operands
        self._script.add(
            cpu.plan_interpolate if self._on_cpu else gpu.plan_interpolate,
            *_within(block, offset, mask), pixels, self.columns(block), *_within(block, offset_grad, mask_grad),
            scalars=geometry.origin(block.start[1:]), geometry=geometry, fills=fills,
        )  # fmt: skip

    def scatter(self, block: Box, sums: Part, first_pixel: tuple[int, ...]) -> None:
        """`sums` is a window on the gradient of `x`. What falls outside it is dropped."""
        geometry, _, offset, mask, _, _ = self._operands
        self._script.add(
            cpu.plan_scatter if self._on_cpu else gpu_scatter.plan_scatter,
            *_within(block, offset, mask), sums, self.columns(block),
            scalars=geometry.origin(block.start[1:], first_pixel), geometry=geometry,
        )  # fmt: skip


def _within(block: Box, *parts: Part | None) -> list[Part | None]:
    return [part and part.cut(POSITIONS, block) for part in parts]
