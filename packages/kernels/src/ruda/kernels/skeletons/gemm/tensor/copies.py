"""Loaders in which each thread moves its share of a K tile, 16 bytes at a time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from ruda.core.dtypes import int32, uint16, uint32
from ruda.kernels.dsl import Pointer, Value, constant, device, local_id, minimum, unrolled, vector, where
from ruda.kernels.dsl.intrinsics import recast
from ruda.kernels.dsl.ptx import Address, shared_address
from ruda.kernels.skeletons.axes import Divisor, Index
from ruda.kernels.skeletons.gemm.tensor.fragments import start_copy
from ruda.kernels.skeletons.gemm.tensor.k_tile import KTile
from ruda.kernels.skeletons.gemm.tensor.recipe import Recipe
from ruda.kernels.skeletons.gemm.views import Transposed, View


@dataclass(frozen=True)
class KAxis:
    """K as the loop counts it, with each of `taps` runs `padded`. It is `ragged` if that adds anything."""

    run: Value
    padded: Divisor
    taps: int
    ragged: bool

    def split(self, k: Index) -> tuple[Index, Index]:
        """The tap, and the index in its run."""
        return (0, k) if self.taps == 1 else self.padded.divmod(k)


class _Chunk(NamedTuple):
    """The first `length` elements come from `offset`, if it is `inside`. The rest are zeros."""

    byte: Index
    offset: Value
    inside: Value
    length: Index


def _rows(recipe: Recipe, count: int) -> tuple[Value, range]:
    """This thread's first row among `count`, and how far its rows are from that. Eight threads share a row."""
    row, rows = local_id() // 8, recipe.threads // 8
    if recipe.strategy.is_cyclic:
        return row, range(0, count, rows)
    band = count * 8 // rows
    return row // 8 * band + row % 8, range(0, band, 8)


@dataclass(frozen=True)
class Share:
    """One thread's chunks of an operand: one at each of `k_steps` in each of `lines`, counted from its first."""

    view: View | Transposed
    k_tile: KTile
    k_axis: KAxis
    byte: Index
    k: Value
    k_steps: tuple[int, ...]
    lines: list[tuple[int, Any, Index]]

    @staticmethod
    def of(
        view: View | Transposed,
        k_tile: KTile,
        recipe: Recipe,
        k_axis: KAxis,
        batch: Index,
        first: Value,
        count: Value,
        ragged: bool,
    ) -> Share:
        """`ragged` says that the operand's last chunk along the lines is not whole."""
        column = local_id() % 8 * k_tile.chunk
        if k_tile.along_lines:
            line, lines, (k, k_steps) = column, range(0, k_tile.lines, k_tile.width), _rows(recipe, k_tile.width)
        else:
            (line, lines), k, k_steps = _rows(recipe, k_tile.lines), column, range(1)
        # Lines past the end repeat the last. Their sums are never stored.
        last = (count - 1) & -(k_tile.chunk if k_tile.along_lines else 1)
        starts = [minimum(first + line + step, last) for step in lines]
        counts = [minimum(count - at, k_tile.chunk) if ragged and k_tile.along_lines else k_tile.chunk for at in starts]
        located = list(zip(lines, (view.locate(batch, at) for at in starts), counts, strict=True))
        return Share(view, k_tile, k_axis, k_tile.at(line, k), k, tuple(k_steps), located)

    def _chunks(self, first: Index) -> list[_Chunk]:
        view, k_tile, k_axis, found = self.view, self.k_tile, self.k_axis, []
        for step in self.k_steps:
            k = first + self.k + step
            tap, within = k_axis.split(k)
            exists = (k < k_axis.run) if k_axis.taps == 1 else (k < k_axis.taps * k_axis.padded.size)
            if k_axis.ragged and k_axis.taps > 1:
                exists &= within < k_axis.run
            for line, located, count in self.lines:
                if isinstance(view, Transposed):
                    offset, inside = view.element(located, k)
                else:
                    offset, inside = view.run(located, tap)
                    offset += within * view.step
                if k_axis.ragged and not k_tile.along_lines:
                    count = minimum(k_axis.run - within, k_tile.chunk)
                found.append(_Chunk(k_tile.moved(self.byte, line, step), offset, inside & exists, count))
        return found

    def start(self, first: Value, target: Pointer) -> None:
        """Begin to copy this thread's part of the K tile at K = `first`."""
        for byte, offset, inside, count in self._chunks(first):
            size = where(inside, constant(count, int32) * self.k_tile.itemsize, 0)
            start_copy(Address(shared_address(target) + byte), self.view.data + offset, size)

    def fetch(self, first: Index) -> list[Value]:
        return [_read(self.view.data + chunk.offset, chunk, self.k_tile) for chunk in self._chunks(first)]

    def deposit(self, values: list[Value], target: Pointer) -> None:
        targets = (self.k_tile.moved(self.byte, line, step) for step in self.k_steps for line, _, _ in self.lines)
        for byte, value in zip(targets, values, strict=True):
            recast(target + byte, uint32).store(0, value, aligned=True)


@device
def _element(source: Pointer, at: int, count: Index) -> Value:
    value = constant(0, uint32)
    if at < count:
        value = source[at].astype(uint32)
    return value


@device
def _read(source: Pointer, chunk: _Chunk, k_tile: KTile) -> Value:
    words = constant(0, uint32, 4)
    if chunk.inside:
        if chunk.length == k_tile.chunk:
            words = recast(source, uint32).load(0, 4, aligned=True)
        elif k_tile.itemsize == 4:
            words = vector([_element(recast(source, uint32), at, chunk.length) for at in unrolled(4)])
        else:
            halves = [_element(recast(source, uint16), at, chunk.length) for at in unrolled(8)]
            words = vector([halves[at] | halves[at + 1] << 16 for at in unrolled(0, 8, 2)])
    return words
