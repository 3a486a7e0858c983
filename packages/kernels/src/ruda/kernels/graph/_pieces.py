"""The geometry of piecewise maps: how one is seen through a view, read by another, overwritten, or joined to another.

Each function gives None where the result would not be made of boxes. None asks whether it is legal, or worth having.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from ruda.core import Metadata
from ruda.core.dtypes import compute_type
from ruda.core.metadata import narrow, through
from ruda.kernels.graph._formulas import Expression, Term, substituted
from ruda.kernels.graph._nodes import Map, Piece, Piecewise
from ruda.kernels.graph._views import canonical
from ruda.kernels.plan import Ref, Scalar
from ruda.kernels.skeletons.map import unchanged

Spans: TypeAlias = tuple[range, ...]


def _overlap(a: Spans, b: Spans) -> Spans | None:
    spans = tuple(range(max(x.start, y.start), min(x.stop, y.stop)) for x, y in zip(a, b, strict=True))
    return spans if all(spans) else None


def _without(box: Spans, hole: Spans) -> Iterator[Spans]:
    """Boxes that make up the rest, with rows that are as long as they can be."""
    if (common := _overlap(box, hole)) is None:
        yield box
        return
    for axis, (span, inner) in enumerate(zip(box, common, strict=True)):
        for side in filter(None, (range(span.start, inner.start), range(inner.stop, span.stop))):
            yield *common[:axis], side, *box[axis + 1 :]


def _outside(box: Spans, pieces: Sequence[Piece]) -> list[Spans]:
    rest = [box]
    for piece in pieces:
        rest = [each for spans in rest for each in _without(spans, piece.spans)]
    return rest


def _moved(spans: Spans, by: Spans, sign: int) -> Spans:
    return tuple(range(x.start + sign * y.start, x.stop + sign * y.start) for x, y in zip(spans, by, strict=True))


def _part(x: Ref, spans: Spans) -> Ref:
    return canonical(narrow(x, range(x.ndim), spans))


def _cut(piece: Piece, spans: Spans) -> Piece:
    """What a piece has in a smaller box."""
    within = _moved(spans, piece.spans, -1)
    return piece if spans == piece.spans else Piece(spans, substituted(piece.values, lambda x: _part(x, within)))


class _Coordinate(NamedTuple):
    """One of an array's, at each position of a view: `start`, and `step` more for each along the view's `axis`."""

    start: int
    axis: int
    step: int


class _Placement(NamedTuple):
    """Where a view of this `shape` lies in an array."""

    shape: tuple[int, ...]
    coordinates: list[_Coordinate]

    @staticmethod
    def of(view: Ref, base: Ref) -> _Placement | None:
        """None if `view` leaves `base`, or if an axis of that is walked by several of its own."""
        coordinates = []
        for axis in range(base.ndim):
            unit = tuple(int(each == axis and base.shape[axis] > 1) for each in range(base.ndim))
            if (found := through(view, base, Metadata(base.shape, unit))) is None:
                return None
            moves = [(at, step) for at, step in enumerate(found.strides) if step and view.shape[at] > 1]
            if len(moves) > 1:
                return None
            coordinates.append(_Coordinate(found.offset, *(moves[0] if moves else (0, 0))))
        return _Placement(view.shape, coordinates) if base.ndim or view.offset == base.offset else None

    def positions(self, box: Spans) -> Spans | None:
        """Those of the view that lie in a box of the array."""
        spans = [range(n) for n in self.shape]
        for (start, axis, step), span in zip(self.coordinates, box, strict=True):
            if step:
                first, last = (span[0], span[-1]) if step > 0 else (span[-1], span[0])
                low, high = -((start - first) // step), (last - start) // step + 1
                spans[axis] = range(max(spans[axis].start, low), min(spans[axis].stop, high))
            elif start not in span:
                return None
        return tuple(spans) if all(spans) else None

    def values(self, piece: Piece, spans: Spans) -> tuple[Expression, ...]:
        """What a piece of the array has at some positions of the view."""

        def seen(x: Ref) -> Ref:
            offset, strides = x.offset, [0] * len(spans)
            for (start, axis, step), span, stride in zip(self.coordinates, piece.spans, x.strides, strict=True):
                offset += (start + (step and step * spans[axis].start) - span.start) * stride
                if step:
                    strides[axis] += step * stride
            return canonical(x._replace(shape=tuple(map(len, spans)), strides=tuple(strides), offset=offset))

        return substituted(piece.values, seen)


def _named(node: Piecewise, earlier: Piecewise, later: Piecewise) -> Piecewise:
    return dataclasses.replace(node, names=earlier.names + later.names, is_fixed=earlier.is_fixed and later.is_fixed)


def inlined(producer: Piecewise, consumer: Piecewise, most: int) -> Piecewise | None:
    """`consumer`, computing for itself all that it reads of the array of the producer's one result."""
    (out,) = producer.writes
    pieces: list[Piece] = []
    for piece, node in zip(consumer.pieces, consumer.maps, strict=True):
        placements = {x: _Placement.of(x, out) for x in node.reads if x.array is out.array}
        # Boxes of the piece, each with the producer's piece that each view lies in.
        parts: list[tuple[Spans, dict[Ref, Piece]]] = [(tuple(map(range, node.shape)), {})]
        for view, placement in placements.items():
            if placement is None or view.dtype != out.dtype:
                return None
            sources = [(spans, x) for x in producer.pieces if (spans := placement.positions(x.spans)) is not None]
            parts = [
                (common, {**found, view: source})
                for box, found in parts
                for spans, source in sources
                if (common := _overlap(box, spans)) is not None
            ]
            if len(pieces) + len(parts) > most or sum(math.prod(map(len, box)) for box, _ in parts) < piece.size:
                return None
        pieces += [_computing(piece, box, found, placements) for box, found in parts]
    return _named(dataclasses.replace(consumer, pieces=tuple(pieces)), producer, consumer)


def _computing(
    piece: Piece, box: Spans, sources: Mapping[Ref, Piece], placements: Mapping[Ref, _Placement | None]
) -> Piece:
    def replaced(x: Ref) -> Expression:
        placement = placements.get(x)
        return _part(x, box) if placement is None else placement.values(sources[x], box)[0]

    return Piece(_moved(box, piece.spans, 1), substituted(piece.values, replaced))


def framed(node: Piecewise, frame: Ref) -> Piecewise | None:
    """A node with one result, as one that writes the same elements, seen as boxes of `frame`."""
    (out,) = node.writes
    if out == frame:
        return node
    if out.dtype != frame.dtype or (forth := _Placement.of(out, frame)) is None:
        return None
    box = tuple(range(start, start + (out.shape[axis] if step else 1)) for start, axis, step in forth.coordinates)
    is_box = all(step in (0, 1) for *_, step in forth.coordinates) and math.prod(map(len, box)) == out.size
    if not is_box or (back := _Placement.of(_part(frame, box), out)) is None:
        return None
    found = [(spans, piece) for piece in node.pieces if (spans := back.positions(piece.spans)) is not None]
    pieces = tuple(Piece(_moved(spans, box, 1), back.values(piece, spans)) for spans, piece in found)
    return dataclasses.replace(node, writes=(frame,), pieces=pieces)


def with_zeros(node: Piecewise) -> Piecewise:
    """A node with one result, and zeros where it wrote nothing."""
    dtype = node.writes[0].dtype
    zero: Expression = Scalar.of(compute_type(dtype).type(0).item(), compute_type(dtype))
    zero = zero if zero.dtype == dtype else Term(unchanged, (zero,), (dtype,))
    holes = _outside(tuple(map(range, node.shape)), node.pieces)
    return dataclasses.replace(node, pieces=(*node.pieces, *(Piece(spans, (zero,)) for spans in holes)))


def overwritten(earlier: Piecewise, later: Piecewise) -> Piecewise:
    """What two nodes leave in the view that both write, if the later does not read it."""
    kept = [_cut(piece, spans) for piece in earlier.pieces for spans in _outside(piece.spans, later.pieces)]
    return _named(dataclasses.replace(later, pieces=(*kept, *later.pieces)), earlier, later)


def beside(earlier: Piecewise, later: Piecewise) -> Piecewise | None:
    """Two nodes of one shape as one, in which the later has the earlier's values in place of loading them."""
    writes, pieces = tuple(dict.fromkeys(earlier.writes + later.writes)), []
    for a in earlier.pieces:
        for b in later.pieces:
            if (spans := _overlap(a.spans, b.spans)) is not None:
                outputs = dict(zip(earlier.writes, _cut(a, spans).values, strict=True))
                computed = {_part(x, spans): value for x, value in outputs.items()}
                values = substituted(_cut(b, spans).values, lambda x, computed=computed: computed.get(x, x))  # type: ignore[misc]
                outputs.update(zip(later.writes, values, strict=True))
                pieces.append(Piece(spans, tuple(outputs.values())))
    sizes = {sum(piece.size for piece in each) for each in (pieces, earlier.pieces, later.pieces)}
    return _named(Piecewise((), writes, tuple(pieces)), earlier, later) if len(sizes) == 1 else None


def keeping(node: Piecewise, writes: Sequence[Ref]) -> Piecewise:
    """With only some of its results."""
    kept = [node.writes.index(x) for x in writes]
    pieces = tuple(Piece(spans, tuple(values[at] for at in kept)) for spans, values in node.pieces)
    return dataclasses.replace(node, writes=tuple(writes), pieces=pieces)


def simplest(node: Piecewise) -> Map | Piecewise:
    return node.maps[0] if len(node.pieces) == 1 else node
