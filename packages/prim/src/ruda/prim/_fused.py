"""A user's formula as one elementwise kernel."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from ruda.core import Metadata, OptionError
from ruda.core.dtypes import COMPLEX_PART, HALVES, DType, bool_, category, compute_type, float32
from ruda.kernels import TensorLike
from ruda.kernels.dsl import Formula
from ruda.kernels.elementwise import Described, Signature, apply, complex_type, promoted
from ruda.kernels.plan import Scalar


class Fused(Protocol):
    def __call__(self, *operands: TensorLike, out: Any = None) -> Any: ...


def _strongest(name: str, operands: Described, categories: tuple[int, ...]) -> DType | None:
    """The promoted type of the tensors of these categories."""
    tensors = [x for x in operands if isinstance(x, Metadata) and category(x.dtype) in categories]
    return promoted(name, tensors) if tensors else None


@dataclass(frozen=True)
class _UserRule:
    name: str
    function: Callable[..., Any]

    def signature(self, operands: Described) -> Signature:
        inexact = _strongest(self.name, operands, (2, 3))
        real = float32 if inexact is None else COMPLEX_PART.get(inexact, inexact)

        def arrives_as(x: Metadata | Scalar) -> DType:
            if isinstance(x, Metadata) and x.shape:
                return compute_type(x.dtype)
            if category(x.dtype) != 1:
                return (bool_, bool_, compute_type(real), complex_type(real))[category(x.dtype)]
            return _strongest(self.name, operands, (1,)) or (x.dtype if inexact is None else compute_type(real))

        inputs = tuple(map(arrives_as, operands))
        formula = Formula(self.function, inputs, several=True)
        outputs = tuple(real if dtype == float32 and real in HALVES else dtype for dtype in formula.gives)
        return Signature(formula, inputs, outputs, formula.is_tuple)


def elementwise(formula: Callable[..., Any]) -> Fused:
    """A function that applies `formula` at each position of its operands, in one kernel.

    `formula` takes a device value for each operand and returns one, or a tuple for several outputs. It may call
    the elementwise operators of `ruda.prim`, and branches only through `where`. The operands broadcast, and
    scalars among them cause no compile. `out` is a tensor, or a tuple of them, and may hold operands.

    An entry of `out` may be None, for a result in new memory. The outputs have one shape, and must not overlap each
    other.

    - A tensor with axes arrives as a value of its own type, or float32 for a half type.
    - A complex one has `real`, `imag`, `conj()`, `abs`, `==`, `+ - * /`, and `**` of a constant int.
    - A float scalar or 0-d tensor is float64 if that is the promoted type of the float tensors, and otherwise float32.
    - An integer one has the promoted type of the integer tensors. Without any, it is a float beside float tensors, and
      otherwise int64.

    A result has the type that the formula computed, but float32 is stored as a half type if the float operands promote
    to that. Signed overflow and integer division by zero are undefined with Python's operators, and defined with `add`,
    `floor_divide` and their kin.

    >>> lerp = elementwise(lambda a, b, t: a + t * (b - a))
    >>> lerp([0.0, 10.0], [4.0, 20.0], 0.25).numpy()
    array([ 1. , 12.5], dtype=float32)
    """
    if not callable(formula):
        raise OptionError(f"elementwise: formula must be a function of device values, got {formula!r}")
    name = getattr(formula, "__name__", "<lambda>").replace("<lambda>", "elementwise")
    rule = _UserRule(name, formula)

    def fused(*operands: TensorLike, out: Any = None) -> Any:
        return apply(rule, operands, tuple(out) if isinstance(out, list) else out)

    fused.__name__ = fused.__qualname__ = name
    fused.__doc__ = formula.__doc__
    return fused
