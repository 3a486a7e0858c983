"""Completes the manual's API reference. `mkdocs.yml` names this as an extension of Griffe, and as a hook of MkDocs.

Griffe reads source, in which it cannot see lazy exports or the functions that factories make. So those are taken from
the imported modules.
"""

import importlib
import inspect
import logging
import re
import sys
import typing
from pathlib import Path
from typing import Any

import griffe
import numpy as np

# The reference is of this checkout, whatever is installed.
sys.path[:0] = map(str, Path(__file__).parents[1].glob("packages/*/src"))

_DOCTEST = re.compile(r"^>>> .*?(?=\n\n|\Z)", re.MULTILINE | re.DOTALL)
_LISTED = re.compile(r"^::: (\S+)", re.MULTILINE)


def _function(name: str, made: Any) -> griffe.Function:
    parameters = [
        griffe.Parameter(
            each.name,
            kind=griffe.ParameterKind(each.kind.description),
            default=None if each.default is each.empty else repr(each.default),
        )
        for each in inspect.signature(made).parameters.values()
    ]
    docstring = griffe.Docstring(_fenced(inspect.getdoc(made) or ""))
    return griffe.Function(name, parameters=griffe.Parameters(*parameters), docstring=docstring)


def _fenced(text: str) -> str:
    return _DOCTEST.sub(r"```pycon\n\g<0>\n```", text)


def _is_our_module(thing: Any) -> bool:
    return inspect.ismodule(thing) and thing.__name__.startswith("ruda.")


def _complete(module: griffe.Module) -> None:
    imported = importlib.import_module(module.path)
    if not hasattr(imported, "__all__"):
        return
    module.exports = list(imported.__all__)
    for name in imported.__all__:
        thing = getattr(imported, name)
        if _is_our_module(thing) or typing.get_origin(thing):
            continue
        member = module.members.get(name)
        kind = member and member.kind
        if inspect.isclass(thing):
            if not thing.__module__.startswith("ruda"):
                module.set_member(name, griffe.Attribute(name, value=f"{thing.__module__}.{thing.__name__}"))
            elif issubclass(thing, np.generic):
                module.set_member(name, griffe.Attribute(name, docstring=griffe.Docstring(thing.__doc__ or "")))
        elif callable(thing):
            if kind != griffe.Kind.FUNCTION:
                module.set_member(name, _function(name, thing))
        elif kind != griffe.Kind.ATTRIBUTE:
            module.set_member(name, griffe.Attribute(name))


class AsImported(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = _fenced(obj.docstring.value)

    def on_module(self, *, mod: griffe.Module, **_: Any) -> None:
        if "._" not in mod.path and not mod.is_namespace_package:
            _complete(mod)


def _with_submodules(name: str) -> str:
    module = importlib.import_module(name)
    inner = [each for each in getattr(module, "__all__", ()) if _is_our_module(getattr(module, each))]
    return "\n\n".join([f"::: {name}", *(_with_submodules(f"{name}.{each}") for each in inner)])


def on_page_markdown(markdown: str, **_: Any) -> str:
    """A page has the modules that it lists, and those that they export."""
    return _LISTED.sub(lambda found: _with_submodules(found[1]), markdown)


def on_page_content(html: str, *, page: Any, **_: Any) -> None:
    """Fails a strict build if a page of the reference lacks one of its modules' exports."""
    for module in _LISTED.findall(page.markdown):
        imported = importlib.import_module(module)
        for name in getattr(imported, "__all__", ()):
            if f'id="{module}.{name}"' not in html:
                logging.getLogger("mkdocs.hooks").warning("the reference lacks %s.%s", module, name)
