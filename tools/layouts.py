"""Compares the shapes, types and strides of ATen's results on the ruda device with those that PyTorch traces with.

The graphs of `torch.compile` have `view`s that are valid only for the strides of its fake tensors.
"""

import collections
import contextlib
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ruda.kernels import Runtime
from ruda.kernels.plan import Builder


@contextlib.contextmanager
def without_kernels() -> Iterator[None]:
    """Operators check their arguments and lay out their results, which hold zeros, but compile and launch nothing.

    The plans made meanwhile stay in the caches, so the process is of no use for computing afterwards.
    """
    allocate = Runtime._new_storage

    def skipped(*arguments: Any, **options: Any) -> None:
        pass

    def zeroed(runtime: Runtime, nbytes: int) -> Any:
        storage = allocate(runtime, nbytes)
        runtime._upload(storage, 0, np.zeros(nbytes, np.uint8))
        return storage

    with mock.patch.object(Builder, "launch", skipped), mock.patch.object(Runtime, "_new_storage", zeroed):
        yield


def _is_on_device(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.device.type == "ruda"


def _described(x: Any) -> Any:
    """What must agree. The strides of axes of length 1, and those of an empty tensor, mean nothing."""
    if not isinstance(x, torch.Tensor):
        return x if x is None else type(x).__name__
    strides = tuple(stride if n > 1 and x.numel() else None for n, stride in zip(x.shape, x.stride(), strict=True))
    return x.device.type, x.dtype, tuple(x.shape), strides


def _in_order(x: torch.Tensor, order: Sequence[int], gap: int = 1) -> torch.Tensor:
    strides, step = [0] * x.ndim, gap
    for axis in reversed(order):
        strides[axis], step = step, step * max(x.shape[axis], 1)
    return x.new_empty_strided(x.shape, strides)


def _channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1] if rank > 2 else [*reversed(range(rank))]


def _arrangements(chance: random.Random) -> list[Callable[[torch.Tensor], torch.Tensor]]:
    """Each gives a new operand of the same shape. The later ones lay out the operands of a call differently."""
    first, later, repeated = iter([True]), iter([False]), iter([True])
    return [
        lambda x: _in_order(x, range(x.ndim)),
        lambda x: _in_order(x, _channels_last(x.ndim)),
        lambda x: _in_order(x, _channels_last(x.ndim) if next(first, False) else range(x.ndim)),
        lambda x: _in_order(x, _channels_last(x.ndim) if next(later, True) else range(x.ndim)),
        lambda x: x.new_empty(()).expand(x.shape) if next(repeated, False) else _in_order(x, _channels_last(x.ndim)),
        lambda x: _in_order(x, chance.sample(range(x.ndim), x.ndim), gap=2),
    ]


class LayoutCheck(TorchDispatchMode):
    """Checks each operator that is dispatched to the device. `outcomes` has "agrees" or "differs" for each, and why.

    With `rearranges`, it also calls the operator on uninitialised operands of other layouts, so it is for use
    `without_kernels`. Of the calls that differ only in their sizes and numbers, it checks the first `repeats`.
    """

    def __init__(self, *, rearranges: bool = False, repeats: float = float("inf")) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.outcomes: list[tuple[str, str]] = []
        self._rearranges, self._repeats = rearranges, repeats
        self._fake_mode = FakeTensorMode(allow_fallback_kernels=False)
        self._counts: collections.Counter[Any] = collections.Counter()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = args, kwargs or {}
        leaves = tree_leaves(arguments)
        kinds = (
            (x.dtype, *(min(n, 2) for n in x.shape)) if torch.is_tensor(x) else x if type(x) is bool else type(x)
            for x in leaves
        )
        self._counts[key := (op, *kinds)] += 1
        if self._counts[key] > self._repeats or not any(map(_is_on_device, leaves)):
            return op(*args, **arguments[1])
        result = self._checked(op, arguments)
        has_order = any(_is_on_device(x) and sum(n > 1 for n in x.shape) > 1 for x in leaves)
        needs_memory = op.is_view or op._schema.is_mutable or "as_strided" in op.name()
        if self._rearranges and has_order and not needs_memory:
            for arrange in _arrangements(random.Random(len(self.outcomes))):
                with contextlib.suppress(RuntimeError):  # Some operators take only some layouts.
                    self._checked(op, tree_map_only(_is_on_device, arrange, arguments))
        return result

    def _fake(self, x: torch.Tensor) -> torch.Tensor:
        room = torch.empty(x.untyped_storage().nbytes() // x.element_size(), dtype=x.dtype, device="meta")
        return FakeTensor(self._fake_mode, room.as_strided(x.shape, x.stride(), x.storage_offset()), x.device)

    def _checked(self, op: Any, arguments: Any) -> Any:
        given = [_described(x)[2:] if torch.is_tensor(x) else x for x in tree_leaves(arguments)]
        fake_args, fake_kwargs = tree_map_only(torch.Tensor, self._fake, arguments)
        result = op(*arguments[0], **arguments[1])
        try:
            with self._fake_mode, enable_python_dispatcher():
                fakes = op(*fake_args, **fake_kwargs)
        except Exception:  # There is no meta kernel, or the result's shape depends on values.
            return result
        ours, theirs = ([_described(x) for x in tree_leaves(each)] for each in (result, fakes))
        reason = "" if ours == theirs else f"{op} gives {ours}, not {theirs}, for {given}"
        self.outcomes.append(("differs" if reason else "agrees", reason))
        return result
