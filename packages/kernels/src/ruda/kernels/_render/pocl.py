"""OpenCL C for one-item work-groups on PoCL's CPU device, using what its Clang front end offers."""

from ruda.core._dtypes import DType
from ruda.kernels._ir import Function, Node, Type
from ruda.kernels._render.opencl import OpenCLPrinter

_AVX512 = 'target("avx512f,avx512vl,avx512bw,avx512dq"), min_vector_width(512)'


class PoclCpuPrinter(OpenCLPrinter):
    """The kernel's body is a function of its own that is never inlined, and avoids built-ins on vectors.

    A PoCL whose LLVM predates the CPU reports 16 lanes, but compiles for AVX2 and crashes when such a
    vector is passed to a built-in. Only a separate function keeps its own target features, and with them
    the whole register file. The minimum width stops newer PoCLs from splitting each vector in two.

    Local arrays are arguments. LLVM would fold the address of a declared one into the body, where PoCL
    does not look when it gives each thread its own.
    """

    def __init__(self, function: Function, builtin_bytes: int, avx512: bool, declares: bool) -> None:
        super().__init__(function, builtin_bytes, unrolls=False, declares=declares)
        self._attributes = f"noinline, {_AVX512}" if avx512 else "noinline"
        self._unaligned: dict[str, Type] = {}
        self._ids: dict[str, str] = {}

    def render(self) -> str:
        body = self.body()
        types = "".join(
            f"typedef {self.type_name(type)} __attribute__((aligned({type.dtype.itemsize}))) {name};\n"
            for name, type in self._unaligned.items()
        )
        parameters = ",\n    ".join([*self.parameters("restrict"), *(f"size_t {i}" for i in self._ids)])
        passed = [*map(self.name, self.function.pointers), "arguments", *map(self.name, self.locals)]
        return (
            f"{self.preamble()}{types}\n"
            f"__attribute__(({self._attributes}))\nstatic void {self.entry}_body(\n    {parameters}) {{\n{body}\n}}\n\n"
            f"{self.signature()} {{\n"
            f"  {self.entry}_body({', '.join([*passed, *self._ids.values()])});\n}}\n"
        )

    def parameters(self, restrict: str) -> list[str]:
        arrays = [f"{self.type_name(node.type)}{restrict} {self.name(node)}" for node in self.locals]
        return [*super().parameters(restrict), *arrays]

    def local_arguments(self) -> list[int]:
        return self.local_sizes()

    def loop_pragma(self, unroll: bool) -> str | None:
        # Kernels spell out their own vectors and unrolling. LLVM's only makes them slow to compile.
        return "#pragma clang loop unroll(disable) vectorize(disable) interleave(disable)"

    def id(self, kind: str, axis: int) -> str:
        name = f"ruda_{kind}_{axis}"
        self._ids[name] = super().id(kind, axis)
        return name

    def convert(self, text: str, source: Type, dtype: DType) -> str:
        return f"__builtin_convertvector({text}, {self.type_name(Type(dtype, source.lanes))})"

    def shuffle(self, node: Node) -> str:
        return f"__builtin_shufflevector({', '.join([*map(self.text, node.args), *map(str, node.attr)])})"

    def prefetch(self, address: str) -> str | None:
        return f"__builtin_prefetch((const void *)(size_t)({address}));"

    def vector_at(self, pointer: Node, index: Node, type: Type, aligned: bool) -> str | None:
        if type.lanes == 1:
            return super().vector_at(pointer, index, type, aligned)
        name = f"unaligned_{self.type_name(type)}"
        self._unaligned[name] = type
        return f"*(__{pointer.type.space} {name} *)({self.address(pointer, index)})"
