"""Kernels: specialising one for its arguments, and launching it."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn, overload

import numpy as np

from ruda.core import KernelError, OptionError
from ruda.core.dtypes import DType, float32, float64, int32, int64
from ruda.core.metadata import extent
from ruda.core.numbers import scalar_converter
from ruda.kernels._ir import Function, Node, Triple, Type, walk
from ruda.kernels._render import CudaPrinter, OpenCLPrinter
from ruda.kernels._runtime.array import shared_runtime
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels._runtime.selection import get_runtime
from ruda.kernels.dsl._arrays import Arrays, wants_checks
from ruda.kernels.dsl._control import Call as Invocation
from ruda.kernels.dsl._divergence import check_barriers
from ruda.kernels.dsl._fingerprint import OpaqueError, fingerprint, outline
from ruda.kernels.dsl._given import Binding, Given
from ruda.kernels.dsl._memory import Pointer
from ruda.kernels.dsl._rewrite import rewritten
from ruda.kernels.dsl._structs import leaves, map_leaves
from ruda.kernels.dsl._trace import Location, is_ours, tracing
from ruda.kernels.dsl._values import Value
from ruda.kernels.plan import Builder, Call, Executor, Plan, Scalar, plans
from ruda.kernels.plan._tracers import current_tracer, tracers

# Half of what int32 holds, since an index may overshoot its bound by a tile before it is tested.
NARROW_INDEX_LIMIT = 2**30
_LARGEST_FLOAT32 = float(np.finfo(float32).max)


def _is_argument(leaf: Any) -> bool:
    return isinstance(leaf, Value | Pointer) and leaf._node.op == "argument"


def _is_index(node: Node) -> bool:
    return not node.type.space and node.attr.is_index


def _index_type(found: list[Node], items: int) -> DType:
    extents = [extent(node.attr) for node in found if node.type.space]
    reaches = [high - low for low, high in extents] + [abs(n.attr.scalar.value) for n in found if _is_index(n)]
    return int32 if max([items, *reaches]) < NARROW_INDEX_LIMIT else int64


def _checked(function: Function, given: Node, parameter: Node) -> Scalar:
    """A Python float is refused if the kernel would round it to an infinity."""
    number: Scalar = given.attr.scalar
    if not given.type.weak:
        return number
    casts = (node for node in walk(function.body) if node.op == "cast" and node.args[0] is parameter)
    if not any(node.type.dtype == float32 for node in (parameter, *casts)):
        return number
    check = scalar_converter(float32, f"{function.name}: {parameter.name}")
    return number.map(lambda value: check(value) if abs(value) > _LARGEST_FLOAT32 else value)


def _triple(sizes: Any, least: int, kernel: str, name: str) -> Triple:
    axes = tuple(sizes) if isinstance(sizes, tuple | list) else (sizes,)
    if not 1 <= len(axes) <= 3 or not all(isinstance(n, int | np.integer) and n >= least for n in axes):
        raise OptionError(f"{kernel}: {name} takes 1 to 3 integers of at least {least}, got {sizes!r}")
    x, y, z = (*map(int, axes), 1, 1)[:3]
    return x, y, z


class Kernel:
    """A function that every work-item of a grid runs. Make one with `@kernel`.

    Arguments may be nested in tuples, lists and frozen dataclasses:

    - A `Tensor`, or another library's device array, arrives as a `Pointer`. To take a flat index it must be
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
        checked: bool | None = None,
    ) -> None:
        self._make = rewritten(function)
        self._function = function
        self._signature = inspect.signature(function)
        self._flags = distinct_buffers, flush_denormals
        self._traces: dict[object, Function] = {}
        self._checked, self._is_users = checked, not is_ours(function.__globals__)
        self._arrays: dict[Function, Arrays] = {}
        self._bindings: dict[object, Binding] = {}
        self._name = function.__name__
        self.__doc__ = function.__doc__
        self._strided = (strided,) if isinstance(strided, str) else strided
        names = list(self._signature.parameters)
        if not isinstance(self._strided, Collection) or not all(name in names for name in self._strided):
            raise OptionError(f"{self._name}: strided takes names of its parameters, {names}, got {strided!r}")
        if not isinstance(checked, bool | None):
            raise OptionError(f"{self._name}: checked must be True, False or None, got {checked!r}")

    def launch(self, *args: Any, grid: int | Sequence[int], group: int | Sequence[int], **kwargs: Any) -> None:
        """Queue `grid` work-groups of `group` items each, on the runtime of the tensors."""
        given = self._given(args, kwargs)
        runtime = given.arrays[0]._runtime if given.arrays else get_runtime()
        storages, starts = [], []
        for x in given.arrays:
            if x._runtime is not runtime:
                shared_runtime(self._name, given.arrays)
            storages.append(x._storage)
            starts.append(x._offset - x._layout.offset)
        if not (type(grid) is int and type(group) is int):
            grid, group = _triple(grid, 0, self._name, "grid"), _triple(group, 1, self._name, "group")
        if tracers and (trace := current_tracer()):
            trace.launch(self._name, self._plan(runtime, given, grid, group), given.arrays, given.numbers)
            return
        try:
            key = given.is_keyed and (self, runtime, grid, group, fingerprint(self._function), *given.key)
        except OpaqueError:
            key = False
        if (executor := plans.get(key)) is None:
            executor = Executor(self._plan(runtime, given, grid, group))
            if key:
                plans.add(key, executor, executor.plan)
        executor.run(storages, starts if any(starts) else None, executor.convert(given.numbers))

    def _plan(self, runtime: Runtime, given: Given, grid: Any, group: Any) -> Plan:
        plan, (named, inputs) = Builder(runtime, self._name), given.described()
        plan._add_launch(self._call(grid, group, math.inf, named, in_operator=False))
        return plan.finish(inputs, ())

    def source(self, *args: Any, target: str, group: int | Sequence[int], **kwargs: Any) -> str:
        """The code that these arguments give, for the target "opencl" or "cuda"."""
        if target not in ("opencl", "cuda"):
            raise OptionError(f'{self._name}: target must be "opencl" or "cuda", got {target!r}')
        named, _ = self._given(args, kwargs).described()
        function, _ = self._specialise(named, _triple(group, 1, self._name, "group"), 1)
        return (CudaPrinter(function) if target == "cuda" else OpenCLPrinter(function)).render()

    def _given(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Given:
        form = (len(args), *kwargs) if kwargs else len(args)
        if (binding := self._bindings.get(form)) is None:
            self._check_named()
            binding = self._bindings[form] = Binding.of(self._name, self._signature, len(args), list(kwargs))
        return Given(binding, (*args, *kwargs.values(), *binding.defaults), NARROW_INDEX_LIMIT)

    def _check_named(self) -> None:
        if any(p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in self._signature.parameters.values()):
            location = Location(self._function.__code__.co_filename, self._function.__code__.co_firstlineno, self._name)
            raise location.error("each parameter of a kernel needs a name; pass a tuple instead of *args")

    def _call(self, grid: Any, group: Any, work: float, arguments: dict[str, Any], in_operator: bool = True) -> Call:
        """Trace for described arguments."""
        grid, group = _triple(grid, 0, self._name, "grid"), _triple(group, 1, self._name, "group")
        function, found = self._specialise(arguments, group, math.prod(grid) * math.prod(group))
        numbers = zip((node for node in found if not node.type.space), function.scalars, strict=False)
        refs = tuple(node.attr for node in found if node.type.space)
        call = Call(function, grid, refs, tuple(_checked(function, *pair) for pair in numbers), work)
        return self._arrays[function].completed(call, in_operator) if self._is_users else call

    def _specialise(self, named: dict[str, Any], group: Triple, items: int) -> tuple[Function, list[Node]]:
        found = [leaf._node for leaf in leaves(list(named.values())) if _is_argument(leaf)]
        views = [node.attr for node in found if node.type.space] if self._is_users else []
        # A broadcast view, or an empty one, has sizes beyond its extent.
        index_type = _index_type(found, max([items, *(size for x in views for size in (x.size, *x.shape))]))
        checked = self._is_users and wants_checks(self._checked)
        try:
            form = tuple(map(_is_index, found)), tuple(x.ndim for x in views), group, index_type, checked
            key = fingerprint((self._function, named)), form
        except OpaqueError:
            key = None
        if (function := self._traces.get(key)) is None:
            has_doubles = any(node.type.dtype == float64 for node in found)
            function, arrays = self._trace(named, group, index_type, has_doubles, checked)
            if not has_doubles and any(node.type.dtype == float64 for node in walk(function.body)):
                function, arrays = self._trace(named, group, index_type, True, checked)
            parts = group, function.pointers, function.scalars, function.locals, function.body
            identity = key or (outline(parts), arrays and arrays.outline())
            if arrays and identity not in self._traces:
                self._arrays[function] = arrays
            function = self._traces.setdefault(identity, function)
        return function, found

    def _trace(
        self, named: dict[str, Any], group: Triple, index_type: DType, has_doubles: bool, checked: bool | None
    ) -> tuple[Function, Arrays | None]:
        parameters: list[Node] = []

        def parameter(owner: str, leaf: Any, name: str) -> Any:
            if not _is_argument(leaf):
                return leaf
            given = leaf._node
            type = Type(index_type) if _is_index(given) else trace.float_type if given.type.weak else given.type
            parameters.append(Node("parameter", type, name=name, nonnegative=given.nonnegative))
            if arrays and type.space:
                arrays.add(parameters[-1], owner, given.attr.ndim, is_raw=owner in self._strided)
            return leaf.__class__(parameters[-1])

        self._check_named()
        with tracing(group, index_type, has_doubles) as trace:
            body, arrays = trace.block, Arrays(self._name, trace) if self._is_users else None
            given = {name: map_leaves(functools.partial(parameter, name), x, name) for name, x in named.items()}
            Invocation().run(self._make(), (), given)
            check_barriers(body)
            parameters += arrays.finish(checked) if arrays else []
        pointers, scalars = ([node for node in parameters if bool(node.type.space) is kind] for kind in (True, False))
        return Function(self._name, group, pointers, scalars, trace.locals, body, *self._flags), arrays

    def __getitem__(self, sizes: Any) -> NoReturn:
        raise KernelError(f"run a kernel with {self._name}.launch(..., grid=blocks, group=threads)")

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        raise KernelError(f"{self._name} is a kernel; run it with {self._name}.launch(..., grid=, group=)")


@overload
def kernel(function: Callable[..., None], /) -> Kernel: ...
@overload
def kernel(
    *,
    checked: bool | None = None,
    strided: Collection[str] = (),
    distinct_buffers: bool = False,
    flush_denormals: bool = False,
) -> Callable[[Callable[..., None]], Kernel]: ...
def kernel(
    function: Any = None,
    /,
    *,
    checked: bool | None = None,
    strided: Collection[str] = (),
    distinct_buffers: bool = False,
    flush_denormals: bool = False,
) -> Any:
    """Make a `Kernel` of a Python function.

    If it is `checked`, an access out of bounds is skipped, and is an IndexError at the next read. By default a kernel
    is checked if it uses shapes. `RUDA_CHECK_BOUNDS=1` checks every kernel of yours, and `0` only those that ask.

    `strided` names the parameters whose strides the kernel applies to a flat index itself.
    `distinct_buffers` promises that memory written through one pointer argument is not reached through
    another. `flush_denormals` lets a CPU treat denormal floats as zero, which it is very slow on otherwise.
    """
    make = functools.partial(
        Kernel, checked=checked, strided=strided, distinct_buffers=distinct_buffers, flush_denormals=flush_denormals
    )
    return make if function is None else make(function)
