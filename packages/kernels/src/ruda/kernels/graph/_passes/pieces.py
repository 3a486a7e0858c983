"""Fuses stencils: rolls, pads and joins with the maps around them, and assignments to parts of one array."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Mapping

from ruda.core.metadata import dense, memory_order
from ruda.kernels.graph._cases import cases_of
from ruda.kernels.graph._costs import Costs
from ruda.kernels.graph._formulas import Term
from ruda.kernels.graph._nodes import Apply, Graph, Map, Node, Piecewise
from ruda.kernels.graph._passes.maps import is_legal
from ruda.kernels.graph._passes.rewriting import Rewriting
from ruda.kernels.graph._pieces import beside, framed, inlined, keeping, overwritten, simplest, with_zeros
from ruda.kernels.graph._planning import opened
from ruda.kernels.graph._preparation import SMALL_BYTES
from ruda.kernels.graph._views import canonical, has_shifts, is_apart, nbytes
from ruda.kernels.plan import Ref

# Beyond these a kernel takes long to compile, or has too many arguments.
_MOST_PIECES, _MOST_CASES, _MOST_OPTIONS, _MOST_STEPS, _MOST_OPERANDS, _MOST_OUTPUTS = 128, 8, 4, 96, 36, 6
# How many of the nodes that share an array with one are tried as its sibling.
_SIBLINGS = 4
# Where the estimates are about equal, fewer launches win.
_LEEWAY = 17 / 16
_LONG_ROW = 16


def _races(node: Piecewise) -> bool:
    if not all(is_apart(a, b) for a, b in itertools.combinations(node.writes, 2)):
        return True
    pairs = (
        (x, *outs) for each in node.maps for x in each.reads for outs in zip(each.writes, node.writes, strict=True)
    )
    return not all(x == box or is_apart(x, whole) for x, box, whole in pairs)


def _fits(node: Piecewise) -> bool:
    """Whether one kernel can do it."""
    if len(node.pieces) == 1:
        return is_legal(node.maps[0])
    inner = [axis for axis in memory_order(node.writes[0]) if node.shape[axis] > 1][-1]
    if len(node.pieces) > _MOST_PIECES or len(node.writes) > _MOST_OUTPUTS or _races(node):
        return False
    cases, steps, operands, options = cases_of(node)
    is_small = len(cases) <= _MOST_CASES and steps <= _MOST_STEPS and operands <= _MOST_OPERANDS
    return is_small and options <= _MOST_OPTIONS and all(x.strides[inner] == 1 for x in node.writes)


def _is_stencil(node: Piecewise) -> bool:
    """Whether it has several pieces, or reads one array at several shifts. Other maps are for `fuse_maps`."""
    return len(node.pieces) > 1 or has_shifts(node.reads)


def _is_move(node: Piecewise) -> bool:
    """Whether it has several pieces, and they only copy and fill."""
    terms = (x for piece in node.pieces for x in piece.values if isinstance(x, Term))
    return len(node.pieces) > 1 and not any(isinstance(each, Term | Ref) for x in terms for each in x.operands)


class _Pieces(Rewriting):
    """Each change must pay by `Costs`, and that is what bounds how often a value is computed again."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph, spacing=2)
        self._cost = Costs()
        self._opened: dict[Map | Apply, Piecewise | None] = {}

    def _piecewise(self, at: int | None) -> Piecewise | None:
        node = None if at is None else self.nodes[at]
        if not isinstance(node, Map | Apply):
            return node if isinstance(node, Piecewise) else None
        if node not in self._opened:
            self._opened[node] = Piecewise.of(node) if isinstance(node, Map) else opened(self.graph.runtime, node)
        return self._opened[node]

    def _replace(self, changes: Mapping[int, Piecewise | None], is_first_of_several: bool = False) -> bool:
        """Put these nodes at their positions, if each fits a kernel and they take no longer than those there now."""
        old, new = filter(None, map(self._piecewise, changes)), [*filter(None, changes.values())]
        pays = is_first_of_several or sum(map(self._cost, new)) < sum(map(self._cost, old)) * _LEEWAY
        if not (pays and all(map(_fits, new))):
            return False
        for at, node in changes.items():
            self.put(at, node and simplest(node))
        return True

    def _merge(self, first: int, last: int, node: Piecewise) -> int | None:
        """Replace two nodes with one, at the position of either, which it gives."""
        for stays, moves in ((last, first), (first, last)):
            if (moving := self.nodes[moves]) and self.may_cross(moving, first, last):
                return stays if self._replace({stays: node, moves: None}) else None
        return None

    def _is_prepared(self, node: Piecewise) -> bool:
        """Whether it costs a call nothing, so that fusing it into what does would add work."""
        return all(x.array in self.graph.invariant and nbytes(x.array.layout) <= SMALL_BYTES for x in node.writes)

    def _frames(self, earlier: Ref, later: Ref) -> Iterator[Ref]:
        """The views of which two views of one array may both be boxes."""
        yield from (earlier, later)
        if earlier.array not in self.graph.inputs:
            yield canonical(Ref.of(earlier.array))
        yield from (canonical(x) for x in self.graph.arguments if x.array is earlier.array)

    def overwrite(self, at: int) -> int | None:
        """Merge a node with the last one that wrote the same array. It gives the position of the two."""
        if (later := self._piecewise(at)) is None or len(later.writes) > 1:
            return None
        array = later.writes[0].array
        before = sorted(each for each in self.writers[array] if each < at)
        if not before or (earlier := self._piecewise(before[-1])) is None or len(earlier.writes) > 1:
            return None
        if len(earlier.pieces) + len(later.pieces) > _MOST_PIECES:
            return None
        for frame in self._frames(earlier.writes[0], later.writes[0]):
            if (first := framed(earlier, frame)) is None or (second := framed(later, frame)) is None:
                continue
            if any(x.array is array for x in second.reads):
                # What nothing has written may be taken to hold anything.
                is_blank = len(before) == 1 and array not in self.graph.inputs
                computing = inlined(with_zeros(first) if is_blank else first, second, _MOST_PIECES)
                if computing is None:
                    return None
                second = dataclasses.replace(computing, names=second.names)
            return self._merge(before[-1], at, overwritten(first, second))
        return None

    def inline(self, at: int, moves_only: bool) -> None:
        """Let all the readers of a node's result compute it for themselves."""
        if (producer := self._piecewise(at)) is None or len(producer.writes) > 1:
            return
        array = producer.writes[0].array
        if array in self.graph.visible or self.writers[array] != {at} or min(self.readers[array], default=at) <= at:
            return
        readers = {each: node for each in sorted(self.readers[array]) if (node := self._piecewise(each))}
        if len(readers) < len(self.readers[array]) or (moves_only and not _is_move(producer)):
            return
        if not any(map(_is_stencil, (producer, *readers.values()))):
            return
        if self._is_prepared(producer) and not all(map(self._is_prepared, readers.values())):
            return
        if any(at < each < max(readers) for x in producer.reads for each in self.writers[x.array]):
            return
        reads = (x for reader in readers.values() for each in reader.maps for x in each.reads if x.array is array)
        if not self._cost.may_pay(producer, sum(x.size for x in reads)):
            return
        changes: dict[int, Piecewise | None] = {at: None}
        for each, reader in readers.items():
            if (node := inlined(producer, reader, _MOST_PIECES)) is None:
                return
            if moves_only and _races(node) and (staged := self._staged(each, node, reader)):
                changes |= staged
            else:
                changes[each] = node
        # Storing in another array first pays only with the moves that are still to come.
        self._replace(changes, is_first_of_several=len(changes) > len(readers) + 1)

    def _staged(self, at: int, node: Piecewise, original: Piecewise) -> dict[int, Piecewise | None]:
        """An update in place that reads several moves of its own array, as a map to a new array and a copy back."""
        moves = {each for x in original.reads for each in self.writers[x.array] if each < at}
        if len(node.writes) > 1 or at % 2 or self.nodes[at + 1] is not None:
            return {}
        if sum(_is_move(move) for each in moves if (move := self._piecewise(each))) < 2:
            return {}
        (out,) = node.writes
        copy = Map.copy("copy", out, Ref.new(dense(out.shape, out.dtype, memory_order(out))))
        is_whole = sum(piece.size for piece in node.pieces) == out.size
        return {at: dataclasses.replace(node, writes=copy.reads), at + 1: Piecewise.of(copy)} if is_whole else {}

    def join(self, at: int) -> int | None:
        """Merge a node with an earlier one of its shape that shares an array with it. It gives their position."""
        if (later := self._piecewise(at)) is None or self._is_prepared(later):
            return None
        users = {each for x in later.reads for each in self.writers[x.array] | self.readers[x.array] if each < at}
        for source in sorted(users, reverse=True)[:_SIBLINGS]:
            earlier = self._piecewise(source)
            if earlier is None or earlier.shape != later.shape or self._is_prepared(earlier):
                continue
            if not (_is_stencil(earlier) or _is_stencil(later)) or (node := beside(earlier, later)) is None:
                continue
            kept = [x for x in node.writes if x in later.writes or self.is_needed(x, {at})]
            if not _races(node) and (merged := self._merge(source, at, keeping(node, kept))) is not None:
                return merged
        return None


def fuse_pieces(graph: Graph) -> Graph:
    """Moves go first, so that each stencil is whole by the time it is weighed against computing its input again."""
    pieces = _Pieces(graph)
    positions = range(len(pieces.nodes))
    for position in positions:
        at: int | None = position
        while at is not None:
            at = pieces.overwrite(at)
    for moves_only in (True, False):
        for position in positions:
            pieces.inline(position, moves_only)
    for position in positions:
        at = position
        while at is not None:
            at = pieces.join(at)
    return graph.with_nodes(pieces.nodes)


def _has_long_rows(node: Map) -> bool:
    inner = [axis for axis in memory_order(node.writes[0]) if node.shape[axis] > 1][-1:]
    is_even = all(x.strides[axis] == 1 for axis in inner for x in node.writes)
    return is_even and any(
        node.shape[at] >= _LONG_ROW and {x.strides[at] for x in node.reads} <= {0, 1} for at in inner
    )


def walk_in_rows(graph: Graph) -> Graph:
    """On a CPU, a stencil of one piece takes the kernel for pieces too.

    Its rows are seldom whole vectors, and a map's kernel would finish each in single elements, or copy it first.
    """

    def chosen(node: Node) -> Node:
        is_stencil = isinstance(node, Map) and has_shifts(node.reads) and _has_long_rows(node)
        return Piecewise.of(node) if is_stencil else node  # type: ignore[arg-type]

    return graph.with_nodes([*map(chosen, graph.nodes)]) if graph.runtime.schedule == "cpu" else graph
