"""The loader in which the copy engine (TMA) moves whole boxes, and the tensor maps that describe a view to it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from ruda.core.dtypes import int32, uint16
from ruda.kernels._runtime.tensor_maps import TensorMap, Windows
from ruda.kernels.dsl import Pointer, Value, constant, minimum
from ruda.kernels.dsl.arguments import index, on_host, ref_of
from ruda.kernels.dsl.ptx import Address, instruction, shared_address, tensor_map
from ruda.kernels.skeletons.axes import Axes, Divisor, Index
from ruda.kernels.skeletons.gemm.tensor.copies import KAxis
from ruda.kernels.skeletons.gemm.tensor.k_tile import KTile
from ruda.kernels.skeletons.gemm.views import Patches, Strided, Transposed, View


def _inner_sizes(axes: tuple[Divisor | int, ...]) -> list[int]:
    return [length if isinstance(length, int) else on_host(length.size) for length in axes]


@dataclass(frozen=True)
class Folded:
    """Any number of axes as one axis of a tensor map, whose stride divides all of theirs."""

    axes: Axes
    origin: Value

    def coordinate(self, flat: Index) -> Index:
        return self.axes.offset(flat) + self.origin


def _fold(axes: Axes, count: int, least: int) -> tuple[Folded, int, int]:
    """Also the size and the stride of the map's axis."""
    strides, inner = list(map(on_host, axes.strides)), _inner_sizes(axes.shape.inner)
    unit = math.gcd(*strides) or least
    spans = [(n - 1) * stride // unit for n, stride in zip((count // math.prod(inner), *inner), strides, strict=False)]
    steps = Axes(axes.shape, tuple(index(stride // unit) for stride in strides))
    return Folded(steps, index(-sum(min(span, 0) for span in spans))), sum(map(abs, spans)) + 1, unit


class Mapped(NamedTuple):
    """On the host. The map starts `shift` elements from the view's data. `folded` is for a matrix's taps and batch."""

    map: TensorMap
    shift: int
    folded: tuple[Folded, ...]


def _box(k_tile: KTile) -> tuple[int, int]:
    """A box is as wide as a row's pitch, so that it brings its own padding."""
    return k_tile.pitch // k_tile.itemsize, k_tile.width if k_tile.along_lines else k_tile.lines


def _matrix(view: Strided, k_tile: KTile, batches: int, lines: int, run: int, taps: int) -> Mapped | str:
    if view.lines.stride is None:
        return "TMA needs evenly spaced rows"
    axes = [(run, on_host(view.step)), (lines, on_host(view.lines.stride))]
    (near, _), (far, stride) = axes[::-1] if k_tile.along_lines else axes
    folds = _fold(view.taps, taps, k_tile.chunk), _fold(view.batch, batches, k_tile.chunk)
    sizes = near, far, *(size for _, size, _ in folds)
    strides = stride if far > 1 else k_tile.chunk, *(unit for _, _, unit in folds)
    shift = -sum(on_host(folded.origin) * unit for folded, _, unit in folds)
    return Mapped(
        TensorMap(k_tile.itemsize, sizes, strides, (*_box(k_tile), 1, 1), k_tile.swizzled),
        shift,
        (folds[0][0], folds[1][0]),
    )


def _image(view: Patches, k_tile: KTile, taps: int) -> Mapped | str:
    image, outputs, inner = ref_of(view.data), _inner_sizes(view.positions.inner), _inner_sizes(view.filter.inner)
    lower, upper, steps = [], [], []
    for axis, count, kernel in zip(view.axes, outputs, (taps // math.prod(inner), *inner), strict=True):
        if (kernel - 1) * on_host(axis.dilation) >> 16 // len(outputs):
            return f"an im2col tensor map of this rank takes windows of up to {1 << 16 // len(outputs)}"
        lower.append(-on_host(axis.before))
        steps.append(on_host(axis.stride))
        upper.append(lower[-1] + (count - 1) * steps[-1] + 1 - on_host(axis.length))
    order = (*range(image.ndim - 1, 1, -1), 0)
    sizes = image.shape[1], *(image.shape[axis] for axis in order)
    strides = tuple(image.strides[axis] if image.shape[axis] > 1 else k_tile.chunk for axis in order)
    windows = Windows(tuple(lower[::-1]), tuple(upper[::-1]), tuple(steps[::-1]))
    return Mapped(TensorMap(k_tile.itemsize, sizes, strides, _box(k_tile), k_tile.swizzled, windows), 0, ())


def describe(view: View | Transposed, k_tile: KTile, batches: int, lines: int, run: int, taps: int) -> Mapped | str:
    """The tensor map of an aligned view, or why there is none."""
    found: Mapped | str = "TMA needs evenly spaced rows"
    if isinstance(view, Strided):
        found = _matrix(view, k_tile, batches, lines, run, taps)
    elif isinstance(view, Patches):
        found = _image(view, k_tile, taps)
    elif isinstance(view, Transposed) and isinstance(view.of, Patches) and on_host(view.run.size) % k_tile.width == 0:
        found = _image(view.of, k_tile, lines // on_host(view.run.size))
    return found if isinstance(found, str) else found.map.refusal() or found


def _window(view: Patches, position: Index, tap: Index, channel: Index) -> tuple[list[Index], list[Value]]:
    """The coordinates of a window's corner, and a tap's offsets from it."""
    sample, *at = view.positions.coordinates(position)
    corner = [index * axis.stride - axis.before for index, axis in zip(at, view.axes, strict=True)]
    offsets = [index * axis.dilation for index, axis in zip(view.filter.coordinates(tap), view.axes, strict=True)]
    return [channel, *corner[::-1], sample], [offset.astype(uint16) for offset in offsets[::-1]]


@dataclass(frozen=True)
class Boxes:
    """The boxes of one operand of a work-group. What lies outside the array arrives as zeros."""

    side: int
    view: View | Transposed
    folded: tuple[Folded, ...]
    k_tile: KTile
    k_axis: KAxis
    batch: Index
    first: Value
    count: Value

    def _coordinates(self, line: Value, k: Value) -> tuple[list[Index], list[Value]]:
        view, (tap, within) = self.view, self.k_axis.split(k)
        if isinstance(view, Patches):
            return _window(view, line, tap, within)
        if isinstance(view, Transposed):
            assert isinstance(view.of, Patches)
            return _window(view.of, k, *view.tap_of(minimum(line, self.count - self.k_tile.width)))
        near: list[Index] = [line, within] if self.k_tile.along_lines else [within, line]
        return [*near, self.folded[0].coordinate(tap), self.folded[1].coordinate(self.batch)], []

    def start(self, k: Value, target: Pointer, barrier: Value) -> None:
        """Begin to copy the K tile at K = `k`. Its bytes are counted off at `barrier`."""
        k_tile = self.k_tile
        for step in range(0, k_tile.lines, k_tile.width if k_tile.along_lines else k_tile.lines):
            coordinates, offsets = self._coordinates(self.first + step, k)
            mode = "im2col" if offsets else "tile"
            instruction(
                f"cp.async.bulk.tensor.{len(coordinates)}d.shared::cluster.global.{mode}.mbarrier::complete_tx::bytes",
                Address(shared_address(target) + k_tile.at(step, 0)),
                Address(tensor_map(self.side), [constant(each, int32) for each in coordinates]),
                Address(barrier),
                *([offsets] if offsets else []),
            )
