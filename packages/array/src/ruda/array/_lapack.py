"""The one way in which `ruda.array` computes on the host."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ruda.array._operands import default, runtime_of, taken
from ruda.kernels import Tensor
from ruda.kernels.plan import refuse_if_traced


def in_lapack(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """NumPy's `function` on host copies of the arrays. Its results go to their device, and several come as a tuple."""
    refuse_if_traced(f"call {function.__name__}, which reads its operands to factorise them in the host's LAPACK")
    runtime = runtime_of(*arguments, *options.values())

    def downloaded(x: Any) -> Any:
        return x.numpy() if isinstance(x, Tensor) else x

    def uploaded(x: Any) -> Any:
        if isinstance(x, tuple | list):
            return tuple(map(uploaded, x))
        return taken(np.asarray(x), default(np.asarray(x).dtype, runtime), runtime)

    return uploaded(function(*map(downloaded, arguments), **{name: downloaded(x) for name, x in options.items()}))
