"""A function of Python's numbers, applied to arrays."""

from typing import Any

import numpy as np

from ruda.array._operands import downloaded, runtime_of, uploaded
from ruda.kernels.plan import refuse_if_traced


class vectorize(np.vectorize):
    """NumPy's loop in Python, over host copies of the arrays. Its results return to their device.

    For a kernel, write the function with `where` in place of `if`, or give it to `ruda.prim.elementwise`.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        refuse_if_traced("call a function from vectorize, which loops on the host")
        found = super().__call__(*map(downloaded, args), **{name: downloaded(x) for name, x in kwargs.items()})
        return uploaded(found, runtime_of(*args, *kwargs.values()))
