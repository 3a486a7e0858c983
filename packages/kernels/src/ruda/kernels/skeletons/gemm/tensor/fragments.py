"""The instructions that matrix products and attention share: `cp.async`, `ldmatrix` and `mma.sync`.

A *fragment* is 16 lines by two chunks of K, in four registers of each thread of a warp. A *block* is 16 by 16
sums, in eight: pairs of columns, in rows that are 8 apart, and then the same 8 columns on.
"""

from typing import TypeVar

from ruda.core.dtypes import DType, bfloat16, float16, float32
from ruda.kernels.dsl import Pointer, Value, constant
from ruda.kernels.dsl.ptx import Address, Register, instruction, shared_address
from ruda.kernels.skeletons.axes import Index
from ruda.kernels.skeletons.gemm.tensor.k_tile import CHUNK_BYTES, KTile

_Number = TypeVar("_Number", int, Value)

LINES = 16
TYPE_NAMES = {float16: "f16", bfloat16: "bf16", float32: "tf32"}


def start_copy(target: Address, source: Pointer, size: Value) -> None:
    """Begin to copy `size` bytes, and to fill the rest of a chunk with zeros."""
    instruction("cp.async.cg.shared.global.L2::128B", target, Address(source), CHUNK_BYTES, size)


def zero_block() -> list[Register]:
    return [Register(float32, constant(0, float32)) for _ in range(8)]


def quarter(side: int, number: _Number) -> tuple[_Number, _Number]:
    """Which half of the lines, and which chunk of K, a register of a left (0) or right (1) fragment holds."""
    return (number % 2, number // 2) if side == 0 else (number // 2, number % 2)


def load(layout: KTile, k_tile: Pointer, side: int, lane: Value, first: Index, lines: int, k: int) -> list[Value]:
    """The fragment at line `first + lines`, and at K = `k`."""
    half, deep = quarter(side, lane // 8)
    line, first_k = first + half * 8, deep * layout.chunk
    byte = layout.at(line, first_k + lane % 8) if layout.along_lines else layout.at(line + lane % 8, first_k)
    fragment, name = (
        [Register() for _ in range(4)],
        f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * layout.along_lines}.shared.b16",
    )
    instruction(name, fragment, Address(shared_address(k_tile) + layout.moved(byte, lines, k)))
    return [register.value for register in fragment]


def as_left(block: list[Register], half: DType) -> list[Value]:
    """A block, rounded. Its registers already lie as those of a left fragment do."""
    fragment = [Register() for _ in range(4)]
    for at, register in enumerate(fragment):
        instruction(f"cvt.rn.{TYPE_NAMES[half]}x2.f32", register, block[2 * at + 1].value, block[2 * at].value)
    return [register.value for register in fragment]


def multiply(block: list[Register], left: list[Value], right: list[Value], dtype: DType) -> None:
    type = TYPE_NAMES[dtype]
    name = f"mma.sync.aligned.m16n8k{2 * CHUNK_BYTES // dtype.itemsize}.row.col.f32.{type}.{type}.f32"
    instruction(name, block[:4], left, right[:2], block[:4])
    instruction(name, block[4:], left, right[2:], block[4:])
