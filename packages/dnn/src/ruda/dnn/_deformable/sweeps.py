"""The gradients that go through the columns.

One sweep over the blocks usually gives them all. The gradients of `x` and `weight` are sums over blocks, and one
whose sums would take too much memory gets sweeps of its own, each for a part of it.
"""

from __future__ import annotations

from ruda.core.metadata import dense, is_dense
from ruda.dnn._deformable.blocks import CHANNELS_LAST, IMAGE_BYTES, WEIGHT_ORDER, Blocks, Operands
from ruda.dnn._deformable.products import plan_columns_gradient, plan_weight_gradient
from ruda.dnn._script import Box, Part, Script, boxes
from ruda.kernels import Runtime
from ruda.kernels.skeletons.steps import Step

# What the sums of the weight's gradient may take beside a copy of the weights.
WEIGHT_BYTES = 8 * 2**20
_POSITIONS, _OUTPUTS_LAST = (0, 3, 4), (0, 3, 4, 1, 2)


def _holds_its_sums(operands: Operands, x_grad: Part) -> bool:
    return x_grad.layout.dtype == operands.dtype and is_dense(x_grad.layout, CHANNELS_LAST)


def plan_sweeps(
    runtime: Runtime, arrays: int, operands: Operands, x_grad: Part | None, offset_grad: Part | None,
    weight_grad: Part | None, mask_grad: Part | None,
) -> list[Step]:  # fmt: skip
    """The steps take the `arrays` arrays of a call."""
    x, weight, itemsize, steps = operands.x, operands.weight, operands.dtype.itemsize, []
    if x_grad and not _holds_its_sums(operands, x_grad):
        (_, channels, height, width), room = x.shape, IMAGE_BYTES + operands.spare_bytes // 2
        # A sweep for this gradient alone makes no copy of x, and the copy of a few images leaves room.
        if channels * height * width * itemsize > room + x.nbytes - x.nbytes // x.shape[0]:
            for window in boxes((height, width), (room + x.nbytes * 7 // 8) // (channels * itemsize)):
                steps.append(_sweep(Script(runtime, arrays), operands, x_grad.cut((2, 3), window), window.start))
            x_grad = None

    weight_grad = weight_grad and weight_grad.grouped(0, operands.geometry.groups)
    sums_bytes = 2 * weight.layout.size * itemsize
    if weight_grad and sums_bytes > WEIGHT_BYTES:
        outputs = weight.shape[1]
        for some in boxes((outputs,), outputs * (WEIGHT_BYTES + weight.nbytes * 7 // 8) // sums_bytes):
            narrowed = operands._replace(result=operands.result.cut((2,), some))
            steps.append(_sweep(Script(runtime, arrays), narrowed, weight_grad=weight_grad.cut((1,), some)))
        weight_grad = None

    if x_grad or offset_grad or weight_grad or mask_grad:
        steps.append(_sweep(Script(runtime, arrays), operands, x_grad, (0, 0), offset_grad, weight_grad, mask_grad))
    return steps


def _sweep(
    script: Script, operands: Operands, x_grad: Part | None = None, first_pixel: tuple[int, ...] = (0, 0),
    offset_grad: Part | None = None, weight_grad: Part | None = None, mask_grad: Part | None = None,
) -> Step:  # fmt: skip
    """`x_grad` is a window on each image, from `first_pixel`."""
    blocks, dtype = Blocks(script, operands, scatters=x_grad is not None), operands.dtype
    weight = blocks.weight() if x_grad or offset_grad or mask_grad else None
    staged = _staging(script, operands, blocks.largest)
    x_sums = None
    if x_grad and not _holds_its_sums(operands, x_grad):
        x_sums = script.scratch(dense((blocks.largest[0], *x_grad.shape[1:]), dtype, CHANNELS_LAST))
    # A product may not read what it writes, so the sums go back and forth between two arrays.
    weight_sums = [script.scratch(dense(weight_grad.shape, dtype, WEIGHT_ORDER)) for _ in (0, 1)] if weight_grad else []
    if weight_sums:
        script.clear(weight_sums[0])

    for images, covering in blocks:
        pixels = blocks.pixels(images) if offset_grad or weight_grad or mask_grad else None
        sums = x_sums.front((0,), images.shape) if x_sums else x_grad and x_grad.cut((0,), images)
        if sums:
            script.clear(sums)
        for block in covering:
            grad, columns = _block_of_grad(script, operands, staged, block), blocks.columns(block)
            if weight:
                script.add(plan_columns_gradient, grad, weight, columns)
            if sums:
                blocks.scatter(block, sums, first_pixel)
            if pixels:
                blocks.interpolate(block, pixels, weight_grad is not None, offset_grad, mask_grad)
            if weight_sums:
                weight_sums.reverse()
                script.add(plan_weight_gradient, grad, columns, *weight_sums)
        if x_grad and x_sums and sums:
            script.copy(x_grad.cut((0,), images), sums)
    if weight_grad:
        script.copy(weight_grad, weight_sums[0])
    return script.step()


def _staging(script: Script, operands: Operands, block: tuple[int, ...]) -> Part | None:
    """Room for a block of `grad` as a plain matrix, unless it is one. Both products then read it in place."""
    grad = operands.result.front(_POSITIONS, block)
    if grad.layout.dtype == operands.dtype and is_dense(grad.layout, _OUTPUTS_LAST):
        return None
    return script.scratch(dense(grad.shape, operands.dtype, _OUTPUTS_LAST))


def _block_of_grad(script: Script, operands: Operands, staged: Part | None, block: Box) -> Part:
    grad = operands.result.cut(_POSITIONS, block)
    if staged is None:
        return grad
    copy = staged.front(_POSITIONS, block.shape)
    script.copy(copy, grad)
    return copy
