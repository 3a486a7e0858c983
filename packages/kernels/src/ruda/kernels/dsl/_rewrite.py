"""Rewrites a function's control flow into calls of `_control`. CPython runs the rest unchanged."""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar, cast

from ruda.core import KernelError
from ruda.kernels.dsl import _control
from ruda.kernels.dsl._trace import Location

P = ParamSpec("P")
R = TypeVar("R")

_HOOKS = "_ruda_"
_SCOPES = (ast.FunctionDef, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_REFUSED = {
    ast.Global: "global",
    ast.Nonlocal: "nonlocal",
    ast.NamedExpr: ":=",
    ast.Yield: "yield",
    ast.YieldFrom: "yield",
    ast.Await: "await",
    ast.ClassDef: "class",
    ast.AsyncFunctionDef: "async def",
    ast.Match: "match",
}


def _assigned(nodes: Sequence[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            yield node.id
        elif isinstance(node, ast.FunctionDef):
            yield node.name
        elif not isinstance(node, _SCOPES):
            yield from _assigned(list(ast.iter_child_nodes(node)))


def _used(nodes: Sequence[ast.AST]) -> set[str]:
    found = set()
    for node in (inner for outer in nodes for inner in ast.walk(outer)):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            found.add(node.id)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            found.add(node.target.id)
    return found


def _live(body: Sequence[ast.stmt], settled: set[str]) -> set[str]:
    """The names that `body` may read before it sets them. Adds those it always sets to `settled`."""
    live: set[str] = set()
    for node in body:
        if isinstance(node, ast.If):
            first, second = set(settled), set(settled)
            live |= (_used([node.test]) - settled) | _live(node.body, first) | _live(node.orelse, second)
            settled |= first & second
        elif isinstance(node, ast.For | ast.While):
            head, targets = (node.iter, [node.target]) if isinstance(node, ast.For) else (node.test, [])
            live |= (_used([head]) - settled) | _live(node.body, settled | set(_assigned(targets)))
        else:
            inner = [part.target for part in ast.walk(node) if isinstance(part, ast.comprehension)]
            live |= _used([node]) - settled - set(_assigned(inner))
            if isinstance(node, ast.Assign | ast.AnnAssign | ast.FunctionDef):
                settled |= set(_assigned([node]))
    return live


class _Fill(ast.NodeTransformer):
    """Puts trees in the upper-case holes of a template."""

    def __init__(self, holes: dict[str, Any]) -> None:
        self.holes = holes

    def visit_Name(self, node: ast.Name) -> Any:
        return self.holes.get(node.id, node)

    def visit_Expr(self, node: ast.Expr) -> Any:
        filling = self.holes.get(getattr(node.value, "id", ""))
        return filling if isinstance(filling, list) else self.generic_visit(node)


def _statements(origin: ast.stmt | ast.expr, template: str, **holes: Any) -> list[ast.stmt]:
    """`template`, placed at the first line of `origin` so that errors point there."""
    tree = ast.parse(template)
    for node in ast.walk(tree):
        vars(node).update(lineno=origin.lineno, end_lineno=origin.lineno, col_offset=0, end_col_offset=0)
    return cast(list[ast.stmt], _Fill(holes).visit(tree).body)


def _expression(origin: ast.stmt | ast.expr, template: str, **holes: Any) -> ast.expr:
    return cast(ast.Expr, _statements(origin, template, **holes)[0]).value


def _naming(origin: ast.stmt, target: ast.expr) -> list[ast.stmt]:
    calls = [f"{_HOOKS}.named({name}, {name!r})" for name in _assigned([target])]
    return _statements(origin, "\n".join(calls))


_IF = """
{r} = _ruda_.Branch(TEST, {assigned}, {used}, _ruda_.builtins.locals())
if {r}.takes(True):
    with {r}:
        BODY
        {r}.leave(_ruda_.builtins.locals())
if {r}.takes(False):
    if {r}.at_run_time:
        {names} = {r}.entry_values()
    with {r}:
        ORELSE
        {r}.leave(_ruda_.builtins.locals())
if {r}.at_run_time:
    {names} = {r}.results()
"""
_LOOP = """
{r} = _ruda_.Loop(ITEMS, {assigned}, {used}, _ruda_.builtins.locals())
for {r}_item in {r}:
    if {r}.at_run_time:
        {names} = {r}.entry_values()
    with {r}:
        HEAD
        BODY
        {r}.leave(_ruda_.builtins.locals())
if {r}.at_run_time:
    {names} = {r}.results({live})
"""


class _Rewriter(ast.NodeTransformer):
    def __init__(self, code: types.CodeType) -> None:
        self._code = code
        self._regions = 0
        self._loops: list[str] = []

    def _refuse(self, node: Any, what: str) -> KernelError:
        location = Location(self._code.co_filename, node.lineno, self._code.co_name)
        return location.error(f"`{what}` cannot be used in device code")

    def visit(self, node: ast.AST) -> Any:
        if type(node) in _REFUSED:
            raise self._refuse(node, _REFUSED[type(node)])
        return super().visit(node)

    def _block(self, body: Sequence[ast.stmt]) -> list[ast.stmt]:
        module = ast.Module(list(body), [])
        self.generic_visit(module)
        return module.body

    def _region(self, parts: Sequence[ast.AST]) -> dict[str, Any]:
        self._regions += 1
        assigned = tuple(dict.fromkeys(_assigned(parts)))
        return {
            "r": f"{_HOOKS}{self._regions}",
            "assigned": assigned,
            "used": tuple(sorted(_used(parts))),
            "names": f"[{', '.join(assigned)}]",
        }

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        template = _IF.format(**self._region(node.body + node.orelse))
        test, body, orelse = self.visit(node.test), self._block(node.body), self._block(node.orelse)
        return _statements(node, template, TEST=test, BODY=body, ORELSE=orelse)

    def _loop(self, node: ast.For | ast.While, items: ast.expr, target: ast.expr | None) -> list[ast.stmt]:
        if node.orelse:
            raise self._refuse(node, "else after a loop")
        targets = [] if target is None else [target]
        fields = self._region([*targets, *node.body])
        live = tuple(sorted(_live(node.body, set(_assigned(targets)))))
        head: list[ast.stmt] = []
        if target is not None:
            item = _expression(node, f"{fields['r']}_item")
            head = [ast.copy_location(ast.Assign([target], item), item), *_naming(node, target)]
        self._loops.append(fields["r"])
        body = self._block(node.body)
        self._loops.pop()
        return _statements(node, _LOOP.format(live=live, **fields), ITEMS=items, HEAD=head, BODY=body)

    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        items = self.visit(node.iter)
        if isinstance(items, ast.Call) and isinstance(items.func, ast.Name) and not items.keywords:
            items.func, items.args = _expression(items, f"{_HOOKS}.iterable"), [items.func, *items.args]
        return self._loop(node, items, node.target)

    def visit_While(self, node: ast.While) -> list[ast.stmt]:
        node.body[:0] = _statements(node, "if not TEST: break", TEST=node.test)
        return self._loop(node, _expression(node, f"{_HOOKS}.FOREVER"), None)

    def _jump(self, node: ast.stmt, kind: str) -> list[ast.stmt]:
        return _statements(node, f"if {self._loops[-1]}.jump({kind!r}, _ruda_.builtins.locals()): {kind}")

    def visit_Break(self, node: ast.Break) -> list[ast.stmt]:
        return self._jump(node, "break")

    def visit_Continue(self, node: ast.Continue) -> list[ast.stmt]:
        return self._jump(node, "continue")

    def visit_Return(self, node: ast.Return) -> list[ast.stmt]:
        value = self.visit(node.value) if node.value else _expression(node, "None")
        return _statements(node, "return _ruda_.returning(VALUE)", VALUE=value)

    def visit_Assign(self, node: ast.Assign) -> list[Any]:
        return [self.generic_visit(node), *_naming(node, node.targets[0])]

    def visit_AugAssign(self, node: ast.AugAssign) -> list[Any]:
        return [self.generic_visit(node), *_naming(node, node.target)]

    def visit_AnnAssign(self, node: ast.AnnAssign) -> list[Any]:
        if node.value is None:
            return _statements(node, "pass")
        return self.visit_Assign(ast.copy_location(ast.Assign([node.target], node.value), node))

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.FunctionDef:
        node.body = self._block(node.body)
        node.decorator_list = [d for d in node.decorator_list if ast.unparse(d).split(".")[-1] != "device"]
        node.decorator_list.append(_expression(node, f"{_HOOKS}.nested"))
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.func, ast.Name) and node.func.id == "len":
            node.func = _expression(node, "_ruda_.length(F)", F=node.func)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        self.generic_visit(node)
        if isinstance(inner := node.value, ast.Subscript) and isinstance(inner.value, ast.Name):
            inner.value = _expression(node, "_ruda_.subscripted_twice(X)", X=inner.value)
        return node

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        self.generic_visit(node)
        return _expression(node, "_ruda_.choose(T, lambda: A, lambda: B)", T=node.test, A=node.body, B=node.orelse)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        hook = "both" if isinstance(node.op, ast.And) else "either"
        *earlier, result = map(self.visit, node.values)
        for left in reversed(earlier):
            result = _expression(node, f"_ruda_.{hook}(A, lambda: B)", A=left, B=result)
        return cast(ast.expr, result)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        return _expression(node, "_ruda_.negate(A)", A=node.operand) if isinstance(node.op, ast.Not) else node

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        if len(node.ops) == 1:
            return cast(ast.expr, self.generic_visit(node))
        self._regions += 1
        left, middle = f"{_HOOKS}left{self._regions}", f"{_HOOKS}middle{self._regions}"
        first = ast.Compare(_expression(node, left), node.ops[:1], [_expression(node, middle)])
        rest = ast.Compare(_expression(node, middle), node.ops[1:], node.comparators[1:])
        chain = _expression(
            node,
            f"(lambda {left}, {middle}: FIRST and REST)(A, B)",
            FIRST=ast.copy_location(first, node),
            REST=ast.copy_location(rest, node),
            A=node.left,
            B=node.comparators[0],
        )
        return cast(ast.expr, self.visit(chain))


@functools.lru_cache(maxsize=1024)
def _rewritten_code(code: types.CodeType, file: str, source: str, line: int) -> types.CodeType:
    indented = source[0].isspace()
    tree = ast.parse("if 1:\n" * indented + source)
    ast.increment_lineno(tree, line - 1 - indented)
    definition = cast(ast.If, tree.body[0]).body[0] if indented else tree.body[0]
    assert isinstance(definition, ast.FunctionDef)
    definition.body = _Rewriter(code)._block(definition.body)
    definition.decorator_list = []
    # The definition's own name must go on meaning what it meant outside, which may be a global.
    definition.name = f"{_HOOKS}function"
    factory = f"def factory({', '.join((_HOOKS, *code.co_freevars))}):\n    DEFINITION"
    module = ast.Module(_statements(definition, factory, DEFINITION=[definition]), [])
    found = compile(module, file, "exec", dont_inherit=True)
    for name in ("factory", definition.name):
        found = next(c for c in found.co_consts if isinstance(c, types.CodeType) and c.co_name == name)
    return found.replace(co_name=code.co_name, co_qualname=code.co_qualname)


def rewritten(function: Any) -> Callable[[], Callable[..., Any]]:
    """Read `function`'s source now, and give a maker of its rewritten form."""
    if not isinstance(function, types.FunctionType) or function.__name__ == "<lambda>":
        raise KernelError(f"device code must be a function written with def, not {function!r}")
    code = function.__code__
    linecache.checkcache(code.co_filename)
    try:
        # Finding where the definition ends waits until it is needed, since it would be half of an import's time.
        file = linecache.getlines(code.co_filename, function.__globals__) or inspect.findsource(code)[0]
    except OSError:
        raise KernelError(
            f"the source of {function.__name__}() cannot be read; define it in a file or a notebook cell"
        ) from None

    @functools.cache
    def make() -> Callable[..., Any]:
        lines = inspect.getblock(file[code.co_firstlineno - 1 :])
        new = _rewritten_code(code, code.co_filename, "".join(lines), code.co_firstlineno)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        cells[_HOOKS] = types.CellType(_control)
        closure = tuple(cells[name] for name in new.co_freevars)
        result = types.FunctionType(new, function.__globals__, None, function.__defaults__, closure)
        result.__kwdefaults__ = function.__kwdefaults__
        return result

    # Otherwise a fingerprint would go through every line of the file.
    vars(make)["_ruda_fingerprint"] = code
    return make


def device(function: Callable[P, R]) -> Callable[P, R]:
    """Mark a function whose `if`, `for` and `while` may depend on device values. Calls are inlined.

    A function without such control flow needs no mark.
    """
    make = rewritten(function)

    @functools.wraps(function)
    def inlined(*args: P.args, **kwargs: P.kwargs) -> R:
        # Naming `function` here puts it in this closure, where a cache key finds what it captures.
        assert function is not None
        return cast(R, _control.Call().run(make(), args, kwargs))

    return inlined
