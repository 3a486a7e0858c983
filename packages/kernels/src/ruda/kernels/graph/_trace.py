"""Lists the operators that a Python function calls. They do not run, and their results have no memory."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from threading import get_ident
from typing import Any, NamedTuple, TypeVar

from ruda.core import Metadata
from ruda.core.dtypes import scalar_type, uint8
from ruda.core.metadata import dense, memory_order
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels._runtime.pool import Placeholder, Storage
from ruda.kernels._runtime.selection import get_runtime
from ruda.kernels._tensor import aliasing
from ruda.kernels._tensor.operator import Operator, symbolic
from ruda.kernels._tensor.parameters import Parameter
from ruda.kernels._tensor.tensor import Tensor, class_of, tag_of, tagged
from ruda.kernels.dsl._fingerprint import OpaqueError, is_fixed
from ruda.kernels.graph._nodes import Apply, Graph, Launch, Map, Node, has_checks
from ruda.kernels.graph._numbers import Numbers
from ruda.kernels.graph._planning import emit_node, outline, parts_of
from ruda.kernels.graph._views import covers, nbytes
from ruda.kernels.plan import Array, Builder, Plan, Recording, Ref, Scalar
from ruda.kernels.plan._nesting import Renaming
from ruda.kernels.plan._tracers import TraceError, current_tracer, tracers, untraced

R = TypeVar("R")


class _Volatile(NamedTuple):
    """A call with a user's function among its options. `launches` replace the nodes in `span` if that has changed."""

    span: slice
    call: Apply
    form: Hashable
    launches: list[Node]


class Trace:
    """Listens to one thread. The tensors that operators are given become the inputs of a graph.

    One that came from `argument` stands for what each call passes. Any other that the function did not make is
    *captured*: each call uses that very memory, and it is taken to be steady.
    """

    def __init__(self, runtime: Runtime | None = None) -> None:
        self._runtime = runtime
        self.numbers = Numbers()
        # What the errors from the device are to name for the next operators, if not those themselves.
        self.caller = ""
        # The array of each argument, and the view that it had of it.
        self.arguments: list[Ref] = []
        self.captured: dict[Array, Storage] = {}
        self.nodes: list[Node] = []
        self._volatile: list[_Volatile] = []
        self._steady: set[Array] = set()
        self._inputs: dict[Array, None] = {}
        self._arrays: weakref.WeakKeyDictionary[Storage, Array] = weakref.WeakKeyDictionary()
        self._stand_ins: dict[Storage, Storage] = {}
        # The last thing that the function was refused, even if it caught that.
        self.refusal: TraceError | None = None
        # Whether a tuner would have measured, had the tensors had values.
        self.needs_values = False
        self.uploaded_bytes = 0
        # The classes of the tensors that it has seen.
        self.classes: set[type[Tensor]] = set()

    @staticmethod
    def current() -> Trace | None:
        """The one that listens to this thread."""
        return current_tracer()  # type: ignore[no-any-return]

    def argument(self, x: Tensor, *, is_steady: bool = False) -> Tensor:
        """What to pass the function for `x`. Forms of a steady argument, such as a weight, may be prepared."""
        self._check_runtime(x.runtime)
        if x._storage not in self._stand_ins:
            self._stand_ins[x._storage] = Placeholder(x._storage.nbytes)
            self._add_input(self._stand_ins[x._storage])
        stand_in = tagged(x._over(x.runtime, self._stand_ins[x._storage], x._meta), tag_of(x))
        self.arguments.append(self._ref(stand_in))
        if is_steady:
            self._steady.add(self.arguments[-1].array)
        return stand_in

    def variable(self, number: R) -> R:
        """What to pass the function for a Python number that later calls may give anew."""
        return self.numbers.given(number)  # type: ignore[no-any-return]

    def draw(self, function: Callable[[], R]) -> R:
        """The number that `function` gives, such as a seed. Each replay calls it again."""
        return self.numbers.computed(function)  # type: ignore[no-any-return]

    def run(self, function: Callable[[], R]) -> R:
        """Call `function`. It raises `TraceError` where that reads a value."""
        Recording.abandon()
        with untraced():
            try:
                tracers[get_ident()] = self
                return function()
            finally:
                del tracers[get_ident()]

    def is_written(self, x: Tensor) -> bool:
        """Whether the function has written to the memory of `x`."""
        array = self._ref(x).array
        return any(view.array is array for node in self.nodes for view in node.writes)

    def has_effects(self) -> bool:
        """Whether it has written to any memory that is not its own, or queued a check of values."""
        return any(has_checks(node) or any(x.array in self._inputs for x in node.writes) for node in self.nodes)

    def detach(self, results: Sequence[Tensor]) -> tuple[list[Tensor], list[weakref.ref[Storage]]]:
        """The same results on other placeholders, and the function's own, which then live only if it has kept them."""
        twins: dict[Storage, Storage]
        twins = {x: Placeholder(x.nbytes) for x in list(self._arrays) if isinstance(x, Placeholder)}
        self._arrays.update({twin: self._arrays[x] for x, twin in twins.items()})
        self._stand_ins = {storage: twins[x] for storage, x in self._stand_ins.items()}
        detached = [x._over(x.runtime, twins.get(x._storage, x._storage), x._meta) for x in results]
        return detached, list(map(weakref.ref, twins))

    def finish(self, results: Sequence[Tensor]) -> Graph:
        """The graph that gives `results`, and writes what the function wrote."""
        refs, nodes = tuple(self._ref(self._canonical(x)) for x in results), self.nodes.copy()
        for span, call, form, launches in reversed(self._volatile):
            if form is None or _current_form(call) != form:
                nodes[span] = launches
        steady, varying = frozenset(self._steady), frozenset(self.numbers._varying)
        runtime, numbers = self._runtime or get_runtime(), self.numbers.values
        return Graph(runtime, tuple(self._inputs), tuple(nodes), refs, steady, varying, numbers, (*self.arguments,))

    def _check_runtime(self, runtime: Runtime) -> None:
        self._runtime = self._runtime or runtime
        if runtime is not self._runtime:
            raise TraceError(f"a jitted function runs on one runtime, but this one uses {self._runtime} and {runtime}")

    def _add_input(self, storage: Storage) -> Array:
        array = self._arrays[storage] = Array(dense((storage.nbytes,), uint8))
        self._inputs[array] = None
        return array

    def _canonical(self, x: Any) -> Any:
        """`x`, or its stand-in if it is captured memory that is an argument too."""
        self._check_runtime(x._runtime)
        if (stand_in := self._stand_ins.get(x._storage)) is None:
            return x
        self.captured[self._arrays[stand_in]] = x._storage
        return x._over(x._runtime, stand_in, x._meta)

    def _ref(self, x: Any) -> Ref:
        self.classes.add(type(x))
        if (array := self._arrays.get(x._storage)) is None:
            x._storage.buffer  # noqa: B018 (it raises for a tensor of another trace)
            array = self._add_input(x._storage)
            self.captured[array] = x._storage
            self._steady.add(array)
        return Ref.of(array, x._meta)

    def _scalar(self, number: Any) -> Scalar:
        return Scalar(scalar_type(number), self.numbers.source(number))

    def _storage(self, array: Array) -> Storage:
        storage = Placeholder(nbytes(array.layout))
        self._arrays[storage] = array
        return storage

    def _copy(self, x: Ref) -> Ref:
        copy = Ref.new(dense(x.shape, x.dtype, memory_order(x)))
        if x.size:
            self.nodes.append(Map.copy("copy", copy, x))
        return copy

    # The rest is what the layers below call, in place of doing the work.

    def allocate(self, runtime: Runtime, layout: Metadata) -> Tensor:
        self._check_runtime(runtime)
        return Tensor._over(runtime, self._storage(Array(layout)), layout)

    def uploaded(self, x: Tensor) -> Tensor:
        """Each call gets its own copy of data from the host, which it may write or return."""
        self.uploaded_bytes += x._storage.nbytes
        copy = self._copy(self._ref(self._canonical(x)))
        return Tensor._over(x.runtime, self._storage(copy.array), Metadata(*copy))

    def launch(self, name: str, plan: Plan, tensors: Sequence[Any], numbers: Sequence[Any]) -> None:
        self._check_runtime(plan.runtime)
        rename = Renaming(plan.inputs, [self._ref(self._canonical(x)) for x in tensors], [*map(self._scalar, numbers)])
        self.nodes += [Launch((name,), call._rebound(rename.ref, rename.scalar)) for call in plan.calls]

    def apply(
        self,
        operator: Operator[Any],
        runtime: Runtime,
        given: list[tuple[Parameter, Any]],
        tensors: list[Tensor],
        targets: Mapping[int, Parameter],
    ) -> Any:
        self._check_runtime(runtime)
        canonical = [self._canonical(x) for x in tensors]
        refs = [self._ref(x) for x in canonical]
        for at, written in aliasing.overlaps(operator.name, canonical, targets, operator._in_place).items():
            refs[at] = self._copy(refs[at]) if written is None else refs[written]
        options = [value for each, value in given if each.is_option]
        call = Apply(operator, symbolic(given, refs, self._scalar), is_fixed=is_fixed(options), caller=self.caller)
        nodes, call, returned = outline(runtime, call)
        for scalar in (x for node in nodes for x in node.scalars if x.source is not None):
            self.numbers.tried(scalar.convert, scalar.source)  # type: ignore[arg-type]
        storages = {ref.array: x._storage for ref, x in zip(refs, canonical, strict=True) if ref == self._ref(x)}
        if len(nodes) == 1 and isinstance(nodes[0], Map):
            nodes = [self._with_new_arrays(nodes[0], storages)]
        if not call.is_fixed:
            self._keep_launches(runtime, call, nodes)
        self.nodes += nodes

        def tensor(ref: Ref) -> Tensor:
            if ref.array not in storages:
                storages[ref.array] = self._storage(ref.array)
            elif ref in refs:
                return tensors[refs.index(ref)]
            return class_of(tensors)._over(runtime, storages[ref.array], Metadata(*ref))

        results = map(tensor, call.results)
        parts = [next(results) if isinstance(x, Ref) else x for x in parts_of(returned)]
        is_sequence = isinstance(returned, tuple | list) and not isinstance(returned, Metadata)
        return getattr(returned, "_make", type(returned))(parts) if is_sequence else parts[0]

    def _with_new_arrays(self, node: Map, storages: Mapping[Array, Storage]) -> Map:
        """A tensor of the function's own that is overwritten whole moves to a new array, which is written only once."""
        writes = list(node.writes)
        for at, x in enumerate(writes):
            if x.array in storages and x.array not in self._inputs and covers(x):
                writes[at] = Ref.new(x)
                self._arrays[storages[x.array]] = writes[at].array
        return Map(node.names, tuple(writes), node.values, node.is_fixed)

    def _keep_launches(self, runtime: Runtime, call: Apply, nodes: Sequence[Any]) -> None:
        """Trace the kernels now, since a user's function may compute something else by the end, as in a loop."""
        builder = Builder(runtime, call.operator.name)
        for node in nodes:
            emit_node(builder, node)
        span = slice(len(self.nodes), len(self.nodes) + len(nodes))
        launches: list[Node] = list(map(Launch, itertools.repeat(call.names), builder.calls))
        self._volatile.append(_Volatile(span, call, _current_form(call), launches))


def _current_form(call: Apply) -> Hashable:
    try:
        return call.current_form()
    except OpaqueError:
        return None
