"""Stops a traced function just before a line that it must not run. A branch that is not taken may then hold one."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable, Collection
from typing import Any, TypeAlias, TypeVar

R = TypeVar("R")
# The name of a file, and a number in it.
Line: TypeAlias = tuple[str, int]


class Tripped(BaseException):
    """It is no `Exception`, so that the function's own handlers let it through."""

    def __init__(self, line: Line) -> None:
        self.line = line


def call_unless_at(lines: Collection[Line], function: Callable[[], R]) -> R:
    """Call `function`, but raise `Tripped` if this thread comes to one of `lines`."""
    if not lines:
        return function()
    files, reached = {file for file, _ in lines}, []

    def on_event(frame: types.FrameType, event: str, _: Any) -> Any:
        file = frame.f_code.co_filename
        if event == "line" and (file, frame.f_lineno) in lines:
            reached.append((file, frame.f_lineno))
            raise Tripped(reached[0])
        return on_event if file in files else None

    previous = sys.gettrace()
    try:
        sys.settrace(on_event)
        return function()
    finally:
        sys.settrace(previous)
        if reached:  # Even if the function has swallowed it.
            raise Tripped(reached[0])
