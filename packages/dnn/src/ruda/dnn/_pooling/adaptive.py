"""Adaptive average pooling."""

import functools
import operator as op
from collections.abc import Sequence
from typing import Any, TypeAlias

from ruda.core import Metadata
from ruda.core._metadata import image_like
from ruda.core._options import as_count, spread
from ruda.dnn._operands import PLANS, Plan, check_image, float_type, hashable
from ruda.kernels import Runtime, Tensor
from ruda.kernels._skeletons.rows import Row, plan_rows
from ruda.kernels._skeletons.window import Adaptive, Fold, Span, plan_window
from ruda.kernels._tensor.creation import TensorLike, tensors
from ruda.kernels.dsl import Value

OutputSize: TypeAlias = int | Sequence[int | None]


def adaptive_avg_pool1d(x: TensorLike, output_size: OutputSize) -> Tensor:
    """`adaptive_avg_pool2d` for `[N, C, L]`."""
    return _pool(1, x, output_size)


def adaptive_avg_pool2d(x: TensorLike, output_size: OutputSize) -> Tensor:
    """Average `[N, C, H, W]` down, or up, to `output_size`, in which None keeps a size.

    Output `i` of `n` covers the inputs from `floor(i * H / n)` up to `ceil((i + 1) * H / n)`.

    >>> adaptive_avg_pool2d([[[[1.0, 2.0], [3.0, 6.0]]]], 1).item()
    3.0
    """
    return _pool(2, x, output_size)


def adaptive_avg_pool3d(x: TensorLike, output_size: OutputSize) -> Tensor:
    """`adaptive_avg_pool2d` for `[N, C, D, H, W]`."""
    return _pool(3, x, output_size)


def _pool(rank: int, x: TensorLike, output_size: OutputSize) -> Tensor:
    operator = f"adaptive_avg_pool{rank}d"
    (x,) = tensors(operator, x=x)
    return _plan(x._runtime, operator, rank, x._layout, hashable(output_size))(x)


def _row_mean(row: Row) -> None:
    row.write(out=row.sum(lambda at: at.x) / row.length)


def _window_mean(total: Value, spans: Sequence[Span]) -> Value:
    return total / functools.reduce(op.mul, (span.stop - span.start for span in spans))


@functools.lru_cache(maxsize=PLANS)
def _plan(runtime: Runtime, operator: str, rank: int, x: Metadata, output_size: Any) -> Plan:
    float_type(operator, x=x)
    check_image(operator, x, rank)
    sizes = tuple(
        old if new is None else as_count(new, 0, operator, "output_size")
        for old, new in zip(x.shape[2:], spread(output_size, rank, operator, "output_size"), strict=True)
    )
    out = image_like(x, x.shape[:2] + sizes)
    if set(sizes) == {1}:
        return Plan(runtime, out, plan_rows(runtime, _row_mean, {"x": x, "out": out}, range(2, x.ndim)))
    windows = list(map(Adaptive.of, x.shape[2:], sizes))
    return Plan(runtime, out, plan_window(runtime, Fold(op.add, 0, _window_mean), x, out, windows))
