"""Which operations of a kernel are needed, and which can be printed inside the expression that uses them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator

from ruda.kernels._ir import EFFECTS, Block, Node

_MAX_DEPTH = 12


class Usage:
    def __init__(self, body: Block, printed: Callable[[Node], Iterable[Block]]) -> None:
        """`printed` gives the blocks of a portable node that the target takes."""
        self._printed = printed
        # Two operations have the same stretch if they are in one block with no effect between them.
        self._stretch: dict[Node, tuple[Block, int]] = {}
        self.nodes = list(self._walk(body))
        self.live = self._find_live()
        self.uses = Counter(arg for node in self.live for arg in node.args)
        self.inlined = self._find_inlined()

    def _walk(self, block: Block) -> Iterator[Node]:
        effects = 0
        for node in block.nodes:
            self._stretch[node] = block, effects
            effects += node.op in EFFECTS
            yield node
            for inner in self._printed(node) if node.op == "portable" else node.blocks:
                yield from self._walk(inner)

    def _find_live(self) -> set[Node]:
        assignments = defaultdict(list)
        for node in self.nodes:
            if node.op == "assign":
                assignments[node.args[0]].append(node)
        pending = [node for node in self.nodes if node.op in EFFECTS and node.op not in ("variable", "assign")]
        live: set[Node] = set()
        while pending:
            node = pending.pop()
            if node not in live:
                live.add(node)
                pending += [*node.args, *assignments.get(node, ())]
        return live

    def _find_inlined(self) -> set[Node]:
        nodes = [node for node in self.nodes if node in self.live]
        inlined: set[Node] = set()
        depth: dict[Node, int] = {}
        for node in nodes:
            for arg in node.args:
                # A loop evaluates its bounds on every trip, and a select may skip an operand, which
                # the other items of a warp would be waiting for if it held a shuffle.
                movable = node.op != "for" and arg.op not in EFFECTS and arg.op != "warp_xor"
                adjacent = self.uses[arg] == 1 and self._stretch.get(arg) == self._stretch[node]
                if movable and adjacent and (arg.name is None or node.op == "assign") and depth[arg] < _MAX_DEPTH:
                    inlined.add(arg)
            depth[node] = 1 + max((depth[arg] for arg in node.args if arg in inlined), default=0)
        return inlined
