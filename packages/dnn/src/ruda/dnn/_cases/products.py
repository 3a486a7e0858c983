"""Matrix products, solves and convolutions. Those of half types are large enough to use a device's tensor cores."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from ruda import dnn
from ruda.core import bfloat16, float16, float32, float64
from ruda.core.dtypes import DType
from ruda.dnn import ConvAlgorithm, Strategy, TileKind
from ruda.kernels.check import HALVES, SINGLE, SINGLE_AND_DOUBLE, Case, Operand, Timing, channels_last
from ruda.kernels.skeletons.gemm.tensor import is_offered

_einsum = partial(np.einsum, optimize=True)


def _windows(x: Any, weight: Any, stride: int, padding: int) -> Any:
    """`[N, groups, C / groups, h, w, kh, kw]`."""
    padded = np.pad(x, [(0, 0), (0, 0), (padding, padding), (padding, padding)])
    grouped = padded.reshape(len(x), -1, weight.shape[1], *padded.shape[2:])
    return np.lib.stride_tricks.sliding_window_view(grouped, weight.shape[2:], (3, 4))[:, :, :, ::stride, ::stride]


def _by_group(x: Any, axis: int, groups: int) -> Any:
    return x.reshape(*x.shape[:axis], groups, -1, *x.shape[axis + 1 :])


def _conv(x: Any, weight: Any, *, stride: int = 1, padding: int = 0, groups: int = 1) -> Any:
    out = _einsum("ngchwij,gocij->ngohw", _windows(x, weight, stride, padding), _by_group(weight, 0, groups))
    return out.reshape(len(x), -1, *out.shape[3:])


def _weight_gradient(x: Any, weight: Any, grad: Any, *, stride: int = 1, padding: int = 0, groups: int = 1) -> Any:
    sums = _einsum("ngchwij,ngohw->gocij", _windows(x, weight, stride, padding), _by_group(grad, 1, groups))
    return sums.reshape(weight.shape)


def _x_gradient(x: Any, weight: Any, grad: Any, *, stride: int = 1, padding: int = 0, groups: int = 1) -> Any:
    (batch, channels, height, width), (rows, columns) = x.shape, grad.shape[2:]
    taps = _einsum("ngohw,gocij->ijngchw", _by_group(grad, 1, groups), _by_group(weight, 0, groups))
    padded = np.zeros((batch, channels, height + 2 * padding, width + 2 * padding))
    for i, j in np.ndindex(weight.shape[2:]):
        padded[:, :, i::stride, j::stride][:, :, :rows, :columns] += taps[i, j].reshape(batch, channels, rows, columns)
    return padded[:, :, padding : padding + height, padding : padding + width]


def _conv_passes(problem: str, operands: Sequence[Operand], dtypes: Sequence[DType], **options: Any) -> Iterator[Case]:
    """`operands` are the image, the weight and the result's gradient."""
    for name, expected, count in (
        ("", _conv, 2),
        ("_x_backward", _x_gradient, 3),
        ("_weight_backward", _weight_gradient, 3),
    ):
        run = partial(getattr(dnn, f"conv2d{name}"), **options)
        yield Case(f"dnn.conv2d{name}", problem, operands[:count], run, partial(expected, **options), dtypes)


def _forced(algorithm: ConvAlgorithm, tile_kind: TileKind, capabilities: range, dtype: DType) -> Case:
    strategy = Strategy(algorithm, tile_kind)
    return Case(
        "dnn.matmul",
        f"{algorithm.value} {tile_kind.value}, 264×328 by 328×136",
        [(264, 328), (328, 136)],
        partial(dnn.matmul, strategy=strategy),
        np.matmul,
        [dtype],
        suits=lambda limits: limits.capability in capabilities and is_offered(strategy, limits.capability),
    )


MATMUL = [
    Case(
        "dnn.matmul",
        "259×333 by 333×197",
        [(259, 333), (333, 197)],
        dnn.matmul,
        np.matmul,
        (float32, *HALVES, float64),
        is_quick=True,
    ),
    Case("dnn.matmul", "aligned, 2 of 512×128 by 128×512", [(2, 512, 128), (2, 128, 512)], dnn.matmul, np.matmul),
    Case("dnn.matmul", "a long sum, 33×9001 by 9001×47", [(33, 9001), (9001, 47)], dnn.matmul, np.matmul),
    Case(
        "dnn.linear",
        "one row, 768 to 1031, with tanh",
        [(1, 768), lambda rng: rng.normal(0, 0.03, (1031, 768)), (1031,)],
        partial(dnn.linear, activation="tanh"),
        lambda x, weight, bias: np.tanh(x @ weight.T + bias),
        (float32, bfloat16),
    ),
    Case(
        "dnn.linear_backward",
        "197 rows, 136 to 264",
        [(197, 136), (264, 136), (197, 264)],
        dnn.linear_backward,
        lambda x, weight, grad: (grad @ weight, grad.T @ x, grad.sum(0)),
    ),
    Case(
        "dnn.solve_triangular",
        "2 of 131×131 for 67 columns",
        [lambda rng: np.eye(131) + rng.normal(0, 0.03, (2, 131, 131)), (2, 131, 67)],
        partial(dnn.solve_triangular, upper=False),
        lambda a, b: np.linalg.solve(np.tril(a), b),
    ),
]
_NHWC = [channels_last(2, 40, 19, 23), channels_last(72, 40, 3, 3), channels_last(2, 72, 19, 23)]
CONVOLUTION = [
    *_conv_passes(
        "3×3, stride 2, on 2×19×29×31", [(2, 19, 29, 31), (37, 19, 3, 3), (2, 37, 15, 16)], SINGLE, stride=2, padding=1
    ),
    *_conv_passes("3×3 on 2×40×19×23, channels last", _NHWC, [float16], padding=1),
    *_conv_passes(
        "depthwise 3×3 on 2×24×29×31", [(2, 24, 29, 31), (24, 1, 3, 3), (2, 24, 29, 31)], SINGLE, padding=1, groups=24
    ),
    Case(
        "dnn.conv2d",
        "Winograd, with a bias and ReLU, on 2×40×19×23",
        [*_NHWC[:2], (72,)],
        partial(dnn.conv2d, padding=1, activation="relu", strategy="winograd"),
        lambda x, weight, bias: np.maximum(_conv(x, weight, padding=1) + bias[:, None, None], 0),
    ),
    Case(
        "dnn.conv2d",
        "a 7×7 stem on 1×3×67×71",
        [(1, 3, 67, 71), (64, 3, 7, 7)],
        partial(dnn.conv2d, stride=2, padding=3),
        partial(_conv, stride=2, padding=3),
        SINGLE_AND_DOUBLE,
    ),
    Case(
        "dnn.conv_transpose2d",
        "col2im, 4×4, stride 2, on 2×37×15×17",
        [(2, 37, 15, 17), (37, 3, 4, 4)],
        partial(dnn.conv_transpose2d, stride=2, padding=1, strategy="col2im"),
        lambda x, weight: _x_gradient(np.empty((2, 3, 30, 34)), weight, x, stride=2, padding=1),
    ),
]
# TMA is left out, as it is from ruda's own choices: a fault in it can hang the GPU.
TENSOR_CORES = [
    _forced(ConvAlgorithm.SIMPLE_SYNC_CYCLIC, TileKind.CMMA, range(75, 1000), float16),
    _forced(ConvAlgorithm.SIMPLE_ASYNC_STRIDED, TileKind.MMA, range(80, 1000), bfloat16),
    _forced(ConvAlgorithm.SIMPLE_ASYNC_STRIDED, TileKind.WGMMA, range(90, 91), float16),
    Case(
        "dnn.matmul",
        "TF32, 264×328 by 328×136",
        [(264, 328), (328, 136)],
        partial(dnn.matmul, precision="tf32"),
        np.matmul,
        tolerance=lambda _: 1e-3,
        suits=lambda limits: limits.capability >= 80,
    ),
]
TIMINGS = [
    *(
        Timing(
            "dnn.matmul",
            dnn.matmul,
            lambda scale: [(128 * scale,) * 2] * 2,
            lambda scale: 2 * (128 * scale) ** 3,
            dtype,
        )
        for dtype in (float32, float16)
    ),
    Timing(
        "dnn.conv2d",
        partial(dnn.conv2d, padding=1),
        lambda scale: [(scale, 64, 28, 28), (64, 64, 3, 3)],
        lambda scale: 2 * scale * 64 * 28 * 28 * 64 * 9,
    ),
]
