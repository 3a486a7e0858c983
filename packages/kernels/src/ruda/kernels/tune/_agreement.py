"""Whether a candidate's output is the plain one's."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ruda.core.dtypes import COMPLEX_PART, bfloat16, float16, float32, float64

Array: TypeAlias = NDArray[Any]

_TOLERANCES = {float16: 2e-3, bfloat16: 1.6e-2, float32: 2e-5, float64: 1e-11}
# Doubles are made this many at a time.
_CHUNK = 2**18


def has_nan(outputs: Sequence[Array]) -> bool:
    with np.errstate(invalid="ignore"):
        return any(np.isnan(output).any() for output in outputs)


def disagreement(outputs: Sequence[Array], reference: Sequence[Array], tolerance: float | None) -> str | None:
    """What is wrong with `outputs`, if anything is."""
    if len(outputs) != len(reference):
        return f"it has {len(outputs)} outputs instead of {len(reference)}"
    for number, (got, wanted) in enumerate(zip(outputs, reference, strict=True)):
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            return f"output {number} is {got.dtype} {got.shape} instead of {wanted.dtype} {wanted.shape}"
        part = COMPLEX_PART.get(got.dtype, got.dtype)
        if part not in _TOLERANCES:
            # As bytes, since an unwritten bool would otherwise be true.
            if got.tobytes() != wanted.tobytes():
                return f"output {number} differs, and {got.dtype} must be exact"
            continue
        if has_nan([got]):
            return f"output {number} has NaN, or elements that were not written"
        error = _relative_error(got.ravel().view(part), wanted.ravel().view(part))
        allowed = _TOLERANCES[part] if tolerance is None else tolerance
        if not error <= allowed:
            return f"output {number} has a relative error of {error:.2g}, above {allowed:.2g}"
    return None


def _norm(values: Array) -> float:
    """Scaled so that no square overflows. It avoids BLAS, whose spinning threads would upset a CPU's timings."""
    largest = float(np.abs(values).max(initial=0))
    return largest * math.sqrt(np.square(values / largest).sum()) if 0 < largest < math.inf else largest


def _relative_error(got: Array, wanted: Array) -> float:
    """Infinities must match, and are left out of the norm."""
    error = size = 0.0
    with np.errstate(all="ignore"):
        for start in range(0, got.size, _CHUNK):
            ours, theirs = (values[start : start + _CHUNK].astype(float64) for values in (got, wanted))
            error = math.hypot(error, _norm(np.where(ours == theirs, 0, ours - theirs)))
            size = math.hypot(size, _norm(np.where(np.isinf(theirs), 0, theirs)))
    return error / size if size else math.inf if error else 0.0
