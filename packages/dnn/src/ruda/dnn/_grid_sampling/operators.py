"""`grid_sample` and its gradients."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from ruda.core import Metadata, OptionError, ShapeError
from ruda.core.arguments import checked_needs
from ruda.core.metadata import dense, image_like
from ruda.dnn._grid_sampling.planning import plan_backward, plan_forward
from ruda.dnn._grid_sampling.points import PADDING_MODES, TAPS, Options
from ruda.dnn._operands import (
    PLANS,
    Plan,
    allocated,
    as_alignment,
    check_image,
    check_image_grad,
    float_type,
    hashable,
    resized_like,
)
from ruda.kernels import Runtime, Tensor, TensorLike, tensors
from ruda.kernels.skeletons.steps import Step

_FORWARD, _BACKWARD = "grid_sample", "grid_sample_backward"


class GridSampleGradients(NamedTuple):
    """Each is `None` if it was not needed."""

    x: Tensor | None
    grid: Tensor | None


def grid_sample(
    x: TensorLike, grid: TensorLike, *, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool = False
) -> Tensor:
    """Sample `[N, C, H, W]` at the points of `grid`, `[N, h, w, 2]`, giving `[N, C, h, w]`; likewise in 3-D.

    A point is `(x, y)` or `(x, y, z)`, so the last axis comes first. -1 and 1 are the edges of the image or, with
    `align_corners`, the centres of its corner pixels. `mode` is "bilinear", "nearest" or, in 2-D, "bicubic".
    `padding_mode` is "zeros", "border" or "reflection".

    >>> grid_sample([[[[2.0, 4.0]]]], [[[[0.0, 0.0], [1.0, 0.0]]]]).numpy().tolist()
    [[[[3.0, 2.0]]]]
    """
    x, grid = tensors(_FORWARD, x=x, grid=grid)
    options = Options(hashable(mode), hashable(padding_mode), as_alignment(_FORWARD, align_corners))
    return _plan(x._runtime, x._layout, grid._layout, options)(x, grid)


def grid_sample_backward(
    x: TensorLike,
    grid: TensorLike,
    grad: TensorLike,
    *,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
    needs: Sequence[bool] = (True, True),
) -> GridSampleGradients:
    """The gradients of `grid_sample` for `x` and `grid`, in their shapes, given `grad`, that of its result.

    `needs` says which to compute. Both have the same bits in every run.

    >>> grads = grid_sample_backward([[[[2.0, 4.0]]]], [[[[0.0, 0.0]]]], [[[[1.0]]]], padding_mode="border")
    >>> grads.x.numpy().tolist(), grads.grid.numpy().tolist()
    ([[[[0.5, 0.5]]]], [[[[2.0, 0.0]]]])
    """
    wanted = checked_needs(_BACKWARD, needs, GridSampleGradients._fields)
    x, grid, grad = tensors(_BACKWARD, x=x, grid=grid, grad=grad)
    options = Options(hashable(mode), hashable(padding_mode), as_alignment(_BACKWARD, align_corners))
    layouts, step = _plan_backward(x._runtime, x._layout, grid._layout, grad._layout, options, wanted)
    gradients = GridSampleGradients(*allocated(x._runtime, layouts))
    step((x, grid, grad, *gradients))
    return gradients


def _check(operator: str, x: Metadata, grid: Metadata, options: Options) -> None:
    float_type(operator, x=x, grid=grid)
    rank = x.ndim - 2
    if rank not in (2, 3):
        raise ShapeError(f"{operator}: x must be [N, C, H, W] or [N, C, D, H, W], but its shape is {x.shape}")
    check_image(operator, x, rank)
    if grid.ndim != x.ndim or (grid.shape[0], grid.shape[-1]) != (x.shape[0], rank):
        wanted = f"[{x.shape[0]}, {'d, ' * (rank == 3)}h, w, {rank}]"
        raise ShapeError(f"{operator}: grid must be {wanted} for x of shape {x.shape}, but its shape is {grid.shape}")
    modes = [mode for mode in TAPS if rank == 2 or mode != "bicubic"]
    choices: list[tuple[str, Any, Sequence[str]]] = [
        (f"mode in {rank}-D", options.mode, modes),
        ("padding_mode", options.padding_mode, PADDING_MODES),
    ]
    for name, given, allowed in choices:
        if given not in allowed:
            raise OptionError(f"{operator}: {name} must be one of {', '.join(map(repr, allowed))}; got {given!r}")


@functools.lru_cache(maxsize=PLANS)
def _plan(runtime: Runtime, x: Metadata, grid: Metadata, options: Options) -> Plan:
    _check(_FORWARD, x, grid, options)
    out = resized_like(runtime, _FORWARD, x, grid.shape[1:-1])
    return Plan(runtime, out, plan_forward(runtime, x, grid, out, options))


@functools.lru_cache(maxsize=PLANS)
def _plan_backward(
    runtime: Runtime, x: Metadata, grid: Metadata, grad: Metadata, options: Options, needs: tuple[bool, ...]
) -> tuple[Sequence[Metadata | None], Step]:
    _check(_BACKWARD, x, grid, options)
    check_image_grad(_BACKWARD, x, grad, grid.shape[1:-1])
    x_grad, grid_grad = image_like(x, x.shape) if needs[0] else None, dense(grid.shape, x.dtype) if needs[1] else None
    runtime._check_size(_BACKWARD, x_grad, grid_grad)
    return (x_grad, grid_grad), plan_backward(runtime, x, grid, grad, x_grad, grid_grad, options)
