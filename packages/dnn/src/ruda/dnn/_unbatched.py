"""Images without a batch axis. The axis is added while a call is planned, so a warm call pays nothing for it."""

import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

from ruda.core import ShapeError
from ruda.core.metadata import subscript
from ruda.kernels.plan import Builder, Ref

F = TypeVar("F", bound=Callable[..., Any])

# The parameters that have a batch axis if `x` has one.
_IMAGES = ("x", "grad", "indices", "residual")


def _batch_of_one(x: Ref) -> Ref:
    span = max((n * abs(stride) for n, stride in zip(x.shape, x.strides, strict=True)), default=1)
    return x._replace(shape=(1, *x.shape), strides=(span, *x.strides))


def batch_optional(
    rank: Callable[[Mapping[str, Any]], int] = operator.itemgetter("rank"), *, gives_images: bool = True
) -> Callable[[F], F]:
    """Lets an operator's body take `x` as `[C, *size]`. `rank` counts the spatial axes, from the arguments."""

    def decorate(emit: F) -> F:
        @functools.wraps(emit)
        def with_batch(plan: Builder, *args: Any, **kwargs: Any) -> Any:
            arguments = inspect.signature(emit).bind(plan, *args, **kwargs).arguments
            if (shape := arguments["x"].shape) == () or len(shape) != rank(arguments) + 1:
                return emit(**arguments)
            arguments |= {name: _batch_of_one(x) for name in _IMAGES if (x := arguments.get(name)) is not None}
            if (epilogue := arguments.get("epilogue")) is not None:
                arguments["epilogue"] = dataclasses.replace(
                    epilogue, operands=tuple(map(_batch_of_one, epilogue.operands))
                )
            try:
                results = emit(**arguments)
            except ShapeError as error:
                raise ShapeError(f"{error} (x, of shape {shape}, was taken as a batch of one)") from None
            if not gives_images:
                return results
            return subscript(results, 0) if isinstance(results, Ref) else [subscript(x, 0) for x in results]

        return cast(F, with_batch)

    return decorate
