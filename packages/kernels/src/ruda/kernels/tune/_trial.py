"""Running candidates so that each starts from the same inputs, and none finds another's result in memory."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ruda.core import OptionError
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels._runtime.pool import Storage
from ruda.kernels._tensor.tensor import Tensor
from ruda.kernels.dsl._structs import leaves
from ruda.kernels.tune._agreement import Array
from ruda.kernels.tune._tunables import Tunable

# Repeated, this is a NaN in every float type and, unlike all ones, an unlikely integer.
_POISON = 0x7FF9
_POISON_BYTES = 2**22


@contextlib.contextmanager
def intercepting(runtime: Runtime, notice: Callable[[Storage], None] | None) -> Iterator[None]:
    """Show `notice` what this thread allocates, in place of any outer one. Hold the tuning lock."""
    thread, outer = threading.get_ident(), vars(runtime).get("_new_storage")

    def allocate(nbytes: int) -> Storage:
        storage = type(runtime)._new_storage(runtime, nbytes)
        if notice is not None and threading.get_ident() == thread:
            notice(storage)
        return storage

    # Shadowing the method for a while leaves every other allocation without a test to pay for.
    vars(runtime)["_new_storage"] = allocate
    try:
        yield
    finally:
        if outer is None:
            del vars(runtime)["_new_storage"]
        else:
            vars(runtime)["_new_storage"] = outer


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

    def outputs(self, candidate: Tunable) -> list[Array]:
        """What `candidate` computes. This also compiles it and warms it up."""
        for storage, data in self._saved.items():
            self._runtime._upload(storage, 0, data)
        # Ids, so that a workspace still goes back to the pool when the candidate drops it.
        fresh = set(map(id, self._saved))

        def notice(storage: Storage) -> None:
            self._poison(storage)
            fresh.add(id(storage))

        with intercepting(self._runtime, notice):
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
