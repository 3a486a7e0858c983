"""The cases of all the packages that are installed."""

import importlib
import importlib.util
import pkgutil
from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple

import ruda
from ruda.core.dtypes import DType, float64
from ruda.kernels._runtime.device import Limits
from ruda.kernels.check._case import Case
from ruda.kernels.check._speed import Timing


class Entry(NamedTuple):
    """A case in one type."""

    package: str
    family: str
    case: Case
    dtype: DType

    @property
    def name(self) -> str:
        return f"{self.case.operator}, {self.case.problem}, {self.dtype}"

    @property
    def is_quick(self) -> bool:
        return self.case.is_quick and self.dtype == self.case.dtypes[0]

    def suits(self, limits: Limits) -> bool:
        return self.case.suits(limits) and (limits.float64 or self.dtype != float64)


def _modules() -> Iterator[tuple[str, ModuleType]]:
    """Each `ruda.PACKAGE._cases`. A package without one, such as `ruda.torch`, is not imported."""
    for package in sorted(found.name for found in pkgutil.iter_modules(ruda.__path__)):
        spec = importlib.util.find_spec(f"ruda.{package}")
        inside = pkgutil.iter_modules((spec and spec.submodule_search_locations) or [])
        if any(found.name == "_cases" for found in inside):
            yield package, importlib.import_module(f"ruda.{package}._cases")


def entries() -> list[Entry]:
    return [
        Entry(package, family, case, dtype)
        for package, module in _modules()
        for family, cases in module.FAMILIES.items()
        for case in cases
        for dtype in case.dtypes
    ]


def timings() -> dict[str, Timing]:
    return {f"{each.operator}, {each.dtype}": each for _, module in _modules() for each in module.TIMINGS}
