"""What to write instead, when Python or NumPy has failed on a device value.

Their errors say nothing of kernels, and a value cannot tell what it is being converted for. The expression that failed
can, so it is read from the source.
"""

from __future__ import annotations

import ast
import itertools
import linecache
import sys
from collections import ChainMap
from collections.abc import Mapping
from typing import Any

import numpy as np

from ruda.kernels._runtime.array import DeviceArray

_LANGUAGE = "ruda.kernels.dsl"
_CONVERSIONS = {
    int: "`v.astype(np.int32)`, which truncates",
    float: "`v.astype(np.float32)` or `v.astype(np.float64)`",
    round: "`ruda.prim.round(v)`",
}
_SPELLINGS = {"fabs": "abs(v)", "abs": "abs(v)", "absolute": "abs(v)", "pow": "v ** w", "power": "v ** w"}
_NUMBA = (
    "that is Numba's; ruda.kernels.dsl has global_id(axis), local_id, group_id, group_size, group_count, barrier, "
    "local_array and atomic_add"
)


def _failed(error: Exception, file: str, line: int) -> tuple[ast.AST | None, Mapping[str, Any]]:
    """The code at which `error` left the given line, and the names that it could see."""
    entry, found = error.__traceback__, None
    while entry is not None:
        if (entry.tb_frame.f_code.co_filename, entry.tb_lineno) == (file, line):
            found = entry
        entry = entry.tb_next
    if found is None:
        return None, {}
    frame = found.tb_frame
    first, last, start, end = next(itertools.islice(frame.f_code.co_positions(), found.tb_lasti // 2, None))
    if first is None or last is None or start is None:
        return None, {}
    lines = [linecache.getline(file, number).encode() for number in range(first, last + 1)]
    text = b"".join([*lines[:-1], lines[-1][:end]])[start:]
    try:
        statement = ast.parse(text).body[0]
    except (SyntaxError, IndexError):
        return None, {}
    scope = ChainMap(dict(frame.f_locals), frame.f_globals, frame.f_builtins)
    return statement.value if isinstance(statement, ast.Expr) else statement, scope


def _named(node: ast.AST, scope: Mapping[str, Any]) -> Any:
    """What a name such as `np.exp` means."""
    if isinstance(node, ast.Attribute):
        owner = _named(node.value, scope)
        return getattr(owner, node.attr, None) if node.attr == "dtype" or not _is_language(owner) else None
    return scope.get(node.id) if isinstance(node, ast.Name) else None


def _is_language(data: Any) -> bool:
    return str(getattr(data, "__module__", "")).startswith(_LANGUAGE)


def _is_on_device(nodes: list[Any], scope: Mapping[str, Any]) -> bool:
    return any(_is_language(_named(part, scope)) for node in nodes for part in ast.walk(node))


def _for_call(call: ast.Call, scope: Mapping[str, Any]) -> str | None:
    function, shown = _named(call.func, scope), ast.unparse(call.func)
    name, module = getattr(function, "__name__", ""), str(getattr(function, "__module__", ""))
    if not _is_on_device(call.args, scope):
        return None
    if isinstance(function, type) and issubclass(function, np.generic):
        fix = f"`v.astype({shown})`"
    elif module == "builtins":
        fix = _CONVERSIONS.get(function, "")
    elif not (isinstance(function, np.ufunc) or module.partition(".")[0] in ("math", "cmath", "numpy")):
        return None
    elif name in sys.modules[_LANGUAGE].__all__:
        fix = f"`{_LANGUAGE}.{name}`"
    elif name in _SPELLINGS:
        fix = f"`{_SPELLINGS[name]}`"
    elif name in ("zeros", "empty", "ones", "array"):
        fix = "a tuple of values, a `RegisterTile` or a `local_array`"
    else:
        fix = f"its counterpart in `ruda.prim`, whose elementwise functions take values, or in `{_LANGUAGE}`"
    return f"{shown}() runs in Python and cannot take a device value; use {fix}" if fix else None


def _for_subscript(subscript: ast.Subscript, scope: Mapping[str, Any]) -> str | None:
    data, shown = _named(subscript.value, scope), ast.unparse(subscript.value)
    if isinstance(data, DeviceArray):
        return f"`{shown}` is a captured tensor, which a kernel cannot reach; pass it as an argument"
    if isinstance(data, list | tuple | dict | range | np.ndarray) and _is_on_device([subscript.slice], scope):
        return (
            f"`{shown}` is Python's {type(data).__name__}, which a device value cannot subscript; pass it as a tensor "
            "argument, made by asarray, or loop with `for j in unrolled(n)` so that the index is a Python int"
        )
    return None


def advice(error: Exception, file: str, line: int) -> str | None:
    """A message that names the fix for an error at a line of device code, if it is a common one."""
    node, scope = _failed(error, file, line)
    if isinstance(error, NameError) and error.name == "cuda":
        return _NUMBA
    if isinstance(node, ast.Call):
        is_numba = str(getattr(_named(node.func, scope), "__module__", "")).startswith("numba")
        return _NUMBA if is_numba else _for_call(node, scope)
    if isinstance(node, ast.Subscript):
        if isinstance(_named(node.value, scope), np.ndarray) and isinstance(error, ValueError):
            return "a NumPy array cannot hold device values; use a `RegisterTile` or a `local_array`"
        return _for_subscript(node, scope)
    if isinstance(error, TypeError | AttributeError) and "'Pointer'" in str(error):
        return f"{error}; a kernel works on elements, so subscript the array, in a loop if need be"
    if linecache.getline(file, line).lstrip().startswith("assert ") and "no truth value" in str(error):
        return "assert runs while the kernel is traced; on a device value, branch with `if` and store a flag"
    if isinstance(node, ast.Raise):
        return f"{error!r} was raised while the kernel was traced, which runs every branch on a device value"
    return None
