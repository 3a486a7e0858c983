"""Instructions that only CUDA has, and a way to offer other targets something else."""

from collections.abc import Callable
from typing import Any

from ruda.core.dtypes import DType, uint32, uint64
from ruda.kernels._ir import Address, Instruction, Node, Type
from ruda.kernels.dsl._portable import portable
from ruda.kernels.dsl._trace import current
from ruda.kernels.dsl._values import Value

__all__ = ["Address", "Register", "instruction", "on_cuda", "shared_address", "tensor_map"]


class Register:
    """A scalar that instructions write. Without an `initial` value, the first that names it only writes it."""

    __slots__ = ("_node", "is_set")

    def __init__(self, dtype: DType = uint32, initial: Value | None = None) -> None:
        self.is_set = initial is not None
        self._node = current().emit("variable", Type(dtype), *([] if initial is None else [initial._node]))

    @property
    def value(self) -> Value:
        return Value(current().emit("read", self._node.type, self._node))

    def assign(self, value: Value) -> None:
        current().effect("assign", self._node, value._node)


def instruction(name: str, *operands: Any, holding: Any = ()) -> None:
    """Emit the PTX instruction `name`. It keeps its place among the other instructions and the memory accesses.

    An operand is a `Register`, a scalar `Value`, a `Pointer`, a Python int, or a list or an `Address` of these.
    The registers in `holding` count as written, for an instruction that waits for their writer.
    """
    nodes: dict[Node, int] = {}
    fresh: set[int] = set()

    def describe(operand: Any) -> Any:
        if isinstance(operand, Address):
            return Address(*map(describe, operand.parts))
        if isinstance(operand, list):
            return list(map(describe, operand))
        node = Node("constant", Type(uint32), attr=operand, name="n") if isinstance(operand, int) else operand._node
        slot = nodes.setdefault(node, len(nodes))
        if isinstance(operand, Register) and not operand.is_set:
            fresh.add(slot)
            operand.is_set = True
        return slot

    form = list(map(describe, operands))
    describe(list(holding))
    immediates = frozenset(slot for node, slot in nodes.items() if node.op == "constant" and node.name)
    current().effect("instruction", *nodes, attr=Instruction(name, form, frozenset(fresh), immediates))


def shared_address(pointer: Any) -> Value:
    """The 32-bit address by which instructions name local memory."""
    return Value(current().emit("shared_address", Type(uint32), pointer._node))


def tensor_map(slot: int) -> Value:
    """The address of one of the tensor maps that the launch brings."""
    return Value(current().emit("tensor_map", Type(uint64), attr=slot))


def on_cuda(type: Type, there: Callable[[], Value], elsewhere: Callable[[], Value]) -> Value:
    """Both are traced, and each target is given its own."""
    return portable([type], {"cuda": lambda: [there()], 0: lambda: [elsewhere()]})[0]
