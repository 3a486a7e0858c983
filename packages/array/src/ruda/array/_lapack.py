"""Factorisations, which are computed on the host."""

from collections.abc import Callable
from typing import Any

from ruda.array._operands import downloaded, runtime_of, uploaded
from ruda.kernels.plan import refuse_if_traced


def in_lapack(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """NumPy's `function` on host copies of the arrays. Its results go to their device, and several come as a tuple."""
    refuse_if_traced(f"call {function.__name__}, which reads its operands to factorise them in the host's LAPACK")
    runtime = runtime_of(*arguments, *options.values())
    found = function(*map(downloaded, arguments), **{name: downloaded(x) for name, x in options.items()})
    return uploaded(found, runtime)
