"""Kernels: specialising one for its arguments, and binding it to a launch."""

from __future__ import annotations

import functools
import inspect
import math
import struct
from collections.abc import Callable, Collection, Sequence
from typing import Any, overload

import numpy as np

from ruda.core import DTypeError, KernelError, OptionError, ShapeError
from ruda.core._dtypes import COMPLEX_PART, DType, as_dtype, compute_type, float32, float64, int32, int64
from ruda.core._metadata import extent, is_dense
from ruda.core._numbers import scalar_converter
from ruda.kernels._ir import Function, Node, Triple, Type, walk
from ruda.kernels._render import CudaPrinter, OpenCLPrinter
from ruda.kernels._runtime.array import DeviceArray, shared_runtime
from ruda.kernels._runtime.faults import joined
from ruda.kernels._runtime.interface import Program, Runtime
from ruda.kernels._runtime.pool import NO_FAULTS
from ruda.kernels.dsl import _arguments
from ruda.kernels.dsl._arguments import Fixed, Slot
from ruda.kernels.dsl._control import Call
from ruda.kernels.dsl._divergence import check_barriers
from ruda.kernels.dsl._memory import Pointer
from ruda.kernels.dsl._rewrite import rewritten
from ruda.kernels.dsl._structs import fingerprint, leaves, map_leaves
from ruda.kernels.dsl._trace import Location, tracing
from ruda.kernels.dsl._values import Value

# Half of what int32 holds, since an index may overshoot its bound by a tile before it is tested.
NARROW_INDEX_LIMIT = 2**30
_LARGEST_FLOAT32 = float(np.finfo(float32).max)

_STRUCT_CODES = {
    "b1": "?", "i1": "b", "u1": "B", "i2": "h", "u2": "H", "i4": "i", "u4": "I", "i8": "q", "u8": "Q",
    "f4": "f", "f8": "d",
}  # fmt: skip


class Launch:
    """A compiled kernel with its grid and its fixed scalars: everything but the data."""

    __slots__ = ("_fixed", "_grid", "_pack", "_places", "_program", "_runtime", "_scalar_places", "_work")

    def __init__(self, runtime: Runtime, program: Program, grid: Triple, found: list[Node], work: float):
        self._runtime, self._program, self._work = runtime, program, work
        self._grid = program.grid(grid) if math.prod(grid) else None
        pointers, per_call, fixed = _classify(found)
        self._places = [node.attr.place for node in pointers]
        self._scalar_places = [node.attr.place for node in per_call]
        self._fixed = [node.attr.number for node in fixed]
        types = [parameter.type.dtype for parameter in program.function.scalars]
        codes = "".join(_STRUCT_CODES[dtype.str[1:]] for dtype in types)
        # The struct starts with an int64 even if there is no pointer, which also fixes its padding.
        self._pack = struct.Struct(f"@{len(pointers) * 'q' or '8x'}{codes}0q").pack

    def __call__(self, arrays: Sequence[Any], scalars: Sequence[Any] = (), tensor_maps: bytes = b"") -> None:
        if self._grid is None:
            return
        buffers, numbers, loans, faults = [], [], [], NO_FAULTS
        for place in self._places:
            array = arrays[place]
            storage = array._storage
            buffers.append(storage.buffer)
            numbers.append(array._offset)
            if storage.faults and storage.faults is not faults:
                faults = joined(faults, storage) if faults else storage.faults
            if storage.loan is not None:
                loans.append(storage.loan)
                storage.loan.before()
        for place in self._scalar_places:
            numbers.append(scalars[place])
        if faults:
            for position in self._program.function.written:
                arrays[self._places[position]]._storage.faults = faults
        packed = self._pack(*numbers, *self._fixed) + tensor_maps
        self._runtime._launch(self._program, self._grid, buffers, packed, self._work, bool(loans))
        for loan in loans:
            loan.after()


def _is_argument(leaf: Any) -> bool:
    return isinstance(leaf, Value | Pointer) and leaf._node.op == "argument"


def _classify(found: list[Node]) -> tuple[list[Node], list[Node], list[Node]]:
    """Pointers, scalars given at each launch, and fixed scalars: the order of a kernel's parameters."""
    scalars = [node for node in found if not node.type.space]
    return (
        [node for node in found if node.type.space],
        [node for node in scalars if isinstance(node.attr, Slot)],
        [node for node in scalars if isinstance(node.attr, Fixed)],
    )


def _is_index(node: Node) -> bool:
    return isinstance(node.attr, Fixed) and node.attr.is_index


def _index_type(found: list[Node], items: int) -> DType:
    extents = [extent(node.attr.layout) for node in found if node.type.space]
    reaches = [high - low for low, high in extents] + [abs(n.attr.number) for n in found if _is_index(n)]
    return int32 if max([items, *reaches]) < NARROW_INDEX_LIMIT else int64


def _check_floats(function: Function, found: list[Node]) -> None:
    """Refuses a Python float that the kernel would round to an infinity."""
    _, per_call, fixed = _classify(found)
    for given, parameter in zip(per_call + fixed, function.scalars, strict=True):
        if given.type.weak and abs(given.attr.number) > _LARGEST_FLOAT32:
            casts = (node for node in walk(function.body) if node.op == "cast" and node.args[0] is parameter)
            if any(node.type.dtype == float32 for node in (parameter, *casts)):
                scalar_converter(float32, f"{function.name}: {parameter.name}")(given.attr.number)


def _triple(sizes: Any, least: int, kernel: str, name: str) -> Triple:
    axes = tuple(sizes) if isinstance(sizes, tuple | list) else (sizes,)
    if not 1 <= len(axes) <= 3 or not all(isinstance(n, int | np.integer) and n >= least for n in axes):
        raise OptionError(f"{kernel}: {name} takes 1 to 3 integers of at least {least}, got {sizes!r}")
    x, y, z = (*map(int, axes), 1, 1)[:3]
    return x, y, z


class Kernel:
    """A function that every work-item of a grid runs. Make one with `@kernel`.

    Arguments may be nested in tuples, lists and frozen dataclasses:

    - A `Tensor`, or another library's device array, arrives as a `Pointer` to its first element. It must be
      contiguous, unless its parameter is among those that the kernel declares `strided`.
    - A NumPy scalar, or a Python number whose parameter is annotated `Value`, arrives as a `Value`.
    - Anything else is a compile-time constant: each distinct one compiles the kernel again.
    """

    def __init__(
        self,
        function: Callable[..., None],
        distinct_buffers: bool,
        flush_denormals: bool,
        strided: str | Collection[str] = (),
    ) -> None:
        self._make = rewritten(function)
        self._function = function
        self._signature = inspect.signature(function)
        self._flags = distinct_buffers, flush_denormals
        self._traces: dict[object, Function] = {}
        self._name = function.__name__
        self.__doc__ = function.__doc__
        self._strided = (strided,) if isinstance(strided, str) else strided
        names = list(self._signature.parameters)
        if not isinstance(self._strided, Collection) or not all(name in names for name in self._strided):
            raise OptionError(f"{self._name}: strided takes names of its parameters, {names}, got {strided!r}")

    def launch(self, *args: Any, grid: int | Sequence[int], group: int | Sequence[int], **kwargs: Any) -> None:
        """Queue `grid` work-groups of `group` items each, on the runtime of the tensors."""
        named, arrays = self._describe(args, kwargs)
        runtime = shared_runtime(self._name, arrays)
        self._bind(runtime, grid, group, math.inf, **named)(arrays)

    def source(self, *args: Any, target: str, group: int | Sequence[int], **kwargs: Any) -> str:
        """The code that these arguments give, for the target "opencl" or "cuda"."""
        if target not in ("opencl", "cuda"):
            raise OptionError(f'{self._name}: target must be "opencl" or "cuda", got {target!r}')
        function, _ = self._specialise(self._describe(args, kwargs)[0], _triple(group, 1, self._name, "group"), 1)
        return (CudaPrinter(function) if target == "cuda" else OpenCLPrinter(function)).render()

    def _describe(self, args: Any, kwargs: Any) -> tuple[dict[str, Any], list[DeviceArray]]:
        """A user's arguments as the descriptions that `_bind` takes, and the arrays among them."""
        arrays: list[DeviceArray] = []

        def describe(parameter: str, leaf: Any, name: str) -> Any:
            if isinstance(leaf, DeviceArray | np.generic) and leaf.dtype in COMPLEX_PART:
                raise DTypeError(f"{self._name}: {name} is complex; pass its real and imag parts, which are strided")
            if isinstance(leaf, DeviceArray):
                if parameter not in self._strided and not is_dense(leaf._layout):
                    raise ShapeError(
                        f"{self._name}: {name} is not contiguous (shape {leaf._layout.shape}, strides "
                        f"{leaf._layout.strides}), and a kernel gets only a pointer to its first element. Pass a "
                        "copy made by .contiguous(), and assign it back if the kernel writes it; or, if the kernel "
                        f'applies the strides itself, declare @kernel(strided=["{parameter}"])'
                    )
                arrays.append(leaf)
                return _arguments.array(len(arrays) - 1, leaf._layout)
            if isinstance(leaf, np.generic):
                return _arguments.fixed(leaf.item(), compute_type(as_dtype(leaf.dtype, self._name)))
            if isinstance(leaf, np.ndarray):
                raise DTypeError(f"{self._name}: {name} is a NumPy array; upload it with asarray first")
            return leaf

        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise OptionError(f"{self._name}: {error}") from None
        bound.apply_defaults()
        given = list(bound.arguments.values())
        borrowed = iter(DeviceArray._borrow(self._name, list(leaves(given))))
        named = {}
        for name, value in zip(bound.arguments, map_leaves(lambda *_: next(borrowed), given, ""), strict=True):
            annotation = self._signature.parameters[name].annotation
            run_time = annotation is Value or str(annotation).split(".")[-1] == "Value"
            if run_time and type(value) is int:
                value = _arguments.index(scalar_converter(int64, f"{self._name}: {name}")(value))
            elif run_time and type(value) is float:
                value = _arguments.weak(value)
            elif run_time and type(value) is bool:
                value = np.bool_(value)
            named[name] = map_leaves(functools.partial(describe, name), value, name)
        return named, arrays

    def _bind(self, runtime: Runtime, grid: Any, group: Any, work: float, /, **named: Any) -> Launch:
        """Compile for described arguments. `work` is a rough count of operations; see `Runtime.launch`."""
        grid, group = _triple(grid, 0, self._name, "grid"), _triple(group, 1, self._name, "group")
        function, found = self._specialise(named, group, math.prod(grid) * math.prod(group))
        _check_floats(function, found)
        return Launch(runtime, runtime._program(function), grid, found, work)

    def _specialise(self, named: dict[str, Any], group: Triple, items: int) -> tuple[Function, list[Node]]:
        found = [leaf._node for leaf in leaves(list(named.values())) if _is_argument(leaf)]
        index_type = _index_type(found, items)
        kinds = tuple((type(node.attr), _is_index(node)) for node in found)
        key = fingerprint((self._function, named)), kinds, group, index_type
        if key not in self._traces:
            has_doubles = any(node.type.dtype == float64 for node in found)
            function = self._trace(named, group, index_type, has_doubles)
            if not has_doubles and any(node.type.dtype == float64 for node in walk(function.body)):
                function = self._trace(named, group, index_type, has_doubles=True)
            self._traces[key] = function
        return self._traces[key], found

    def _trace(self, named: dict[str, Any], group: Triple, index_type: DType, has_doubles: bool) -> Function:
        parameters: list[Node] = []

        def parameter(leaf: Any, name: str) -> Any:
            if not _is_argument(leaf):
                return leaf
            given = leaf._node
            type = Type(index_type) if _is_index(given) else trace.float_type if given.type.weak else given.type
            parameters.append(Node("parameter", type, (), given.attr, name=name, nonnegative=given.nonnegative))
            return leaf.__class__(parameters[-1])

        code = self._function.__code__
        if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD, p.POSITIONAL_ONLY)
               for p in self._signature.parameters.values()):  # fmt: skip
            place = Location(code.co_filename, code.co_firstlineno, self._name)
            raise place.error("each parameter of a kernel needs a name; pass a tuple instead of *args")
        with tracing(group, index_type, has_doubles) as trace:
            body = trace.block
            Call().run(self._make(), (), {name: map_leaves(parameter, v, name) for name, v in named.items()})
        check_barriers(body)
        pointers, per_call, fixed = _classify(parameters)
        return Function(self._name, group, pointers, per_call + fixed, trace.locals, body, *self._flags)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        raise KernelError(f"{self._name} is a kernel; run it with {self._name}.launch(..., grid=, group=)")


@overload
def kernel(function: Callable[..., None], /) -> Kernel: ...
@overload
def kernel(
    *, strided: Collection[str] = (), distinct_buffers: bool = False, flush_denormals: bool = False
) -> Callable[[Callable[..., None]], Kernel]: ...
def kernel(
    function: Any = None,
    /,
    *,
    strided: Collection[str] = (),
    distinct_buffers: bool = False,
    flush_denormals: bool = False,
) -> Any:
    """Make a `Kernel` of a Python function.

    `strided` names the parameters whose strides the kernel applies itself; any other tensor must be contiguous.
    `distinct_buffers` promises that memory written through one pointer argument is not reached through
    another. `flush_denormals` lets a CPU treat denormal floats as zero, which it is very slow on otherwise.
    """
    make = functools.partial(
        Kernel, strided=strided, distinct_buffers=distinct_buffers, flush_denormals=flush_denormals
    )
    return make if function is None else make(function)
