"""Pooling, `interpolate`, `grid_sample` and deformable convolution."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ruda import dnn
from ruda.core import float16
from ruda.kernels.check import Case, channels_last

_POOL: dict[str, Any] = {"kernel_size": 3, "stride": 2, "padding": 1}


def _max_pool(x: Any, grad: Any) -> Any:
    output, indices = dnn.max_pool2d_with_indices(x, **_POOL)
    return output, dnn.max_pool2d_with_indices_backward(x, grad, indices, **_POOL)


def _expected_max_pool(x: Any, grad: Any) -> Any:
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=-np.inf)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::2, ::2].reshape(*grad.shape, 9)
    (n, c, row, column), tap, gradient = np.indices(grad.shape), windows.argmax(-1), np.zeros(x.shape)
    np.add.at(gradient, (n, c, 2 * row + tap // 3 - 1, 2 * column + tap % 3 - 1), grad)
    return windows.max(-1), gradient


def _averaging(size: int, count: int) -> Any:
    """The matrix of `_POOL`'s average along one axis."""
    return (abs(np.arange(size) - 2 * np.arange(count)[:, None]) <= 1) / 3


def _stretching(size: int, count: int) -> Any:
    """The matrix of linear interpolation along one axis."""
    centres = np.clip((np.arange(count) + 0.5) * size / count - 0.5, 0, size - 1)
    return np.maximum(1 - abs(np.arange(size) - centres[:, None]), 0)


def _separable(matrix: Any, x: Any, grad: Any) -> Any:
    down, across = map(matrix, x.shape[2:], grad.shape[2:])
    return down @ x @ across.T, down.T @ grad @ across


class _Bilinear:
    """`x`, `[N, C, H, W]`, at the points `rows` and `columns`, `[N, ...]`. Samples are `[N, ..., C]`."""

    def __init__(self, x: Any, rows: Any, columns: Any) -> None:
        self._x, self._rows, self._columns = np.moveaxis(x, 1, -1), rows, columns

    def _corners(self) -> Iterator[tuple[Any, Any, Any, Any]]:
        """Each corner's index and its weight, with that weight's derivatives by the row and by the column."""
        (_, height, width, _), batch = self._x.shape, np.indices(self._rows.shape)[0]
        for down, across in np.ndindex(2, 2):
            row, column = np.floor(self._rows).astype(int) + down, np.floor(self._columns).astype(int) + across
            inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
            a, b = (1 - abs(self._rows - row)) * inside, (1 - abs(self._columns - column)) * inside
            yield (batch, row % height, column % width), a * b, (2 * down - 1) * b, (2 * across - 1) * a

    def samples(self) -> Any:
        return sum(self._x[at] * weight[..., None] for at, weight, _, _ in self._corners())

    def gradients(self, grad: Any) -> tuple[Any, Any, Any]:
        x, rows, columns = np.zeros(self._x.shape), 0, 0
        for at, weight, by_row, by_column in self._corners():
            np.add.at(x, at, grad * weight[..., None])
            products = (grad * self._x[at]).sum(-1)
            rows, columns = rows + products * by_row, columns + products * by_column
        return np.moveaxis(x, -1, 1), rows, columns


def _off_pixels(rng: np.random.Generator, low: int, high: int, *shape: int) -> Any:
    """Coordinates that keep away from whole numbers, where their gradient jumps and so would depend on rounding."""
    return (rng.integers(16 * low, 16 * high, shape) + 0.5) / 16


def _expected_grid_sample(x: Any, grid: Any, grad: Any) -> Any:
    sizes = np.array(x.shape[:1:-1])
    columns, rows = np.moveaxis(((grid + 1) * sizes - 1) / 2, -1, 0)
    sampled = _Bilinear(x, rows, columns)
    image, by_row, by_column = sampled.gradients(np.moveaxis(grad, 1, -1))
    return np.moveaxis(sampled.samples(), -1, 1), image, np.stack([by_column, by_row], -1) * sizes / 2


def _deformable(x: Any, offset: Any, weight: Any, grad: Any) -> Any:
    return dnn.deform_conv2d(x, offset, weight), *dnn.deform_conv2d_backward(x, offset, weight, None, None, grad)[:3]


def _expected_deformable(x: Any, offset: Any, weight: Any, grad: Any) -> Any:
    i, j, row, column = np.indices((*weight.shape[2:], *grad.shape[2:]))
    down, across = (offset[:, first::2].reshape(len(x), *i.shape) for first in (0, 1))
    sampled = _Bilinear(x, row + i + down, column + j + across)
    samples = sampled.samples()
    image, *by_axis = sampled.gradients(np.einsum("nohw,ocij->nijhwc", grad, weight, optimize=True))
    return (
        np.einsum("nijhwc,ocij->nohw", samples, weight, optimize=True),
        image,
        np.stack(by_axis, 3).reshape(offset.shape),
        np.einsum("nijhwc,nohw->ocij", samples, grad, optimize=True),
    )


POOLING = [
    Case(
        "dnn.max_pool2d_with_indices_backward",
        "3×3, stride 2, on 2×19×57×61",
        [(2, 19, 57, 61), (2, 19, 29, 31)],
        _max_pool,
        _expected_max_pool,
    ),
    Case(
        "dnn.avg_pool2d_backward",
        "3×3, stride 2, on 2×40×29×31, channels last",
        [channels_last(2, 40, 29, 31), channels_last(2, 40, 15, 16)],
        lambda x, grad: (dnn.avg_pool2d(x, **_POOL), dnn.avg_pool2d_backward(x, grad, **_POOL)),
        lambda x, grad: _separable(_averaging, x, grad),
        [float16],
    ),
]
SAMPLING = [
    Case(
        "dnn.interpolate_backward",
        "bilinear, 2×19×15×17 to 29×41",
        [(2, 19, 15, 17), (2, 19, 29, 41)],
        lambda x, grad: (
            dnn.interpolate(x, (29, 41), mode="bilinear"),
            dnn.interpolate_backward(x, grad, mode="bilinear"),
        ),
        lambda x, grad: _separable(_stretching, x, grad),
    ),
    Case(
        "dnn.grid_sample_backward",
        "2×19×16×16 at 29×31 points",
        [(2, 19, 16, 16), lambda rng: (2 * _off_pixels(rng, -2, 17, 2, 29, 31, 2) + 1) / 16 - 1, (2, 19, 29, 31)],
        lambda x, grid, grad: (dnn.grid_sample(x, grid), *dnn.grid_sample_backward(x, grid, grad)),
        _expected_grid_sample,
    ),
    Case(
        "dnn.deform_conv2d_backward",
        "3×3 on 2×19×15×17",
        [(2, 19, 15, 17), lambda rng: _off_pixels(rng, -2, 2, 2, 18, 13, 15), (37, 19, 3, 3), (2, 37, 13, 15)],
        _deformable,
        _expected_deformable,
    ),
]
