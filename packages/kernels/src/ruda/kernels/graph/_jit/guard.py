"""Checks on Python's objects, compiled into one function, since every call of a jitted function makes them all."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from ruda.kernels.dsl._fingerprint import OpaqueError, fingerprint

MISSING = object()


def _is_same(a: Any, b: Any) -> bool:
    try:
        return a is b or (type(a) is type(b) and fingerprint(a) == fingerprint(b))
    except OpaqueError:
        return False


def _are_same(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(_is_same, a, b)))


def cell_contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


class Guard:
    """Statements about what can be reached from a list of objects, `roots`.

    They follow the same paths at each call, so they hold no container and no instance, and keep no tensor alive.
    """

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._scope: dict[str, Any] = {"missing": MISSING, "is_same": _is_same, "are_same": _are_same}
        self._scope["cell_contents"] = cell_contents
        self.array_bytes = 0
        self.tensors: list[weakref.ref[Any]] = []

    def __len__(self) -> int:
        return len(self._lines)

    def truncate(self, length: int) -> None:
        del self._lines[length:]

    def constant(self, value: Any) -> str:
        name = f"c{len(self._scope)}"
        self._scope[name] = value
        return name

    def variable(self, expression: str) -> str:
        name = f"v{len(self._lines)}"
        self._lines.append(f"{name} = {expression}")
        return name

    def require(self, condition: str, label: str) -> None:
        self._lines.append(f"if not ({condition}): return {label!r}")

    def require_object(self, expression: str, target: Any, label: str) -> None:
        self.require(f"{expression} is {self.constant(target)}", label)

    def require_value(self, expression: str, value: Any, label: str) -> None:
        name = self.constant(value)
        self.require(f"(v := {expression}) is {name} or is_same(v, {name})", label)

    def require_values(self, expression: str, values: Sequence[Any], label: str) -> None:
        is_text = all(type(x) is str for x in values)
        name = self.constant(tuple(values))
        self.require(f"{expression} == {name}" if is_text else f"are_same({expression}, {name})", label)

    def require_tensor(self, expression: str, tensor: Any, label: str) -> None:
        self.tensors.append(weakref.ref(tensor))
        self.require(f"{expression} is {self.constant(self.tensors[-1])}() is not None", label)

    def compiled(self) -> Callable[[Sequence[Any]], str | None]:
        """A function of the roots, which gives the label of the first statement that fails, or else None."""
        body = "".join(f"        {line}\n" for line in self._lines)
        source = f"def changed(roots):\n    try:\n{body}    except Exception:\n        return 'what it captures'"
        exec(compile(source, "<guard>", "exec"), self._scope)
        return self._scope.pop("changed")  # type: ignore[no-any-return]
