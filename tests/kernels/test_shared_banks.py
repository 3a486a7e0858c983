"""The tensor-core kernels' accesses to shared memory have no bank conflicts.

The kernels' own address arithmetic is run on Python ints, once for each thread.
"""

import itertools
from types import SimpleNamespace

import pytest

from ruda.core import bfloat16, float32
from ruda.kernels.skeletons.gemm import tensor
from ruda.kernels.skeletons.gemm.tensor import TileKind, copies, fragments, tiles
from ruda.kernels.skeletons.gemm.tensor.k_tile import KTile
from tests.support.runtimes import Planner

pytestmark = pytest.mark.host


def worst_conflict(addresses, width):
    """A warp's access is served 128 bytes at a time. This is the most words that one bank is asked for at once."""
    phases = (addresses[first : first + 128 // width] for first in range(0, len(addresses), 128 // width))
    words = ({(address + byte) // 4 for address in phase for byte in range(0, width, 4)} for phase in phases)
    return max(sum(word % 32 == bank for word in phase) for phase in words for bank in range(32))


class Memory:
    """Stands for a pointer, and notes the address and the width of each access."""

    def __init__(self, log, at=0, itemsize=1):
        self.log, self.at, self.itemsize = log, at, itemsize

    def __add__(self, elements):
        return Memory(self.log, self.at + elements * self.itemsize, self.itemsize)

    def __getitem__(self, index):
        self.log.append(((self + index).at, self.itemsize))

    def store(self, index, values, aligned):
        self.log.append(((self + index).at, self.itemsize * len(values)))


def accesses(patch, thread, recipe, k_tiles, dtype):
    log, lane = [], thread % 32

    def instruction(name, *operands):
        if name.startswith("ldmatrix"):
            log.append((operands[1].parts[0], 16))
        elif name.startswith("wmma.load"):
            # The card makes of it what Matrices writes out: ldmatrix or, for transposed singles, plain loads.
            start, pitch = operands[1].parts[0], operands[2] * dtype.itemsize
            is_plain = dtype == float32 and k_tiles[".b." in name].along_lines
            log.append((start + lane % 4 * pitch + lane // 4 * 4, 4) if is_plain else (start + lane % 16 * pitch, 16))

    fakes = {
        "local_id": lambda: thread,
        "instruction": instruction,
        "shared_address": lambda memory: memory.at,
        "recast": lambda memory, _: Memory(log, memory.at, 4),
        "Register": lambda *_: SimpleNamespace(value=0),
        "constant": lambda number, _: number,
        "vector": list,
        "minimum": min,
    }
    for module, (name, fake) in itertools.product((tiles, copies, fragments), fakes.items()):
        patch.setattr(module, name, fake, raising=False)
    tile = tiles.TILES[recipe.strategy.tile_kind](recipe, k_tiles, dtype)
    if recipe.strategy.tile_kind is not TileKind.WGMMA:
        tile.add(Memory(log), Memory(log))
    tile.deposit(Memory(log, 0, 4))
    for k_tile in k_tiles:
        share = copies.Share.of(SimpleNamespace(locate=max), k_tile, recipe, None, 0, 0, k_tile.lines, False)
        share.deposit([[0] * 4] * (k_tile.lines * 8 // recipe.threads), Memory(log))
    return log


@pytest.mark.parametrize("dtype", [bfloat16, float32])
@pytest.mark.parametrize("along_lines", [False, True])
def test_no_access_has_a_bank_conflict(dtype, along_lines, monkeypatch):
    runtime = Planner("gpu")
    strategies = [each for each in tensor.strategies(runtime, dtype, "tf32") if not each.is_tma]
    assert len(strategies) >= 4
    for recipe in (recipe for each in strategies for recipe in tensor.recipes(runtime, each, dtype)):
        k_tiles = recipe.k_tiles(dtype.itemsize, (along_lines, along_lines))
        logs = [accesses(monkeypatch, recipe.threads - 32 + lane, recipe, k_tiles, dtype) for lane in range(32)]
        assert len(logs[0]) > 8
        for access in zip(*logs, strict=True):
            assert worst_conflict([address for address, _ in access], access[0][1]) == 1, (recipe, access)


def test_plain_rows_would_conflict():
    assert worst_conflict([128 * row for row in range(32)], 16) == 8


@pytest.mark.parametrize(
    "k_tile", [KTile(128, *rest) for rest in itertools.product((2, 4), (False, True), (False, True))]
)
def test_no_two_elements_of_a_slab_meet(k_tile):
    places = {k_tile.at(line, k) for line in range(k_tile.lines) for k in range(k_tile.width)}
    assert len(places) == k_tile.lines * k_tile.width
    assert max(places) < k_tile.bytes
