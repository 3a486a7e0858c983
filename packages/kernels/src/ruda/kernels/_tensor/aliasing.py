"""The rule that makes operands safe to write when they overlap."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from ruda.core import Metadata, OptionError, ShapeError
from ruda.core.metadata import extent, overlaps_itself
from ruda.kernels._runtime.pool import NO_FAULTS, Placeholder, Storage
from ruda.kernels._tensor.parameters import Parameter
from ruda.kernels._tensor.tensor import Tensor

_FEW = 8
_overlaps_itself = functools.lru_cache(maxsize=4096)(overlaps_itself)


def check_writable(target: Tensor, operator: str) -> None:
    if target._storage.loan is not None and target._storage.loan.read_only:
        raise OptionError(f"{operator}: this tensor's memory is read-only; write to a copy()")
    if _overlaps_itself(target._layout):
        raise ShapeError(
            f"{operator}: cannot write to a view that overlaps itself (shape {target.shape}, "
            f"strides {target.strides}); write to a copy()"
        )


def _may_alias(a: Tensor, b: Tensor) -> bool:
    return a._storage is b._storage or a._storage.loan is not None or b._storage.loan is not None


def _span(tensor: Tensor) -> tuple[Hashable, int, int]:
    storage = tensor._storage
    space, start = (storage, 0) if type(storage) is Placeholder else tensor._runtime._locate(storage.buffer)
    low, high = (start + end * tensor.dtype.itemsize for end in extent(tensor._meta))
    return space, low, high


def shares_memory(a: Tensor, b: Tensor) -> bool:
    """Whether the ranges of memory that two tensors span meet."""
    if not (_may_alias(a, b) and a.size and b.size):
        return False
    (space, low, high), (other_space, other_low, other_high) = _span(a), _span(b)
    return space == other_space and low < other_high and other_low < high


def same_elements(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors are one view of one array."""
    if a is b:
        return True
    return _may_alias(a, b) and a._layout._replace(offset=0) == b._layout._replace(offset=0) and _span(a) == _span(b)


def may_collide(a: Tensor, b: Tensor) -> bool:
    """Whether two targets may have an element in common. It is exact for those of one shape, strides and size."""
    if not shares_memory(a, b):
        return False
    distance, part = divmod(_span(b)[1] - _span(a)[1], a.dtype.itemsize)
    if part or (a.shape, a.strides, a.dtype.itemsize) != (b.shape, b.strides, b.dtype.itemsize):
        return True
    return _overlaps_itself(Metadata((2, *a.shape), (distance, *a.strides)))


def overlaps(
    operator: str, tensors: Sequence[Tensor], targets: Mapping[int, Parameter], in_place: bool
) -> dict[int, int | None]:
    """The positions of the tensors that writing another would spoil. `targets` has the written ones' parameters.

    Each maps to None, and must be copied first. But with `in_place`, one that has the very elements of a written one
    maps to that one's position.
    """
    changes: dict[int, int | None] = {}
    # Among long lists, a target is compared only with the tensors on its own storage.
    sharing: defaultdict[Storage, list[tuple[int, Tensor]]] | None = None
    if len(targets) > _FEW and all(x._storage.loan is None for x in tensors):
        sharing = defaultdict(list)
        for other, x in enumerate(tensors):
            sharing[x._storage].append((other, x))
    for written in targets:
        target = tensors[written]
        storage = target._storage
        if storage.loan is not None or _overlaps_itself(target._layout):
            check_writable(target, operator)
        for other, x in enumerate(tensors) if sharing is None else sharing[storage]:
            if other == written or (x._storage is not storage and storage.loan is None and x._storage.loan is None):
                continue
            if other in targets:
                if may_collide(target, x):
                    first, second = targets[written].name, targets[other].name
                    both = "two of the outputs" if first == second else f"{first} and {second}"
                    raise ShapeError(f"{operator}: {both} overlap; give each its own memory")
            elif in_place and (x is target or same_elements(target, x)):
                changes.setdefault(other, written)
            elif shares_memory(target, x):
                changes[other] = None
    return changes


def unspoil(target: Tensor, tensors: Sequence[Tensor]) -> None:
    """If all of a storage is about to be overwritten, and not from itself, what was there no longer matters."""
    storage = target._storage
    is_whole = 0 < storage.nbytes == target.size * target.dtype.itemsize
    if is_whole and sum(x._storage is storage for x in tensors) == 1:
        storage.faults = NO_FAULTS
