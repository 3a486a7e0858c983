"""What other libraries' operators do with a tensor, so that an update of their arrays is never lost."""

import dis
from collections.abc import Sequence
from types import FrameType
from typing import Any

import numpy as np

from ruda.core import DTypeError
from ruda.kernels._runtime.array import DeviceArray

# The ufuncs behind an array's binary operators, and the names of ours.
OPERATORS: dict[Any, str] = {
    np.add: "add",
    np.subtract: "sub",
    np.multiply: "mul",
    np.true_divide: "truediv",
    np.floor_divide: "floordiv",
    np.remainder: "mod",
    np.power: "pow",
    np.bitwise_and: "and",
    np.bitwise_or: "or",
    np.bitwise_xor: "xor",
    np.left_shift: "lshift",
    np.right_shift: "rshift",
    np.less: "lt",
    np.less_equal: "le",
    np.greater: "gt",
    np.greater_equal: "ge",
    np.equal: "eq",
    np.not_equal: "ne",
}


def _on_host(x: Any) -> Any:
    if isinstance(x, tuple):
        return tuple(map(_on_host, x))
    return np.asarray(x) if isinstance(x, DeviceArray) else x


def run_on_host(ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    """A ufunc's method, on host copies of the tensors. None of those may be a target."""
    targets = inputs[:1] if method == "at" else options.get("out", ())
    if any(isinstance(target, DeviceArray) for target in targets):
        raise DTypeError(f"numpy.{ufunc.__name__} cannot write to a tensor; use ruda.prim, or assign to tensor[...]")
    return getattr(ufunc, method)(*map(_on_host, inputs), **{name: _on_host(x) for name, x in options.items()})


def refuse_rebinding(left: Any, name: str, caller: FrameType | None) -> None:
    """Refuses `left += tensor` and its kin, after another library's array `left` has declined it.

    Python then tries the tensor's reflected operator, whose result would replace the name and leave the array as it
    was. Only the caller's instruction tells that from `left + tensor`.
    """
    if caller is None or not (hasattr(left, "shape") and hasattr(left, f"__i{name}__")):
        return
    for instruction in dis.get_instructions(caller.f_code):
        if instruction.offset == caller.f_lasti:
            if instruction.opname == "BINARY_OP" and instruction.argrepr.endswith("="):
                raise DTypeError(
                    f"{instruction.argrepr}: a {type(left).__module__}.{type(left).__name__} cannot be updated by a "
                    "tensor; convert one of them to the other's kind first"
                )
            return
