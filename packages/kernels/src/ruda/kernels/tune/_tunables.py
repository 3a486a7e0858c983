"""What there is to choose from."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ruda.core import OptionError
from ruda.kernels._ir import Function
from ruda.kernels._tensor.tensor import Tensor


def _check_callable(owner: str, **fields: object) -> None:
    for name, value in fields.items():
        if not callable(value):
            raise OptionError(f"{owner}: {name} must be a function, got {value!r}")


@dataclass(frozen=True)
class Tunable:
    """One way to do the work.

    `run(*args)` returns its output tensor or tensors; one that works in place returns the tensor it wrote.
    If it returns None, the tensors among its arguments count as its output. `accepts(*args)` says whether it
    can take a problem. It is also passed over if a trial raises `UnsupportedError`, `KernelError` or
    `OutOfMemoryError`.
    """

    name: str
    run: Callable[..., Tensor | tuple[Any, ...] | None]
    accepts: Callable[..., bool] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise OptionError(f"Tunable: name must be a string that is not empty, got {self.name!r}")
        _check_callable("Tunable", run=self.run)
        if self.accepts is not None:
            _check_callable("Tunable", accepts=self.accepts)

    def _takes(self, args: tuple[Any, ...]) -> bool:
        return self.accepts is None or bool(self.accepts(*args))


@dataclass(frozen=True, kw_only=True)
class Planned(Tunable):
    """A candidate that is a plan, so that `kernels()` can tell what it would launch without running it."""

    kernels: Callable[[], Iterable[Function]]


def _checked(candidates: Sequence[Tunable]) -> tuple[Tunable, ...]:
    if not isinstance(candidates, Sequence) or not all(isinstance(entry, Tunable) for entry in candidates):
        raise OptionError(f"TunableSet: candidates must be a sequence of Tunable, got {candidates!r}")
    names = [candidate.name for candidate in candidates]
    if len(set(names)) < len(names):
        raise OptionError(f"TunableSet: each candidate needs a name of its own, got {names}")
    return tuple(candidates)


@dataclass(frozen=True)
class TunableSet:
    """The candidates for one operation. Each function takes the arguments of the call.

    Problems with the same `key` share a winner. It is made of ints, strings, bools, dtypes, None and tuples.
    `inputs` makes a tuple of new arguments for the trials. `candidates` is a sequence, or a function that
    gives one. The first that accepts a problem is the plain one: the default, and the reference that the
    others must agree with. `tolerance` replaces the dtype's bound on their relative error in the 2-norm.
    """

    key: Callable[..., Hashable]
    inputs: Callable[..., tuple[Any, ...]]
    candidates: Sequence[Tunable] | Callable[..., Sequence[Tunable]]
    tolerance: float | None = None

    def __post_init__(self) -> None:
        _check_callable("TunableSet", key=self.key, inputs=self.inputs)
        if not callable(self.candidates):
            object.__setattr__(self, "candidates", _checked(self.candidates))
        tolerance = self.tolerance
        if tolerance is not None and not (isinstance(tolerance, int | float) and 0 <= tolerance < math.inf):
            raise OptionError(f"TunableSet: tolerance must be None or a finite number of at least 0, got {tolerance!r}")

    def _offered(self, args: tuple[Any, ...]) -> Sequence[Tunable]:
        return _checked(self.candidates(*args)) if callable(self.candidates) else self.candidates
