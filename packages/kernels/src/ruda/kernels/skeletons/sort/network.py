"""Batcher's bitonic network on local memory, three stages at a time in registers.

An entry is a key and perhaps its position, which breaks ties. On a CPU each lane of an entry belongs to another row.
"""

from dataclasses import dataclass

from ruda.core.dtypes import int32
from ruda.kernels.dsl import Pointer, Value, barrier, constant, device, group_size, local_id, maximum, minimum, where
from ruda.kernels.dsl.teams import Element, either
from ruda.kernels.skeletons.axes import Index

HELD = 8
# The shortest network for eight entries, as its six stages of independent comparisons.
_SORT_EIGHT = (
    *((0, 2), (1, 3), (4, 6), (5, 7)),
    *((0, 4), (1, 5), (2, 6), (3, 7)),
    *((0, 1), (2, 3), (4, 5), (6, 7)),
    *((2, 4), (3, 5)),
    *((1, 4), (3, 6)),
    *((1, 2), (3, 4), (5, 6)),
)
_MERGE_EIGHT = tuple((i, i + distance) for distance in (4, 2, 1) for i in range(HELD) if not i & distance)


@dataclass(frozen=True)
class Tile:
    planes: tuple[Pointer, ...]
    lanes: int

    def address(self, slot: Index) -> Index:
        """Linear over exclusive or. Shared by many items, it puts those of any pass in different banks."""
        return slot * self.lanes if group_size() == 1 else slot ^ ((slot >> 3) & 31)

    def read(self, address: Index) -> Element:
        return tuple(plane.load(address, self.lanes) for plane in self.planes)

    def write(self, address: Index, entry: Element) -> None:
        for plane, part in zip(self.planes, entry, strict=True):
            plane.store(address, constant(part, plane.dtype, self.lanes))


def _ordered(a: Element, b: Element) -> tuple[Element, Element]:
    if len(a) == 1:
        return (minimum(a[0], b[0]),), (maximum(a[0], b[0]),)
    swap = (b[0] < a[0]) | ((b[0] == a[0]) & (b[1] < a[1]))
    return either(swap, b, a), either(swap, a, b)


def _exchange(tile: Tile, sources: list[Index], targets: list[Index], pairs: tuple[tuple[int, int], ...]) -> None:
    held = [tile.read(address) for address in sources]
    for low, high in pairs:
        held[low], held[high] = _ordered(held[low], held[high])
    for address, entry in zip(targets, held, strict=True):
        tile.write(address, entry)


def _spread(slot: Index, run_bits: Value, gap_bits: Value) -> Value:
    """Where an entry lies once only every `2**gap_bits`-th run is left."""
    return (slot >> run_bits << (run_bits + gap_bits)) | (slot & ((1 << run_bits) - 1))


@device
def _merge(tile: Tile, used: Value, run_bits: Value, gap_bits: Value) -> None:
    """Sort runs that have sorted halves or, once there are gaps between them, that rise and then fall.

    Every comparison puts the smaller entry first, so whatever lies past `used` stays there and can be skipped.
    """
    low_bits, is_mirrored = run_bits - 3, gap_bits == 0
    while True:
        span_bits, low = where(gap_bits == 0, low_bits + 3, run_bits), (1 << low_bits) - 1
        count = (((used - 1) >> (span_bits + gap_bits)) + 1) << (span_bits - 3)
        steps = [tile.address(constant(j, int32) << low_bits) for j in tuple(range(HELD))]
        turn, twist = tile.address(where(is_mirrored, low, 0)), where(is_mirrored, steps[3], 0)
        for group in range(local_id(), count, group_size()):
            first = tile.address(_spread((group & ~low) << 3 | (group & low), run_bits, gap_bits))
            lower, upper = [first ^ step for step in steps[:4]], [first ^ turn ^ step for step in steps[4:]]
            _exchange(tile, lower + [address ^ twist for address in upper], lower + upper, _MERGE_EIGHT)
        barrier()
        if low_bits == 0:
            break
        # The last pass may repeat stages, which then change nothing.
        low_bits, is_mirrored = maximum(low_bits - 3, 0), constant(False, bool)


@device
def _keep_smaller(tile: Tile, used: Value, run_bits: Value, gap_bits: Value) -> None:
    """Replace every other sorted run with the smaller half of itself and the next."""
    mirror = (1 << (run_bits + gap_bits - 1)) | ((1 << run_bits) - 1)
    for entry in range(local_id(), (((used - 1) >> (run_bits + gap_bits)) + 1) << run_bits, group_size()):
        slot = _spread(entry, run_bits, gap_bits)
        smaller, _ = _ordered(tile.read(tile.address(slot)), tile.read(tile.address(slot ^ mirror)))
        tile.write(tile.address(slot), smaller)
    barrier()


@device
def sort_rows(tile: Tile, used: Value, row_bits: Value, kept_bits: Value) -> None:
    """Put the `2**kept_bits` smallest entries of each row of `2**row_bits` at its start, in order. Both are 3 or more.

    Rows that reach past `used` must be padded with the largest entry.
    """
    barrier()
    for first in range(local_id() * HELD, used, group_size() * HELD):
        addresses = [tile.address(first) ^ tile.address(j) for j in tuple(range(HELD))]
        _exchange(tile, addresses, addresses, _SORT_EIGHT)
    barrier()
    for level in range(4, row_bits + 1):
        run_bits, gap_bits = minimum(level, kept_bits), maximum(level - kept_bits, 0)
        if len(tile.planes) > 1 and gap_bits > 0:
            _keep_smaller(tile, used, run_bits, gap_bits)
        _merge(tile, used, run_bits, gap_bits)
