"""Writes the program that the CPU's kernel runs on a tile: which butterflies, where, and with which factors.

A tile is transformed in place, in a grid with one axis for each radix. Its points go in with their digits in
order and come out with them reversed, so tables say where each is put and where each is found.
"""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from ruda.core.dtypes import DType
from ruda.fft import _tables
from ruda.fft._lengths import radices
from ruda.fft._tables import Table

# These have generated code. Other primes up to the largest take a loop, at a cost that grows with their size.
RADICES = (8, 4, 5, 3, 2, 7)
LARGEST_RADIX = 31
# Kinds of run that are not a radix.
FOLD, EDGE = -1, -2
RUN_FIELDS = 6
# A tile starts with the loop's partial sums, the last bin of a real transform, and a point to throw things in.
_LAST_BIN, _DISCARD, _FIRST_POINT = LARGEST_RADIX, LARGEST_RADIX + 1, LARGEST_RADIX + 2
_L1_BYTES = 2**15


class Recipe(NamedTuple):
    """What a program depends on. `length` is that of the convolution if it is not `n`."""

    n: int
    length: int
    reads: int
    writes: int
    inverse: bool
    real: bool
    paired: bool
    lanes: int
    dtype: DType


class _Stage(NamedTuple):
    """Butterflies along one axis of the grid. Each result is multiplied by its entry of `factors`."""

    axis: int
    factors: Table | None


def _grid(length: int) -> Table:
    """The position of each point. Strides avoid the powers of two that share a set of the cache."""
    grid = np.zeros((), np.int64)
    for radix in reversed(radices(length, RADICES) or (1,)):
        stride = int(grid.max()) + 1
        grid = np.add.outer(np.arange(radix) * (stride + (stride % 16 == 0)), grid)
    return grid + _FIRST_POINT


def points_needed(length: int) -> int:
    return int(_grid(length).max()) + 1


def _twiddles(shape: tuple[int, ...], axis: int) -> Table:
    rest = math.prod(shape[axis + 1 :])
    return np.broadcast_to(_tables.twiddles(shape[axis], rest, shape[axis] * rest).reshape(shape[axis:]), shape)


class _Writer:
    """A run is its kind, its count, a stride, and where its offsets, its factors and its roots start."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._floats = recipe, 2 * recipe.lanes
        self.grid = _grid(recipe.length)
        self.runs: list[tuple[int, ...]] = []
        self.offsets: list[Table] = []
        self.factors: list[Table] = [np.ones(1, np.complex128)]
        self._offsets_end, self._factors_end = 0, 2
        self.visits = 0

    def _keep(self, factors: Table | None) -> int:
        if factors is None:
            return 0
        self.factors.append(factors.ravel())
        self._factors_end += 2 * factors.size
        return self._factors_end - 2 * factors.size

    def run(self, kind: int, offsets: Table, factors: Table | None = None, stride: int = 0) -> None:
        """`offsets` are in points, with a half for an imaginary part, and have a row for each step."""
        roots = _tables.twiddles(kind, kind, kind)[1 : kind // 2 + 1, 1 : kind // 2 + 1] if kind > 8 else None
        starts = self._offsets_end, self._keep(factors), self._keep(roots)
        self.runs.append((kind, len(offsets), stride * self._floats, *starts))
        self.offsets.append((offsets * self._floats).ravel())
        self._offsets_end += offsets.size
        self.visits += len(offsets) * (kind // 2) * (kind in RADICES)

    def stages(self, stages: list[_Stage]) -> None:
        """Stages on the inner axes run a block at a time, so that it stays in the first cache."""
        shape, most = self.grid.shape, _L1_BYTES // (self._floats * self._recipe.dtype.itemsize)
        first_inner = next(axis for axis in range(len(shape) + 1) if math.prod(shape[axis:]) <= most)
        for is_inner, group in itertools.groupby(stages, lambda stage: stage.axis >= first_inner):
            blocks = np.ndindex(shape[:first_inner] if is_inner else ())
            for block, (axis, factors) in itertools.product(blocks, list(group)):
                points = np.moveaxis(self.grid, axis, -1)[block].reshape(-1, shape[axis])
                factors = None if factors is None else np.moveaxis(factors, axis, -1)[block]
                self.run(shape[axis], points[:, 0], factors, int(points[0, 1 % shape[axis]] - points[0, 0]))

    def transform(self) -> Table:
        """Of the points in the grid's order. Gives the position of each bin."""
        n, shape = self._recipe.n, self.grid.shape
        last = len(shape) - 1
        self.stages([*(_Stage(axis, _twiddles(shape, axis)) for axis in range(last)), _Stage(last, None)])
        bins = self.grid.T.ravel()
        return bins[-np.arange(n)] if self._recipe.inverse else bins

    def convolution(self) -> Table:
        """As `transform`, by Bluestein's algorithm. The second transform takes the axes in reverse."""
        recipe, shape, order = self._recipe, self.grid.shape, self.grid.ravel()
        inputs, outputs, last = min(recipe.reads, recipe.n), min(recipe.writes, recipe.n), len(shape) - 1
        chirp = _tables.chirp(recipe.n, recipe.inverse)
        spectrum = _tables.spectrum_of(_tables.chirp_filter(chirp, inputs, outputs, recipe.length))
        closing, wanted = np.zeros(recipe.length, np.complex128), -np.arange(outputs)
        closing[wanted] = chirp[:outputs]
        self.run(1, order[:inputs], chirp[:inputs])
        self.stages(
            [
                *(_Stage(axis, _twiddles(shape, axis)) for axis in range(last)),
                _Stage(last, spectrum.reshape(shape[::-1]).T),
                *(_Stage(last - axis, _twiddles(shape[::-1], axis).T) for axis in range(last)),
                _Stage(0, closing.reshape(shape)),
            ]
        )
        return order[wanted]

    def fold(self, bins: Table) -> None:
        """An edge is the two vectors to add and subtract, where the results go, and two vectors to clear."""
        n, first, inverse = self._recipe.n, bins[0], self._recipe.inverse
        if not self._recipe.paired:
            self.run(EDGE, np.array([[first, first, first, _DISCARD, first + 0.5, _DISCARD]]))
            return
        ends, pair = [first, _LAST_BIN], [first, first + 0.5]
        edge = [*ends, *pair, _DISCARD, _DISCARD] if inverse else [*pair, *ends, first + 0.5, _LAST_BIN + 0.5]
        self.run(EDGE, np.array([edge]))
        k = np.arange(1, n // 2 + 1)
        self.run(FOLD, np.stack([bins[k], bins[n - k]], 1), _tables.fold_twiddles(n, inverse)[k])

    def slots(self, points: Table, with_last_bin: bool) -> Table:
        """Where each float of a line goes: the real and the imaginary part of each point in turn."""
        points = np.insert(points, self._recipe.n, _LAST_BIN) if with_last_bin else points
        slots: Table = np.add.outer(points * self._floats, [0, self._recipe.lanes])
        return slots


class Program(NamedTuple):
    """`visits` counts the pairs of points that generated butterflies go through, and `loaded` those to fill first."""

    tables: dict[str, Table]
    runs: int
    visits: int
    loaded: int


@functools.lru_cache(maxsize=32)
def program_for(recipe: Recipe) -> Program:
    """The runs with their offsets and factors, and the slot of each float of the source and of the target."""
    writer = _Writer(recipe)
    points = writer.grid.ravel()
    if recipe.real and recipe.inverse:
        writer.fold(points)
    bins = writer.transform() if recipe.length == recipe.n else writer.convolution()
    if recipe.real and not recipe.inverse:
        writer.fold(bins)
    tables = {
        "runs": np.array(writer.runs),
        "offsets": np.concatenate(writer.offsets),
        "factors": np.concatenate(writer.factors),
        "source": writer.slots(points, recipe.reads > recipe.n),
        "target": writer.slots(bins, recipe.writes > recipe.n),
    }
    packed = {name: _tables.packed(table, recipe.dtype) for name, table in tables.items()}
    return Program(packed, len(writer.runs), writer.visits, len(tables["source"]))


def program_table(recipe: Recipe, name: str) -> Table:
    return program_for(recipe).tables[name]
