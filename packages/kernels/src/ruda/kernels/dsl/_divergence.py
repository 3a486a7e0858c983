"""Finds barriers that only some items of a work-group may reach. Drivers hang or miscompute on those."""

from ruda.kernels._ir import Block, Node, walk


class _Analysis:
    """Grows the set of values that may differ between the items of a group, until it is stable."""

    def __init__(self) -> None:
        self.varying: set[Node] = set()
        # Loops and scopes that some items may leave early; None stands for the kernel.
        self.left: set[Node | None] = set()
        self.culprit: Node | None = None

    def visit(self, block: Block, divergent: bool, gone: set[Node | None]) -> None:
        """`gone` holds the constructs that some items have left by this point."""
        for node in block.nodes:
            partial = divergent or bool(gone)
            varies = any(arg in self.varying for arg in node.args)
            if node.op == "barrier" and partial:
                self.culprit = self.culprit or node
            elif node.op == "jump" and partial:
                gone.add(node.attr[1])
                self.left.add(node.attr[1])
            elif node.op == "assign" and (varies or partial):
                self.varying.add(node.args[0])
            elif node.op == "instruction":
                self.varying.update(arg for arg in node.args if arg.op == "variable")
            elif node.op in ("for", "forever"):
                uneven = varies or node in self.left
                if node.op == "for" and uneven:
                    self.varying.add(node.attr[0])
                # The second pass sees what an early exit in one trip does to the next.
                before = set(gone)
                self.visit(node.blocks[0], divergent or uneven, gone)
                if gone - before - {node}:
                    self.visit(node.blocks[0], divergent or uneven, gone)
                gone.discard(node)
            elif node.blocks:
                arms = [set(gone) for _ in node.blocks]
                for inner, arm in zip(node.blocks, arms, strict=True):
                    self.visit(inner, divergent or varies, arm)
                gone.update(*arms)
                gone.discard(node)
            elif varies or node.op in ("warp_xor", "atomic") or (node.op == "id" and node.attr[0] == "local_id"):
                self.varying.add(node)


def check_barriers(body: Block) -> None:
    if not any(node.op == "barrier" for node in walk(body)):
        return
    analysis, size = _Analysis(), -1
    while size != (size := len(analysis.varying) + len(analysis.left)):
        analysis.visit(body, False, set())
    if analysis.culprit is not None:
        raise analysis.culprit.attr.error(
            "only some items of the work-group may reach this barrier: it is under a condition, or after "
            "a return or break, that differs between items; guard the work instead, and let every item get here"
        )
