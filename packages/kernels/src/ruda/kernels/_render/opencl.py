"""OpenCL C 1.2, with native vectors and no required extension."""

from typing import ClassVar

from ruda.core import KernelError
from ruda.core import dtypes as dt
from ruda.core.dtypes import SIGNED, DType
from ruda.kernels._ir import COMPARISONS, Block, Function, Node, Type, walk
from ruda.kernels._render import sub_groups
from ruda.kernels._render.printer import PAIR_HALVES, Lane, Printer

_IDS = {"local_id": "get_local_id", "group_id": "get_group_id", "group_count": "get_num_groups"}


def suffix(lanes: int) -> str:
    return "" if lanes == 1 else str(lanes)


class OpenCLPrinter(Printer):
    """A vector of bools is an int vector of 0 and -1, as a comparison of 32-bit operands gives.

    Built-in functions are called on at most `builtin_bytes` at a time. Without `unrolls`, no loop is unrolled.
    With `declares`, the source declares the built-ins that it calls, and so compiles without the standard header.
    Shuffles span at most `sub_group_items`.
    """

    TYPES: ClassVar[dict[DType, str]] = {
        dt.bool_: "bool",
        dt.int8: "char",
        dt.uint8: "uchar",
        dt.int16: "short",
        dt.uint16: "ushort",
        dt.int32: "int",
        dt.uint32: "uint",
        dt.int64: "long",
        dt.uint64: "ulong",
        dt.float32: "float",
        dt.float64: "double",
    }
    BARRIER = "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);"
    LOCAL_BARRIER = "barrier(CLK_LOCAL_MEM_FENCE);"
    LOCAL = "__local"
    LONG_SUFFIX = "L"

    def __init__(
        self,
        function: Function,
        builtin_bytes: int = 128,
        unrolls: bool = True,
        declares: bool = False,
        sub_group_items: int = 0,
    ) -> None:
        # Some drivers end a sub-group with each row of a work-group that has several.
        self._sub_group_items = sub_group_items if function.group[1:] == (1, 1) else 0
        super().__init__(function)
        self._builtin_bytes, self._unrolls, self._declares = builtin_bytes, unrolls, declares
        # For each operation that runs only where items can shuffle, among how many.
        self._widths = {
            inner: width
            for node in self.usage.nodes
            if node.op == "portable" and (width := self._width(node))
            for inner in (node, *walk(node.blocks[node.attr.index(width)]))
        }
        self._prototypes: dict[str, None] = {}
        self._builtin("void", "barrier", ["uint"], "convergent")

    def _builtin(self, result: str, name: str, parameters: list[str], *attributes: str) -> str:
        listed = ", ".join(("overloadable", *attributes))
        self._prototypes[f"{result} __attribute__(({listed})) {name}({', '.join(parameters)});\n"] = None
        return name

    def _width(self, portable: Node) -> int:
        return int(next(need for need in portable.attr if need != "cuda" and need <= self._sub_group_items))

    def alternatives(self, node: Node) -> dict[str, Block]:
        if not (width := self._width(node)):
            return {"": node.blocks[-1]}
        return {f"if (ruda_shuffles({width}))": node.blocks[node.attr.index(width)], "else": node.blocks[-1]}

    def bitcast(self, text: str, type: Type) -> str:
        return f"as_{self.type_name(type)}({text})"

    def has_atomic(self, kind: str, dtype: DType) -> bool:
        # The 64-bit minimum and maximum would need a second extension.
        return dtype.kind != "f" and (kind == "add" or dtype.itemsize == 4)

    def atomic_call(self, kind: str, pointer: Type, address: str, *operands: str) -> str:
        name = f"{'atomic' if pointer.dtype.itemsize == 4 else 'atom'}_{'cmpxchg' if kind == 'cas' else kind}"
        element = self.TYPES[pointer.dtype]
        self._builtin(element, name, [f"volatile {self.type_name(pointer)}", *[element] * len(operands)])
        return f"{name}({', '.join((address, *operands))})"

    def _shuffle_xor(self, node: Node) -> str:
        """Every driver's shuffle takes a 32-bit word, so other types travel as one or two of those."""
        if node.attr >= self._widths.get(node, 0):
            raise KernelError(f"{self.function.name}: outside by_shuffles, only CUDA has shuffle_xor")
        name, size, text = self.type_name(node.type), node.type.dtype.itemsize, self.operand(node.args[0])
        if size < 4:
            return f"({name})ruda_shuffle_xor((uint){text}, {node.attr})"
        if size == 4:
            return f"as_{name}(ruda_shuffle_xor(as_uint({text}), {node.attr}))"
        words = self.temporary(Type(dt.uint32, 2), f"as_uint2({text})")
        return f"as_{name}((uint2)({', '.join(f'ruda_shuffle_xor({words}.s{i}, {node.attr})' for i in (0, 1))}))"

    def loop_pragma(self, unroll: bool | None) -> str | None:
        return super().loop_pragma(unroll) if self._unrolls else "#pragma nounroll"

    def preamble(self) -> str:
        """It depends on the body, so that is printed first."""
        needed = ["fp64"] * self.uses(dt.float64) + ["int64_base_atomics"] * self.has_wide_atomics()
        pragmas = "".join(f"#pragma OPENCL EXTENSION cl_khr_{name} : enable\n" for name in needed)
        shuffles = sub_groups.PRELUDE * bool(self._widths)
        return f"{pragmas}{shuffles}{''.join(self._prototypes) * self._declares}{self.argument_struct()}\n"

    def signature(self) -> str:
        size = ", ".join(map(str, self.function.group))
        parameters = ",\n    ".join(self.parameters("restrict"))
        return f"__kernel __attribute__((reqd_work_group_size({size})))\nvoid {self.entry}(\n    {parameters})"

    def render(self) -> str:
        kernel = f"{self.signature()} {{\n{self.local_arrays()}{self.body()}\n}}\n"
        return f"{self.preamble()}\n{kernel}"

    def type_name(self, type: Type) -> str:
        if type.space:
            return f"__{type.space} {self.element_name(type.dtype)} *"
        is_mask = type.dtype == dt.bool_ and type.lanes > 1
        return self.TYPES[dt.int32 if is_mask else type.dtype] + suffix(type.lanes)

    def float_from_bits(self, bits: int) -> str:
        return f"as_float({bits:#x}U)"

    def _pieces(self, lanes: int, *dtypes: DType, most: int = 16) -> list[range]:
        width = min(lanes, most, self._builtin_bytes // max(dtype.itemsize for dtype in dtypes))
        return [range(start, start + width) for start in range(0, lanes, width)]

    def _trusted_lanes(self, builtin: str, dtype: DType) -> int:
        if builtin == "fmod" and dtype == dt.float64:
            return 4  # With AVX-512, PoCL 3.1 gets some remainders of eight doubles wrong.
        # PoCL spoils a small angle that shares a vector with a huge one. One-item groups keep only its results for
        # large angles (`dsl/_elementary.py`), so they can pass whole vectors.
        is_periodic = builtin in ("sin", "cos", "tan") and dtype == dt.float32
        return 1 if is_periodic and self.function.group != (1, 1, 1) else 16

    def _join(self, type: Type, pieces: list[str]) -> str:
        return pieces[0] if len(pieces) == 1 else f"({self.type_name(type)})({', '.join(pieces)})"

    def _split(self, text: str, type: Type, pieces: list[range]) -> list[str]:
        if len(pieces) == 1:
            return [text]
        name = self.temporary(type, text)
        return [f"{name}.s{''.join(f'{lane:x}' for lane in piece)}" for piece in pieces]

    def convert(self, text: str, source: Type, dtype: DType) -> str:
        """A vector as another element type."""
        pieces = self._pieces(source.lanes, source.dtype, dtype)
        result, given = (self.type_name(Type(each, len(pieces[0]))) for each in (dtype, source.dtype))
        function = self._builtin(result, f"convert_{result}", [given], "const")
        return self._join(Type(dtype, source.lanes), [f"{function}({p})" for p in self._split(text, source, pieces)])

    def expression(self, node: Node, lane: Lane) -> str:
        text = super().expression(node, lane)
        if node.op in COMPARISONS and node.type.lanes > 1 and (size := node.args[0].type.dtype.itemsize) != 4:
            return self.convert(text, Type(SIGNED[size], node.type.lanes), dt.int32)
        return text

    def special(self, node: Node, lane: Lane) -> str:
        type, args, name = node.type, node.args, self.type_name(node.type)
        match node.op:
            case "constant":
                if type.lanes == 1:
                    return self.literal(node.attr, type.dtype)
                return f"({name})({-node.attr if type.dtype == dt.bool_ else self.literal(node.attr, type.dtype)})"
            case "splat":
                return f"({name})({'-(int)' * (type.dtype == dt.bool_)}{self.operand(args[0])})"
            case "vector":
                sign = "-(int)" * (type.dtype == dt.bool_)
                return f"({name})({', '.join(sign + self.operand(arg) for arg in args)})"
            case "lane":
                text = f"{self.operand(args[0])}.s{node.attr:x}"
                return f"({text} != 0)" if type.dtype == dt.bool_ else text
            case "shuffle":
                return self.shuffle(node)
            case "permute":
                return self.permute(node)
            case "read":
                return self.name(args[0])
            case "id":
                return f"({name}){self.id(*node.attr)}"
            case "warp_xor":
                return self._shuffle_xor(node)
            case "dot_pairs":
                return self.dot_pairs(node)
            case "bitcast" | "pairs":
                return self.bitcast(self.text(args[0]), type)
            case "cast" if type.lanes == 1:
                return f"({name}){self.operand(args[0])}"
            case "cast":
                return self.convert(self.text(args[0]), args[0].type, type.dtype)
            case "from_half":
                function = self._builtin("float", "vload_half", ["size_t", "const __private half *"])
                return f"{function}(0, (const __private half *)&{self.temporary(args[0].type, self.text(args[0]))})"
            case "select":
                return self._select(node)
            case "call":
                pieces = self._pieces(type.lanes, type.dtype, most=self._trusted_lanes(node.attr, type.dtype))
                columns = zip(*(self._split(self.text(arg), type, pieces) for arg in args), strict=True)
                piece = self.type_name(Type(type.dtype, len(pieces[0])))
                function = self._builtin(piece, node.attr, [piece] * len(args), "const")
                return self._join(type, [f"{function}({', '.join(column)})" for column in columns])
            case _:
                return self.load(node)

    def id(self, kind: str, axis: int) -> str:
        if kind == "local_id" and self._widths:
            # The remainder changes nothing, and tells the compiler the range.
            return f"(ruda_local_id() % {self.function.group[0]}U)"
        return f"{self._builtin('size_t', _IDS[kind], ['uint'], 'const')}({axis})"

    def shuffle(self, node: Node) -> str:
        sources, width = ([self.temporary(arg.type, self.text(arg)) for arg in node.args], node.args[0].type.lanes)
        return self._join(node.type, [f"{sources[i // width]}.s{i % width:x}" for i in node.attr])

    def permute(self, node: Node) -> str:
        name, mask = self.type_name(node.type), f"uint{node.type.lanes}"
        a, b, lanes = map(self.text, node.args)
        return f"{self._builtin(name, 'shuffle2', [name, name, mask], 'const')}({a}, {b}, as_{mask}({lanes}))"

    def dot_pairs(self, node: Node) -> str:
        a, b = (self.temporary(arg.type, self.text(arg)) for arg in node.args[1:])
        cast = f"as_{self.type_name(node.type)}"
        return " + ".join([self.operand(node.args[0]), *(f"{cast}({a} {x}) * {cast}({b} {x})" for x in PAIR_HALVES)])

    def _select(self, node: Node) -> str:
        condition, a, b = map(self.operand, node.args)
        mask, dtype = node.args[0].type, node.type.dtype
        if mask.lanes > 1 and dtype != dt.bool_ and dtype.itemsize != 4:
            condition = self.convert(condition, Type(dt.int32, mask.lanes), SIGNED[dtype.itemsize])
        text = f"{condition} ? {a} : {b}"
        small = node.type.lanes == 1 and not node.type.space and dtype.kind in "iu" and dtype.itemsize < 4
        return f"({self.TYPES[dtype]})({text})" if small else text

    def vector_at(self, pointer: Node, index: Node, type: Type, aligned: bool) -> str | None:
        """The vector in memory as something to read or assign, if it can be written so."""
        if type.lanes == 1:
            return f"{self.operand(pointer)}[{self.text(index)}]"
        if aligned:
            return f"*(__{pointer.type.space} {self.type_name(type)} *)({self.address(pointer, index)})"
        return None

    def _addresses(self, pointer: Node, index: Node, pieces: list[range]) -> list[str]:
        start = self.address(pointer, index)
        if len(pieces) > 1:
            start = self.temporary(pointer.type, start)
        cast = f"(__{pointer.type.space} half *)" if pointer.type.dtype == dt.float16 else ""
        return [f"{cast}({start}{f' + {piece.start}' if piece.start else ''})" for piece in pieces]

    def _accessed_pieces(self, pointer: Node, type: Type) -> list[range]:
        return self._pieces(type.lanes, type.dtype)

    def _accessor(self, verb: str, pointer: Node, piece: Type, aligned: bool) -> str:
        lanes, value = piece.lanes, self.type_name(piece)
        name, address = f"v{verb}{lanes}", self.type_name(pointer.type)
        if pointer.type.dtype == dt.float16:
            name = f"v{verb}{'a' * (aligned and lanes > 1)}_half{suffix(lanes)}{'_rte' * (verb == 'store')}"
            address = f"__{pointer.type.space} half *"
        if verb == "store":
            return self._builtin("void", name, [value, "size_t", address])
        return self._builtin(value, name, ["size_t", f"const {address}"])

    def load(self, node: Node) -> str:
        (pointer, index), type = node.args, node.type
        if pointer.type.dtype != dt.float16 and (text := self.vector_at(pointer, index, type, node.attr)):
            return text
        pieces = self._accessed_pieces(pointer, type)
        function = self._accessor("load", pointer, Type(type.dtype, len(pieces[0])), node.attr)
        return self._join(type, [f"{function}(0, {at})" for at in self._addresses(pointer, index, pieces)])

    def store(self, pointer: Node, index: Node, value: Node, aligned: bool) -> str:
        type = value.type
        if pointer.type.dtype != dt.float16 and (text := self.vector_at(pointer, index, type, aligned)):
            return f"{text} = {self.text(value)}"
        pieces = self._accessed_pieces(pointer, type)
        function = self._accessor("store", pointer, Type(type.dtype, len(pieces[0])), aligned)
        pairs = zip(self._split(self.text(value), type, pieces), self._addresses(pointer, index, pieces), strict=True)
        return "; ".join(f"{function}({part}, 0, {at})" for part, at in pairs)
