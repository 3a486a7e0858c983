"""Fuses maps with the maps that feed them, through any views between the two."""

from __future__ import annotations

import itertools
import math

from ruda.core.metadata import through
from ruda.kernels.graph._formulas import substituted
from ruda.kernels.graph._nodes import Graph, Map
from ruda.kernels.graph._passes.rewriting import Rewriting
from ruda.kernels.graph._views import finer_shape, is_apart, is_one_to_one
from ruda.kernels.plan import Ref
from ruda.kernels.skeletons.map import unchanged

# Beyond these a kernel runs out of registers, or takes long to compile.
_MOST_STEPS, _MOST_VIEWS, _MOST_OUTPUTS = 64, 16, 6
# A launch takes about as long as this many steps of a formula.
_LAUNCH_STEPS = 2**16


def seen_through(node: Map, view: Ref, base: Ref) -> Map | None:
    """`node`, at the positions that `view` picks of `base`, which is one of its views."""
    views = {x: through(view, base, x) for x in (*node.flat.views, *node.writes)}
    return node.rebound(lambda x: views[x] or x) if all(views.values()) else None


def _aligned(consumer: Map, view: Ref, producer: Map) -> tuple[Map, Map] | None:
    """The two over one shape, in which `view`, perhaps with its axes split, is an output of the producer."""
    for out in (x for x in producer.writes if x.array is view.array):
        if (seen := seen_through(producer, view, out)) is not None:
            return consumer, seen
        split = consumer.split(finer_shape(view, out))
        (finer,) = Map.copy("", view, view).split(split.shape).writes
        if split is not consumer and (seen := seen_through(producer, finer, out)) is not None:
            return split, seen
    return None


def is_legal(node: Map) -> bool:
    chain, views, _ = node.flat
    if len(chain.steps) > _MOST_STEPS or len(views) > _MOST_VIEWS or len(node.writes) > _MOST_OUTPUTS:
        return False
    pairs = itertools.chain(itertools.combinations(node.writes, 2), itertools.product(node.writes, node.reads))
    return all(a == b or is_apart(a, b) for a, b in pairs)


def joined(producer: Map, consumer: Map, keeps_outputs: bool) -> Map:
    """Two maps of one shape as one, in which the consumer has the producer's values in place of loading them."""
    computed = dict(zip(producer.writes, producer.values, strict=True))
    values = substituted(consumer.values, lambda x: computed.get(x, x))
    outputs = (computed if keeps_outputs else {}) | dict(zip(consumer.writes, values, strict=True))
    names, is_fixed = producer.names + consumer.names, producer.is_fixed and consumer.is_fixed
    return Map(names, tuple(outputs), tuple(outputs.values()), is_fixed)


class _Fusion(Rewriting):
    def fuse(self, at: int, several_outputs: bool) -> None:
        """Fuse into the map at a position all that can be, and then what feeds those."""
        while isinstance(consumer := self.nodes[at], Map):
            for view in consumer.reads:
                source = max((each for each in self.writers[view.array] if each < at), default=at)
                if source < at and isinstance(producer := self.nodes[source], Map):
                    pair = _aligned(consumer, view, producer)
                    is_whole = is_one_to_one(view, producer.writes[0])
                    if pair and is_whole and (merged := self._merge(source, at, *pair, several_outputs)) is not None:
                        at = merged
                        break
                    if pair and self._recompute(source, at, *pair):
                        break
            else:
                return

    def _merge(self, source: int, at: int, consumer: Map, producer: Map, several_outputs: bool) -> int | None:
        """Replace both with one map, if each position of the one is a position of the other. It gives the position."""
        # The consumer must not see other positions of what the producer writes.
        if not all(a == b or is_apart(a, b) for a in producer.writes for b in consumer.reads):
            return None
        is_read = {x.array for x in producer.reads}
        node = joined(producer, consumer, keeps_outputs=True).keeping(
            lambda x: x in consumer.writes or x.array in is_read or self.is_needed(x, {at})
        )
        if (len(node.writes) > len(consumer.writes) and not several_outputs) or not is_legal(node):
            return None
        position = at if self.may_cross(producer, source, at) else source
        if position == source and not (several_outputs and self.may_cross(consumer, source, at)):
            return None
        self.put(source + at - position, None)
        self.put(position, node)
        return position

    def _recompute(self, source: int, at: int, consumer: Map, producer: Map) -> bool:
        """Let the consumer compute what it reads for itself, if that costs less than the launch and the memory."""
        original = self.nodes[source]
        assert isinstance(original, Map)
        if any(source <= each < at for x in original.reads for each in self.writers[x.array]):
            return False
        if any(source < each < at for x in original.writes for each in self.writers[x.array]):
            return False
        steps = sum(step.formula is not unchanged for step in producer.flat.chain.steps)
        if steps:
            outputs = {x.array for x in original.writes}
            count = math.prod(consumer.shape) * sum(x.array in outputs for x in consumer.reads)
            is_small = count * steps <= _LAUNCH_STEPS and not outputs <= self.graph.invariant
            is_cheap = is_small or count <= math.prod(original.shape) * (1 + (steps == 1))
            if not is_cheap or any(self.is_needed(x, {at}) for x in original.writes):
                return False
        if not is_legal(node := joined(producer, consumer, keeps_outputs=False)):
            return False
        self.put(at, node)
        if not any(self.is_needed(x, set()) for x in original.writes):
            self.put(source, None)
        return True


def _fused(graph: Graph, several_outputs: bool) -> Graph:
    fusion = _Fusion(graph)
    for at in range(len(graph.nodes)):
        fusion.fuse(at, several_outputs)
    return graph.with_nodes(fusion.nodes)


def fuse_maps(graph: Graph) -> Graph:
    """Fuse wherever a value then need not be stored."""
    return _fused(graph, several_outputs=False)


def merge_maps(graph: Graph) -> Graph:
    """Fuse also where it must be stored, into maps with several outputs. Those can no longer become epilogues."""
    return _fused(graph, several_outputs=True)
