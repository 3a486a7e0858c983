"""The scan skeleton: the running combination of each line of an array, in linear work.

When there are too few lines to fill the device, they are cut into chunks. One kernel finds each chunk's total, a
smaller scan turns those into what precedes each chunk, and another kernel scans the chunks from there. Along a
GPU's lines that kernel combines the earlier totals itself, so there are two launches. One would need each work-group to
wait for those before it, which OpenCL does not promise to run meanwhile.
"""

import operator
from collections.abc import Sequence

from ruda.core.dtypes import DType
from ruda.core.metadata import dense, memory_order, merge_axes, select_axes
from ruda.kernels.dsl.intrinsics import wrapping
from ruda.kernels.dsl.teams import Element
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.axes import ceil_div
from ruda.kernels.skeletons.scan import cpu, gpu
from ruda.kernels.skeletons.scan.encoding import Encoding
from ruda.kernels.skeletons.scan.layout import Monoid, Scan
from ruda.kernels.skeletons.scan.shortcuts import PlainProducts, PlainSums
from ruda.kernels.skeletons.summation import NEUTRAL_ZERO

__all__ = ["Encoding", "Monoid", "PlainProducts", "PlainSums", "addition", "emit_scan"]


def _add(a: Element, b: Element) -> Element:
    return (wrapping(operator.add)(a[0], b[0]),)


def addition(dtype: DType) -> Monoid:
    """Sums in `dtype`: integers wrap around, and the rounding errors of floats are compensated."""
    return Monoid(_add, (NEUTRAL_ZERO if dtype.kind == "f" else 0,), dtype, is_sum=True)


def _emit(plan: Builder, scan: Scan) -> None:
    schedule, monoid = cpu if plan.runtime.schedule == "cpu" else gpu, scan.monoid
    spread, chunk = schedule.choose(scan)
    seeds: list[Ref] = []
    if chunk < scan.length:
        last = scan.x.ndim - 1
        order = None if spread.along or schedule is gpu else (last, *range(last))
        layout = dense((*scan.x.shape[:-1], ceil_div(scan.length, chunk)), monoid.dtype, order)
        totals, seeds = ([plan.empty(layout) for _ in monoid.identity] for _ in range(2))
        schedule.emit(plan, scan, scan.problem(spread.along, chunk, totals=totals), spread)
        if spread.along and schedule is gpu:
            seeds = totals
        else:
            emit_scan(plan, monoid._replace(parts=None, shortcut=None), totals, seeds, last, exclusive=True)
    schedule.emit(plan, scan, scan.problem(spread.along, chunk, seeds=seeds), spread)


def emit_scan(
    plan: Builder,
    monoid: Monoid,
    x: Ref | Sequence[Ref],
    out: Ref | Sequence[Ref],
    axis: int,
    *,
    exclusive: bool = False,
    reverse: bool = False,
) -> None:
    """`out` gets the running combination of `x` along `axis`, and must not overlap it.

    If an element has several parts, both are sequences with a view for each, all with the same strides. In `reverse`
    the lines are walked from their ends, and `op` still gets what was met first on its left.
    """
    sources, targets = ([each] if isinstance(each, Ref) else each for each in (x, out))
    first, parts = sources[0], (*sources, *targets)
    if not first.size:
        return
    others = [other for other in memory_order(first) if other != axis]
    outer, strides = merge_axes([first.shape[a] for a in others], (select_axes(part, others).strides for part in parts))
    lines = [
        part._replace(shape=(*(outer or (1,)), first.shape[axis]), strides=(*(steps or (1,)), part.strides[axis]))
        for part, steps in zip(parts, strides, strict=True)
    ]
    _emit(plan, Scan(plan.runtime, monoid, lines[: len(sources)], lines[len(sources) :], exclusive, reverse))
