"""PyTorch's compositions of common layers, each as one dispatch where no gradient is recorded.

A `linear` is otherwise three views and a product, and each of the four costs a call into Python.
"""

from typing import Any

from ruda.torch._dispatch import KEY, Operator, operators, register
from ruda.torch._replay import replayed
from ruda.torch._tracing import composition, is_unwatched


def _shorten(op: Operator) -> None:
    composed = composition(op)
    short = replayed(op, composed)

    def at_autograd(*args: Any) -> Any:
        return short(*args) if is_unwatched(*args) else composed(*args)

    register(op, short)
    register(op, at_autograd, f"Autograd{KEY}")


for _op in operators("linear matmul layer_norm batch_norm"):
    _shorten(_op)
