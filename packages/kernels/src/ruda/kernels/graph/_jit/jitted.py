"""`jit`: records a function's operators at the first call, and replays them afterwards. See `docs/users/jit.md`."""

from __future__ import annotations

import functools
import sys
import threading
import traceback
import types
from collections.abc import Callable
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

from ruda.core import OptionError, RudaError
from ruda.kernels._log import log
from ruda.kernels._tensor.tensor import Tensor
from ruda.kernels.dsl._fingerprint import OpaqueError, is_pure
from ruda.kernels.graph._jit.arguments import Arguments, is_record
from ruda.kernels.graph._jit.attempt import UNFIT, Attempt
from ruda.kernels.graph._jit.cache import RecordingCache
from ruda.kernels.graph._jit.captures import Captures
from ruda.kernels.graph._jit.tripwires import Tripped
from ruda.kernels.plan._recording import recordings
from ruda.kernels.plan._tracers import TraceError, tracers

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
_UNSEEN = "it may use {}, whose changes cannot be seen"
_NEVER_BOUND = (staticmethod, types.MethodType, functools.partial)


class Jitted(Generic[P, R]):
    """What `jit` makes of a function."""

    __slots__ = (
        *("__dict__", "__weakref__", "_cache", "_function", "_has_warned"),
        *("_host_class", "_is_literal", "_uploads", "_whole"),
    )

    def __init__(self, function: Callable[P, R]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._cache = function, RecordingCache()
        # Whether the function can do with tensors for host arrays, and whether it must see its numbers themselves.
        self._uploads, self._is_literal = True, False
        # What stands for a host array: in a function that uses `ruda.array`, a class that promotes as NumPy does.
        self._host_class = Tensor
        # The dataclasses that are not taken apart.
        self._whole: set[type] = set()
        self._has_warned = False

    @overload
    def __get__(self, instance: None, owner: Any = None) -> Self: ...
    @overload
    def __get__(self: Jitted[Concatenate[Any, Q], R], instance: object, owner: Any = None) -> Jitted[Q, R]: ...
    def __get__(self, instance: Any, owner: Any = None) -> Any:
        binds = hasattr(type(self._function), "__get__") and type(self._function) not in _NEVER_BOUND
        if not binds or instance is None:
            return self
        self._whole.add(type(instance))
        return _Method(self, instance)

    def __reduce__(self) -> Any:
        """A decorated function is pickled by its name, as any function is. Recordings never are."""
        found: Any = sys.modules.get(self.__module__)
        for name in (path := vars(self).get("__qualname__", "?")).split("."):
            found = getattr(found, name, None)
        return path if found is self else (jit, (self._function,))

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if (tracers or recordings) and (threading.get_ident() in tracers or threading.get_ident() in recordings):
            return self._function(*args, **kwargs)
        call = Arguments(self._function, args, kwargs, self._uploads, self._whole)
        result = self._cache.replay(call)
        if result is UNFIT and (misses := self._cache.missed(call)):
            result = self._record(call, is_first=misses == 1)
        elif result is UNFIT:
            self._note("what it reads or is passed has kept changing")
        return self._function(*args, **kwargs) if result is UNFIT else result

    def explain(self, /, *args: P.args, **kwargs: P.kwargs) -> str:
        """The launches of a call with these arguments, what each has fused, and the scratch memory.

        It traces the function and compiles its kernels, but runs none of them, and undoes what it did in Python.
        """
        try:
            attempt = self._attempt(Arguments(self._function, args, kwargs, self._uploads, self._whole))
        except OpaqueError as unseen:
            return f"runs without jit, since {_UNSEEN.format(unseen)}"
        try:
            if attempt.error is not None:
                raise _located(attempt.error)
            obstacle, text = attempt.obstacle, attempt.explain()
            return f"{text}\nthis call is not replayed, since {obstacle}" if obstacle else text
        finally:
            attempt.undo()

    def _attempt(self, call: Arguments) -> Attempt:
        """Trace the call. If the stand-ins for numbers or host arrays may have been in the way, do so without them.

        It raises `OpaqueError` if the function depends on something that no guard can watch.
        """
        attempt = self._traced(call, self._is_literal)
        if attempt.call.uploaded and (attempt.error is not None or attempt.needs_originals):
            attempt.undo()
            attempt = self._traced(self._again(call, uploads=False), self._is_literal)
        if call.uploaded and self._host_class is Tensor and (cls := attempt.numpy_class):
            attempt.undo()
            self._host_class = cls
            return self._attempt(call)
        is_literal = self._is_literal
        is_type_error = isinstance(attempt.error, TypeError | RudaError) and not isinstance(attempt.error, TraceError)
        if is_type_error and attempt.trace.numbers.given_any and not is_literal:
            attempt.undo()
            attempt = self._traced(attempt.call, is_literal := True)
        if attempt.error is None:
            self._uploads, self._is_literal = attempt.call.uploads, is_literal
        return attempt

    def _again(self, call: Arguments, uploads: bool) -> Arguments:
        return Arguments(self._function, call.args, call.kwargs, uploads, self._whole)

    def _traced(self, call: Arguments, is_literal: bool) -> Attempt:
        """A record stays whole if the function captures it too, or if it may hold what only some lines use."""
        records = [x for x in call.containers if is_record(x.__class__)]
        try:
            captures = Captures(call.objects)
            records = list(filter(captures.has, records))
        except OpaqueError:
            if not records:
                raise
        if records:
            self._whole.update(map(type, records))
            return self._traced(self._again(call, call.uploads), is_literal)
        try:
            varying = () if is_literal else self._cache.varying(call)
            return Attempt(self._function, call, captures, varying, is_literal, self._host_class)
        except Tripped as tripped:
            if tripped.line in captures.unseen:
                raise OpaqueError("{} at {}:{}".format(captures.unseen[tripped.line], *tripped.line)) from None
        return self._traced(call, is_literal=True)

    def _record(self, call: Arguments, is_first: bool) -> Any:
        """Make the call through a new recording, which is kept if it can be replayed. UNFIT if nothing was done."""
        try:
            attempt = self._attempt(call)
        except OpaqueError as unseen:
            return self._refuse(call, _UNSEEN.format(unseen))
        error, result = attempt.error, UNFIT
        try:
            if error is not None:
                self._cache.forgive(call)
                if isinstance(error, TraceError) or not attempt.has_effects:
                    raise _located(error)
            if attempt.trace.needs_values and is_first:
                return UNFIT
            if not attempt.needs_originals:
                recorded, result = attempt.complete()
        finally:
            if result is UNFIT:
                attempt.undo()
        if result is UNFIT:
            return self._refuse(call, "it writes to an argument that is read-only or shared with something else")
        if error is not None:
            raise error
        if attempt.obstacle is None:
            self._cache.add(attempt, recorded)
        else:
            # A cache that is filled at the first call is no obstacle at the second.
            self._refuse(call, attempt.obstacle, is_final=not is_first)
        return result

    def _refuse(self, call: Arguments, reason: str, is_final: bool = True) -> Any:
        self._cache.refuse(call)
        self._note(reason, is_final)
        return UNFIT

    def _note(self, reason: str, is_final: bool = True) -> None:
        name = vars(self).get("__qualname__", type(self._function).__name__)
        if not is_final:
            log.debug("jit: %s will be recorded again, since %s", name, reason)
        elif not self._has_warned:
            self._has_warned = True
            log.warning("jit: %s is not replayed, and so is no faster, since %s", name, reason)


class _Method(functools.partial[Any]):
    """A jitted function, bound to an instance."""

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        return self.func.explain(*self.args, *args, **kwargs)  # type: ignore[attr-defined, no-any-return]


def _located(error: Exception) -> Exception:
    """A `TraceError` begins with the user's line."""
    frames = [x for x in traceback.walk_tb(error.__traceback__) if not is_pure(x[0].f_globals.get("__name__"))]
    if isinstance(error, TraceError) and frames:
        frame, line = frames[-1]
        error.args = (f"{frame.f_code.co_filename}:{line}, in {frame.f_code.co_name}: {error}",)
    return error


def jit(function: Callable[P, R]) -> Jitted[P, R]:
    """`function`, recorded, fused and compiled at the first call with each set of layouts, and replayed afterwards.

    It gives what the plain function gives, to rounding: each call checks that what the function captures is unchanged.
    The function may not read a tensor's values. `explain`, with a call's arguments, lists the launches.

    >>> from ruda.kernels import asarray
    >>> step = jit(lambda u, dt: u + dt * u * u)
    >>> step(asarray([1.0, 2.0]), 0.5).numpy()
    array([1.5, 4. ], dtype=float32)
    """
    if not callable(function):
        raise OptionError(f"jit: needs a function or another callable, got {function!r:.80}")
    return Jitted(function)
