"""`isin`."""

from typing import Any

from ruda import prim
from ruda.core import DTypeError
from ruda.core.dtypes import category, result_type
from ruda.kernels import Tensor
from ruda.torch._dispatch import native


@native("isin.Tensor_Tensor isin.Tensor_Scalar isin.Scalar_Tensor")
def isin(elements: Any, tests: Any, assume_unique: bool, invert: bool) -> Tensor:
    if any(category(result_type(x)) not in (1, 2) for x in (elements, tests)):
        raise DTypeError("the elements and the test elements must be integers or real floats")
    if not isinstance(tests, Tensor):
        return (prim.not_equal if invert else prim.equal)(elements, tests)
    if not isinstance(elements, Tensor):
        return prim.all(tests != elements) if invert else prim.any(tests == elements)
    dtype = result_type(elements, tests)
    return prim.isin(*(x if x.dtype == dtype else x.astype(dtype) for x in (elements, tests)), invert=invert)
