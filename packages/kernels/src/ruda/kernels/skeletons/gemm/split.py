"""Split K: work-groups each sum a part of K, and a second launch adds the parts in order."""

from __future__ import annotations

from dataclasses import dataclass

from ruda.core.metadata import dense
from ruda.kernels.dsl import (
    Value,
    barrier,
    constant,
    device,
    group_id,
    group_size,
    kernel,
    local_array,
    local_id,
    minimum,
    unrolled,
    where,
)
from ruda.kernels.dsl.arguments import on_host, pointer, ref_of, size
from ruda.kernels.plan import Builder
from ruda.kernels.skeletons.axes import Axes, Index, Shape, ceil_div, cpu_lanes, cpu_share, gpu_group, round_up
from ruda.kernels.skeletons.gemm.epilogue import Placement
from ruda.kernels.skeletons.gemm.product import Product

MOST_BYTES = 2**25
# Rows of partial sums start on a multiple of this, so that a GPU can store them in vectors.
_ROW_MULTIPLE = 4
_PARTS_AT_ONCE = 64
_LOADS_AT_ONCE, _TEAM = 4, 16
# Parts that are there only for accuracy are kept this few, and this small in all.
_ACCURATE_PARTS, _ACCURATE_BYTES = 2**12, 2**23


@dataclass(frozen=True)
class Split:
    """Each of `parts` sums `k_per_part` steps of K. The batch of `partials` counts parts, then batches."""

    partials: Placement
    parts: Value
    k_per_part: Value

    @staticmethod
    def of(plan: Builder, product: Product, parts: int, multiple: int) -> Split:
        batches, rows, columns, k = product.sizes()
        layout = dense((parts * batches, rows, round_up(columns, _ROW_MULTIPLE)), product.dtype)
        planes, lines = (Axes.coarse((2,), (stride,)) for stride in layout.strides[:2])
        partials = Placement(pointer(plan.empty(layout)), planes, lines, Axes.of((2,), (1,)))
        return Split(partials, size(parts), size(round_up(ceil_div(k, parts), multiple)))

    def at(self, product: Product, part: Index, batch: Index, row: Index, column: Index) -> Index:
        return self.partials.at(part * product.batches + batch, row, column)[0]


def fits(product: Product, parts: int) -> bool:
    batches, rows, columns, _ = product.sizes()
    return parts * batches * rows * round_up(columns, _ROW_MULTIPLE) * product.dtype.itemsize <= MOST_BYTES


def parts_for_accuracy(product: Product, terms: int) -> int:
    """As many parts as keep each to so many terms, while they cost little. A running sum's error grows with it."""
    batches, rows, columns, k = product.sizes()
    each = max(batches * rows * round_up(columns, _ROW_MULTIPLE), 1) * product.dtype.itemsize
    return max(min(ceil_div(k, terms), _ACCURATE_PARTS, _ACCURATE_BYTES // each), 1)


@device
def _merge(product: Product, split: Split, batch: Index, row: Index, column: Index, lanes: int) -> None:
    total = constant(0, product.dtype, lanes)
    for first in range(0, split.parts, _PARTS_AT_ONCE):
        some = constant(0, product.dtype, lanes)
        for part in range(first, minimum(first + _PARTS_AT_ONCE, split.parts)):
            some += split.partials.data.load(split.at(product, part, batch, row, column), lanes)
        total += some
    product.epilogue.finish(batch, row, column, total)


@kernel(distinct_buffers=True)
def gemm_merge_cpu(product: Product, split: Split, lines: Shape, share: Value, lanes: int) -> None:
    for line in range(group_id() * share, minimum((group_id() + 1) * share, product.batches * product.rows)):
        batch, row = lines.coordinates(line)
        for first in range(0, product.columns, lanes):
            if (first + lanes <= product.columns) & product.epilogue.is_regular(first, lanes):
                _merge(product, split, batch, row, first, lanes)
            else:
                for column in range(first, minimum(first + lanes, product.columns)):
                    _merge(product, split, batch, row, column, 1)


@kernel(distinct_buffers=True)
def gemm_merge_gpu(product: Product, split: Split, outputs: Shape, lanes: int, team: int) -> None:
    """A `team` of threads shares each vector of outputs, so that a small result with many parts fills the device."""
    across = group_size() // team
    member, slot = divmod(local_id(), across)
    batch, row, pack = outputs.coordinates(group_id() * across + slot)
    total = constant(0, product.dtype, lanes)
    if batch < product.batches:
        for first in range(member, split.parts, team * _LOADS_AT_ONCE):
            some = constant(0, product.dtype, lanes)
            for step in unrolled(_LOADS_AT_ONCE):
                part = first + step * team
                at = split.at(product, minimum(part, split.parts - 1), batch, row, pack * lanes)
                some += where(part < split.parts, split.partials.data.load(at, lanes, aligned=lanes > 1), 0)
            total += some
    if team > 1:
        totals = local_array(product.dtype, group_size() * lanes)
        totals.store(local_id() * lanes, total, aligned=lanes > 1)
        barrier()
        if member == 0:
            for other in range(1, team):
                total += totals.load((other * across + slot) * lanes, lanes, aligned=lanes > 1)
    if (batch < product.batches) & (member == 0):
        product.epilogue.finish(batch, row, pack * lanes, total, aligned=True)


def emit_merge(plan: Builder, product: Product, split: Split) -> None:
    """Add up the partial sums, and finish them with the epilogue."""
    runtime = plan.runtime
    (batches, rows, columns, _), partials = product.sizes(), ref_of(split.partials.data)
    if runtime.schedule == "cpu":
        share = cpu_share(runtime, batches * rows, 2**14 * batches * rows // max(partials.size, 1))
        plan.launch(
            gemm_merge_cpu,
            ceil_div(batches * rows, share),
            1,
            partials.size,
            product=product,
            split=split,
            lines=Shape.of((batches, rows)),
            share=size(share),
            lanes=cpu_lanes(runtime, product.dtype),
        )
    else:
        group = gpu_group(runtime)
        lanes = _ROW_MULTIPLE if columns % _ROW_MULTIPLE == 0 and product.epilogue.is_aligned(_ROW_MULTIPLE) else 1
        team = min(_TEAM, group) if on_host(split.parts) > 2 * _TEAM else 1
        plan.launch(
            gemm_merge_gpu,
            ceil_div(batches * rows * columns // lanes * team, group),
            group,
            partials.size,
            product=product,
            split=split,
            outputs=Shape.of((batches, rows, columns // lanes)),
            lanes=lanes,
            team=team,
        )
