"""The gradients that go through the columns.

One sweep over the blocks usually gives them all. The gradients of `x` and `weight` are sums over blocks, and one
whose sums would take too much memory gets sweeps of its own, each for a part of it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ruda.core.metadata import dense, is_dense, narrow
from ruda.dnn._deformable import cpu, gpu
from ruda.dnn._deformable.plan import (
    CHANNELS_LAST,
    GROUPED_POSITIONS,
    IMAGE_BYTES,
    POSITIONS,
    WEIGHT_ORDER,
    DeformProblem,
    grouped,
    nbytes,
)
from ruda.dnn._deformable.products import emit_columns_gradient, emit_weight_gradient
from ruda.dnn._deformable.samples import Interpolation
from ruda.kernels import Tensor
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons import boxes, emit_copy, emit_fill
from ruda.kernels.skeletons.window import as_dense, with_adjacent_channels

# What the sums of the weight's gradient may take beside a copy of the weights.
WEIGHT_BYTES = 8 * 2**20
_OUTPUTS_LAST = (0, 3, 4, 1, 2)


class DeformConvGradients(NamedTuple):
    """Each is `None` if it was not needed, or its input is absent."""

    x: Tensor | None
    offset: Tensor | None
    weight: Tensor | None
    mask: Tensor | None
    bias: Tensor | None


class Gradients(NamedTuple):
    """Those that are to be written."""

    x: Ref | None = None
    offset: Ref | None = None
    weight: Ref | None = None
    mask: Ref | None = None


def _holds_its_sums(problem: DeformProblem, x_grad: Ref) -> bool:
    return x_grad.dtype == problem.dtype and is_dense(x_grad, CHANNELS_LAST)


def emit_backward(plan: Builder, problem: DeformProblem, wanted: Gradients) -> None:
    """The problem's `result` is the gradient of the output."""
    x, weight, x_grad = problem.x, problem.weight, wanted.x
    if x_grad and not _holds_its_sums(problem, x_grad):
        (images, _, height, width), room = x.shape, IMAGE_BYTES + problem.spare_bytes // 2
        pixel_bytes = problem.pixel_bytes(plan.runtime, scatters=True)
        # A sweep for this gradient alone makes no copy of x, and the copy of a few images leaves room.
        if height * width * pixel_bytes > room + nbytes(x) - nbytes(x) // images:
            for window in boxes((height, width), (room + nbytes(x) * 7 // 8) // pixel_bytes):
                _sweep(plan, problem, Gradients(x=narrow(x_grad, (2, 3), window)), [along.start for along in window])
            x_grad = None

    weight_grad = wanted.weight and grouped(wanted.weight, 0, problem.geometry.groups)
    sums_bytes, outputs = 2 * weight.size * problem.dtype.itemsize, weight.shape[1]
    if weight_grad and sums_bytes > WEIGHT_BYTES:
        for some in boxes((outputs,), outputs * (WEIGHT_BYTES + nbytes(weight) * 7 // 8) // sums_bytes):
            narrowed = problem._replace(result=narrow(problem.result, [2], some))
            _sweep(plan, narrowed, Gradients(weight=narrow(weight_grad, [1], some)))
        weight_grad = None

    if any(rest := wanted._replace(x=x_grad, weight=weight_grad)):
        _sweep(plan, problem, rest)


def _sweep(plan: Builder, problem: DeformProblem, wanted: Gradients, first_pixel: Sequence[int] = (0, 0)) -> None:
    """`wanted.x` is a window on each image, from `first_pixel`. `wanted.weight` has an axis for the groups."""
    schedule = cpu if plan.runtime.schedule == "cpu" else gpu
    weight = problem.ordered_weight(plan) if wanted.x or wanted.offset or wanted.mask else None
    reads_x = wanted.offset or wanted.weight or wanted.mask
    weight_sums = wanted.weight and plan.empty(dense(wanted.weight.shape, problem.dtype, WEIGHT_ORDER))
    if weight_sums:
        emit_fill(plan, weight_sums, 0)
    for images, blocks in problem.blocks(plan.runtime, scatters=wanted.x is not None):
        pixels = with_adjacent_channels(plan, narrow(problem.x, [0], [images])) if reads_x else None
        sums = x_grad = wanted.x and narrow(wanted.x, [0], [images])
        if wanted.x and x_grad and not _holds_its_sums(problem, wanted.x):
            sums = plan.empty(dense(x_grad.shape, problem.dtype, CHANNELS_LAST))
        if sums:
            emit_fill(plan, sums, 0)
        for block in blocks:
            # As a plain matrix, which both products read in place.
            grad = as_dense(plan, narrow(problem.result, GROUPED_POSITIONS, block), _OUTPUTS_LAST, problem.dtype)
            columns = problem.columns(plan, block)
            if weight:
                emit_columns_gradient(plan, grad, weight, columns)
            if sums:
                schedule.emit_scatter(plan, problem.sampler(block, sums, first_pixel), sums, columns)
            if pixels:
                of_offset, of_mask = (each and narrow(each, POSITIONS, block) for each in (wanted.offset, wanted.mask))
                work = Interpolation.of(pixels, columns, of_offset, of_mask, fills=weight_sums is not None)
                schedule.emit_interpolate(plan, problem.sampler(block, pixels), work)
            if weight_sums:
                # A product may not read what it writes.
                before, weight_sums = weight_sums, plan.empty(weight_sums.layout)
                emit_weight_gradient(plan, grad, columns, weight_sums, before)
        if x_grad and sums and sums is not x_grad:
            emit_copy(plan, x_grad, sums)
    if wanted.weight and weight_sums:
        emit_copy(plan, wanted.weight, weight_sums)
