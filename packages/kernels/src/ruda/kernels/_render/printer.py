"""The C that both targets share: statements, scalar expressions and the argument struct."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from ruda.core import KernelError
from ruda.core.dtypes import UNSIGNED, DType, bfloat16, bool_, float16, float32, float64, int32, uint8, uint16
from ruda.kernels._ir import COMPARISONS, INFIX, Block, Function, Node, Type
from ruda.kernels._render.names import Names, entry_point
from ruda.kernels._render.usage import Usage

_IN_MEMORY = {bool_: uint8, float16: uint16, bfloat16: uint16}
_NEEDS_NO_PARENTHESES = frozenset(("call", "load", "read", "lane", "bitcast", "id"))
# What makes the bits of a float of the second half of a pair of bfloat16s, and of the first.
PAIR_HALVES = "& 0xFFFF0000U", "<< 16"

# Which lane of a vector to print, on a target that computes them one by one.
Lane = int | None


class Printer(ABC):
    TYPES: ClassVar[dict[DType, str]]
    BARRIER: ClassVar[str]
    LOCAL_BARRIER: ClassVar[str]
    LOCAL: ClassVar[str]
    LONG_SUFFIX: ClassVar[str]
    # Whether the launch adds the offsets to the pointers, and the kernel ignores them.
    OFFSET_POINTERS: ClassVar[bool] = False

    def __init__(self, function: Function) -> None:
        self.function = function
        self.entry = entry_point(function.name)
        self.usage = Usage(function.body, lambda node: self.alternatives(node).values())
        self.locals = [array for array in function.locals if array in self.usage.live]
        self._names = Names()
        self._identifiers: dict[Node, str] = {}
        self._lines: list[str] = []
        self._depth = 1

    @abstractmethod
    def render(self) -> str:
        """The whole translation unit."""

    @abstractmethod
    def type_name(self, type: Type) -> str: ...

    @abstractmethod
    def special(self, node: Node, lane: Lane) -> str:
        """The expression for an operation that the targets spell differently."""

    @abstractmethod
    def store(self, pointer: Node, index: Node, value: Node, aligned: bool) -> str: ...

    @abstractmethod
    def float_from_bits(self, bits: int) -> str: ...

    @abstractmethod
    def bitcast(self, text: str, type: Type) -> str: ...

    @abstractmethod
    def has_atomic(self, kind: str, dtype: DType) -> bool:
        """Whether the target has a function for an atomic "add", "min" or "max"."""

    @abstractmethod
    def atomic_call(self, kind: str, pointer: Type, address: str, *operands: str) -> str:
        """A call of such a function, or of "cas", the compare-and-swap of unsigned words."""

    @abstractmethod
    def alternatives(self, node: Node) -> dict[str, Block]:
        """The blocks of a portable node that are printed, each after the C that leads into it."""

    def stream(self, pointer: Node, index: Node, value: Node, wanted: Node) -> str:
        return self.store(pointer, index, value, False)

    def first_guess(self, address: str) -> str:
        """What a compare-and-swap loop first takes a word to hold. A plain read would be a data race."""
        return "0"

    def spill(self) -> str | None:
        return None

    def prefetch(self, address: str) -> str | None:
        return None

    def instruction(self, node: Node) -> None:
        raise KernelError(f"{self.function.name}: only CUDA has {node.attr.name}")

    def loop_pragma(self, unroll: bool | None) -> str | None:
        return None if unroll is None else "#pragma unroll" if unroll else "#pragma unroll 1"

    def local_sizes(self) -> list[int]:
        """The bytes that each local array takes, with its alignment."""
        return [-(-node.attr * node.type.dtype.itemsize // 128) * 128 for node in self.locals]

    def local_arguments(self) -> list[int]:
        """The sizes of local arrays that the launch must provide."""
        return []

    def whole(self, node: Node) -> str:
        """An expression for all the lanes of `node`."""
        return self.expression(node, None)

    def element_name(self, dtype: DType) -> str:
        return self.TYPES[_IN_MEMORY.get(dtype, dtype)]

    def name(self, node: Node) -> str:
        if node not in self._identifiers:
            self._identifiers[node] = self._names.fresh(node.name)
        return self._identifiers[node]

    def line(self, text: str) -> None:
        self._lines.append("  " * self._depth + text)

    def declaration(self, type: Type, name: str) -> str:
        return f"{self.type_name(type)}{'' if type.space else ' '}{name}"

    def temporary(self, type: Type, text: str) -> str:
        """A name for `text`, for an expression that mentions it more than once."""
        if text.isidentifier():
            return text
        name = self._names.fresh(None)
        self.line(f"{self.declaration(type, name)} = {text};")
        return name

    def argument_struct(self) -> str:
        long = self.TYPES[np.dtype(np.int64)]
        fields = [f"{long} offset{position};" for position in range(len(self.function.pointers) or 1)]
        for position, node in enumerate(self.function.scalars):
            fields.append(f"{self.element_name(node.type.dtype)} scalar{position};")
        return f"typedef struct {{ {' '.join(fields)} }} Arguments;"

    def parameters(self, restrict: str) -> list[str]:
        qualifier = f"{restrict} " if self.function.distinct_buffers else ""
        pointers = [f"{self.type_name(node.type)}{qualifier}{self.name(node)}" for node in self.function.pointers]
        return [*pointers, "const Arguments arguments"]

    def local_arrays(self) -> str:
        return "".join(
            f"  {self.LOCAL} {self.element_name(node.type.dtype)} {self.name(node)}[{node.attr}] "
            "__attribute__((aligned(128)));\n"
            for node in self.locals
        )

    def body(self) -> str:
        for position, node in enumerate(() if self.OFFSET_POINTERS else self.function.pointers):
            self.line(f"{self.name(node)} += arguments.offset{position};")
        for position, node in enumerate(self.function.scalars):
            if node in self.usage.live:
                self.line(f"const {self.declaration(node.type, self.name(node))} = arguments.scalar{position};")
        self._block(self.function.body)
        return "\n".join(self._lines)

    def uses(self, dtype: DType) -> bool:
        nodes = (*self.usage.live, *self.function.pointers, *self.function.scalars)
        return any(node.type.dtype == dtype for node in nodes)

    def _block(self, block: Block) -> None:
        for node in block.nodes:
            if node in self.usage.live and node not in self.usage.inlined:
                self._statement(node)

    def _nested(self, head: str, block: Block, tail: str = "}") -> None:
        self.line(f"{head} {{".lstrip())
        self._depth += 1
        self._block(block)
        self._depth -= 1
        if tail:
            self.line(tail)

    def _statement(self, node: Node) -> None:
        args = node.args
        match node.op:
            case "variable":
                initial = f" = {self.text(args[0])}" if args else ""
                self.line(f"{self.declaration(node.type, self.name(node))}{initial};")
            case "assign":
                self.line(f"{self.name(args[0])} = {self.text(args[1])};")
            case "store":
                self.line(f"{self.store(args[0], args[1], args[2], node.attr)};")
            case "stream":
                self.line(f"{self.stream(*args)};")
            case "atomic":
                self.atomic(node)
            case "prefetch":
                if hint := self.prefetch(self.address(*args)):
                    self.line(hint)
            case "spill":
                if hint := self.spill():
                    self.line(hint)
            case "residents":
                pass
            case "instruction":
                self.instruction(node)
            case "barrier":
                if self.function.group != (1, 1, 1):
                    self.line(self.LOCAL_BARRIER if args else self.BARRIER)
            case "if":
                has_else = any(inner in self.usage.live for inner in node.blocks[1].nodes)
                self._nested(f"if ({self.text(args[0])})", node.blocks[0], "" if has_else else "}")
                if has_else:
                    self._nested("} else", node.blocks[1])
            case "for":
                if pragma := self.loop_pragma(node.attr[2]):
                    self.line(pragma)
                self._nested(self._loop_head(node), node.blocks[0])
            case "forever":
                self._nested("for (;;)", node.blocks[0])
            case "portable":
                for head, block in self.alternatives(node).items():
                    self._nested(head, block)
            case "scope":
                self._nested("", node.blocks[0], f"}} {self.name(node)}_end:;")
            case "jump":
                kind, target = node.attr
                self.line(f"goto {self.name(target)}_end;" if kind == "leave" else f"{kind};")
            case _:
                self.line(f"{self.declaration(node.type, self.name(node))} = {self.whole(node)};")

    def atomic(self, node: Node) -> None:
        (pointer, index, operand), kind, type = node.args, node.attr, node.type
        result = f"{self.declaration(type, self.name(node))} = " if self.usage.uses[node] else ""
        if self.has_atomic(kind, type.dtype):
            address, value = self.address(pointer, index), self.text(operand)
            self.line(f"{result}{self.atomic_call(kind, pointer.type, address, value)};")
            return
        word = Type(UNSIGNED[type.dtype.itemsize])
        words = pointer.type._replace(dtype=word.dtype)
        at = self.temporary(words, f"({self.type_name(words)})({self.address(pointer, index)})")
        value, guess, seen = self.temporary(type, self.text(operand)), *map(self._names.fresh, ("guess", "seen"))
        old = self.bitcast(guess, type)
        if kind == "add":
            new = f"{old} + {value}"
        else:
            is_nan = f" || {old} != {old}" * (type.dtype.kind == "f")
            new = f"{old} {'<' if kind == 'min' else '>'} {value}{is_nan} ? {old} : {value}"
        swap = self.atomic_call("cas", words, at, guess, self.bitcast(new, word))
        self.line(f"{self.declaration(word, guess)}, {seen} = {self.first_guess(at)};")
        # Bits are compared, since a NaN never equals itself.
        self.line(f"do {{ {guess} = {seen}; {seen} = {swap}; }} while ({seen} != {guess});")
        if result:
            self.line(f"{result}{old};")

    def has_wide_atomics(self) -> bool:
        """Whether the kernel has an atomic operation on 64 bits."""
        return any(node.op == "atomic" and node.type.dtype.itemsize == 8 for node in self.usage.nodes)

    def _loop_head(self, node: Node) -> str:
        counter, descending, _ = node.attr
        i, (start, stop, step) = self.name(counter), map(self.operand, node.args)
        test = f"{i} {'>' if descending else '<'} {stop}"
        if descending is None:
            test = f"{step} > 0 ? {test} : {step} < 0 && {i} > {stop}"
        return f"for ({self.declaration(counter.type, i)} = {start}; {test}; {i} += {step})"

    def is_inline(self, node: Node) -> bool:
        return node.op == "constant" or node in self.usage.inlined

    def text(self, node: Node) -> str:
        """`node` in a place that needs no parentheses."""
        return self.whole(node) if self.is_inline(node) else self.name(node)

    def operand(self, node: Node, lane: Lane = None) -> str:
        """`node` as part of a larger expression."""
        if not self.is_inline(node):
            return self.name(node)
        text = self.expression(node, lane)
        bare = (node.op in _NEEDS_NO_PARENTHESES and text[0] not in "*(") or text.replace(".", "").isalnum()
        return text if bare else f"({text})"

    def address(self, pointer: Node, index: Node) -> str:
        return f"{self.operand(pointer)} + {self.operand(index)}"

    def literal(self, number: float, dtype: DType) -> str:
        if dtype == bool_:
            return "true" if number else "false"
        if dtype.kind == "f":
            with np.errstate(over="ignore"):
                rounded = dtype.type(number)
            if math.isfinite(rounded):
                return repr(float(number)) if dtype == float64 else f"{rounded!s}f"
            single = self.float_from_bits(int(np.float32(rounded).view(np.uint32)))
            return single if dtype == float32 else f"(double){single}"
        suffix = "U" * (dtype.kind == "u") + self.LONG_SUFFIX * (dtype.itemsize == 8)
        if dtype.itemsize < 4:
            return f"({self.TYPES[dtype]}){number}"
        # C has no negative literals, and the most negative integer has no positive twin.
        lowest = number < 0 and number == np.iinfo(dtype).min
        return f"{number + 1}{suffix} - 1" if lowest else f"{number}{suffix}"

    def expression(self, node: Node, lane: Lane) -> str:
        """One lane of `node` as scalar C, or all of it where the target's operators take vectors."""
        op, dtype = node.op, node.type.dtype
        if op in INFIX:
            a, b = (self.operand(arg, lane) for arg in node.args)
            return self._narrowed(f"{a} {INFIX[op]} {b}", node, lane)
        if op in ("neg", "not"):
            # Clang refuses `!` on a comparison of shuffled vectors. On a mask, `~` is the same.
            sign = "-" if op == "neg" else "!" if dtype == bool_ and (node.type.lanes == 1 or lane is not None) else "~"
            return self._narrowed(f"{sign}{self.operand(node.args[0], lane)}", node, lane)
        if op == "scale":
            return self.scale(node, lane)
        if op == "first_true":
            return self.first_true(node)
        if op == "offset":
            return self.address(*node.args)
        if op == "id" and node.attr[0] != "local_id" and node.attr[1] == self.function.split_axis:
            first, count = (f"arguments.scalar{len(self.function.scalars) - back}" for back in (2, 1))
            whole = f"{first} + {self.special(node, lane)}" if node.attr[0] == "group_id" else count
            return f"({self.TYPES[dtype]})({whole})"
        if op == "recast":
            return f"({self.type_name(node.type)}){self.operand(node.args[0])}"
        return self.special(node, lane)

    def scale(self, node: Node, lane: Lane) -> str:
        return self.operand(node.args[2], lane)

    def first_true(self, node: Node) -> str:
        return self.operand(node.args[0])

    def _narrowed(self, text: str, node: Node, lane: Lane) -> str:
        """C computes small scalar integers as int."""
        dtype, is_scalar = node.type.dtype, node.type.lanes == 1 or lane is not None
        small = dtype.kind in "iu" and dtype.itemsize < int32.itemsize and node.op not in COMPARISONS
        return f"({self.TYPES[dtype]})({text})" if small and is_scalar else text
