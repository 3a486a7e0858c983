"""A pass over a user's kernel that turns subscripts into offsets, and checks each access if it is asked to.

An index is checked against its axis, and a flat one against the memory that the array spans. For that, each pointer
gets a `Span`, which follows it through offsets, selections and variables.
"""

from __future__ import annotations

import linecache
from typing import Any, NamedTuple

from ruda.core.dtypes import UNSIGNED, int32, int64
from ruda.kernels._ir import ACCESSES, Block, Node, Type, origins, walk
from ruda.kernels.dsl._atomics import atomic_max
from ruda.kernels.dsl._memory import Pointer, recast
from ruda.kernels.dsl._trace import Location, Trace
from ruda.kernels.dsl._values import Value, convert, is_nonnegative, known, literal, select


class Span(NamedTuple):
    """A pointer is at the element `start` of memory that has `length`. Both are int64."""

    start: Value
    length: Value


class _Test(NamedTuple):
    fails: Value
    value: Value
    bound: Value
    what: str


def _is_outside(index: Value, size: Value) -> Value:
    """One comparison does for two, since a negative number is a large unsigned one."""
    unsigned = UNSIGNED[index.dtype.itemsize]
    return index.astype(unsigned) >= size.astype(unsigned)


def _synchronises(block: Block) -> bool:
    return any(node.op in ("barrier", "warp_xor", "instruction") for node in walk(block))


class Lowering:
    """With `spans` for the arguments, accesses are checked, and report one of `messages` to `record`.

    `flat` has a line at which each array takes a flat index, and `bare` one at which `x[i]` is along its only axis.
    """

    def __init__(self, kernel: str, trace: Trace, spans: dict[Node, Span] | None) -> None:
        self._kernel, self._trace, self._sites = kernel, trace, trace.sites or {}
        trace.sites = None
        self._is_checked = spans is not None
        self._spans = {x: Span(literal(0, int64), literal(x.attr, int64)) for x in trace.locals} | (spans or {})
        self._origins = origins(trace.block)
        # An item may stop at its first bad access, unless others would wait for it.
        self._may_return = trace.group == (1, 1, 1) or not _synchronises(trace.block)
        self.record = Node("parameter", Type(int64, 1, "global"), name="fault")
        self.messages: dict[str, int] = {}
        self.flat: dict[Node, Location] = {}
        self.bare: dict[Node, Location] = {}

    def visit(self, block: Block, loop: Node | None = None) -> None:
        """Rewrite `block` in place. `loop` is the innermost one around it."""
        nodes, block.nodes = block.nodes, []
        with self._trace.inside(block):
            for node in nodes:
                if node.op in ACCESSES:
                    self._access(node, loop)
                elif node.op != "subscript":
                    block.nodes.append(node)
                    node.home = block
                    if node.op == "instruction":
                        self._note_flat(node)
                    if self._is_checked:
                        self._follow(node)
                    for inner in node.blocks:
                        self.visit(inner, node if node.op in ("for", "forever") else loop)

    def _note_flat(self, node: Node) -> None:
        for array in self._origins(node.args):
            self.flat.setdefault(array, self._sites[node])

    def _follow(self, node: Node) -> None:
        """Give a new pointer its span."""
        trace, args = self._trace, node.args
        if not (args[0] if node.op == "assign" else node).type.space:
            return
        given = [self._spans[arg] for arg in args if arg.type.space]
        parts: Any
        match node.op:
            case "assign":
                for variable, value in zip(*given, strict=True):
                    trace.effect("assign", variable._node, value._node)
                return
            case "variable":
                parts = [Value(trace.emit("variable", Type(int64), *(x[at]._node for x in given))) for at in (0, 1)]
            case "read":
                parts = [Value(trace.emit("read", Type(int64), variable._node)) for variable in given[0]]
            case "select":
                parts = [select(Value(args[0]), a, b) for a, b in zip(*given, strict=True)]
            case "recast":
                parts = [part * args[0].type.dtype.itemsize // node.type.dtype.itemsize for part in given[0]]
            case _:
                parts = given[0].start + Value(args[1]).astype(int64), given[0].length
        self._spans[node] = Span(*parts)

    def _access(self, node: Node, loop: Node | None) -> None:
        pointer, index, *rest = node.args
        is_subscript = index.op == "subscript"
        if is_subscript and self._trace.uses_shapes:
            if index.attr:
                self.bare.setdefault(pointer, self._sites[node])
            index, tests = self._along_axes(pointer, index.args)
        else:
            self._note_flat(node)
            index = index.args[0] if is_subscript else index
            lanes = (rest[0] if rest else node).type.lanes
            tests = [self._within_span(pointer, index, lanes)] if self._is_checked else []
        node.args = pointer, index, *rest
        if not self._is_checked:
            self._trace.append(node)
        elif self._may_return:
            for test in tests:
                self._branch(test, node, ("return", None))
            self._trace.append(node)
        else:
            self._guard(node, tests, loop)

    def _along_axes(self, pointer: Node, indices: tuple[Node, ...]) -> tuple[Node, list[_Test]]:
        axes, narrow = self._trace.axes[pointer], self._trace.index_type
        offset, tests = literal(0, narrow), []
        for axis, (node, length, stride) in enumerate(zip(indices, axes.shape, axes.strides, strict=True)):
            given = Value(node)
            type = Type(narrow if given.dtype == int32 or given.dtype.itemsize < 4 else int64)
            index, size = convert(given, type), convert(length, type)
            if is_nonnegative(given):
                position = index
            else:
                position = select(index < 0, index + size, index) if known(given) is None else index + size
            offset += position.astype(narrow) * stride
            if self._is_checked:
                tests.append(_Test(_is_outside(position, size), index, size, f"axis {axis} of {{}}, which has size"))
        return offset._node, tests

    def _within_span(self, pointer: Node, index: Node, lanes: int) -> _Test:
        start, length = self._spans[pointer]
        first = start + Value(index).astype(int64)
        fails, quoted = _is_outside(first, length), first
        if lanes > 1:
            last = first + (lanes - 1)
            fails, quoted = fails | _is_outside(last, length), select(fails, first, last)
        return _Test(fails, quoted, length, "{}, which has size")

    def _guard(self, node: Node, tests: list[_Test], loop: Node | None) -> None:
        """Skip a bad access and go on. A load gives zero, so a `while` is left, which might never end on that."""
        trace = self._trace
        can_break = loop is not None and loop.op == "forever" and not _synchronises(loop.blocks[0])
        access, result = Node(node.op, node.type, node.args, node.attr), None
        if node.op in ("load", "atomic"):
            result = trace.emit("variable", node.type, literal(0, node.type.dtype, node.type.lanes)._node)

        def nest(tests: list[_Test]) -> None:
            if tests:
                with trace.inside(self._branch(tests[0], node, ("break", loop) if can_break else None)):
                    nest(tests[1:])
                return
            trace.append(access)
            if result is not None:
                trace.effect("assign", result, access)

        nest(tests)
        if result is not None:
            node.op, node.args, node.attr = "read", (result,), None
            trace.append(node)

    def _branch(self, test: _Test, access: Node, jump: tuple[str, Node | None] | None) -> Block:
        """Report and `jump` if `test` fails. It gives the block for when it does not."""
        trace, record, blocks = self._trace, Pointer(self.record), (Block(), Block())
        trace.effect("if", test.fails._node, blocks=blocks)
        with trace.inside(blocks[0]):
            # Only the first item writes, so that the index, the size and the line belong together.
            is_first = atomic_max(recast(record, int32), 0, 1) == 0
            with trace.inside(trace.effect("if", is_first._node, blocks=(Block(), Block())).blocks[0]):
                record[1], record[2], record[3] = test.value, test.bound, self._message(test, access)
            if jump:
                trace.effect("jump", attr=jump)
        return blocks[1]

    def _message(self, test: _Test, access: Node) -> int:
        names = " or ".join(sorted(array.name or "a local array" for array in self._origins(access.args[:1])))
        file, line, function = self._sites[access]
        where = f"{file}:{line}, in {function}\n    {linecache.getline(file, line).strip()}"
        head, middle, tail = (
            text.replace("{", "{{").replace("}", "}}") for text in (self._kernel, test.what.format(names), where)
        )
        message = f"{head}: index {{value}} is out of bounds for {middle} {{bound}}, at {tail}"
        return self.messages.setdefault(message, len(self.messages))
