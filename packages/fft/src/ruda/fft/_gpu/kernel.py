"""Stockham's algorithm on a block of lines. The first stage reads global memory, and the last writes it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from ruda.fft._butterflies import dft
from ruda.fft._gpu.blocks import Block, Stage
from ruda.fft._pointwise import Half
from ruda.fft._tiles import Line, PassTwiddles, Side, entry
from ruda.kernels.dsl import (
    Pointer,
    Value,
    barrier,
    constant,
    device,
    group_id,
    kernel,
    local_array,
    local_id,
    minimum,
    vector,
)
from ruda.kernels.dsl.complex import Complex
from ruda.kernels.skeletons.axes import Index, Shape, ceil_div

_CACHED_TWIDDLES = 512


@dataclass(frozen=True)
class Chirp:
    """The tables of Bluestein's algorithm, each as long as the convolution."""

    weights: Pointer
    spectrum: Pointer


@dataclass(frozen=True)
class Ends:
    """What happens to points on their way in and out. An inverse conjugates both ways: its `sign` is -1.

    A convolution serves any `n` up to `most`.
    """

    source: Side
    target: Side
    half_in: Half | None
    half_out: Half | None
    chirp: Chirp | None
    pass_twiddles: PassTwiddles | None
    n: Value | int
    most: int
    lines: Value
    sign: Value
    scale: Value

    def within(self, k: Value, spare: int) -> Value:
        """A convolution has more points than the tables have entries. They are neither read nor stored."""
        return k if self.chirp is None else minimum(k, self.n - spare)

    def take(self, line: Line, first: Value, further: int) -> Complex:
        if further >= self.most:
            return Complex.of(constant(0, self.scale.dtype), 0)
        k = first + further
        z = line.load(first, further) if self.half_in is None else self.half_in.unfold(line, self.within(k, 0))[0]
        z = Complex(z.real, z.imag * self.sign)
        return z if self.chirp is None else z * entry(self.chirp.weights, k)

    def transformed(self, z: Complex, k: Value) -> Complex:
        return z if self.chirp is None else z.conj() * entry(self.chirp.weights, k)


def _powers(row: Pointer, stage: Stage) -> list[Complex]:
    """A butterfly's twiddles. A large table would not stay in the cache, so most are then a product of two."""
    read = 4 if stage.done * stage.radix > _CACHED_TWIDDLES else 1
    found: dict[int, Complex] = {}
    for q in range(1, stage.radix):
        rest = q % read
        found[q] = found[q - rest] * found[rest] if 0 < rest < q else entry(row, q * stage.done)
    return list(found.values())


class _Work(NamedTuple):
    """A thread's butterfly, or its point, and whether it has one."""

    active: Value | bool
    line: Value
    position: Value


@device
def _computed_if(active: Value | bool, compute: Callable[[], list[Complex]], blank: list[Complex]) -> list[Complex]:
    return compute() if active else blank


@device
def _done_if(active: Value | bool, do: Callable[[], None]) -> None:
    if active:
        do()


@dataclass(frozen=True)
class _Group:
    ends: Ends
    block: Block
    shared: Pointer
    outer: list[Index]
    tile: Index

    def works(self, per_line: int, columnar: bool) -> list[_Work]:
        block, count = self.block, per_line * self.block.lines
        numbers = {first: local_id() + first for first in range(0, count, block.threads)}
        return [
            _Work(first + block.threads <= count or number < count, *block.assign(number, per_line, columnar))
            for first, number in numbers.items()
        ]

    def line(self, side: Side, work: _Work) -> Line:
        """Lines past the last one read it again."""
        return side.line([*self.outer, minimum(self.tile * self.block.lines + work.line, self.ends.lines - 1)])

    def writes(self, work: _Work) -> Value:
        return (self.tile * self.block.lines + work.line < self.ends.lines) & work.active

    def butterfly(self, stage: Stage, twiddles: Pointer | None, is_first: bool, work: _Work) -> list[Complex]:
        ends, block, (_, line, j) = self.ends, self.block, work
        steps = range(0, block.length, block.length // stage.radix)
        if is_first:
            source = self.line(ends.source, work)
            points = [ends.take(source, j, further) for further in steps]
        else:
            points = [entry(self.shared, block.slot(line, j, further)) for further in steps]
        if twiddles is not None:
            factors = _powers(twiddles + 2 * (j % stage.done), stage)
            points[1:] = [z * factor for z, factor in zip(points[1:], factors, strict=True)]
        bins = dft(points)
        if stage.convolves and ends.chirp is not None:
            spectrum = ends.chirp.spectrum + 2 * j
            return dft([(z * entry(spectrum, further)).conj() for z, further in zip(bins, steps, strict=True)])
        return bins

    def share(self, stage: Stage, is_last: bool, work: _Work, bins: list[Complex]) -> None:
        first, apart = stage.destination(work.position)
        for q, z in enumerate(bins):
            z = self.ends.transformed(z, first + q * apart) if is_last else z
            self.shared.store(2 * self.block.slot(work.line, first, q * apart), vector([z.real, z.imag]), aligned=True)

    def store(self, work: _Work, bins: list[Complex]) -> None:
        ends, target, apart = self.ends, self.line(self.ends.target, work), self.block.length // len(bins)
        of_tile = None if ends.pass_twiddles is None else ends.pass_twiddles.of_tile([*self.outer, self.tile])
        for q, z in enumerate(bins[: ceil_div(ends.most, apart)]):
            k = work.position + q * apart
            z = ends.transformed(z, k)
            z = Complex(z.real * ends.scale, z.imag * (ends.scale * ends.sign))
            if ends.pass_twiddles is not None and of_tile is not None:
                z = z * ends.pass_twiddles.at(of_tile, ends.within(k, 1), work.line)
            target.store(z if ends.half_out is None else ends.half_out.edged(z, k), work.position, q * apart)

    def fold(self, half: Half, work: _Work) -> None:
        bins = half.fold(lambda k: entry(self.shared, self.block.slot(work.line, k)), work.position)
        half.store(self.line(self.ends.target, work), work.position, bins, self.ends.scale)

    def run(self, twiddles: tuple[Pointer | None, ...], columnar: bool) -> None:
        block, half, zero = self.block, self.ends.half_out, constant(0, self.shared.dtype)
        folds = half is not None and half.twiddles is not None
        for at, (stage, table) in enumerate(zip(block.stages, twiddles, strict=True), 1):
            works, is_last = self.works(block.length // stage.radix, stage.columnar), at == len(block.stages)
            blank = [Complex(zero, zero)] * stage.radix
            stores = is_last and not folds
            if stores:
                works = [work._replace(active=self.writes(work)) for work in works]
            found = [_computed_if(w.active, partial(self.butterfly, stage, table, at == 1, w), blank) for w in works]
            if at > 1 and not stores:
                barrier()
            for work, bins in zip(works, found, strict=True):
                finish = self.store if stores else partial(self.share, stage, is_last)
                _done_if(work.active, partial(finish, work, bins))
            if not stores:
                barrier()
        if half is not None and folds:
            for work in self.works(self.ends.most // 2 + 1, columnar):
                _done_if(self.writes(work) & (work.position <= self.ends.n // 2), partial(self.fold, half, work))


@kernel
def fft_blocks(ends: Ends, twiddles: tuple[Pointer | None, ...], shape: Shape, block: Block, columnar: bool) -> None:
    *outer, tile = shape.coordinates(group_id())
    shared = local_array(ends.scale.dtype, 2 * block.lines * block.pitch)
    _Group(ends, block, shared, outer, tile).run(twiddles, columnar)
