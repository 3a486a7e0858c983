"""OpenCL C for two CPU drivers that lose a value on its way across a barrier.

A CPU runs the items of a work-group in a loop from one barrier to the next, so its compiler must keep each item's
values between those loops. Kernels without a barrier are printed as for any driver.
"""

import functools
import math

from ruda.core.dtypes import UNSIGNED
from ruda.kernels._ir import Node, Type
from ruda.kernels._render.opencl import OpenCLPrinter
from ruda.kernels._render.printer import Lane

# Every launch has three axes, which the compiler cannot know.
_UNKNOWN_ZERO = "(get_work_dim() - 3)"
_LOCAL_FENCE = "mem_fence(CLK_LOCAL_MEM_FENCE);"


class _Guarded(OpenCLPrinter):
    @functools.cached_property
    def _has_barrier(self) -> bool:
        return self.function.group != (1, 1, 1) and any(node.op == "barrier" for node in self.usage.nodes)


class IntelCpuPrinter(_Guarded):
    """Intel's CPU compiler takes the result of LLVM's `fneg` to be the same for all items, and keeps only one.

    That instruction comes of `-x`, of `a * b - x`, and of constants such as -1 or the sign bit, and it is moved out of
    loops. So signs are flipped with a mask that the compiler cannot see, and those constants are hidden from it.
    """

    def expression(self, node: Node, lane: Lane) -> str:
        op, dtype = node.op, node.type.dtype
        if not self._has_barrier or dtype.itemsize < 4:
            return super().expression(node, lane)
        sign_bit = 1 << 8 * dtype.itemsize - 1
        if dtype.kind == "f" and op in ("neg", "sub"):
            negated = self._xor(self.text(node.args[-1]), node.type, sign_bit)
            return negated if op == "neg" else f"{self.operand(node.args[0])} + {negated}"
        text = super().expression(node, lane)
        if op == "constant" and (math.copysign(1, node.attr) < 0 if dtype.kind == "f" else abs(node.attr) == sign_bit):
            return self._xor(text, node.type, 0)
        return text

    def atomic(self, node: Node) -> None:
        """Local atomics become plain accesses, and those of a float's word are then taken not to alias the float."""
        is_punned = node.args[0].type.space == "local" and node.type.dtype.kind == "f"
        if is_punned:
            self.line(_LOCAL_FENCE)
        super().atomic(node)
        if is_punned:
            self.line(_LOCAL_FENCE)

    def _xor(self, text: str, type: Type, mask: int) -> str:
        word = UNSIGNED[type.dtype.itemsize]
        words = self.type_name(Type(word, type.lanes))
        return f"as_{self.type_name(type)}(as_{words}({text}) ^ ({self.literal(mask, word)} + {_UNKNOWN_ZERO}))"


class Pocl7Printer(_Guarded):
    """PoCL 7 loads a value again after a barrier in place of keeping it, even if the memory has been written since.

    It repeats nothing that is volatile, so what is loaded from such memory passes through a volatile variable.
    """

    def load(self, node: Node) -> str:
        text = super().load(node)
        if not self._has_barrier or self._is_read_only(node.args[0]):
            return text
        name = self._names.fresh(None)
        self.line(f"volatile {self.declaration(node.type, name)} = {text};")
        return name

    def _is_read_only(self, pointer: Node) -> bool:
        while pointer.op == "offset":
            pointer = pointer.args[0]
        function = self.function
        is_alone = function.distinct_buffers and pointer in function.pointers
        return is_alone and function.pointers.index(pointer) not in function.written
