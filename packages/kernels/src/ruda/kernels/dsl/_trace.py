"""The state of the trace in progress, and errors that point at the user's line."""

from __future__ import annotations

import linecache
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ruda.core import KernelError
from ruda.core.dtypes import DType, float32, float64
from ruda.kernels._ir import ACCESSES, Block, Node, Triple, Type
from ruda.kernels.dsl._advice import advice

_LANGUAGE = (os.path.dirname(__file__) + os.sep, os.path.dirname(sys.modules["ruda.core"].__file__ or ""))
_SINGLE = Type(float32)


class Location(NamedTuple):
    file: str
    line: int
    function: str

    def error(self, message: str) -> KernelError:
        text = linecache.getline(self.file, self.line).strip()
        shown = f"\n    {text}" if text else ""
        return _LocatedError(f"{self.file}:{self.line}, in {self.function}: {message}{shown}")


class _LocatedError(KernelError):
    """A KernelError that already names its line."""


_LocatedError.__name__ = _LocatedError.__qualname__ = "KernelError"


def is_ours(scope: dict[str, Any]) -> bool:
    """Whether these are the globals of one of ruda's modules."""
    return str(scope.get("__name__")).startswith("ruda.")


def _innermost(frames: Iterator[tuple[Any, int]]) -> Location | None:
    """The first frame, going outwards, that is neither the language itself nor a library it called."""
    for frame, line in frames:
        file = frame.f_code.co_filename
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if not file.startswith(_LANGUAGE) and package != "numpy" and package not in sys.stdlib_module_names:
            return Location(file, line, frame.f_code.co_name)
    return None


def here() -> Location:
    return _innermost(traceback.walk_stack(sys._getframe())) or Location("<unknown>", 0, "<unknown>")


class Axes(NamedTuple):
    """The sizes and strides of an array: device values for an argument, and Python ints for a local array.

    If it `is_raw`, the kernel has declared that it applies the strides to a single index itself.
    """

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    is_raw: bool = False


class Trace:
    """Collects the operations of one kernel.

    `float_type` is that of Python's floats until they meet another. A kernel that `has_doubles` holds them as weak
    doubles, and any other as float32, so that it needs no float64.

    Only a user's kernel has `sites`, the line of each access to memory, and `axes` for its arrays.
    """

    def __init__(self, group: Triple, index_type: DType, has_doubles: bool) -> None:
        self.float_type = Type(float64, weak=True) if has_doubles else _SINGLE
        self.group = group
        self.index_type = index_type
        self.block = Block(open=True)
        self.locals: list[Node] = []
        self.calls: list[Any] = []
        self.sites: dict[Node, Location] | None = None
        self.axes: dict[Node, Axes] = {}
        self.uses_shapes = False

    def emit(self, op: str, type: Type, *args: Node, attr: Any = None, nonnegative: bool = False) -> Node:
        return self.append(Node(op, type, args, attr, nonnegative=nonnegative))

    def effect(self, op: str, *args: Node, attr: Any = None, blocks: tuple[Block, ...] = ()) -> Node:
        return self.append(Node(op, args=args, attr=attr, blocks=blocks))

    def append(self, node: Node) -> Node:
        for arg in node.args:
            if arg.home is not None and not arg.home.open:
                what = f"`{arg.name}`" if arg.name else "a device value"
                raise KernelError(f"{what} is used outside the block that computed it")
        if self.sites is not None and (node.op in ACCESSES or node.op == "instruction"):
            self.sites[node] = here()
        node.home = self.block
        self.block.nodes.append(node)
        return node

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        """Send operations to `block`, whose values can be used only meanwhile."""
        outer, was_open = self.block, block.open
        self.block, block.open = block, True
        try:
            yield block
        finally:
            self.block, block.open = outer, was_open


class _State(threading.local):
    trace: Trace | None = None


_state = _State()


def current() -> Trace:
    if _state.trace is None:
        raise KernelError("device code can only run inside a kernel or a formula")
    return _state.trace


def float_type() -> Type:
    """The type of a Python float that meets no other float."""
    return _SINGLE if _state.trace is None else _state.trace.float_type


@contextmanager
def tracing(group: Triple, index_type: DType, has_doubles: bool = False) -> Iterator[Trace]:
    """Run a trace. Whatever goes wrong in it becomes a KernelError at the user's line."""
    outer, trace = _state.trace, Trace(group, index_type, has_doubles)
    _state.trace, body = trace, trace.block
    try:
        yield trace
    except _LocatedError:
        raise
    except Exception as error:
        frames = list(traceback.walk_tb(error.__traceback__))[::-1]
        theirs = [(frame, line) for frame, line in frames if not is_ours(frame.f_globals)]
        location = _innermost(iter(theirs + frames)) or here()
        kind = "" if isinstance(error, KernelError) else f"{type(error).__name__}: "
        raise location.error(advice(error, location.file, location.line) or f"{kind}{error}") from error
    finally:
        _state.trace, body.open = outer, False
