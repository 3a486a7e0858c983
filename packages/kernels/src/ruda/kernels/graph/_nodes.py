"""What a graph is made of. Its nodes run in order, and read and write views of arrays as a plan's calls do."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from ruda.core.metadata import narrow, reshape
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels._tensor.operator import Operator
from ruda.kernels._tensor.parameters import Parameter, option_key, parameters_of
from ruda.kernels.graph._formulas import POSITIONS, Expression, Flat, flattened, substituted
from ruda.kernels.graph._views import canonical
from ruda.kernels.plan import Array, Call, Ref, Scalar

Rebind: TypeAlias = Callable[[Ref], Ref]


@dataclass(frozen=True, eq=False)
class Map:
    """Stores `values` in `writes`, position by position. All the views have one shape, and are `canonical`.

    A view that is read shares no memory with one that is written, unless they are the same. `names` are those of the
    operators that went into it. Unless it `is_fixed`, a formula is a user's, and may compute something else later.
    """

    names: tuple[str, ...]
    writes: tuple[Ref, ...]
    values: tuple[Expression, ...]
    is_fixed: bool = True

    @staticmethod
    def copy(name: str, target: Ref, source: Ref) -> Map:
        return Map((name,), (canonical(target),), (canonical(source),))

    @cached_property
    def flat(self) -> Flat:
        return flattened(self.values)

    @cached_property
    def reads(self) -> tuple[Ref, ...]:
        return tuple(x for x in self.flat.views if x.array is not POSITIONS)

    @property
    def scalars(self) -> tuple[Scalar, ...]:
        return self.flat.scalars

    @property
    def shape(self) -> tuple[int, ...]:
        return self.writes[0].shape

    @property
    def copied(self) -> Ref | None:
        """The source, if this is a plain copy."""
        is_copy = len(self.values) == 1 and self.reads == self.values
        return self.reads[0] if is_copy else None

    def rebound(self, rebind: Rebind) -> Map:
        writes = tuple(canonical(rebind(x)) for x in self.writes)
        return Map(self.names, writes, substituted(self.values, lambda x: canonical(rebind(x))), self.is_fixed)

    def split(self, shape: tuple[int, ...]) -> Map:
        """The same map over a shape that only splits some of its axes."""
        return self if shape == self.shape else self.rebound(lambda x: reshape(x, shape) or x)

    def keeping(self, is_kept: Callable[[Ref], bool]) -> Map:
        """With only some of its outputs."""
        kept = [at for at, x in enumerate(self.writes) if is_kept(x)]
        if len(kept) == len(self.writes):
            return self
        writes, values = tuple(self.writes[at] for at in kept), tuple(self.values[at] for at in kept)
        return dataclasses.replace(self, writes=writes, values=values)


class Piece(NamedTuple):
    """A span along each axis, and the values there. Their views have the shape of this box, and are `canonical`."""

    spans: tuple[range, ...]
    values: tuple[Expression, ...]

    @property
    def size(self) -> int:
        return math.prod(map(len, self.spans))


@dataclass(frozen=True, eq=False)
class Piecewise:
    """A map that has other values in each of some boxes. They do not overlap, and what none has is not written.

    A view that is read shares no memory with one that is written, unless it is its own box of that.
    """

    names: tuple[str, ...]
    writes: tuple[Ref, ...]
    pieces: tuple[Piece, ...]
    is_fixed: bool = True

    @staticmethod
    def of(node: Map) -> Piecewise:
        return Piecewise(node.names, node.writes, (Piece(tuple(map(range, node.shape)), node.values),), node.is_fixed)

    @cached_property
    def maps(self) -> tuple[Map, ...]:
        """One for each piece."""

        def box(x: Ref, piece: Piece) -> Ref:
            return canonical(narrow(x, range(x.ndim), piece.spans))

        return tuple(
            Map(self.names, tuple(box(x, piece) for x in self.writes), piece.values, self.is_fixed)
            for piece in self.pieces
        )

    @cached_property
    def reads(self) -> tuple[Ref, ...]:
        return tuple(dict.fromkeys(x for each in self.maps for x in each.reads))

    @property
    def scalars(self) -> tuple[Scalar, ...]:
        return tuple(x for each in self.maps for x in each.scalars)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.writes[0].shape

    def rebound(self, rebind: Rebind) -> Piecewise:
        pieces = tuple(
            Piece(spans, substituted(values, lambda x: canonical(rebind(x)))) for spans, values in self.pieces
        )
        return Piecewise(self.names, tuple(canonical(rebind(x)) for x in self.writes), pieces, self.is_fixed)


@dataclass(frozen=True, eq=False)
class Apply:
    """A call of an operator. `arguments` are as its body takes them, and `results` are the views that it returns.

    With an `epilogue`, which reads the only result, that result is never stored. Nor is the operand that a `prologue`
    writes. A check of values may have `spoiled` some operands, which counts as writing them. `is_fixed` is as for a
    `Map`. One that `is_assembly` only writes boxes, and can be opened into a `Piecewise`.
    """

    operator: Operator[Any]
    arguments: Mapping[str, Any]
    results: tuple[Ref, ...] = ()
    has_checks: bool = False
    spoiled: tuple[Ref, ...] = ()
    is_fixed: bool = True
    prologue: Map | None = None
    epilogue: Map | None = None
    caller: str = ""
    is_assembly: bool = False

    @property
    def names(self) -> tuple[str, ...]:
        before, after = (each.names if each else () for each in (self.prologue, self.epilogue))
        return *before, self.operator.name, *after

    @cached_property
    def _operands(self) -> list[tuple[Parameter, Any]]:
        declared = parameters_of(self.operator.emit)
        pairs = ((declared[name], value) for name, value in self.arguments.items() if not declared[name].is_option)
        return [(each, x) for each, value in pairs for x in (value if each.is_sequence else (value,))]

    @cached_property
    def operands(self) -> tuple[Ref, ...]:
        return tuple(x for _, x in self._operands if isinstance(x, Ref))

    @cached_property
    def updated(self) -> tuple[Ref, ...]:
        """The operands that it writes."""
        return tuple(x for each, x in self._operands if each.role and isinstance(x, Ref))

    @cached_property
    def made(self) -> tuple[Ref, ...]:
        """The results that are new memory."""
        given = {x.array for x in self.operands}
        return tuple(x for x in self.results if x.array not in given)

    @cached_property
    def reads(self) -> tuple[Ref, ...]:
        views, unstored = list(self.operands), set()
        for fused, passed in ((self.prologue, self.prologue and self.prologue.writes), (self.epilogue, self.results)):
            if fused and passed:
                views += fused.reads
                unstored.add(passed[0].array)
        return tuple(x for x in views if x.array not in unstored)

    @property
    def writes(self) -> tuple[Ref, ...]:
        return self.epilogue.writes if self.epilogue else self.updated + self.spoiled + self.made

    @property
    def scalars(self) -> tuple[Scalar, ...]:
        own = tuple(x for _, x in self._operands if isinstance(x, Scalar))
        return own + tuple(x for fused in (self.prologue, self.epilogue) if fused for x in fused.scalars)

    def arguments_with(self, replace: Callable[[Any], Any]) -> dict[str, Any]:
        """`arguments`, with `replace(operand)` for each view and each number in turn."""
        declared = parameters_of(self.operator.emit)

        def replaced(each: Parameter, value: Any) -> Any:
            if each.is_sequence:
                return [x if x is None else replace(x) for x in value]
            return value if each.is_option or value is None else replace(value)

        return {name: replaced(declared[name], value) for name, value in self.arguments.items()}

    @cached_property
    def form(self) -> Hashable:
        """The operator, its options and which operands it has. It raises `OpaqueError` as `option_key` does."""
        return self.current_form()

    def current_form(self) -> Hashable:
        arguments = self.arguments_with(lambda x: int(isinstance(x, Ref)))
        return self.operator, tuple(arguments), option_key(list(arguments.values()))

    def rebound(self, rebind: Rebind) -> Apply:
        arguments = self.arguments_with(lambda x: rebind(x) if isinstance(x, Ref) else x)
        prologue, epilogue = (each and each.rebound(rebind) for each in (self.prologue, self.epilogue))
        results, spoiled = tuple(map(rebind, self.results)), tuple(map(rebind, self.spoiled))
        return dataclasses.replace(
            self, arguments=arguments, results=results, spoiled=spoiled, prologue=prologue, epilogue=epilogue
        )


@dataclass(frozen=True, eq=False)
class Launch:
    """A kernel that has been traced for just these views, such as a user's own. No pass may change their layouts."""

    names: tuple[str, ...]
    call: Call

    @property
    def reads(self) -> tuple[Ref, ...]:
        return self.call.refs + self._spoiled

    @property
    def writes(self) -> tuple[Ref, ...]:
        return self.call.writes + self._spoiled

    @property
    def _spoiled(self) -> tuple[Ref, ...]:
        return tuple(Ref.of(array) for x in self.call.refs if x.array.check for array in x.array.check.spoils)

    @property
    def scalars(self) -> tuple[Scalar, ...]:
        return self.call.scalars

    def rebound(self, rebind: Rebind) -> Launch:
        return Launch(self.names, self.call._rebound(rebind, lambda x: x))


Node: TypeAlias = Map | Piecewise | Apply | Launch


def has_checks(node: Node) -> bool:
    """Whether a node may report a bad value, which is an effect even if nothing reads what it writes."""
    return node.has_checks if isinstance(node, Apply) else any(x.array.check for x in node.reads)


@dataclass(frozen=True, eq=False)
class Graph:
    """`nodes` compute `results` from `inputs`, some of which they may write. The `steady` inputs seldom change.

    `varying` are the sources of the scalars that are not constants, and `numbers` has the values of the others.
    `loose` are the positions of the results that may have any layout. `arguments` are the caller's views of inputs.
    """

    runtime: Runtime
    inputs: tuple[Array, ...]
    nodes: tuple[Node, ...]
    results: tuple[Ref, ...]
    steady: frozenset[Array]
    varying: frozenset[int]
    numbers: Sequence[Any]
    arguments: tuple[Ref, ...] = ()
    loose: frozenset[int] = frozenset()

    def with_nodes(self, nodes: Sequence[Node | None]) -> Graph:
        """The same graph with other nodes. A pass leaves None where it has removed one."""
        return dataclasses.replace(self, nodes=tuple(node for node in nodes if node is not None))

    @cached_property
    def visible(self) -> frozenset[Array]:
        """The arrays that the caller sees."""
        return frozenset((*self.inputs, *(x.array for x in self.results)))

    @cached_property
    def readers(self) -> Mapping[Array, list[int]]:
        """The positions of the nodes that read each array."""
        return _positions([node.reads for node in self.nodes])

    @cached_property
    def writers(self) -> Mapping[Array, list[int]]:
        return _positions([node.writes for node in self.nodes])

    @cached_property
    def single(self) -> frozenset[Array]:
        """The graph's own arrays that one node writes, without reading them, and before any other does."""
        once = {array: found[0] for array, found in self.writers.items() if len(found) == 1}
        early = (array for array, at in once.items() if min(self.readers[array], default=at + 1) > at)
        return frozenset(early).difference(self.inputs)

    @cached_property
    def invariant(self) -> frozenset[Array]:
        """The arrays whose values follow from the steady inputs and from constants."""
        found = {array for array in self.steady if not self.writers[array]}
        for node in self.nodes:
            is_invariant = all(x.array in found or x.array.data is not None for x in node.reads)
            if is_invariant and self.varying.isdisjoint(x.source for x in node.scalars):
                found.update(x.array for x in node.writes if x.array in self.single)
        return frozenset(found)

    def is_written(self, array: Array, after: int, before: int) -> bool:
        """Whether a node between two positions writes `array`."""
        return any(after < at < before for at in self.writers[array])


def _positions(views: Sequence[Sequence[Ref]]) -> defaultdict[Array, list[int]]:
    found: defaultdict[Array, list[int]] = defaultdict(list)
    for at, each in enumerate(views):
        for array in dict.fromkeys(x.array for x in each):
            found[array].append(at)
    return found
