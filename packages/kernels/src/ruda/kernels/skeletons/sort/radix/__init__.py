"""Sorting long rows a digit at a time, from the lowest.

A pass counts each digit in each chunk of a row, scans the counts into the place where each chunk's share of a digit
goes, and moves the elements there in order.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ruda.core import Metadata
from ruda.core.dtypes import bool_, int32, int64, uint64
from ruda.core.metadata import dense
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels.dsl.arguments import array, fixed, index, size
from ruda.kernels.skeletons.axes import Divisor, ceil_div
from ruda.kernels.skeletons.scan import addition, plan_scan
from ruda.kernels.skeletons.sort.order import Order, key_type
from ruda.kernels.skeletons.sort.radix import cpu, gpu
from ruda.kernels.skeletons.sort.radix.passes import Pass, Positions
from ruda.kernels.skeletons.steps import Step, in_order, picking, with_scratch
from ruda.kernels.skeletons.streams import as_bits


def plan_radix(
    runtime: Runtime, x: Metadata, descending: bool, values: Metadata | None, indices: Metadata | None, bits: int
) -> Step:
    """Sort each row by the lowest `bits` of its keys. The step takes `[x, values, indices]`."""
    (rows, length), is_cpu = x.shape, runtime.schedule == "cpu"
    counter = int32 if length < 2**31 else int64
    tiling = cpu.tiling(runtime, x) if is_cpu else gpu.tiling(runtime, x, counter, indices is not None)
    passes, chunks = ceil_div(bits, tiling.digit_bits), ceil_div(length, tiling.chunk)
    packs = is_cpu and indices is not None and passes > 1 and x.dtype.itemsize <= 4 and counter == int32
    keys, held = dense(x.shape, uint64 if packs else as_bits(x).dtype), dense(x.shape, counter)
    counts = dense((rows, chunks << tiling.digit_bits), counter)
    scratch: list[Metadata] = []

    def new(layout: Metadata, is_used: bool = True) -> int:
        scratch.append(layout if is_used else dense((1,), layout.dtype))
        return 3 + len(scratch)

    # Passes alternate between two arrays, so that the last one ends in the first.
    counted, starts = new(counts), new(counts)
    # Only the last pass writes the indices, so until then their memory serves as one of the two.
    borrowed = None if indices is None else keys if packs else held
    borrowed_place = 3
    key_places = borrowed_place if packs else new(keys, passes > 2) if values is None else 1, new(keys, passes > 1)
    held_places = () if indices is None or packs else (borrowed_place, new(held, passes > 1))
    scan = picking(plan_scan(runtime, addition(counter), counts, counts, 1, exclusive=True), counted, starts)
    grid, constants = (runtime, rows * chunks, tiling.group, 200.0 * x.size), tiling.constants
    steps: list[Step] = []
    for number in range(passes):
        side, is_last = (passes - 1 - number) % 2, number == passes - 1
        source, layout = (key_places[1 - side], keys) if number else (0, as_bits(x))
        step = Pass(
            Order.of(x.dtype, descending), array(source, layout), array(counted, counts), index(layout.strides[0]),
            size(length), size(tiling.chunk), Divisor.of(chunks),
            fixed(number * tiling.digit_bits, key_type(x.dtype)), 1 << tiling.digit_bits,
        )  # fmt: skip
        steps += [(cpu.count_digits_cpu if is_cpu else gpu.count_digits_gpu)._bind(*grid, step=step, **constants), scan]
        step, target, positions = replace(step, counts=array(starts, counts)), array(key_places[side], keys), None
        if indices is not None and not packs:
            flags = (fixed(flag, bool_) for flag in (not number, is_last, values is not None or not is_last))
            moved = array(held_places[1 - side], held), array(held_places[side], held)
            positions = Positions(*moved, array(2, indices), *flags)
        if packs and not number:
            steps.append(cpu.pack_by_digit_cpu._bind(*grid, step=step, packed=target, **constants))
        elif packs and is_last and indices is not None:
            results = {"values": None if values is None else array(1, as_bits(values)), "indices": array(2, indices)}
            steps.append(cpu.unpack_by_digit_cpu._bind(*grid, step=step, **results, **constants))
        else:
            move = cpu.move_by_digit_cpu if is_cpu else gpu.move_by_digit_gpu
            steps.append(move._bind(*grid, step=step, values=target, positions=positions, **constants))
    sort = with_scratch(runtime, in_order(*steps), *scratch)

    def run(arrays: Sequence[Any]) -> None:
        lent = arrays[2]
        if borrowed is not None:
            lent = lent._view(borrowed._replace(offset=lent._offset * int64.itemsize // borrowed.dtype.itemsize))
        sort((*arrays[:3], lent))

    return run
