"""What stored winners and verdicts are kept for: the code that their kernels are compiled from."""

import weakref
from collections.abc import Iterable

from ruda.kernels._ir import Function
from ruda.kernels._runtime import cache
from ruda.kernels._runtime.interface import Runtime

_hashes: weakref.WeakKeyDictionary[Runtime, dict[Function, str]] = weakref.WeakKeyDictionary()


def source_hash(runtime: Runtime, kernels: Iterable[Function], *terms: object) -> str:
    """Of the generated source of `kernels`, in any order, and of `terms`. It is the same in every process."""
    known, found = _hashes.setdefault(runtime, {}), set()
    for kernel in kernels:
        if kernel not in known:
            known[kernel] = cache.key(runtime._printer(kernel).render(), kernel.group, kernel.flush_denormals)
        found.add(known[kernel])
    return cache.key(sorted(found), *terms)
