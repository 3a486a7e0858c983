"""One instruction of PTX as an inline assembly statement."""

from collections.abc import Sequence
from typing import Any

from ruda.core.dtypes import bool_, float32, float64
from ruda.kernels._ir import Address, Instruction, Node


def _letter(node: Node) -> str:
    type = node.type
    if type.space:
        return "l"
    return (
        "f"
        if type.dtype == float32
        else "d"
        if type.dtype == float64
        else {2: "h", 8: "l"}.get(type.dtype.itemsize, "r")
    )


def statement(instruction: Instruction, args: Sequence[Node], names: Sequence[str]) -> str:
    """`names` are C's for `args`. A bool is named by an int, and becomes a predicate inside the statement."""
    written = [position for position, arg in enumerate(args) if arg.op == "variable"]
    read = [position for position in range(len(args)) if position not in written]
    numbers = {position: f"%{number}" for number, position in enumerate(written + read)}
    predicates = [position for position, arg in enumerate(args) if arg.type.dtype == bool_ and not arg.type.space]

    def spell(operand: Any) -> str:
        if isinstance(operand, Address):
            return f"[{', '.join(map(spell, operand.parts))}]"
        if isinstance(operand, list):
            return f"{{{', '.join(map(spell, operand))}}}"
        return f"p{operand}" if operand in predicates else numbers[operand]

    def bind(position: int) -> str:
        mode = "" if position in read else "=" if position in instruction.only_written else "+"
        return f'"{mode}{"n" if position in instruction.immediates else _letter(args[position])}"({names[position]})'

    text = f"{instruction.name} {', '.join(map(spell, instruction.operands))};"
    for p in predicates:
        around = (
            f"setp.ne.u32 p{p}, {numbers[p]}, 0; {text}" if p in read else f"{text} selp.u32 {numbers[p]}, 1, 0, p{p};"
        )
        text = f"{{ .reg .pred p{p}; {around} }}"
    return f'asm volatile("{text}" : {", ".join(map(bind, written))} : {", ".join(map(bind, read))} : "memory");'
