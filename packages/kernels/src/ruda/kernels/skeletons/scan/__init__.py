"""The scan skeleton: the running combination of each line of an array, in linear work.

When there are too few lines to fill the device, they are cut into chunks. One kernel finds each chunk's total, a
smaller scan turns those into what precedes each chunk, and another kernel scans the chunks from there.
"""

import operator

from ruda.core import Metadata
from ruda.core.dtypes import DType
from ruda.core.metadata import dense, memory_order, merge_axes, select_axes
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels.dsl.intrinsics import wrapping
from ruda.kernels.dsl.teams import Element
from ruda.kernels.skeletons.axes import ceil_div
from ruda.kernels.skeletons.scan import cpu, gpu
from ruda.kernels.skeletons.scan.encoding import Encoding
from ruda.kernels.skeletons.scan.layout import Monoid, Scan
from ruda.kernels.skeletons.scan.shortcuts import PlainProducts, PlainSums
from ruda.kernels.skeletons.steps import Step, in_order, picking, with_scratch
from ruda.kernels.skeletons.summation import NEUTRAL_ZERO

__all__ = ["Encoding", "Monoid", "PlainProducts", "PlainSums", "addition", "plan_scan"]


def _add(a: Element, b: Element) -> Element:
    return (wrapping(operator.add)(a[0], b[0]),)


def addition(dtype: DType) -> Monoid:
    return Monoid(_add, (NEUTRAL_ZERO if dtype.kind == "f" else 0,), dtype, is_sum=True)


def _plan(scan: Scan) -> Step:
    schedule = cpu if scan.runtime.schedule == "cpu" else gpu
    spread, chunk = schedule.choose(scan)

    def launch(totals: Metadata | None, seeds: Metadata | None) -> Step:
        step: Step = schedule.plan(scan, scan.problem(spread.along, chunk, totals, seeds), spread)
        return step

    if chunk >= scan.length:
        return launch(None, None)
    last, count = scan.x.ndim - 1, len(scan.monoid.identity)
    order = None if spread.along else (last, *range(last))
    totals = dense((*scan.x.shape[:-1], ceil_div(scan.length, chunk)), scan.monoid.dtype, order)

    stored = scan.monoid.stored_parts
    x, out = range(stored), range(stored, 2 * stored)
    found, seeds = (range(2 * stored + n * count, 2 * stored + (n + 1) * count) for n in (0, 1))
    on_states = scan.monoid._replace(parts=None, shortcut=None)
    of_states = plan_scan(scan.runtime, on_states, totals, totals, last, exclusive=True)
    steps = in_order(
        picking(launch(totals, None), *x, *found),
        picking(of_states, *found, *seeds),
        picking(launch(None, totals), *x, *out, *seeds),
    )
    return with_scratch(scan.runtime, steps, *[totals] * (2 * count))


def plan_scan(
    runtime: Runtime, monoid: Monoid, x: Metadata, out: Metadata, axis: int, *,
    exclusive: bool = False, reverse: bool = False,
) -> Step:  # fmt: skip
    """The step takes an array for each part of `x`, then for each of `out`, which must not overlap them.

    In `reverse` the lines are walked from their ends, and `op` still gets what was met first on its left.
    """
    if not x.size:
        return in_order()
    others = [other for other in memory_order(x) if other != axis]
    outer, strides = merge_axes([x.shape[a] for a in others], (select_axes(each, others).strides for each in (x, out)))
    x, out = (
        layout._replace(shape=(*(outer or (1,)), x.shape[axis]), strides=(*(steps or (1,)), layout.strides[axis]))
        for layout, steps in zip((x, out), strides, strict=True)
    )
    return _plan(Scan(runtime, monoid, x, out, exclusive, reverse))
