"""What rewritten control flow calls: take a branch on a Python value, or record one on a device value.

A run-time region is traced once. Names that it assigns become device variables; any other change to
Python's state would happen once instead of once per trip, and is refused.
"""

from __future__ import annotations

import builtins
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from types import TracebackType
from typing import Any, NoReturn, cast

from ruda.core import KernelError
from ruda.core.dtypes import bool_
from ruda.kernels._ir import EFFECTS, Block, Node, Type, walk
from ruda.kernels.dsl._fingerprint import contents
from ruda.kernels.dsl._memory import Pointer, RegisterTile
from ruda.kernels.dsl._structs import map_leaves, members, rebuild
from ruda.kernels.dsl._trace import current
from ruda.kernels.dsl._values import Value, common_type, convert, is_nonnegative, known, own_type

Scope = dict[str, Any]
_NUMBERS = (Value, int, float)


def unrolled(*bounds: int) -> range:
    """`range` at compile time: the loop's body is traced once for each Python int."""
    if not all(isinstance(bound, int) for bound in bounds):
        raise KernelError(f"unrolled() needs Python ints, got {bounds}; use range() for a run-time loop")
    return range(*bounds)


class _Jump(BaseException):
    """Skips the rest of a run-time block after its break, continue or return was recorded."""


class Unusable:
    """What a name holds after a run-time region if it has no one value there."""

    __slots__ = ("_reason",)

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def refuse(self) -> str:
        return self._reason

    def _fail(self, *_: Any, **__: Any) -> NoReturn:
        raise KernelError(self._reason)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._fail()


for _op in "add sub mul truediv floordiv mod pow and or xor lshift rshift".split():  # noqa: SIM905
    setattr(Unusable, f"__{_op}__", Unusable._fail)
    setattr(Unusable, f"__r{_op}__", Unusable._fail)
for _op in "lt le gt ge eq ne neg abs invert bool index iter call getitem setitem".split():  # noqa: SIM905
    setattr(Unusable, f"__{_op}__", Unusable._fail)


def _unset(name: str) -> Unusable:
    return Unusable(f"`{name}` is set only inside a run-time branch or loop; give it a value before that")


def named(value: Any, name: str) -> Any:
    """Let generated code use the name that `value` is assigned to."""
    if isinstance(value, Value | Pointer):
        value._node.name = value._node.name or name
    elif isinstance(value, RegisterTile):
        value._call(name)
    elif isinstance(value, tuple | list):
        for position, part in enumerate(value):
            named(part, f"{name}_{position}")
    return value


def _truth(test: Any) -> Value | bool:
    if not isinstance(test, Value):
        return bool(test)
    if test.lanes != 1:
        raise KernelError(f"a condition must be a scalar, not {test._node.type}; use where(), & and |")
    return test.astype(bool_) if known(test) is None else bool(known(test))


def _shared_type(options: Sequence[Any]) -> Type | None:
    """The type of a variable that could hold any of `options`."""
    if all(isinstance(option, Pointer) for option in options):
        return options[0]._node.type if len({option._node.type for option in options}) == 1 else None
    if all(isinstance(option, _NUMBERS) for option in options):
        lanes = {own_type(option).lanes for option in options} - {1}
        return common_type(*options) if len(lanes) <= 1 else None
    return None


def _node(value: Any, type: Type) -> Node:
    return value._node if isinstance(value, Pointer) else convert(value, type)._node


def _home(value: Any) -> Block | None:
    return value._node.home if isinstance(value, Value | Pointer) else None


def _read(variable: Node) -> Value | Pointer:
    node = current().emit("read", variable.type, variable, nonnegative=variable.nonnegative)
    return Pointer(node) if variable.type.space else Value(node)


def _alike(a: Any, b: Any) -> bool:
    """Whether two containers have parts that correspond."""
    return type(a) is type(b) and (members(a) or {}).keys() == (members(b) or {}).keys()


def _merge(name: str, exits: Sequence[tuple[Block, Any]], reads: list[Node]) -> Any:
    """One value for what several blocks end with. The caller puts `reads` after those blocks."""
    trace, options = current(), [option for _, option in exits]
    first = options[0]
    parts = members(first)
    if parts is not None and all(_alike(first, option) for option in options):
        each = [(block, members(option) or {}) for block, option in exits]
        return rebuild(first, [_merge(f"{name}_{k}", [(b, o[k]) for b, o in each], reads) for k in parts])
    home = _home(first)
    plain = isinstance(first, int | float | str)
    if (home is None or home.open) and all(o is first or (plain and repr(o) == repr(first)) for o in options):
        return first
    type = _shared_type(options)
    if type is None:
        spoiled = [option for option in options if isinstance(option, Unusable)]
        shown = " or ".join(map(repr, options))
        return spoiled[0] if spoiled else Unusable(f"`{name}` is {shown}, depending on a run-time condition")
    variable = trace.emit("variable", type)
    variable.name, variable.nonnegative = name, type.space is None
    for block, option in exits:
        # A return may be nested deeper than the block that computed its value.
        with trace.inside(_home(option) or block), trace.inside(block):
            node = _node(option, type)
            variable.nonnegative &= node.nonnegative
            trace.effect("assign", variable, node)
    reads.append(Node("read", type, (variable,), nonnegative=variable.nonnegative))
    return Pointer(reads[-1]) if type.space else Value(reads[-1])


class Call:
    """One inlined call of a device function, or the kernel itself."""

    def __init__(self) -> None:
        self.regions: list[_Region] = []
        self.exits: list[tuple[Block, Any]] = []

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        trace = current()
        block, start = trace.block, len(trace.block.nodes)
        trace.calls.append(self)
        try:
            result = function(*args, **kwargs)
            ends = True
        except _Jump:
            result, ends = None, False
        finally:
            trace.calls.pop()
        if not trace.calls and result is not None:
            raise KernelError("a kernel cannot return a value; store it through a pointer")
        if not self.exits:
            return result
        scope = Node("scope", blocks=(Block(block.nodes[start:]),))
        del block.nodes[start:]
        for node in scope.blocks[0].nodes:
            node.home = scope.blocks[0]
        reads: list[Node] = []
        result = _merge("result", self.exits + [(scope.blocks[0], result)] * ends, reads)
        for exit, _ in self.exits:
            exit.nodes.append(Node("jump", attr=("leave", scope)))
        for node in (scope, *reads):
            trace.append(node)
        return result


def returning(value: Any = None) -> Any:
    trace = current()
    call = trace.calls[-1]
    if len(trace.calls) == 1 and value is not None:
        raise KernelError("a kernel cannot return a value; store it through a pointer")
    if not any(region.at_run_time for region in call.regions):
        return value
    if len(trace.calls) == 1:
        trace.effect("jump", attr=("return", None))
    else:
        call.exits.append((trace.block, value))
    raise _Jump


def nested(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a function that is defined inside device code."""
    return lambda *args, **kwargs: Call().run(function, args, kwargs)


class _Region:
    """The body of an `if` or a loop. Rewritten code runs it inside `with region:`."""

    at_run_time = False

    def _begin(self, assigned: tuple[str, ...], used: tuple[str, ...], scope: Scope) -> None:
        self.at_run_time = True
        self._assigned = assigned
        self._before = self._values(scope)
        outer = sys._getframe(2).f_globals
        found = {name: scope.get(name, outer.get(name)) for name in used}
        self._watched = [(name, data, contents(data)) for name, data in found.items()]

    def _values(self, scope: Scope) -> tuple[Any, ...]:
        return tuple(scope[name] if name in scope else _unset(name) for name in self._assigned)

    def _check_unchanged(self) -> None:
        for name, data, before in self._watched:
            if contents(data) != before:
                raise KernelError(
                    f"the Python object `{name}` is changed inside this run-time block, which Python runs only "
                    "once; rebind a name, use a RegisterTile, or make the loop unrolled()"
                )

    def _block(self) -> Block:
        raise NotImplementedError

    def __enter__(self) -> None:
        trace = current()
        trace.calls[-1].regions.append(self)
        self._stack = ExitStack()
        if self.at_run_time:
            self._stack.enter_context(trace.inside(self._block()))

    def __exit__(self, kind: type[BaseException] | None, *_: BaseException | TracebackType | None) -> bool:
        self._stack.close()
        current().calls[-1].regions.pop()
        if self.at_run_time and kind in (None, _Jump):
            self._check_unchanged()
        return self.at_run_time and kind is _Jump


class Branch(_Region):
    def __init__(self, test: Any, assigned: tuple[str, ...], used: tuple[str, ...], scope: Scope) -> None:
        self._condition = _truth(test)
        if isinstance(self._condition, Value):
            self._begin(assigned, used, scope)
            self._arms: list[Block] = []
            self._exits: list[tuple[Block, tuple[Any, ...]]] = []

    def takes(self, arm: bool) -> bool:
        return self.at_run_time or self._condition is arm

    def _block(self) -> Block:
        self._arms.append(Block())
        return self._arms[-1]

    def entry_values(self) -> tuple[Any, ...]:
        return self._before

    def leave(self, scope: Scope) -> None:
        if self.at_run_time:
            self._exits.append((current().block, self._values(scope)))

    def results(self) -> tuple[Any, ...]:
        assert isinstance(self._condition, Value)
        trace = current()
        reads: list[Node] = []
        merged = tuple(
            _merge(name, [(block, values[position]) for block, values in self._exits], reads)
            for position, name in enumerate(self._assigned if self._exits else ())
        )
        trace.effect("if", self._condition._node, blocks=tuple(self._arms))
        if not self._exits:
            raise _Jump
        for node in reads:
            trace.append(node)
        return merged


class RunTimeRange:
    """What `range(...)` means at the head of a `for` in device code."""

    def __init__(self, *bounds: Any, unroll: bool | None = None) -> None:
        self.unroll = unroll
        if not 1 <= len(bounds) <= 3:
            raise KernelError(f"range() takes 1 to 3 arguments, got {len(bounds)}")
        start, stop, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3]
        self.type = common_type(start, stop, step, 0)
        if self.type.dtype.kind not in "iu" or self.type.lanes != 1:
            raise KernelError(f"range() needs scalar integers, not {self.type}")
        if self.type.dtype.itemsize < 4:
            self.type = own_type(0)
        self.bounds = [convert(bound, self.type) for bound in (start, stop, step)]
        if known(self.bounds[2]) == 0:
            raise KernelError("the step of range() cannot be zero")


def compiler_unrolled(count: int) -> Iterable[Value]:
    """A run-time loop that a GPU's compiler unrolls. It is traced once, and stays a loop on a CPU."""
    return cast(Iterable[Value], RunTimeRange(count, unroll=True))


def rolled(*bounds: Value | int, strictly: bool = True) -> Iterable[Value]:
    """A run-time loop. If `strictly`, no compiler unrolls it, and so fills registers with the loads of many trips."""
    return cast(Iterable[Value], RunTimeRange(*bounds, unroll=False if strictly else None))


def unrolled_if_known(count: Value | int) -> Iterable[Value | int]:
    """`unrolled(count)` for a Python int, and a run-time loop for a device value."""
    return range(count) if isinstance(count, int) else cast(Iterable[Value], RunTimeRange(count))


def iterable(function: Any, *args: Any) -> Any:
    return RunTimeRange(*args) if function is builtins.range else function(*args)


def length(function: Any) -> Any:
    """What `len` means in device code. Python's own cannot give a device value."""
    if function is not len:
        return function
    return lambda x: x.shape[0] if isinstance(x, Pointer) and x.ndim else len(x)


def subscripted_twice(data: Any) -> Any:
    """Refuse `x[i][j]`, which would take a lane of the element at the flat index `i`."""
    axes = current().axes.get(data._node) if isinstance(data, Pointer) else None
    if axes is not None and len(axes.shape) > 1:
        raise KernelError("one index gives an element and not a row; write `x[i, j]` in place of `x[i][j]`")
    return data


FOREVER = object()


class _Carried:
    """A name, or a part of one, that a run-time loop hands from one trip to the next."""

    def __init__(self, name: str, initial: Any) -> None:
        self.name, self.initial = name, initial
        self.type = initial._node.type if isinstance(initial, Pointer) else own_type(initial)

    def declare(self) -> None:
        self.variable = current().emit("variable", self.type, _node(self.initial, self.type))
        self.variable.name = self.name


class Loop(_Region):
    def __init__(self, items: Any, assigned: tuple[str, ...], used: tuple[str, ...], scope: Scope) -> None:
        self._items = items
        if items is FOREVER or isinstance(items, RunTimeRange):
            self._begin(assigned, used, scope)

    def __iter__(self) -> Iterator[Any]:
        return self._trace_body() if self.at_run_time else iter(self._items)

    def _trace_body(self) -> Iterator[Any]:
        trace = current()
        self._carried: list[_Carried] = []
        self._templates = [map_leaves(self._carry, *pair) for pair in zip(self._before, self._assigned, strict=True)]
        nodes, arrays, exits = len(trace.block.nodes), len(trace.locals), len(trace.calls[-1].exits)
        self._widened = True
        while self._widened:
            # `total = 0` learns its type from what the body adds to it, and the body is then traced again.
            del trace.block.nodes[nodes:], trace.locals[arrays:], trace.calls[-1].exits[exits:]
            self._widened, self._body = False, Block()
            self._conflicts: dict[int, str] = {}
            for carried in self._carried:
                carried.declare()
            if self._items is FOREVER:
                self._node = Node("forever", blocks=(self._body,))
                yield None
            else:
                start, stop, step = self._items.bounds
                descending = known(step) < 0 if known(step) is not None else None
                if is_nonnegative(step):
                    descending = False
                counter = Node("counter", self._items.type, home=self._body)
                counter.nonnegative = is_nonnegative(start) and descending is False
                bounds = (start._node, stop._node, step._node)
                self._node = Node(
                    "for", args=bounds, attr=(counter, descending, self._items.unroll), blocks=(self._body,)
                )
                yield Value(counter)
        trace.append(self._node)

    def _carry(self, leaf: Any, name: str) -> Any:
        if not isinstance(leaf, (*_NUMBERS, Pointer)):
            return leaf
        home = _home(leaf)
        if home is not None and not home.open:
            return _unset(name)
        self._carried.append(_Carried(name, leaf))
        return self._carried[-1]

    def _block(self) -> Block:
        return self._body

    def _current(self) -> list[Any]:
        def read(leaf: Any, _: str) -> Any:
            return _read(leaf.variable) if isinstance(leaf, _Carried) else leaf

        return [map_leaves(read, template, "") for template in self._templates]

    def entry_values(self) -> tuple[Any, ...]:
        with current().inside(self._body):
            return tuple(self._current())

    def _hand_over(self, position: int, template: Any, value: Any) -> None:
        parts, name = members(template), self._assigned[position]
        if parts is not None and _alike(template, value):
            for old, new in zip(parts.values(), (members(value) or {}).values(), strict=True):
                self._hand_over(position, old, new)
        elif isinstance(template, _Carried):
            holder = template.variable
            type = _shared_type([Pointer(holder) if holder.type.space else Value(holder), value])
            if type is None:
                self._conflicts[position] = f"`{name}` changes from {holder.type} to {value!r} in a run-time loop"
            elif type != holder.type:
                template.type, self._widened = type, True
            else:
                current().effect("assign", holder, _node(value, type))
        elif value is not template and not isinstance(template, Unusable):
            self._conflicts[position] = f"`{name}` changes from {template!r} to {value!r} in a run-time loop"

    def leave(self, scope: Scope) -> None:
        if self.at_run_time:
            for position, value in enumerate(self._values(scope)):
                self._hand_over(position, self._templates[position], value)

    def jump(self, kind: str, scope: Scope) -> bool:
        """Record a break or a continue, or return True if Python should carry it out."""
        trace = current()
        if self.at_run_time:
            self.leave(scope)
            trace.effect("jump", attr=(kind, self._node))
            raise _Jump
        regions = trace.calls[-1].regions
        if any(region.at_run_time for region in regions[regions.index(self) :]):
            raise KernelError(f"an unrolled loop cannot {kind} on a run-time condition; loop over range()")
        return True

    def results(self, live: tuple[str, ...]) -> tuple[Any, ...]:
        """The names after the loop. `live` are those that the body may read before it sets them."""
        if self._items is FOREVER and not any(n.attr == ("break", self._node) for n in _jumps(self._body)):
            raise _Jump
        values = self._current()
        for position, reason in self._conflicts.items():
            if self._assigned[position] in live:
                raise KernelError(f"{reason}, but only numbers and pointers of one type can be carried")
            values[position] = Unusable(reason)
        return tuple(values)


def _jumps(block: Block) -> Iterator[Node]:
    return (node for node in walk(block) if node.op == "jump")


def choose(test: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """`then() if test else otherwise()`. Only the chosen side reads memory or divides."""
    condition, trace = _truth(test), current()
    if not isinstance(condition, Value):
        return then() if condition else otherwise()
    exits = []
    for side in (then, otherwise):
        with trace.inside(Block()) as block:
            exits.append((block, side()))
    options = [option for _, option in exits]
    type = _shared_type(options)
    inner = [node for block, _ in exits for node in block.nodes]
    if type is not None and not any(node.op in EFFECTS or node.op in ("load", "div", "rem") for node in inner):
        for node in inner:
            trace.append(node)
        chosen = trace.emit("select", type, condition._node, *(_node(option, type) for option in options))
        return Pointer(chosen) if type.space else Value(chosen)
    reads: list[Node] = []
    result = _merge("choice", exits, reads)
    if isinstance(result, Unusable):
        raise KernelError(f"a run-time condition cannot choose between {options[0]!r} and {options[1]!r}")
    trace.effect("if", condition._node, blocks=tuple(block for block, _ in exits))
    for node in reads:
        trace.append(node)
    return result


def both(left: Any, right: Callable[[], Any]) -> Any:
    is_flag = isinstance(left, Value) and left.dtype == bool_
    return choose(left, right, lambda: False if is_flag else left)


def either(left: Any, right: Callable[[], Any]) -> Any:
    is_flag = isinstance(left, Value) and left.dtype == bool_
    return choose(left, lambda: True if is_flag else left, right)


def negate(test: Any) -> Any:
    condition = _truth(test)
    return ~condition if isinstance(condition, Value) else not condition
