"""OpenCL C for one-item work-groups on PoCL's CPU device, using what its Clang front end offers."""

from ruda.core.dtypes import DType, float16, int16
from ruda.kernels._ir import Function, Node, Type
from ruda.kernels._render.opencl import OpenCLPrinter
from ruda.kernels._render.printer import Lane

_AVX512 = 'target("avx512f,avx512vl,avx512bw,avx512dq"), min_vector_width(512)'
# PoCL inlines built-ins only into a kernel itself. In the body each is a call, which spills every register.
_INSTRUCTIONS = frozenset(("fabs", "copysign", "sqrt", "fma", "rint", "floor", "ceil", "trunc"))
# Those for AVX-512 take every lane. Stores round to nearest.
_CONVERSIONS = {
    ("load", 8): "__builtin_ia32_vcvtph2ps256(%s)",
    ("load", 16): "__builtin_ia32_vcvtph2ps512_mask(%s, (float16)0, 0xFFFF, 4)",
    ("store", 8): "%s = __builtin_ia32_vcvtps2ph256(value, 0)",
    ("store", 16): "%s = __builtin_ia32_vcvtps2ph512_mask(value, 0, (short16)0, 0xFFFF)",
}
_HALVES = """\
#if defined(__F16C__) && __has_builtin(__builtin_ia32_vcvtph2ps256)
#define %s
#else
#define %s
#endif
"""
_PERMUTE = """\
#ifdef __AVX2__
#define ruda_permute8 __builtin_ia32_permvarsf256
#else
#define ruda_permute8 __builtin_shufflevector
#endif
"""
# Not the built-in, whose types depend on Clang's version, and whose target feature PoCL 7 drops.
_DOT_PAIRS = """\
#define ruda_dot_pairs(total, a, b) \\
  ({ float16 ruda_sum = total; __asm__("vdpbf16ps %2, %1, %0" : "+v"(ruda_sum) : "v"(a), "v"(b)); ruda_sum; })
"""
# For each width of a mask: what the processor needs, and the lanes' signs as the bits of an integer.
_SIGNS = {
    4: ("__SSE__", "__builtin_ia32_movmskps(as_float4(%s))"),
    8: ("__AVX__", "__builtin_ia32_movmskps256(as_float8(%s))"),
    16: ("__x86_64__", "__builtin_ia32_cvtd2mask512(%s)"),
}
_FIRST_TRUE = """\
#ifdef %(need)s
#define %(name)s(bits, count, found) ((bits) ? __builtin_ctzl(bits) : count)
#else
#define %(name)s(bits, count, found) found
#endif
"""
_SPILL = """\
#ifdef __x86_64__
#define ruda_spill() __asm__ volatile("" : : : %s)
#else
#define ruda_spill()
#endif
"""
_IDS = {
    "local_id": ("0", "0", "0"),
    "group_id": ("ruda_at % ruda_x", "ruda_at / ruda_x % ruda_y", "ruda_at / ruda_x / ruda_y"),
    "group_count": ("ruda_x", "ruda_y", "ruda_z"),
}
# Counters lie this many words apart, so that they share no cache line, nor a pair that is fetched together.
COUNTER_PITCH = 32
_TICKETS = "volatile __global uint *ruda_tickets"
_LAUNCH = {
    **{f"ruda_{name}": f"get_global_offset({axis})" for axis, name in enumerate("xyz")},
    "ruda_core": "get_group_id(0)",
    "ruda_cores": "get_num_groups(0)",
}
_DRAW = """
  const size_t ruda_all = ruda_x * ruda_y * ruda_z;
  const size_t ruda_each = ruda_all / (64 * ruda_cores) + 1, ruda_count = (ruda_all + ruda_each - 1) / ruda_each;
  for (size_t ruda_turn = 0; ruda_turn < ruda_cores; ruda_turn++) {
    const size_t ruda_owner = (ruda_core + ruda_turn) %% ruda_cores;
    const size_t ruda_begin = ruda_count * ruda_owner / ruda_cores;
    const size_t ruda_end = ruda_count * (ruda_owner + 1) / ruda_cores;
    volatile __global uint *const ruda_drawn = ruda_tickets + %(pitch)d * (ruda_owner + 1);
    size_t ruda_ticket;
    while (ruda_begin + *ruda_drawn < ruda_end && (ruda_ticket = ruda_begin + atomic_inc(ruda_drawn)) < ruda_end) {
      const size_t ruda_first = ruda_ticket * ruda_each;
      for (size_t ruda_at = ruda_first; ruda_at < ruda_first + ruda_each && ruda_at < ruda_all; ruda_at++)
        %(call)s
    }
  }
  if (atomic_inc(ruda_tickets) == ruda_cores - 1)
    %(plainly)s
    for (size_t ruda_line = 0; ruda_line <= ruda_cores; ruda_line++) ruda_tickets[%(pitch)d * ruda_line] = 0;
"""


class PoclCpuPrinter(OpenCLPrinter):
    """The kernel's body is a function of its own that is never inlined, and avoids built-ins on vectors.

    A PoCL whose LLVM predates the CPU reports 16 lanes, but compiles for AVX2 and crashes when such a
    vector is passed to a built-in. Only a separate function keeps its own target features, and with them
    the whole register file. The minimum width stops newer PoCLs from splitting each vector in two.

    Local arrays are arguments. LLVM would fold the address of a declared one into the body, where PoCL
    does not look when it gives each thread its own.

    PoCL hands a thread up to half of the work-groups at once, so one slowed core holds up the rest. Instead
    there is a work-group for each core, which draws tickets for its own stretch of the grid, and then helps with
    the others'. Neighbouring work thus shares a core's caches. The real grid arrives as the global offset. The last
    argument counts the work-groups that are done, and then each stretch's tickets; the last to finish zeroes them.
    That loop is a function too, since PoCL optimises and compiles three copies of what is in the kernel itself.
    """

    def __init__(
        self, function: Function, builtin_bytes: int, avx512: bool, declares: bool, bfloat16_pairs: bool = False
    ) -> None:
        super().__init__(function, builtin_bytes, unrolls=False, declares=declares)
        self._is_avx512, self._has_pairs = avx512, bfloat16_pairs
        self._unaligned: dict[str, Type] = {}
        self._macros: dict[str, str] = {}
        self._ids: dict[str, str] = {}

    def render(self) -> str:
        body = self.body()
        types = "".join(
            f"typedef {self.type_name(type)} __attribute__((aligned({type.dtype.itemsize}))) {name};\n"
            for name, type in self._unaligned.items()
        )
        parameters = ",\n    ".join([*self.parameters("restrict"), *(f"size_t {i}" for i in self._ids)])
        passed = [*map(self.name, self.function.pointers), "arguments", *map(self.name, self.locals)]
        call = f"{self.entry}_body({', '.join([*passed, *self._ids.values()])});"
        attributes = f"noinline, {_AVX512}" if self._is_avx512 else "noinline"
        draw = _DRAW % {"call": call, "pitch": COUNTER_PITCH, "plainly": self.loop_pragma(False)}
        drawing = ", ".join([*self.parameters("restrict"), _TICKETS, *(f"size_t {name}" for name in _LAUNCH)])
        launched = ", ".join([*passed, "ruda_tickets", *_LAUNCH.values()])
        self._builtin("uint", "atomic_inc", ["volatile __global uint *"])
        for name in ("get_global_offset", "get_group_id", "get_num_groups"):
            self._builtin("size_t", name, ["uint"], "const")
        return (
            f"{self.preamble()}{types}{''.join(self._macros.values())}\n"
            f"__attribute__(({attributes}))\nstatic void {self.entry}_body(\n    {parameters}) {{\n{body}\n}}\n\n"
            f"__attribute__((noinline))\nstatic void {self.entry}_draw({drawing}) {{{draw}}}\n\n"
            f"{self.signature().removesuffix(')')},\n    {_TICKETS}) {{\n  {self.entry}_draw({launched});\n}}\n"
        )

    def parameters(self, restrict: str) -> list[str]:
        arrays = [f"{self.type_name(node.type)}{restrict} {self.name(node)}" for node in self.locals]
        return [*super().parameters(restrict), *arrays]

    def local_arguments(self) -> list[int]:
        return self.local_sizes()

    def loop_pragma(self, unroll: bool | None) -> str | None:
        # Kernels spell out their own vectors and unrolling. LLVM's only makes them slow to compile.
        return "#pragma clang loop unroll(disable) vectorize(disable) interleave(disable)"

    def id(self, kind: str, axis: int) -> str:
        name = f"ruda_{kind}_{axis}"
        self._ids[name] = _IDS[kind][axis]
        return name

    def convert(self, text: str, source: Type, dtype: DType) -> str:
        return f"__builtin_convertvector({text}, {self.type_name(Type(dtype, source.lanes))})"

    def special(self, node: Node, lane: Lane) -> str:
        if node.op != "call" or node.attr not in _INSTRUCTIONS:
            return super().special(node, lane)
        # Clang has no such built-ins for vectors, but LLVM joins the lanes' instructions into one.
        name, lanes = f"__builtin_{node.attr}{'f' * (node.type.dtype.itemsize == 4)}", node.type.lanes
        args = [self.temporary(arg.type, self.text(arg)) for arg in node.args]
        picks = [f".s{i:x}" for i in range(lanes)] if lanes > 1 else [""]
        return self._join(node.type, [f"{name}({', '.join(arg + pick for arg in args)})" for pick in picks])

    def shuffle(self, node: Node) -> str:
        # A load has an unaligned type, and the two operands must have the same one.
        sources = [self.temporary(arg.type, self.text(arg)) for arg in node.args]
        return f"__builtin_shufflevector({', '.join([*sources, *map(str, node.attr)])})"

    def permute(self, node: Node) -> str:
        width, (a, b, lanes) = node.type.lanes, (self.temporary(arg.type, self.text(arg)) for arg in node.args)
        if width == 16 and self._is_avx512:
            return f"__builtin_ia32_vpermi2varps512({a}, {lanes}, {b})"
        self._macros["ruda_permute8"] = _PERMUTE
        pick = "ruda_permute8" if width == 8 else "__builtin_shufflevector"
        first, second = (self.temporary(node.type, f"{pick}({source}, {lanes})") for source in (a, b))
        return first if a == b else f"({lanes} << {32 - width.bit_length()}) < 0 ? {second} : {first}"

    def dot_pairs(self, node: Node) -> str:
        if node.type.lanes != 16 or not self._has_pairs:
            return super().dot_pairs(node)
        self._macros["ruda_dot_pairs"] = _DOT_PAIRS
        return f"ruda_dot_pairs({', '.join(map(self.text, node.args))})"

    def scale(self, node: Node, lane: Lane) -> str:
        if node.type.lanes != 16 or not self._is_avx512:
            return super().scale(node, lane)
        x, n = (self.temporary(arg.type, self.text(arg)) for arg in node.args[:2])
        # Every lane, in the current mode of rounding.
        return f"__builtin_ia32_scalefps512_mask({x}, {n}, {x}, 0xFFFF, 4)"

    def first_true(self, node: Node) -> str:
        (_, *masks), found = node.args, super().first_true(node)
        width = masks[0].type.lanes
        if width not in _SIGNS or (width == 16 and not self._is_avx512):
            return found
        (need, signs), name = _SIGNS[width], f"ruda_first_true{width}"
        self._macros[name] = _FIRST_TRUE % {"need": need, "name": name}
        words = (signs % self.temporary(mask.type, self.text(mask)) for mask in masks)
        bits = " | ".join(f"(ulong){word} << {i * width}" for i, word in enumerate(words))
        return f"{name}({bits}, {len(masks) * width}, {found})"

    def spill(self) -> str | None:
        registers = range(32 if self._is_avx512 else 16)
        self._macros["ruda_spill"] = _SPILL % ", ".join(f'"xmm{number}"' for number in registers)
        return "ruda_spill();"

    def first_guess(self, address: str) -> str:
        # A CPU reads a word whole, and that saves one locked instruction of two.
        return f"*{address}"

    def prefetch(self, address: str) -> str | None:
        return f"__builtin_prefetch((const void *)(size_t)({address}));"

    def _accessed_pieces(self, pointer: Node, type: Type) -> list[range]:
        """Halves are taken in the widest pieces that one instruction converts."""
        width = 16 if self._is_avx512 else 8
        if pointer.type.dtype != float16 or type.lanes < width:
            return super()._accessed_pieces(pointer, type)
        return [range(start, start + width) for start in range(0, type.lanes, width)]

    def _accessor(self, verb: str, pointer: Node, piece: Type, aligned: bool) -> str:
        builtin, space, lanes = super()._accessor(verb, pointer, piece, aligned), pointer.type.space, piece.lanes
        if pointer.type.dtype != float16 or (verb, lanes) not in _CONVERSIONS:
            return builtin
        name, parameters = f"ruda_{builtin}_{space}", "zero, at" if verb == "load" else "value, zero, at"
        self._unaligned[f"unaligned_short{lanes}"] = Type(int16, lanes)
        direct = f"{name}({parameters}) " + _CONVERSIONS[verb, lanes] % f"*(__{space} unaligned_short{lanes} *)(at)"
        self._macros[name] = f"#define {direct}\n" if lanes == 16 else _HALVES % (direct, f"{name} {builtin}")
        return name

    def stream(self, pointer: Node, index: Node, value: Node, wanted: Node) -> str:
        """The atomic operation that follows each ticket's work also waits for these stores."""
        type = value.type
        size = type.lanes * type.dtype.itemsize
        if size < 16 or pointer.type.dtype == float16:
            return super().stream(pointer, index, value, wanted)
        at, vector = self.temporary(pointer.type, self.address(pointer, index)), self.temporary(type, self.text(value))
        name = self.type_name(type)
        self._unaligned[f"unaligned_{name}"] = type
        return (
            f"if ({self.operand(wanted)} && (size_t){at} % {size} == 0) "
            f"__builtin_nontemporal_store({vector}, (__global {name} *){at}); "
            f"else *(__global unaligned_{name} *){at} = {vector}"
        )

    def vector_at(self, pointer: Node, index: Node, type: Type, aligned: bool) -> str | None:
        if type.lanes == 1:
            return super().vector_at(pointer, index, type, aligned)
        name = f"unaligned_{self.type_name(type)}"
        self._unaligned[name] = type
        return f"*(__{pointer.type.space} {name} *)({self.address(pointer, index)})"
