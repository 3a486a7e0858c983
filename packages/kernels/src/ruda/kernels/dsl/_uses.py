"""The outer variables and the attributes that a function's bytecode names, and what it does with each."""

from __future__ import annotations

import dis
import enum
import functools
import re
import types
from collections.abc import Iterator, Mapping
from typing import NamedTuple


class Action(enum.Enum):
    READ = enum.auto()
    STORE = enum.auto()
    # Only to take an attribute of it.
    DOT = enum.auto()
    # Only as the class in an `isinstance`.
    TEST = enum.auto()
    # Only for the class of something that is no number, as in `type(self)` and `type(x)(...)`.
    CLASS_OF = enum.auto()
    # These three are whole statements, which read nothing out: `n += 1`, `counts[key] += 1` and `log.append(...)`.
    COUNT = enum.auto()
    COUNT_ITEM = enum.auto()
    APPEND = enum.auto()


class Use(NamedTuple):
    """`action` is done to the last of `attributes`, which are taken in turn from `root`.

    That is a cell by its position, a global by its name, or None for a value that the function has computed. With
    `is_import`, it is the name of a module, which is empty if the import is relative.
    """

    root: int | str | None
    attributes: tuple[str, ...]
    action: Action
    is_import: bool = False


# Each instruction is spelled as one letter, so that a statement is a regular expression.
_LETTERS = {
    **dict.fromkeys(("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF"), "g"),
    **dict.fromkeys(("LOAD_FROM_DICT_OR_GLOBALS", "LOAD_FROM_DICT_OR_DEREF"), "g"),
    **dict.fromkeys(("STORE_GLOBAL", "STORE_DEREF", "DELETE_GLOBAL", "DELETE_DEREF"), "G"),
    **dict.fromkeys(("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW"), "l"),
    **dict.fromkeys(("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"), "a"),
    **dict.fromkeys(("STORE_ATTR", "DELETE_ATTR"), "A"),
    **dict.fromkeys(("COMPARE_OP", "CONTAINS_OP"), "="),
    "IS_OP": "i",
    "COPY": "y",
    "SWAP": "w",
    "BINARY_SUBSCR": "x",
    "STORE_SUBSCR": "X",
    "CALL": "!",
    "IMPORT_NAME": "m",
    "MATCH_CLASS": "M",
    "BUILD_TUPLE": "t",
}
_UNSPELLED = frozenset(("EXTENDED_ARG", "PRECALL", "PUSH_NULL", "NOP", "NOT_TAKEN"))
_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")
_CHAIN = re.compile("ga*|a+|[GAmM=]")
_COUNT = re.compile(r"1\+(G|wA|[lg]A)")
_COUNT_ITEM = re.compile(r"[1csgl]yyx1\+wwX")
_COUNT_ITEM_AT_LENGTH = re.compile(r"[1cs]x1\+([gl]a*)[1cs]X")
_CALL_WITH_NAME = re.compile("[lg]a*s[1csgl]?!")
_TESTED = re.compile("[lg]a*([gat]+)!")
_CLASS_OF = re.compile("[lg]a*!a")
_COMPARED = re.compile("([lg]a*)?[i=]")


def _letter(step: dis.Instruction) -> str:
    if step.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
        return "s" if type(step.argval) is str else "1" if repr(step.argval) == "1" else "c"
    if step.opname == "BINARY_OP":
        return {"+": "+", "+=": "+", "[]": "x"}.get(step.argrepr, "?")
    return _LETTERS.get(step.opname, "?")


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """Without those that pytest puts in to report a failed `assert`, which look into everything."""
    is_planted = False
    for step in dis.get_instructions(code):
        is_planted |= step.opname == "LOAD_GLOBAL" and step.argval.startswith("@py")
        if not (is_planted or step.opname in _UNSPELLED):
            yield step
        is_planted &= step.opname != "RAISE_VARARGS"


class _Spelling:
    def __init__(self, code: types.CodeType) -> None:
        self._steps = list(_instructions(code))
        self._text = "".join(map(_letter, self._steps))
        self._tested: set[int] = set()
        self._counted: set[int] = set()

    def uses(self) -> Iterator[tuple[bool, Use, set[int]]]:
        """Each comes with whether its root is a cell, which is still given by its name, and with its lines."""
        for found in _CHAIN.finditer(self._text):
            chain = self._steps[found.start() : found.end()]
            lines = {step.positions.lineno for step in chain if step.positions and step.positions.lineno}
            for use in self._uses_of_chain(*found.span()):
                yield use.root is not None and "DEREF" in chain[0].opname, use, lines

    def _uses_of_chain(self, start: int, end: int) -> Iterator[Use]:
        steps, text = self._steps, self._text
        letter, names = text[start], [step.argval for step in steps[start:end]]
        if letter == "m":
            yield Use("" if steps[start - 2].argval else names[0], (), Action.READ, is_import=True)
        elif letter == "M":
            yield Use(None, ("__dict__",), Action.READ)
        elif letter == "=":
            if text[start - 1] not in "1cs" and steps[start].argval not in ("<", "<=", ">", ">="):
                yield Use(None, ("__eq__",), Action.READ)
        elif names[0] in ("getattr", "hasattr") and (call := _CALL_WITH_NAME.match(text, end)):
            yield Use(None, (steps[text.index("s", call.start())].argval,), Action.READ)
        elif start not in self._counted:
            action = Action.STORE if letter in "GA" else self._action(start, end)
            names = names[:-1] if action is Action.APPEND else names
            root = names.pop(0) if letter in "gG" else None
            yield Use(root, tuple(names), action)
            if action is Action.APPEND:
                yield Use(None, ("append",), Action.READ)

    def _action(self, start: int, end: int) -> Action:
        """What is done to the value that these instructions load."""
        steps, text, name = self._steps, self._text, self._steps[end - 1].argval
        if name == "isinstance" and (call := _TESTED.match(text, end)):
            self._tested.update(range(*call.span(1)))
        if (count := _COUNT.match(text, end)) and self._is_straight(count):
            store, owner = count.end() - 1, count.end() - 2
            is_same_owner = text[owner] not in "lg" or steps[owner].argval == steps[end - 2].argval
            if steps[store].argval == name and is_same_owner and (text[store] == "G") == (text[end - 1] == "g"):
                self._counted.add(store)
                return Action.COUNT
        if (count := _COUNT_ITEM.match(text, end)) and self._is_straight(count):
            return Action.COUNT_ITEM
        if (count := _COUNT_ITEM_AT_LENGTH.match(text, end)) and self._is_straight(count):
            first, last = count.span(1)
            if [x.argval for x in steps[first : last + 1]] == [x.argval for x in steps[end + first - last : end + 1]]:
                self._counted.add(first + (text[first] == "l"))
                return Action.COUNT_ITEM
        if name == "append" and end - start > 1:
            return Action.APPEND
        is_class_only = (
            _COMPARED.match(text, end) if name == "__class__" else name == "type" and _CLASS_OF.match(text, end)
        )
        if is_class_only or text.startswith(("ya", "A"), end) or (name == "__class__" and text[start] == "g"):
            return Action.DOT
        if name == "type" and ((steps[end].argval == "self" and text[end + 1] == "!") or self._calls_from(start) > 1):
            return Action.CLASS_OF
        return Action.TEST if start in self._tested else Action.READ

    def _calls_from(self, start: int) -> int:
        """How many calls begin, in the source, where an instruction does. Two do in `f(x)(y)`."""
        first, *others = (
            step.positions and (step.positions.lineno, step.positions.col_offset)
            for step in (self._steps[start], *(x for x in self._steps[start:] if x.opname in _CALLS))
        )
        return others.count(first) if first and None not in first else 0

    def _is_straight(self, statement: re.Match[str]) -> bool:
        return not any(step.is_jump_target for step in self._steps[slice(*statement.span())])


def _named(code: types.CodeType) -> Iterator[tuple[bool, Use, set[int]]]:
    yield from _Spelling(code).uses()
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _named(inner)


@functools.lru_cache(maxsize=4096)
def uses(code: types.CodeType) -> Mapping[Use, set[int]]:
    """Those of `code` and of the functions that it defines, with their lines. To compare is to read `__eq__`."""
    found: dict[Use, set[int]] = {}
    for is_cell, use, lines in _named(code):
        if is_cell:
            use = use._replace(root=code.co_freevars.index(use.root) if use.root in code.co_freevars else None)
        found.setdefault(use, set()).update(lines)
    return found
