"""Sorting long rows a digit at a time, from the lowest.

A pass counts each digit in each chunk of a row, scans the counts into the offset where each chunk's share of a digit
goes, and moves the elements there in order.
"""

from dataclasses import replace

from ruda.core import Metadata
from ruda.core.dtypes import bool_, int32, int64, uint64
from ruda.core.metadata import dense
from ruda.kernels.dsl.arguments import fixed, index, pointer, size
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.axes import Divisor, ceil_div
from ruda.kernels.skeletons.scan import addition, emit_scan
from ruda.kernels.skeletons.sort.order import Order, Sort, key_type
from ruda.kernels.skeletons.sort.radix import cpu, gpu
from ruda.kernels.skeletons.sort.radix.passes import Pass, Positions
from ruda.kernels.skeletons.streams import as_bits


def _borrowed(indices: Ref, layout: Metadata) -> Ref:
    """Only the last pass writes the indices, so until then their memory serves as scratch."""
    return indices.view(layout._replace(offset=indices.offset * int64.itemsize // layout.dtype.itemsize))


def emit_radix(plan: Builder, sort: Sort, bits: int) -> None:
    """Sort each row by the lowest `bits` of its keys."""
    runtime, (x, values, indices, descending) = plan.runtime, sort
    (rows, length), is_cpu = x.shape, runtime.schedule == "cpu"
    counter = int32 if length < 2**31 else int64
    tiling = (cpu if is_cpu else gpu).tiling(runtime, x)
    passes, chunks = ceil_div(bits, tiling.digit_bits), ceil_div(length, tiling.chunk)
    packs = is_cpu and indices is not None and passes > 1 and x.dtype.itemsize <= 4 and counter == int32
    key_layout, held_layout = dense(x.shape, uint64 if packs else as_bits(x).dtype), dense(x.shape, counter)
    counts, starts = (plan.empty(dense((rows, chunks << tiling.digit_bits), counter)) for _ in range(2))

    def scratch(layout: Metadata, is_used: bool) -> Ref:
        return plan.empty(layout if is_used else dense((1,), layout.dtype))

    # Passes alternate between two arrays, so that the last one ends in the first.
    if packs and indices is not None:
        keys = [_borrowed(indices, key_layout)]
    else:
        keys = [scratch(key_layout, passes > 2) if values is None else as_bits(values)]
    keys.append(scratch(key_layout, passes > 1))
    held = [] if indices is None or packs else [_borrowed(indices, held_layout), scratch(held_layout, passes > 1)]
    grid, constants = (rows * chunks, tiling.group, 200.0 * x.size), tiling.constants
    for number in range(passes):
        side, is_last = (passes - 1 - number) % 2, number == passes - 1
        source = keys[1 - side] if number else as_bits(x)
        step = Pass(
            order=Order.of(x.dtype, descending),
            x=pointer(source),
            counts=pointer(counts),
            stride=index(source.strides[0]),
            length=size(length),
            chunk=size(tiling.chunk),
            chunks=Divisor.of(chunks),
            shift=fixed(number * tiling.digit_bits, key_type(x.dtype)),
            digits=1 << tiling.digit_bits,
        )
        plan.launch(cpu.count_digits_cpu if is_cpu else gpu.count_digits_gpu, *grid, step=step, **constants)
        if is_cpu:
            emit_scan(plan, addition(counter), counts, starts, 1, exclusive=True)
            step = replace(step, counts=pointer(starts))
        else:
            gpu.emit_sums(plan, counts, tiling.group)
        target, positions = pointer(keys[side]), None
        if indices is not None and held:
            flags = (fixed(flag, bool_) for flag in (not number, is_last, values is not None or not is_last))
            positions = Positions(pointer(held[1 - side]), pointer(held[side]), pointer(indices), *flags)
        if packs and not number:
            plan.launch(cpu.pack_by_digit_cpu, *grid, step=step, packed=target, **constants)
        elif packs and is_last and indices is not None:
            results = {"values": None if values is None else pointer(as_bits(values)), "indices": pointer(indices)}
            plan.launch(cpu.unpack_by_digit_cpu, *grid, step=step, **results, **constants)
        else:
            move = cpu.move_by_digit_cpu if is_cpu else gpu.move_by_digit_gpu
            plan.launch(move, *grid, step=step, values=target, positions=positions, **constants)
