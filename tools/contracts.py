"""An import-linter contract for what its wildcards cannot say: that an underscore makes a module private."""

from typing import Any

from grimp import ImportGraph
from importlinter import Contract, ContractCheck, output


def _distribution(module: str) -> list[str]:
    return module.split(".")[:2]


class PrivateModules(Contract):
    """A module with an underscore before any part of its path is imported only within its distribution."""

    def check(self, graph: ImportGraph, verbose: bool, **_: Any) -> ContractCheck:
        found = [
            f"{importer} -> {module}"
            for module in sorted(graph.modules)
            if "._" in module
            for importer in sorted(graph.find_modules_that_directly_import(module))
            if _distribution(importer) != _distribution(module)
        ]
        return ContractCheck(kept=not found, metadata={"imports": found})

    def render_broken_contract(self, check: ContractCheck) -> None:
        for line in check.metadata["imports"]:
            output.print_error(line)
