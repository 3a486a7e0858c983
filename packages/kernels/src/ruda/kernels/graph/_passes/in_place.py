"""Updates an array itself, where the graph updates a copy of it. That is how a functional program writes a cache."""

from __future__ import annotations

from ruda.kernels.graph._nodes import Graph, Launch, Map, Node
from ruda.kernels.graph._views import covers, same_steps
from ruda.kernels.plan import Array, Ref


class _Uses:
    """The positions at which arrays are read and written, kept true as one array takes over from another."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.nodes: list[Node | None] = list(graph.nodes)
        self._readers = {array: set(found) for array, found in graph.readers.items()}
        self._writers = {array: set(found) for array, found in graph.writers.items()}

    def _users(self, array: Array) -> set[int]:
        return self._readers.setdefault(array, set()) | self._writers.setdefault(array, set())

    def _remove(self, at: int, *arrays: Array) -> None:
        self.nodes[at] = None
        for array in arrays:
            self._readers[array].discard(at)
            self._writers[array].discard(at)

    def _write_back(self, at: int, source: Ref, copy: Ref) -> int | None:
        """The position of the copy's copy to its source, if the source is not missed until then."""
        updates, uses = self._writers[copy.array] - {at}, self._users(copy.array)
        back = min((each for each in self._writers[source.array] if each > at), default=at)
        node = self.nodes[back]
        if not (isinstance(node, Map) and node.copied == copy and node.writes == (source,)) or max(updates) > back:
            return None
        is_missed = any(min(updates) <= each < back for each in self._readers[source.array])
        return None if is_missed or any(back < each <= max(uses) for each in self._writers[source.array]) else back

    def update(self, at: int, needs_write_back: bool) -> None:
        """If the node at a position makes a copy that is then written, let its source be written instead."""
        node = self.nodes[at]
        if not isinstance(node, Map) or (source := node.copied) is None:
            return
        (copy,) = node.writes
        uses, others = self._users(copy.array), self._users(source.array)
        if copy.array in self._graph.visible or source.array.data is not None or source.array is copy.array:
            return
        if not (covers(copy) and same_steps(source, copy)) or min(uses) < at or self._writers[copy.array] == {at}:
            return
        users = [x for each in uses if (x := self.nodes[each]) is not None]
        views = [x for user in users for x in (*user.reads, *user.writes) if x.array is copy.array]
        if source.offset and (any(isinstance(x, Launch) for x in users) or any(x.dtype != copy.dtype for x in views)):
            return
        if needs_write_back:
            if (back := self._write_back(at, source, copy)) is None:
                return
            self._remove(back, source.array, copy.array)
        elif source.array in self._graph.visible or max(others) > at:
            return
        self._remove(at, source.array, copy.array)
        for each in self._users(copy.array):
            if (user := self.nodes[each]) is not None:
                self.nodes[each] = user.rebound(
                    lambda x: Ref.of(source.array, x.shifted(source.offset)) if x.array is copy.array else x
                )
        self._readers[source.array] |= self._readers.pop(copy.array)
        self._writers[source.array] |= self._writers.pop(copy.array)


def update_in_place(graph: Graph) -> Graph:
    """First where nothing needs the source again, and then where the updated copy is assigned back to it."""
    uses = _Uses(graph)
    for needs_write_back in (False, True):
        for at in range(len(graph.nodes)):
            uses.update(at, needs_write_back)
    return graph.with_nodes(uses.nodes)
