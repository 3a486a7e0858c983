"""Sliding windows laid out as columns, their sums back into an image, unshuffling and unpooling."""

import functools
import math
from collections.abc import Sequence

from ruda import prim
from ruda.core import DTypeError, OptionError, ShapeError
from ruda.core.dtypes import int64
from ruda.core.metadata import dense
from ruda.kernels import Tensor, arange, zeros
from ruda.torch._aten.embeddings import require_below
from ruda.torch._aten.reductions import axis_of, lifted
from ruda.torch._dispatch import native
from ruda.torch._layouts import empty_tensor, image
from ruda.torch._tensors import viewed


def _window_counts(size: Sequence[int], *window: list[int]) -> list[int]:
    """How many windows fit along each axis. `window` is the kernel size, the dilation, the padding and the stride."""
    kernel, dilation, padding, stride = window
    if {len(size), *map(len, window)} != {2} or min(*kernel, *dilation, *stride) < 1 or min(padding) < 0:
        raise OptionError(
            f"kernel_size, dilation, padding and stride must be pairs, positive but for padding: {window}"
        )
    counts = [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, d, p, s in zip(size, *window, strict=True)]
    if min(counts) < 1:
        raise ShapeError(f"no window of kernel_size {kernel} and dilation {dilation} fits an image of size {size}")
    return counts


@native("im2col")
def im2col(x: Tensor, kernel: list[int], dilation: list[int], padding: list[int], stride: list[int]) -> Tensor:
    if x.ndim not in (3, 4) or 0 in x.shape[-3:]:
        raise ShapeError(f"expected 3 or 4 axes, of which only the batch may be empty, but the shape is {x.shape}")
    counts = _window_counts(x.shape[-2:], kernel, dilation, padding, stride)
    x = prim.pad(x, [(0, 0)] * (x.ndim - 2) + [(p, p) for p in padding]) if any(padding) else x
    steps = [step * apart for steps in (dilation, stride) for step, apart in zip(steps, x.strides[-2:], strict=True)]
    windows = viewed(x, x.layout._replace(shape=(*x.shape[:-2], *kernel, *counts), strides=(*x.strides[:-2], *steps)))
    return windows.reshape(*x.shape[:-3], x.shape[-3] * math.prod(kernel), math.prod(counts))


def _window_indices(like: Tensor, shape: tuple[int, int], steps: tuple[int, int]) -> Tensor:
    """The matrix of `i * steps[0] + j * steps[1]`, as a view of one vector."""
    last = sum((n - 1) * step for n, step in zip(shape, steps, strict=True))
    return arange(max(last + 1, 0), runtime=like.runtime).as_strided(shape, steps)


@native("col2im")
def col2im(columns: Tensor, size: list[int], *window: list[int]) -> Tensor:
    (kernel, dilation, padding, stride), counts = window, _window_counts(size, *window)
    if columns.ndim not in (2, 3) or 0 in columns.shape[-2:] or min(size) < 1:
        raise ShapeError(
            f"expected 2 or 3 axes, of which only the batch may be empty, but the shape is {columns.shape}"
        )
    channels, rest = divmod(columns.shape[-2], math.prod(kernel))
    if rest or columns.shape[-1] != math.prod(counts):
        raise ShapeError(f"{counts} windows of kernel_size {kernel} do not give an input of shape {columns.shape}")
    planes = *columns.shape[:-2], channels
    sums = zeros((*planes, size[0] + 2 * padding[0], size[1] + 2 * padding[1]), columns.dtype, runtime=columns.runtime)
    ys, xs = (_window_indices(columns, (kernel[i], counts[i]), (dilation[i], stride[i])) for i in range(2))
    key = ..., ys[:, None, :, None], xs[:, None, :]
    prim.index_put(sums, key, columns.reshape(*planes, *kernel, *counts), accumulate=True)
    return sums[..., padding[0] : padding[0] + size[0], padding[1] : padding[1] + size[1]]


@native("unfold_backward")
def unfold_backward(grad: Tensor, shape: list[int], dim: int, size: int, step: int) -> Tensor:
    if step < 1:
        raise OptionError(f"step must be positive, got {step}")
    out = zeros(shape, grad.dtype, runtime=grad.runtime)
    axis, windows = axis_of(out, dim), grad if shape else grad[None]
    windows = windows.permute(*range(axis + 1), windows.ndim - 1, *range(axis + 1, windows.ndim - 1))
    if windows.size:
        indices = _window_indices(grad, (windows.shape[axis], size), (step, 1))
        prim.index_add(lifted(out), indices, windows, axis, out=lifted(out))
    return out


@native("pixel_unshuffle", None)
def pixel_unshuffle(x: Tensor, factor: int) -> Tensor:
    if x.ndim < 3 or factor < 1 or x.shape[-2] % factor or x.shape[-1] % factor:
        raise ShapeError(f"needs 3 or more axes, and a positive factor of the last two; got {x.shape} and {factor}")
    *batch, channels, height, width = *x.shape[:-2], x.shape[-2] // factor, x.shape[-1] // factor
    shape, n = (*batch, channels * factor**2, height, width), len(batch)
    out = empty_tensor(dense(shape, x.dtype, image(0)(shape, [x])))
    blocks = x.reshape(*batch, channels, height, factor, width, factor).permute(
        *range(n + 1), n + 2, n + 4, n + 1, n + 3
    )
    out.reshape(blocks.shape)[...] = blocks
    return out


def _unpool(rank: int, x: Tensor, indices: Tensor, size: list[int]) -> Tensor:
    if indices.dtype != int64:
        raise DTypeError(f"indices must be int64, got {indices.dtype}")
    if x.ndim not in (rank + 1, rank + 2) or 0 in x.shape[1:] or indices.shape != x.shape:
        wanted = f"{rank + 1} or {rank + 2} axes, of which only the first may be empty"
        raise ShapeError(f"input and indices need one shape of {wanted}; got {x.shape} and {indices.shape}")
    if len(size) != rank or min(size) < 0:
        raise ShapeError(f"output_size must be {rank} sizes that are not negative, got {size}")
    planes, area = x.shape[:-rank], math.prod(size)
    out = zeros((*planes, area), x.dtype, runtime=x.runtime)
    if out.size:
        flat = *planes, math.prod(x.shape[-rank:])
        prim.scatter(out, prim.clip(indices, 0, area - 1).reshape(flat), x.reshape(flat), -1, out=out)
        require_below(indices, area, "indices", out)
    return out.reshape(*planes, *size)


native("max_unpool2d")(functools.partial(_unpool, 2))


@native("max_unpool3d")
def max_unpool3d(x: Tensor, indices: Tensor, size: list[int], stride: list[int], padding: list[int]) -> Tensor:
    if (len(stride), len(padding)) != (3, 3) or min(stride) < 1:
        raise OptionError(f"stride and padding need three elements, and a positive stride; got {stride} and {padding}")
    return _unpool(3, x, indices, size)
