"""Makes the public function of an elementwise operation."""

from typing import Any, Protocol

from ruda.kernels import Tensor, TensorLike
from ruda.kernels.elementwise import Operation, apply


class Unary(Protocol):
    operation: Operation

    def __call__(self, x: TensorLike, *, out: TensorLike | None = None) -> Tensor: ...


class Binary(Protocol):
    operation: Operation

    def __call__(self, a: TensorLike, b: TensorLike, *, out: TensorLike | None = None) -> Tensor: ...


def _published(function: Any, operation: Operation, doc: str) -> Any:
    function.__name__ = function.__qualname__ = operation.name
    function.__module__, function.__doc__, function.operation = "ruda.prim", doc, operation
    return function


def unary(operation: Operation, doc: str) -> Unary:
    def function(x: TensorLike, *, out: TensorLike | None = None) -> Any:
        return apply(operation, (x,), out)

    published: Unary = _published(function, operation, f"{doc}\n\nIt is taken of each element of `x`.")
    return published


def binary(operation: Operation, doc: str) -> Binary:
    def function(a: TensorLike, b: TensorLike, *, out: TensorLike | None = None) -> Any:
        return apply(operation, (a, b), out)

    published: Binary = _published(function, operation, f"{doc}\n\n`a` and `b` broadcast, and may be scalars.")
    return published
