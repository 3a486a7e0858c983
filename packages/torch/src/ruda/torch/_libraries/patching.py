"""Changes another library as soon as it is imported, or at once if it has been."""

import functools
import inspect
import logging
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Hook = Callable[[Any], None]
# As in wrapt: the original, bound if it is a method; its instance or None; and the call's arguments.
Wrapper = Callable[[Any, Any, Args, Kwargs], Any]


@functools.cache
def _warn_of_misfit(library: str, shim: str) -> None:
    logging.getLogger("ruda.torch").warning(
        "ruda's shim for %s does not fit this version of %s, which may not use the ruda device", shim, library
    )


def _register(hook: Hook, shim: str, modules: tuple[str, ...]) -> None:
    def guarded(module: ModuleType) -> None:
        try:
            hook(module)
        except Exception:  # It would otherwise fail the library's import, or ours.
            _warn_of_misfit(module.__name__.partition(".")[0], shim)

    for name in modules:
        wrapt.register_post_import_hook(guarded, name)


def on_import(*modules: str) -> Callable[[Hook], None]:
    """The decorated function is given each of these modules."""
    return lambda hook: _register(hook, hook.__name__.lstrip("_"), modules)


def wrap(path: str, *modules: str, everywhere: bool = False) -> Callable[[Wrapper], None]:
    """The decorated function wraps the one at the dotted `path` in each module.

    With `everywhere`, it also reaches the modules that have already imported that function by its name.
    """

    def apply(wrapper: Wrapper, module: ModuleType) -> None:
        patched: Any = wrapt.wrap_function_wrapper(module, path, wrapper)
        for other in sys.modules.copy().values() if everywhere else ():
            # A plain `getattr` would make a lazy module load.
            if inspect.getattr_static(other, path, None) is patched.__wrapped__:
                setattr(other, path, patched)

    return lambda wrapper: _register(functools.partial(apply, wrapper), path, modules)


def bind(function: Any, args: Args, kwargs: Kwargs) -> inspect.BoundArguments:
    """A call's arguments by name, with the defaults."""
    call = inspect.signature(function).bind(*args, **kwargs)
    call.apply_defaults()
    return call
