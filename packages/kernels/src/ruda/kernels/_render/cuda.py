"""CUDA C++ that needs no header. Vectors are structs, computed lane by lane and moved 16 bytes at a time."""

import itertools
import math
from typing import ClassVar

from ruda.core import dtypes as dt
from ruda.core.dtypes import DType
from ruda.kernels._ir import Block, Node, Type
from ruda.kernels._render import ptx
from ruda.kernels._render.printer import PAIR_HALVES, Lane, Printer

_IDS = {"local_id": "threadIdx", "group_id": "blockIdx", "group_count": "gridDim"}

# More shared memory than this must be asked for at launch.
_STATIC_SHARED_BYTES = 48 * 1024

_PRELUDE = """\
template <typename T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector { T v[N]; };
template <typename T, int N> struct Unaligned { T v[N]; };
template <typename To, typename From> __device__ __forceinline__ To ruda_bitcast(From from) {
  To to; memcpy(&to, &from, sizeof to); return to;
}
"""
_HALVES = """\
__device__ __forceinline__ float ruda_from_half(unsigned short h) {
  float f; asm("cvt.f32.f16 %0, %1;" : "=f"(f) : "h"(h)); return f;
}
__device__ __forceinline__ unsigned short ruda_to_half(float f) {
  unsigned short h; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(f)); return h;
}
"""
_BFLOAT16 = """\
__device__ __forceinline__ unsigned short ruda_to_bfloat16(float f) {
#if __CUDA_ARCH__ >= 800
  unsigned short h; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(h) : "f"(f)); return h;
#else
  const unsigned bits = ruda_bitcast<unsigned>(f);
  return f != f ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}
"""
_DOUBLE_ATOMICS = """\
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 600
__device__ __forceinline__ double ruda_atomic_add(double *at, double value) {
  unsigned long long guess, seen = 0;
  do {
    guess = seen;
    const double sum = ruda_bitcast<double>(guess) + value;
    seen = atomicCAS((unsigned long long *)at, guess, ruda_bitcast<unsigned long long>(sum));
  } while (seen != guess);
  return ruda_bitcast<double>(guess);
}
#else
#define ruda_atomic_add atomicAdd
#endif
"""
_TENSOR_MAPS = "template <int N> struct alignas(64) TensorMaps { unsigned char bytes[N][128]; };\n"


class CudaPrinter(Printer):
    TYPES: ClassVar[dict[DType, str]] = {
        dt.bool_: "bool",
        dt.int8: "signed char",
        dt.uint8: "unsigned char",
        dt.int16: "short",
        dt.uint16: "unsigned short",
        dt.int32: "int",
        dt.uint32: "unsigned",
        dt.int64: "long long",
        dt.uint64: "unsigned long long",
        dt.float32: "float",
        dt.float64: "double",
    }
    BARRIER = LOCAL_BARRIER = "__syncthreads();"
    LOCAL = "__shared__"
    LONG_SUFFIX = "LL"
    # The compiler would add an offset again at every access, in 64 bits.
    OFFSET_POINTERS = True

    def render(self) -> str:
        # These are printed as a whole, or mention their operands once per lane.
        for node in self.usage.nodes:
            if node.type.lanes > 1 and node.op == "load":
                self.usage.inlined.discard(node)
            if node.type.lanes > 1 and node.op in ("splat", "select", "shuffle"):
                self.usage.inlined -= {a for a in node.args if a.type.lanes == 1 or node.op == "shuffle"}
            if node.op in ("instruction", "permute", "dot_pairs"):
                self.usage.inlined -= set(node.args)
        maps = [f"const __grid_constant__ TensorMaps<{self.tensor_maps}> ruda_maps"] * bool(self.tensor_maps)
        parameters = ",\n    ".join(self.parameters("__restrict__") + maps)
        helpers = _HALVES * self.uses(dt.float16) + _BFLOAT16 * self._has("to_bfloat16") + _TENSOR_MAPS * len(maps)
        helpers += _DOUBLE_ATOMICS * (self.has_wide_atomics() and self.uses(dt.float64))
        return (
            f"{_PRELUDE}{helpers}{self.argument_struct()}\n\n"
            f'extern "C" __global__ void __launch_bounds__({self._bounds()}) {self.entry}(\n'
            f"    {parameters}) {{\n{self.local_arrays()}{self.body()}\n}}\n"
        )

    def alternatives(self, node: Node) -> dict[str, Block]:
        return {"": node.blocks[0]}

    def bitcast(self, text: str, type: Type) -> str:
        return f"ruda_bitcast<{self.TYPES[type.dtype]}>({text})"

    def has_atomic(self, kind: str, dtype: DType) -> bool:
        return kind == "add" or dtype.kind != "f"

    def atomic_call(self, kind: str, pointer: Type, address: str, *operands: str) -> str:
        if kind == "add" and pointer.dtype == dt.float64:
            return f"ruda_atomic_add({address}, {operands[0]})"
        if kind == "add" and pointer.dtype == dt.int64:
            address, operands = f"(unsigned long long *)({address})", (f"(unsigned long long)({operands[0]})",)
        return f"atomic{'CAS' if kind == 'cas' else kind.title()}({', '.join((address, *operands))})"

    def _has(self, op: str) -> bool:
        return any(node.op == op for node in self.usage.live)

    @property
    def tensor_maps(self) -> int:
        """How many the kernel takes, as its last parameter."""
        return max((node.attr + 1 for node in self.usage.live if node.op == "tensor_map"), default=0)

    def instruction(self, node: Node) -> None:
        names = [
            str(arg.attr) if position in node.attr.immediates else self.text(arg)
            for position, arg in enumerate(node.args)
        ]
        predicates = {}
        for position, arg in enumerate(node.args):
            if arg.type == Type(dt.bool_):
                predicates[position] = names[position]
                names[position] = self.temporary(
                    Type(dt.uint32), "0" if arg.op == "variable" else f"+{names[position]}"
                )
            elif position not in node.attr.immediates:
                names[position] = self.temporary(arg.type, names[position])
        self.line(ptx.statement(node.attr, node.args, names))
        for position, name in predicates.items():
            if node.args[position].op == "variable":
                self.line(f"{name} = {names[position]};")

    def _bounds(self) -> str:
        """Left to itself, ptxas spills part of a large register tile to fit a second large block."""
        threads = math.prod(self.function.group)
        if hint := next((node for node in self.usage.nodes if node.op == "residents"), None):
            return f"{threads}, {hint.attr}"
        held = sum(node.type.lanes for node in self.usage.live if node.op == "variable")
        return f"{threads}, 1" if threads >= 256 and held >= 64 else f"{threads}"

    def local_arguments(self) -> list[int]:
        is_dynamic = sum(self.local_sizes()) > _STATIC_SHARED_BYTES or self._has("shared_address")
        return self.local_sizes() if is_dynamic else []

    def local_arrays(self) -> str:
        if not self.local_arguments():
            return super().local_arrays()
        # The hardware's swizzles follow address bits up to this alignment.
        lines = ["extern __shared__ __attribute__((aligned(1024))) unsigned char ruda_shared[];"]
        for node, start in zip(self.locals, itertools.accumulate(self.local_sizes(), initial=0), strict=False):
            pointer = self.type_name(node.type)
            lines.append(f"{pointer}const {self.name(node)} = ({pointer})(ruda_shared + {start});")
        return "".join(f"  {line}\n" for line in lines)

    def type_name(self, type: Type) -> str:
        if type.space:
            return f"{self.element_name(type.dtype)} *"
        return self.TYPES[type.dtype] if type.lanes == 1 else f"Vector<{self.TYPES[type.dtype]}, {type.lanes}>"

    def float_from_bits(self, bits: int) -> str:
        return f"ruda_bitcast<float>({bits:#x}U)"

    def _braces(self, type_name: str, lanes: list[str]) -> str:
        return f"{type_name}{{{{{', '.join(lanes)}}}}}"

    def whole(self, node: Node) -> str:
        if node.type.lanes == 1:
            return self.expression(node, None)
        if node.op == "read":
            return self.name(node.args[0])
        if node.op == "load":
            return self._load_vector(node)
        lanes = [self.expression(node, lane) for lane in range(node.type.lanes)]
        if node.type.dtype == dt.bool_:
            lanes = [f"bool({lane})" for lane in lanes]
        return self._braces(self.type_name(node.type), lanes)

    def operand(self, node: Node, lane: Lane = None) -> str:
        if node.type.lanes == 1:
            return super().operand(node)
        return super().operand(node, lane) if self.is_inline(node) else f"{self.name(node)}.v[{lane}]"

    def special(self, node: Node, lane: Lane) -> str:
        args, dtype = node.args, node.type.dtype
        match node.op:
            case "constant":
                return self.literal(node.attr, dtype)
            case "splat":
                return self.operand(args[0])
            case "vector":
                return self.operand(args[lane or 0])
            case "lane":
                return self.operand(args[0], node.attr)
            case "shuffle":
                source, position = divmod(node.attr[lane], args[0].type.lanes)
                return self.operand(args[source], position)
            case "permute":
                a, b, at, width = *map(self.name, args[:2]), self.operand(args[2], lane), node.type.lanes
                return f"({at} & {width} ? {b} : {a}).v[{at} & {width - 1}]"
            case "read":
                return self.operand(args[0], lane)
            case "id":
                return f"({self.TYPES[dtype]}){_IDS[node.attr[0]]}.{'xyz'[node.attr[1]]}"
            case "bitcast":
                return self.bitcast(self.operand(args[0], lane), node.type)
            case "pairs":
                first, second = (self.operand(args[0], 2 * (lane or 0) + half) for half in (0, 1))
                return f"{first} | (unsigned){second} << 16"
            case "dot_pairs":
                total, a, b = (self.operand(arg, lane) for arg in args)
                halves = (f"ruda_bitcast<float>({a} {x}) * ruda_bitcast<float>({b} {x})" for x in PAIR_HALVES)
                return " + ".join([total, *halves])
            case "cast":
                return f"({self.TYPES[dtype]}){self.operand(args[0], lane)}"
            case "select":
                return "{} ? {} : {}".format(*(self.operand(arg, lane) for arg in args))
            case "call":
                return f"{node.attr}{'f' * (dtype == dt.float32)}({', '.join(self.operand(a, lane) for a in args)})"
            case "warp_xor":
                return f"({self.TYPES[dtype]})__shfl_xor_sync(0xffffffffU, +{self.operand(args[0])}, {node.attr})"
            case "from_half":
                return f"ruda_from_half({self.operand(args[0])})"
            case "shared_address":
                return f"(unsigned)__cvta_generic_to_shared({self.text(args[0])})"
            case "tensor_map":
                return f"(unsigned long long)ruda_maps.bytes[{node.attr}]"
            case "to_bfloat16":
                return f"ruda_to_bfloat16({self.operand(args[0], lane)})"
            case _:
                element = f"{self.operand(args[0])}[{self.text(args[1])}]"
                return f"ruda_from_half({element})" if args[0].type.dtype == dt.float16 else element

    def _in_memory(self, pointer: Node, lanes: int, aligned: bool) -> str:
        return f"{'Vector' if aligned else 'Unaligned'}<{self.element_name(pointer.type.dtype)}, {lanes}>"

    def _load_vector(self, node: Node) -> str:
        pointer, index = node.args
        stored = self._in_memory(pointer, node.type.lanes, node.attr)
        text = f"*(const {stored} *)({self.address(pointer, index)})"
        if stored == self.type_name(node.type):
            return text
        raw = self._names.fresh("loaded")
        self.line(f"const {stored} {raw} = {text};")
        form = "ruda_from_half({}.v[{}])" if pointer.type.dtype == dt.float16 else "{}.v[{}]"
        return self._braces(self.type_name(node.type), [form.format(raw, i) for i in range(node.type.lanes)])

    def store(self, pointer: Node, index: Node, value: Node, aligned: bool) -> str:
        form = "ruda_to_half({})" if pointer.type.dtype == dt.float16 else "{}"
        if value.type.lanes == 1:
            return f"{self.operand(pointer)}[{self.text(index)}] = {form.format(self.text(value))}"
        stored = self._in_memory(pointer, value.type.lanes, aligned)
        lanes = [form.format(self.operand(value, lane)) for lane in range(value.type.lanes)]
        return f"*({stored} *)({self.address(pointer, index)}) = {self._braces(stored, lanes)}"
