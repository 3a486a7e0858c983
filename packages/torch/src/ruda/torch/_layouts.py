"""The layouts that PyTorch's meta kernels give results. Traced graphs have `view`s that are valid only for those.

A *rule* takes the shape of a result and the operator's arguments, and gives the result's axes, slowest first.

The import teaches fake tensors a better result for a few operators. Convolutions, and 3-D reflection and replication
padding, keep channels-last as on the CPU. FFTs and triangular solves are contiguous. Batch norm in evaluation has empty
statistics, and group norm of a half type float32 ones. The stride of an axis of length 1 may still differ, and in rare
cases so may the order of an elementwise result with such axes. A compiled graph that relies on one makes a copy.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ruda.core import Metadata
from ruda.core.arguments import broadcast_shapes
from ruda.core.dtypes import category, compute_type, float32
from ruda.core.metadata import channels_last_order, dense, expand, is_dense, memory_order
from ruda.kernels import Tensor, empty, operator
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.map import copied
from ruda.torch._tensors import is_torch_channels_last, runtime, viewed

Shape: TypeAlias = tuple[int, ...]
Rule: TypeAlias = Callable[[Shape, Sequence[Any]], Sequence[int]]


def contiguous(shape: Shape, arguments: Sequence[Any]) -> Sequence[int]:
    return range(len(shape))


def image(*positions: int) -> Rule:
    """Channels-last if PyTorch takes any of the arguments at `positions` to be so, and otherwise contiguous."""

    def rule(shape: Shape, arguments: Sequence[Any]) -> Sequence[int]:
        images = (arguments[at] for at in positions if arguments[at].ndim == len(shape))
        return channels_last_order(len(shape)) if any(map(is_torch_channels_last, images)) else range(len(shape))

    return rule


def like(*positions: int, casts: bool = True) -> Rule:
    """The order of an elementwise result of the arguments at `positions`, or of all of them.

    Those that do not broadcast to the result have no say, so the statistics beside it are contiguous. Unless
    `casts` is False, the meta kernel first casts them to the type that it computes in, which makes them dense.
    """

    def rule(shape: Shape, arguments: Sequence[Any]) -> Sequence[int]:
        chosen = [arguments[at] for at in positions if isinstance(arguments[at], Tensor)] or arguments
        layouts = [x.layout for x in chosen if isinstance(x, Tensor) and x.ndim]
        return elementwise_order(shape, *(_cast(*layouts) if casts and len(layouts) > 1 else layouts))

    return rule


ELEMENTWISE = like()


@functools.lru_cache(maxsize=4096)
def _cast(*operands: Metadata) -> Sequence[Metadata]:
    wide = compute_type(max((x.dtype for x in operands), key=lambda dtype: (category(dtype), dtype.itemsize)))
    return [x if x.dtype == wide else densified(x) for x in operands]


def densified(x: Metadata) -> Metadata:
    """The layout of an elementwise result of `x` alone."""
    return dense(x.shape, x.dtype, elementwise_order(x.shape, x))


def _broadcast_strides(x: Metadata, shape: Shape) -> Shape | None:
    """Those of PyTorch's `expand`, which gives a new axis of length 1 the stride of a contiguous one."""
    new = len(shape) - x.ndim
    if new < 0 or not x.ndim or any(own not in (1, size) for own, size in zip(x.shape, shape[new:], strict=True)):
        return None
    strides = [by * (own == size) for own, by, size in zip(x.shape, x.strides, shape[new:], strict=True)]
    for axis in reversed(range(new)):
        strides.insert(0, strides[0] * shape[axis + 1] if shape[axis] == 1 else 0)
    return tuple(strides)


@functools.lru_cache(maxsize=4096)
def elementwise_order(shape: Shape, *operands: Metadata) -> Sequence[int]:
    """PyTorch's order. It is not `memory_order` where broadcasting leaves a choice, or an axis has length 1."""
    every = [strides for x in operands if (strides := _broadcast_strides(x, shape))]
    layouts, formats = [Metadata(shape, strides) for strides in every], [tuple(range(len(shape)))]
    formats += [channels_last_order(4)] if len(shape) == 4 else []
    if len(shared := [order for order in formats if all(is_dense(x, order) for x in layouts)]) == 1:
        return shared[0]

    def is_slower(a: int, b: int) -> bool | None:
        for strides in every:
            if strides[a] and strides[b] and (strides[a] != strides[b] or shape[a] > shape[b]):
                return strides[a] >= strides[b]
        return None

    # An insertion sort, fastest axis first, which jumps over the axes that no operand orders.
    order = list(reversed(range(len(shape))))
    for moving in range(1, len(shape)):
        for earlier in reversed(range(moving)):
            verdict = is_slower(order[earlier], order[moving])
            if verdict is False:
                break
            if verdict:
                order[earlier], order[moving], moving = order[moving], order[earlier], earlier
    return tuple(reversed(order))


@operator(name="to")
def _reordered(plan: Builder, x: Ref, order: Sequence[int]) -> Ref:
    return copied(plan, x, order=order)


def in_order(x: Tensor, order: Sequence[int]) -> Tensor:
    """`x` with dense strides in `order`. It is copied only if its elements lie otherwise."""
    strides = dense(x.shape, x.dtype, order).strides
    if x.strides == strides:
        return x
    return viewed(x, x.layout._replace(strides=strides)) if is_dense(x.layout, order) else _reordered(x, tuple(order))


def written_in_order(function: Callable[..., Tensor], rule: Rule, *operands: Any) -> Tensor:
    """The result of an elementwise `function`, which is given an `out` if its own order would not be the rule's."""
    layouts = [x.layout for x in operands if isinstance(x, Tensor) and x.ndim]
    if all(map(is_dense, layouts)):
        return function(*operands)
    shape = broadcast_shapes([x.shape for x in layouts], "the operands")
    order, own = rule(shape, operands), memory_order(*(expand(x, shape) for x in layouts), dense(shape, float32))
    if is_dense(dense(shape, float32, own), order):
        return function(*operands)
    # A call on no elements tells the type, and launches nothing.
    dtype = function(*(x.expand(shape)[:0] if isinstance(x, Tensor) and x.ndim else x for x in operands)).dtype
    return function(*operands, out=empty_tensor(dense(shape, dtype, order)))


def empty_tensor(layout: Metadata) -> Tensor:
    """New memory with a dense `layout`."""
    return viewed(empty(layout.size, layout.dtype, runtime=runtime()), layout)
