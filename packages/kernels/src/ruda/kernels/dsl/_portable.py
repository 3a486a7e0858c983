"""Several ways to compute the same values, of which each target takes the first that it can."""

from collections.abc import Callable, Mapping, Sequence

from ruda.kernels._ir import Block, Need, Type
from ruda.kernels.dsl._trace import current
from ruda.kernels.dsl._values import Value


def portable(types: Sequence[Type], methods: Mapping[Need, Callable[[], Sequence[Value]]]) -> list[Value]:
    """Trace all the `methods`, which give values of `types`. The last must need nothing."""
    trace = current()
    results, blocks = [trace.emit("variable", type) for type in types], tuple(Block() for _ in methods)
    for block, method in zip(blocks, methods.values(), strict=True):
        with trace.inside(block):
            for result, value in zip(results, method(), strict=True):
                trace.effect("assign", result, value.astype(result.type.dtype)._node)
    trace.effect("portable", attr=tuple(methods), blocks=blocks)
    return [Value(trace.emit("read", result.type, result)) for result in results]
