"""Running candidates so that each starts from the same inputs, and none finds another's result in memory."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ruda.core import KernelError, OptionError, OutOfMemoryError, UnsupportedError
from ruda.kernels._ir import Function
from ruda.kernels._runtime.commands import CommandList
from ruda.kernels._runtime.interface import Program, Runtime
from ruda.kernels._runtime.pool import Storage
from ruda.kernels._runtime.selection import use
from ruda.kernels._tensor.tensor import Tensor
from ruda.kernels.dsl._structs import leaves
from ruda.kernels.tune._agreement import Array
from ruda.kernels.tune._tunables import Tunable

# Repeated, this is a NaN in every float type and, unlike all ones, an unlikely integer.
_POISON = 0x7FF9
_POISON_BYTES = 2**22
_SHADOWED = ("_new_storage", "_launch", "_launch_list")
REFUSALS = (UnsupportedError, KernelError, OutOfMemoryError)


@contextlib.contextmanager
def intercepting(
    runtime: Runtime, notice: Callable[[Storage], None] | None = None, kernels: set[Function] | None = None
) -> Iterator[None]:
    """Show `notice` what this thread allocates, and add what it launches to `kernels`. Hold the tuning lock.

    Meanwhile, an outer interception sees nothing.
    """
    thread = threading.get_ident()

    def allocate(nbytes: int) -> Storage:
        storage = type(runtime)._new_storage(runtime, nbytes)
        if notice and threading.get_ident() == thread:
            notice(storage)
        return storage

    def launch(program: Program, *arguments: Any) -> None:
        if kernels is not None and threading.get_ident() == thread:
            kernels.add(program.function)
        type(runtime)._launch(runtime, program, *arguments)

    def launch_list(commands: CommandList, *arguments: Any) -> None:
        if kernels is not None and threading.get_ident() == thread:
            kernels.update(command.program.function for command in commands.commands)
        type(runtime)._launch_list(runtime, commands, *arguments)

    # Shadowing the methods for a while leaves every other call without a test to pay for.
    shadows: dict[str, Any] = {"_new_storage": allocate} if notice else {}
    shadows |= {} if kernels is None else {"_launch": launch, "_launch_list": launch_list}
    outer = {name: vars(runtime)[name] for name in _SHADOWED if name in vars(runtime)}
    try:
        _shadow(runtime, shadows)
        yield
    finally:
        _shadow(runtime, outer)


def _shadow(runtime: Runtime, methods: dict[str, Any]) -> None:
    for name in _SHADOWED:
        vars(runtime).pop(name, None)
    vars(runtime).update(methods)


def launched_by(
    runtime: Runtime, candidates: Sequence[Tunable], make: Callable[[], tuple[Any, ...]]
) -> dict[str, set[Function]]:
    """The kernels of each candidate, found by running it once on the trial arguments that `make` gives."""
    kernels: dict[str, set[Function]] = {candidate.name: set() for candidate in candidates}
    with use(runtime), intercepting(runtime), contextlib.suppress(OutOfMemoryError):
        args = make()
        for candidate in candidates:
            with intercepting(runtime, None, kernels[candidate.name]), contextlib.suppress(*REFUSALS):
                candidate.run(*args)
    return kernels


class Trial:
    """One set of trial arguments. They are made once, so they may be random, and put back for each candidate."""

    def __init__(self, runtime: Runtime, tuner: str, make: Callable[[], tuple[Any, ...]]) -> None:
        self._runtime, self._tuner = runtime, tuner
        self._saved: dict[Storage, Array] = {}
        self._written: set[Storage] = set()
        with intercepting(runtime, self._keep):
            self._args = make()
        if not isinstance(self._args, tuple):
            raise OptionError(f"{tuner}: inputs must return a tuple of arguments, got a {type(self._args).__name__}")
        for storage, data in self._saved.items():
            runtime._download(storage, 0, data)

    def _poison(self, storage: Storage) -> None:
        poison = np.full(min(storage.nbytes, _POISON_BYTES) // 2 + 1, _POISON, np.uint16).view(np.uint8)
        for offset in range(0, storage.nbytes, _POISON_BYTES):
            self._runtime._upload(storage, offset, poison[: min(storage.nbytes - offset, _POISON_BYTES)])

    def _keep(self, storage: Storage) -> None:
        self._poison(storage)
        self._saved[storage] = np.empty(storage.nbytes, np.uint8)

    def outputs(self, candidate: Tunable, kernels: set[Function]) -> list[Array]:
        """What `candidate` computes. This also compiles it, warms it up, and adds what it launches to `kernels`."""
        for storage, data in self._saved.items():
            self._runtime._upload(storage, 0, data)
        # Ids, so that a workspace still goes back to the pool when the candidate drops it.
        fresh = set(map(id, self._saved))

        def notice(storage: Storage) -> None:
            self._poison(storage)
            fresh.add(id(storage))

        with intercepting(self._runtime, notice, kernels):
            result = candidate.run(*self._args)
        if result is None:
            tensors = [leaf for leaf in leaves(self._args) if isinstance(leaf, Tensor) and leaf._storage in self._saved]
        else:
            tensors = [leaf for leaf in leaves(result) if leaf is not None]
        for tensor in tensors:
            if not isinstance(tensor, Tensor) or (tensor.size and id(tensor._storage) not in fresh):
                got = "an older or borrowed one" if isinstance(tensor, Tensor) else f"a {type(tensor).__name__}"
                raise OptionError(
                    f"{self._tuner}: {candidate.name} must return tensors that it or `inputs` allocated, "
                    f"but it returned {got}"
                )
        self._written |= {tensor._storage for tensor in tensors} & self._saved.keys()
        return [tensor.numpy() for tensor in tensors]

    def seconds(self, candidate: Tunable, calls: int) -> float:
        """The time of one call among `calls` in a row."""
        # Work in place would otherwise drift towards denormals or infinities, which have other speeds.
        for storage in self._written:
            self._runtime._upload(storage, 0, self._saved[storage])

        def repeat() -> None:
            for _ in range(calls):
                candidate.run(*self._args)

        return self._runtime.time(repeat) / calls
