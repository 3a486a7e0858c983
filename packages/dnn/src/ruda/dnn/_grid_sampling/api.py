"""`grid_sample` and its gradients."""

from collections.abc import Sequence
from typing import NamedTuple

from ruda.core import Metadata, OptionError, ShapeError
from ruda.core.arguments import checked_needs
from ruda.core.metadata import dense
from ruda.dnn._grid_sampling.plan import emit_backward, emit_forward
from ruda.dnn._grid_sampling.points import PADDING_MODES, TAPS, Options
from ruda.dnn._operands import as_alignment, check_image, check_image_grad, float_type, resized_like
from ruda.kernels import Tensor, TensorLike, operator
from ruda.kernels.plan import Builder, Ref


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
    return _grid_sample(x, grid, (mode, padding_mode, align_corners))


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

    For that, one thread of a GPU adds up all the points that fall on a pixel, which is slow if most fall on a few.

    >>> grads = grid_sample_backward([[[[2.0, 4.0]]]], [[[[0.0, 0.0]]]], [[[[1.0]]]], padding_mode="border")
    >>> grads.x.numpy().tolist(), grads.grid.numpy().tolist()
    ([[[[0.5, 0.5]]]], [[[[2.0, 0.0]]]])
    """
    return GridSampleGradients(*_grid_sample_backward(x, grid, grad, (mode, padding_mode, align_corners), needs))


def _checked(operator: str, x: Metadata, grid: Metadata, how: tuple[str, str, bool]) -> Options:
    options = Options(*how[:2], as_alignment(operator, how[2]))
    float_type(operator, x=x, grid=grid)
    rank = x.ndim - 2
    if rank not in (2, 3):
        raise ShapeError(f"{operator}: x must be [N, C, H, W] or [N, C, D, H, W], but its shape is {x.shape}")
    check_image(operator, x, rank)
    if grid.ndim != x.ndim or (grid.shape[0], grid.shape[-1]) != (x.shape[0], rank):
        wanted = f"[{x.shape[0]}, {'d, ' * (rank == 3)}h, w, {rank}]"
        raise ShapeError(f"{operator}: grid must be {wanted} for x of shape {x.shape}, but its shape is {grid.shape}")
    modes = [mode for mode in TAPS if rank == 2 or mode != "bicubic"]
    for name, given, allowed in ((f"mode in {rank}-D", how[0], modes), ("padding_mode", how[1], PADDING_MODES)):
        if given not in allowed:
            raise OptionError(f"{operator}: {name} must be one of {', '.join(map(repr, allowed))}; got {given!r}")
    return options


@operator
def _grid_sample(plan: Builder, x: Ref, grid: Ref, how: tuple[str, str, bool]) -> Ref:
    options = _checked(plan.name, x, grid, how)
    out = resized_like(plan, x, grid.shape[1:-1])
    if out.size:
        emit_forward(plan, x, grid, out, options)
    return out


@operator
def _grid_sample_backward(
    plan: Builder, x: Ref, grid: Ref, grad: Ref, how: tuple[str, str, bool], needs: Sequence[bool]
) -> tuple[Ref | None, Ref | None]:
    needs_x, needs_grid = checked_needs(plan.name, needs, GridSampleGradients._fields)
    options = _checked(plan.name, x, grid, how)
    check_image_grad(plan.name, x, grad, grid.shape[1:-1])
    x_grad = resized_like(plan, x, x.shape[2:]) if needs_x else None
    grid_grad = plan.empty(dense(grid.shape, x.dtype)) if needs_grid else None
    emit_backward(plan, x, grid, grad, (x_grad, grid_grad), options)
    return x_grad, grid_grad
