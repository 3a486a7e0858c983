"""The checks that operators share, and the plan that each of them caches."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ruda.core import DTypeError, Metadata, ShapeError
from ruda.core._dtypes import FLOATS, HALVES, DType, float32
from ruda.kernels import Runtime, Tensor

# How many problems each operator remembers. A plan is small: its kernels are shared.
PLANS = 2048


class Plan(NamedTuple):
    """Everything about a call but its data. `launch` takes the operands, then the result."""

    runtime: Runtime
    layout: Metadata
    launch: Callable[[Sequence[Any]], None]

    def __call__(self, *operands: Tensor | None) -> Tensor:
        runtime, layout, launch = self
        out = Tensor._empty(runtime, layout)
        launch((*operands, out))
        return out


def layout_of(tensor: Tensor | None) -> Metadata | None:
    return None if tensor is None else tensor._layout


def float_type(operator: str, **operands: Metadata | None) -> DType:
    """The one float type of the operands. A `bias` may be float32 beside half data."""
    (first, leader), *others = ((name, x) for name, x in operands.items() if x is not None)
    dtype = leader.dtype
    if dtype not in FLOATS:
        raise DTypeError(f"{operator}: {first} is {dtype}; cast it to one of {', '.join(map(str, FLOATS))}")
    for name, x in others:
        if x.dtype != dtype and not (name == "bias" and dtype in HALVES and x.dtype == float32):
            raise DTypeError(f"{operator}: {name} is {x.dtype} but {first} is {dtype}; cast one with astype")
    return dtype


def result_type(runtime: Runtime, operator: str, out_dtype: DType | None, default: DType) -> DType:
    if out_dtype is None:
        return default
    if out_dtype not in FLOATS:
        raise DTypeError(f"{operator}: out_dtype must be one of {', '.join(map(str, FLOATS))}, got {out_dtype}")
    runtime.require(out_dtype, operator)
    return out_dtype


def check_image(operator: str, x: Metadata, rank: int, name: str = "x") -> None:
    if x.ndim != rank + 2:
        spatial = {1: "L", 2: "H, W", 3: "D, H, W"}.get(rank, f"and {rank} spatial axes")
        raise ShapeError(f"{operator}: {name} must have {rank + 2} axes, [N, C, {spatial}], but its shape is {x.shape}")
    if 0 in x.shape[2:]:
        raise ShapeError(f"{operator}: {name} has shape {x.shape}; only its batch and channels may be empty")


def hashable(option: Any) -> Any:
    """An option as a cache key. What could not be valid becomes a value that equals no valid one."""
    kind = type(option)
    if kind is int or kind is str or option is None:
        return option
    if kind is tuple or kind is list:
        return tuple([entry if type(entry) is int else hashable(entry) for entry in option])
    if hasattr(option, "tolist"):
        return hashable(option.tolist())
    if isinstance(option, int | str) and kind is not bool:
        return int(option) if isinstance(option, int) else str(option)
    return hashable(list(option)) if isinstance(option, Sequence) else _Invalid(repr(option))


class _Invalid:
    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text
