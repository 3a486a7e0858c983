"""`isin`."""

from typing import Any

from ruda import prim
from ruda.core import DTypeError
from ruda.core.dtypes import bool_, category, result_type
from ruda.kernels import Tensor, empty
from ruda.torch._dispatch import native
from ruda.torch._folds import Fold, blocks

# Up to this many test elements are each compared with every element. More are sorted and searched.
_FEW = 64
_MOST_SEARCHES = 2**20
_is_among = Fold(prim.equal, combine=prim.logical_or)


@native("isin.Tensor_Tensor isin.Tensor_Scalar isin.Scalar_Tensor")
def isin(elements: Any, tests: Any, assume_unique: bool, invert: bool) -> Tensor:
    if any(category(result_type(x)) not in (1, 2) for x in (elements, tests)):
        raise DTypeError("the elements and the test elements must be integers or real floats")
    if not isinstance(tests, Tensor):
        return (prim.not_equal if invert else prim.equal)(elements, tests)
    if not isinstance(elements, Tensor):
        return prim.all(tests != elements) if invert else prim.any(tests == elements)
    dtype = result_type(elements, tests)
    line, tests = elements.reshape(elements.size), tests.reshape(tests.size).astype(dtype)
    out, tests = empty(line.shape, bool_, runtime=line.runtime), tests if tests.size <= _FEW else prim.sort(tests)
    for run in blocks(line.size, 1, _MOST_SEARCHES):
        part = line[run] if line.dtype == dtype else line[run].astype(dtype)
        if tests.size <= _FEW:
            found = _is_among(part[:, None], tests, axes=[1], dtype=bool_)
        else:
            found = prim.take(tests, prim.searchsorted(tests[:-1], part)) == part
        prim.not_equal(found, invert, out=out[run])
    return out.reshape(elements.shape)
