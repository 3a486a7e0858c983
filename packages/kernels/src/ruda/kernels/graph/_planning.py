"""Runs an operator's body for a node: dry, to learn what it gives, or in earnest, for its launches.

Either way the body gets operands of its own, as in an eager call, so equal layers share one outline and one plan.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from ruda.core import Metadata
from ruda.core.metadata import narrow, unbroadcast
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels._tensor.parameters import epilogue_parameter
from ruda.kernels.dsl import Pointer, Value
from ruda.kernels.dsl._structs import leaves
from ruda.kernels.dsl.arguments import ref_of
from ruda.kernels.graph._formulas import POSITIONS, Expression, Term, flattened, substituted
from ruda.kernels.graph._nodes import Apply, Map, Node, Piece, Piecewise
from ruda.kernels.graph._views import canonical, same_steps
from ruda.kernels.plan import Array, Builder, Plan, Ref, Scalar, plans
from ruda.kernels.plan._data import Computed
from ruda.kernels.plan._nesting import Renaming
from ruda.kernels.plan._tracers import untraced
from ruda.kernels.skeletons.map import FusedMap, Position, copied, emit_copy, emit_map, unchanged
from ruda.kernels.skeletons.streams import scalar_input


class _Operands:
    """Gives a node's views and numbers their stand-ins. Only a view that is written shares one with its equals."""

    def __init__(self, written: Sequence[Ref]) -> None:
        self._written = written
        self.views: list[Ref] = []
        self.stand_ins: list[Ref] = []
        self.scalars: list[Scalar] = []
        self.key: list[Hashable] = []

    def __call__(self, x: Any) -> Any:
        if isinstance(x, Scalar):
            self.key.append(x.dtype.name)
            self.scalars.append(x)
            return Scalar(x.dtype, len(self.scalars) - 1)
        if x in self._written and x in self.views:
            self.key.append(self.views.index(x))
            return self.stand_ins[self.views.index(x)]
        self.key.append(x.layout)
        self.views.append(x)
        self.stand_ins.append(Ref.new(x.layout))
        return self.stand_ins[-1]


def parts_of(returned: Any) -> list[Any]:
    """What an operator's body has returned, as a list."""
    return list(returned) if isinstance(returned, tuple | list) and not isinstance(returned, Metadata) else [returned]


def _finish(builder: Builder, operands: _Operands, returned: Any) -> Plan:
    refs = [x for x in parts_of(returned) if isinstance(x, Ref)]
    # A table is shared, and a result may be written.
    return builder.finish(operands.stand_ins, [x if x.array.data is None else copied(builder, x) for x in refs])


class _NotedMap(NamedTuple):
    formula: Any
    outputs: Sequence[Ref]
    inputs: Sequence[Any]


class _NotedBoxes(NamedTuple):
    out: Ref
    spans: Sequence[Sequence[range]]
    inputs: Sequence[Any]


class _Probe(Builder):
    """A dry builder: it keeps the maps and the calls that it is given, and only notes that there is anything else."""

    is_dry = True

    def __init__(self, runtime: Runtime, name: str) -> None:
        super().__init__(runtime, name)
        self.steps: list[_NotedMap | _NotedBoxes | Apply] = []
        self.checks: list[Ref] = []
        self.launches: list[dict[str, Any]] = []
        self.is_opaque = self.has_skipped = False

    @property
    def is_assembly(self) -> bool:
        return not self.is_opaque and [*map(type, self.steps)] == [_NotedBoxes]

    def launch(self, *_: Any, **arguments: Any) -> None:
        self.is_opaque = True
        self.launches.append(arguments)

    def skip(self, *_: Any) -> None:
        self.is_opaque = self.has_skipped = True

    map_tensors = skip

    def slices(self, *_: Any, **__: Any) -> Iterator[tuple[range, Scalar]]:
        self.is_opaque = True
        return super().slices(*_, **__)

    def check(self, *_: Any, **__: Any) -> Ref:
        self.is_opaque = True
        self.checks.append(super().check(*_, **__))
        return self.checks[-1]

    def fork(self) -> Builder:
        return self

    def note_map(self, formula: Any, outputs: Sequence[Ref], inputs: Sequence[Any]) -> None:
        # A formula that brings run-time arguments of its own has operands which no pass would see.
        self.is_opaque |= any(isinstance(x, Value | Pointer) for x in leaves(formula))
        if outputs[0].size:
            self.steps.append(_NotedMap(formula, outputs, inputs))

    def note_boxes(self, out: Ref, boxes: Sequence[tuple[Sequence[range], Any]]) -> None:
        self.steps.append(_NotedBoxes(out, *zip(*boxes, strict=True)))

    def note_call(self, operator: Any, arguments: dict[str, Any]) -> list[Ref]:
        _, call, _ = outline(self.runtime, Apply(operator, arguments, is_fixed=False))
        assert not call.has_checks
        self.steps.append(call)
        return list(call.results)


class _Outline(NamedTuple):
    plan: Plan
    returned: Any
    probe: _Probe


def _map_node(node: Apply, rename: Renaming, formula: Any, outputs: Sequence[Ref], inputs: Sequence[Any]) -> Map:
    def leaf(x: Any) -> Expression:
        if isinstance(x, Position):
            return canonical(Ref.of(POSITIONS, Metadata(outputs[0].shape, x.strides, 0, x.dtype)))
        return canonical(rename.ref(x)) if isinstance(x, Ref) else rename.scalar(x)

    operands, dtypes = tuple(map(leaf, inputs)), tuple(x.dtype for x in outputs)
    is_copy = formula is unchanged and dtypes == (operands[0].dtype,)
    values = operands if is_copy else tuple(Term(formula, operands, dtypes, at) for at in range(len(dtypes)))
    return Map(node.names, tuple(canonical(rename.ref(x)) for x in outputs), values, node.is_fixed)


def _step_node(node: Apply, rename: Renaming, step: _NotedMap | Apply) -> Node:
    if isinstance(step, _NotedMap):
        return _map_node(node, rename, *step)
    arguments = step.arguments_with(lambda x: rename.ref(x) if isinstance(x, Ref) else rename.scalar(x))
    results = tuple(map(rename.ref, step.results))
    return Apply(step.operator, arguments, results, is_fixed=node.is_fixed, caller=node.caller)


def _outlined(runtime: Runtime, node: Apply) -> tuple[_Outline, Renaming]:
    operands = _Operands(node.updated)
    arguments = node.arguments_with(operands)
    key = node.is_fixed and (_Outline, runtime, node.form, *operands.key)
    if (found := plans.get(key)) is None:
        probe = _Probe(runtime, node.operator.name)
        with untraced():
            returned = node.operator.emit(probe, **arguments)
        found = _Outline(_finish(probe, operands, returned), returned, probe)
        if key:
            plans.add(key, found, found.plan)
    return found, Renaming(found.plan.inputs, operands.views, operands.scalars)


def outline(runtime: Runtime, node: Apply) -> tuple[list[Node], Apply, Any]:
    """For a call that has no results yet: the nodes that do its work, the call with its results, and what it returns.

    The views in the last are not the graph's; they only show where the results go. The nodes are the body's maps, and
    the calls that it keeps apart, if it adds nothing else. Otherwise they are the call itself.
    """
    found, rename = _outlined(runtime, node)
    results, checks = tuple(map(rename.ref, found.plan.results)), [x.array.check for x in found.probe.checks]
    spoiled = tuple(rename.ref(Ref.of(array)) for check in checks if check for array in check.spoils)
    call = dataclasses.replace(
        node, results=results, has_checks=bool(checks), spoiled=spoiled, is_assembly=found.probe.is_assembly
    )
    steps = [x for x in found.probe.steps if not isinstance(x, _NotedBoxes)]
    is_whole = found.probe.is_opaque or len(steps) < len(found.probe.steps)
    return [call] if is_whole else [_step_node(node, rename, x) for x in steps], call, found.returned


def opened(runtime: Runtime, node: Apply) -> Piecewise | None:
    """The call as a piecewise map, if all that it does is to assemble its result."""
    if not node.is_assembly or node.prologue or node.epilogue:
        return None
    found, rename = _outlined(runtime, node)
    step = found.probe.steps[0]
    if not (found.probe.is_assembly and isinstance(step, _NotedBoxes)) or len(node.made) != 1:
        return None
    if [x.array for x in found.plan.results] != [step.out.array]:
        return None
    rename.assign(step.out.array, node.made[0].array)
    pieces = (
        Piece(
            tuple(spans), _map_node(node, rename, unchanged, [narrow(step.out, range(len(spans)), spans)], [x]).values
        )
        for spans, x in zip(step.spans, step.inputs, strict=True)
    )
    return Piecewise(node.names, (canonical(rename.ref(step.out)),), tuple(pieces), node.is_fixed)


def _shifted(position: Value, offset: Value) -> Value:
    return position + offset


def _from_zero(x: Ref) -> Expression:
    """A kernel's positions start at 0."""
    if x.array is not POSITIONS or not x.offset:
        return x
    return Term(_shifted, (x._replace(offset=0), Scalar.of(x.offset, x.dtype)), (x.dtype,))


def _map_body(node: Map, operands: _Operands) -> tuple[Callable[[Builder], Any], Hashable]:
    has_positions = len(node.flat.views) > len(node.reads)
    chain, views, scalars = flattened(substituted(node.values, _from_zero)) if has_positions else node.flat
    outputs = [operands(x) for x in node.writes]
    inputs: list[Any] = [Position(x.strides, x.dtype) if x.array is POSITIONS else operands(x) for x in views]
    inputs += map(operands, scalars)
    key = chain.key, len(outputs), *((at, x) for at, x in enumerate(inputs) if isinstance(x, Position))
    if node.copied is not None:
        return lambda plan: emit_copy(plan, outputs[0], inputs[0]), key
    return lambda plan: emit_map(plan, chain, outputs, inputs), key


def _leading_view(prologue: Map) -> Ref | None:
    """It decides how a skeleton walks: one that is read just as the prologue's result would be, or else the largest."""
    (out,) = prologue.writes
    alike = next((x for x in prologue.reads if x.dtype == out.dtype and same_steps(x, out)), None)
    return alike or max(prologue.reads, key=lambda x: (unbroadcast(x).size, [*map(bool, x.strides)]), default=None)


def _computed(prologue: Map, operands: _Operands) -> tuple[Ref, Hashable]:
    """The stand-in for the operand that a prologue writes."""
    (out,), lead = prologue.writes, _leading_view(prologue)
    assert lead is not None
    # As an operand of a further step, a half is rounded.
    chain, views, scalars = flattened([Term(unchanged, prologue.values, (out.dtype,))], first=[lead])
    formula = dataclasses.replace(chain, bound=tuple(scalar_input(operands(x)) for x in scalars))
    array = Array(Metadata(*out._replace(offset=0)), computed=Computed(formula, tuple(map(operands, views))))
    return Ref.of(array), chain.key


def _arguments(node: Apply, operands: _Operands) -> tuple[dict[str, Any], Hashable]:
    if node.prologue is None:
        return node.arguments_with(operands), None
    (computed, key), array = _computed(node.prologue, operands), node.prologue.writes[0].array
    position = [x.array for x in node.operands].index(array)
    arguments = node.arguments_with(
        lambda x: computed._replace(strides=x.strides) if isinstance(x, Ref) and x.array is array else operands(x)
    )
    return arguments, (key, position, node.operands[position].layout)


def takes_prologue(runtime: Runtime, node: Apply) -> bool:
    """Whether the operand that the prologue writes is read only by skeletons that compute it, and in one launch."""
    if node.prologue is None or _leading_view(node.prologue) is None:
        return False
    operands, probe = _Operands(node.updated), _Probe(runtime, node.operator.name)
    with untraced():
        returned = node.operator.emit(probe, **_arguments(node, operands)[0])
    pointers = [[ref_of(x) for x in leaves(list(each.values())) if isinstance(x, Pointer)] for each in probe.launches]
    noted = [step.operands if isinstance(step, Apply) else step.inputs for step in probe.steps]
    views = (*parts_of(returned), *itertools.chain(*noted, *pointers))
    if probe.has_skipped or any(isinstance(x, Ref) and x.array.computed for x in views):
        return False
    return sum(any(x.array is operands.stand_ins[0].array for x in each) for each in pointers) == 1


def _apply_body(node: Apply, operands: _Operands) -> tuple[Callable[[Builder], Any], Hashable]:
    (arguments, before), key = _arguments(node, operands), None
    if node.epilogue is not None:
        chain, (_, *views), scalars = flattened(node.epilogue.values, first=[canonical(node.results[0])])
        formula = dataclasses.replace(chain, bound=tuple(scalar_input(operands(x)) for x in scalars))
        fused = FusedMap(formula, tuple(map(operands, views)), node.epilogue.writes[0].dtype)
        arguments[str(epilogue_parameter(node.operator.emit))], key = fused, (chain.key, fused.dtype)
    return lambda plan: node.operator.emit(plan, **arguments), (node.is_fixed and node.form, before, key)


def emit_node(builder: Builder, node: Map | Apply) -> None:
    """Add the launches of a node, on the graph's arrays."""
    is_map = isinstance(node, Map)
    operands = _Operands(node.writes if isinstance(node, Map) else node.updated)
    body, form = _map_body(node, operands) if isinstance(node, Map) else _apply_body(node, operands)
    steady = [not is_map and builder.is_steady(x) for x in operands.views]
    key = node.is_fixed and (Plan, builder.runtime, builder.runtime.limits, form, *operands.key, *steady)
    if (found := plans.get(key)) is None:
        own = Builder(builder.runtime, node.names[0] if isinstance(node, Map) else node.operator.name)
        own._steady = {x.array for x, is_steady in zip(operands.stand_ins, steady, strict=True) if is_steady}
        with untraced():
            # The body stays beside the plan, since the key has only the ids of its formulas.
            found = _finish(own, operands, body(own)), body
        if key:
            plans.add(key, found, found[0])
    plan: Plan = found[0]
    rename = Renaming(plan.inputs, operands.views, operands.scalars, "" if isinstance(node, Map) else node.caller)
    results = () if isinstance(node, Map) else node.epilogue.writes if node.epilogue else node.results
    for inner, outer in zip(plan.results, results, strict=True):
        if inner.array not in plan.inputs:
            assert same_steps(inner, outer), "an operator's layouts must not depend on the builder"
            rename.assign(inner.array, outer.array)
    builder.include(plan, rename)
