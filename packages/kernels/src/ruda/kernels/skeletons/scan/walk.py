"""What every scan kernel does: it walks a chunk of a line in steps, and carries what came before."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from ruda.kernels.dsl import Pointer, Value, constant, device, local_id, minimum, shuffle, unrolled, where
from ruda.kernels.dsl.teams import Element, Join, team_scan
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.axes import Divisor, Index, Shape, dot
from ruda.kernels.skeletons.scan.encoding import Encoding
from ruda.kernels.skeletons.streams import Stream
from ruda.kernels.skeletons.summation import compensated_add


class Spread(NamedTuple):
    """The `lanes` of a vector lie `along` a line or across neighbouring lines, and a step takes `vectors` of them.

    The items of a `team` share each step of a line.
    """

    along: bool
    lanes: int
    vectors: int
    team: int = 1
    aligned: bool = False


@dataclass(frozen=True)
class Lines:
    """Element `i` of the line at some coordinates lies at `origin + dot(coordinates, outer) + i * step`."""

    parts: tuple[Pointer, ...]
    origin: Index
    outer: tuple[Index, ...]
    step: Index
    streaming: Value | None = None

    def moved_to(self, coordinates: list[Index]) -> Lines:
        return replace(self, origin=self.origin + dot(coordinates, self.outer))

    def _lane_stride(self, spread: Spread) -> tuple[Index, bool]:
        """A vector whose lanes run backwards is accessed forwards, and mirrored."""
        stride = self.step if spread.along else self.outer[-1]
        is_mirrored = isinstance(stride, int) and stride == -1 and spread.lanes > 1
        return 1 if is_mirrored else stride, is_mirrored

    def load(self, i: Index, spread: Spread) -> Element:
        (stride, is_mirrored), lanes = self._lane_stride(spread), spread.lanes
        at = self.origin + i * self.step - is_mirrored * (lanes - 1)
        found = (axes.load_lanes(part, at, stride, lanes, spread.aligned) for part in self.parts)
        return tuple(_mirrored(x) if is_mirrored else constant(x, x.dtype, lanes) for x in found)

    def store(self, i: Index, element: Element, spread: Spread) -> None:
        (stride, is_mirrored), lanes = self._lane_stride(spread), spread.lanes
        at = self.origin + i * self.step - is_mirrored * (lanes - 1)
        for part, x in zip(self.parts, element, strict=True):
            Stream(part, part.dtype).store(
                at, _mirrored(x) if is_mirrored else x, stride, lanes, spread.aligned, self.streaming
            )


def _mirrored(x: Value) -> Value:
    return shuffle(x, x, range(x.lanes)[::-1])


def within_lanes(element: Element, op: Join, nothing: Element) -> Element:
    """Sklansky's scan of one vector."""
    lanes = element[0].lanes
    for half in (1 << level for level in range(lanes.bit_length() - 1)):
        sources = [lane // half * half - 1 if lane & half else lanes + lane for lane in range(lanes)]
        element = op(tuple(shuffle(x, y, sources) for x, y in zip(element, nothing, strict=True)), element)
    return element


class Carry(NamedTuple):
    """Everything before a step, combined. For a sum of floats, `lost` is what rounding has dropped from it."""

    total: Element
    lost: Element


@dataclass(frozen=True)
class ScanProblem:
    """Lines of `length` elements, cut into chunks of `chunk`.

    With `only_totals`, `out` has an element for each chunk, and so has `seeds`, which is what precedes each or,
    along a GPU's lines, its total. Those are states. If it `encodes`, `x` and any other `out` are not.
    """

    op: Join
    identity: Element
    is_float_sum: bool
    exclusive: bool
    only_totals: bool
    encodes: bool
    x: Lines
    out: Lines
    seeds: Lines | None
    outer: Shape
    length: Value
    chunk: Value
    chunks: Divisor

    def normalized(self, state: Element) -> Element:
        return self.op.normalized(state) if isinstance(self.op, Encoding) else state

    def normalized_op(self, a: Element, b: Element) -> Element:
        return self.normalized(self.op(a, b))

    def in_turn(self, unit: Index, units: Value) -> Index:
        """A second reading starts from the end, which the first has left in the caches."""
        return unit if self.seeds is None else units - 1 - unit

    def nothing(self, lanes: int) -> Element:
        return tuple(constant(part, part.dtype, lanes) for part in self.identity)

    def load(self, x: Lines, i: Index, spread: Spread) -> Element:
        found = tuple(part.astype(self.identity[0].dtype) for part in x.load(i, spread))
        return self.op.encode(found) if self.encodes and isinstance(self.op, Encoding) else found

    def store(self, out: Lines, i: Index, result: Element, spread: Spread) -> None:
        out.store(i, self.op.decode(result) if self.encodes and isinstance(self.op, Encoding) else result, spread)

    def first_carry(self, line: list[Index], chunk: Index, spread: Spread) -> Carry:
        spread = spread._replace(lanes=1 if spread.along else spread.lanes, aligned=False)
        nothing = self.nothing(spread.lanes)
        total = nothing if self.seeds is None else self.seeds.moved_to(line).load(chunk, spread)
        return Carry(total, nothing if self.is_float_sum else ())

    def finish(self, out: Lines, chunk: Index, carry: Carry, spread: Spread) -> None:
        out.store(chunk, carry.total, spread._replace(lanes=1 if spread.along else spread.lanes, aligned=False))

    def advanced(self, carry: Carry, more: Element) -> Carry:
        if not self.is_float_sum:
            return Carry(self.normalized_op(carry.total, more), ())
        # A plain carry would lose all accuracy within 2**24 terms.
        return Carry(*zip(*map(compensated_add, carry.total, carry.lost, more), strict=True))

    def _chained(self, elements: list[Element], carry: Carry) -> tuple[list[Element], Carry]:
        """Each vector continues from the value of the last result, so a sum of terms of one sign is monotonic."""
        results, lead = [], carry.total
        for element in elements:
            results.append(self.op(tuple(constant(x, x.dtype, element[0].lanes) for x in lead), element))
            lead = self.op(lead, tuple(x[-1] for x in element))
        return results, Carry(self.normalized(lead), ())

    def scanned(self, elements: list[Element], carry: Carry, spread: Spread) -> tuple[list[Element], Carry]:
        """The results for one step's vectors, and the carry after them."""
        nothing, lanes = self.nothing(spread.lanes), spread.lanes
        if spread.along:
            elements = [within_lanes(element, self.op, nothing) for element in elements]
        if spread.along and spread.team == 1 and not self.exclusive and not self.is_float_sum:
            return self._chained(elements, carry)
        totals = [tuple(x[-1] for x in element) for element in elements] if spread.along else elements
        results, so_far = [], None
        for element, (before, total) in zip(
            elements, team_scan(totals, self.normalized_op, self.identity, spread.team), strict=True
        ):
            lead = carry.total if so_far is None else self.op(carry.total, so_far)
            lead = tuple(constant(x, x.dtype, lanes) for x in (self.op(lead, before) if spread.team > 1 else lead))
            if self.exclusive and spread.along and lanes > 1:
                shifted = [lanes, *range(lanes - 1)]
                results.append(
                    self.op(lead, tuple(shuffle(x, y, shifted) for x, y in zip(element, nothing, strict=True)))
                )
            else:
                results.append(lead if self.exclusive else self.op(lead, element))
            so_far = total if so_far is None else self.op(so_far, total)
        assert so_far is not None
        return results, self.advanced(carry, so_far)


@device
def take_step(
    problem: ScanProblem, x: Lines, out: Lines, first: Index, stop: Value | None, carry: Carry, spread: Spread
) -> Carry:
    """With a `stop`, vectors from there on are left out."""
    width = spread.lanes if spread.along else 1
    indices = [first + (v * spread.team + local_id() % spread.team) * width for v in unrolled(spread.vectors)]
    for part in x.parts if spread.along else ():
        axes.read_ahead(part, x.origin + first * x.step, x.step, spread.lanes * spread.vectors)
    elements = [
        problem.load(x, i, spread) if stop is None or i < stop else problem.nothing(spread.lanes) for i in indices
    ]
    results, carry = problem.scanned(elements, carry, spread)
    for i, result in zip(indices, results, strict=True):
        if not problem.only_totals and (stop is None or i < stop):
            problem.store(out, i, result, spread)
    return carry


@device
def walk(problem: ScanProblem, line: list[Index], chunk: Value, spread: Spread) -> Carry:
    """One item's way through a chunk: whole steps, then whole vectors, then elements."""
    x, out, first = problem.x.moved_to(line), problem.out.moved_to(line), chunk * problem.chunk
    carry, stop = problem.first_carry(line, chunk, spread), minimum(first + problem.chunk, problem.length)
    single = spread._replace(vectors=1)
    stages = (spread, single, single._replace(lanes=1)) if spread.along else (spread, single)
    if spread.along and out.streaming is not None and axes.is_unit(out.step):
        # Only aligned vectors can be written past the caches.
        head = first + where(out.streaming, minimum(-(out.origin + first) & (spread.lanes - 1), stop - first), 0)
        for i in range(first, head):
            carry = take_step(problem, x, out, i, None, carry, stages[-1])
        first = head
    for stage in tuple(dict.fromkeys(stages)):
        stride = stage.vectors * (stage.lanes if stage.along else 1)
        end = stop - (stop - first) % stride
        for i in range(first, end, stride):
            carry = take_step(problem, x, out, i, None, carry, stage)
        first = end
    if problem.only_totals:
        problem.finish(out, chunk, carry, spread)
    return carry
