"""The sums of a CPU's products, which stay in registers."""

from collections.abc import Callable, Sequence

from ruda.dnn._attention.tile_ops import masked_product
from ruda.kernels.dsl import RegisterTile, Value, where
from ruda.kernels.skeletons.pairs import Steps

# Gives a sum plus the product of two factors.
Add = Callable[[Value, Value, Value], Value]


def column_runs(width: int, step: int) -> list[tuple[int, int, int]]:
    """Cuts `width` columns into loops, each with a start, a stop and the columns of a trip, at most `step`.

    A few last columns would wait on the latency of their sums, so they share two trips evenly with those before.
    """
    rest = width % step
    shares = width > step and 0 < rest < step // 2 and (step + rest) % 2 == 0
    whole, last = (width - rest - step, (step + rest) // 2) if shares else (width - rest, rest)
    return [run for run in ((0, whole, step), (whole, width, last)) if run[0] < run[1]]


def clear(acc: RegisterTile) -> None:
    for row in range(acc.rows):
        for v in range(acc.vectors):
            acc[row, v] = 0


def add_masked(steps: Steps, total: Value, p: Value, element: Value) -> Value:
    """`steps.add`, but for the terms whose `p` is `MASKED`."""
    if not steps.are_pairs:
        return total + masked_product(p, element)
    first, second = (where(p & half == half & 0x80008000, 0, element & half) for half in (0xFFFF, 0xFFFF0000))
    return steps.add(total, p, first | second)


def add_outer(acc: RegisterTile, scalars: Sequence[Value], vectors: Sequence[Value], add: Add) -> None:
    for row, scalar in enumerate(scalars):
        for v, value in enumerate(vectors):
            acc[row, v] = add(acc[row, v], scalar, value)
