"""The warm path: one look-up leads from the metadata of an ATen operator's arguments to a plan.

The first call with some metadata runs the kernel. The second runs it under a `Recording`. If the kernel did nothing but
run ruda's operators, later calls run the recorded plan on the operands' storages, and skip the kernel.

There is no such plan for a call that draws random numbers, reads a value, or is given a CPU tensor, a tensor subclass,
an empty tensor or a conjugated view. Floats are part of the plan, except those of arithmetic such as an optimiser's.
"""

import functools
import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import torch

from ruda.core import RudaError
from ruda.kernels.graph import Trace
from ruda.kernels.plan import Executor, Plan, Recording, plans
from ruda.kernels.storage import ALIGNMENT_CLASSES, Storage, checks_queued, name_checks, storage_of
from ruda.torch._errors import translated
from ruda.torch._tensors import DEVICE, Form, form_of, new_tensor, raw, runtime

LARGEST_HALF = 65504
# Calls that differ only in their numbers, or in how their operands overlap, get no more plans than this.
_MOST_VARIANTS = 16
_MOST_SIGHTINGS = 2**13
_MOST_LISTED = 64
_MOST_LAUNCHES = 256

_TENSOR, _PARAMETER = torch.Tensor, torch.nn.Parameter
_OWN_KEYS = frozenset((type(None), bool, str, torch.dtype, torch.device, torch.layout, torch.memory_format))
_default_dtype = torch.get_default_dtype
_fp32_precision = torch._C._get_fp32_precision_getter

# For each key that has missed: its variants so far, and whether each may be recorded.
_sightings: dict[Hashable, dict[Hashable, bool]] = {}


class _Replay(NamedTuple):
    """Each of `results` is the slot and the form of a new tensor, the position of an argument, or a constant."""

    executor: Executor
    results: tuple[tuple[int | None, Form | None, Any], ...]
    is_tuple: bool
    overwritten: tuple[int, ...]
    has_checks: bool


def _describe(
    values: Iterable[Any], key: list[Any], storages: list[Storage], starts: list[int], numbers: list[Any], most: float
) -> bool:
    """Add the arguments to the lists, and say whether a plan can serve them. It raises for another device's tensor."""
    for x in values:
        kind = type(x)
        if kind is _TENSOR or kind is _PARAMETER:
            storage, offset, dtype = x.untyped_storage()._ruda, x.storage_offset(), x.dtype
            if not storage.nbytes or x.is_neg() or (dtype.is_complex and x.is_conj()):
                return False
            alignment = offset % ALIGNMENT_CLASSES
            key += x.shape, x.stride(), alignment, dtype
            storages.append(storage)
            starts.append(offset - alignment)
        elif kind in _OWN_KEYS:
            key.append(x)
        elif kind is float or kind is int:
            key.append(kind)
            numbers.append(x)
        elif kind is not list or len(x) > most:
            return False
        elif not x or type(x[0]) is int:
            key.append(tuple(x))
        else:
            key.append(len(x))
            if not _describe(x, key, storages, starts, numbers, most):
                return False
    return True


def replayed(
    op: Any,
    kernel: Callable[..., Any],
    *,
    passes_floats: bool = False,
    reads_target: bool = False,
    takes_lists: bool = False,
) -> Callable[..., Any]:
    """`kernel`, a function of PyTorch's tensors, with the warm path before it. Errors name `op`.

    What it does may depend on its arguments' metadata, the default dtype and the precision of products. It must call
    `Recording.abandon` if it depends on more, or has an effect beyond the elements of tensors.
    `passes_floats` promises that it treats alike all floats but 0 and 1 that fit a half, and `reads_target` that it
    reads whatever it writes. One that `takes_lists` of any length treats all floats alike.
    """
    most = math.inf if takes_lists else _MOST_LISTED

    def run(*args: Any, **kwargs: Any) -> Any:
        # This is the whole of a warm call, so it has loops in place of comprehensions, and few calls.
        key: list[Any] = [run, _default_dtype(), _fp32_precision("cuda", "matmul")]
        storages: list[Storage] = []
        starts: list[int] = []
        numbers: list[Any] = []
        values = args
        if kwargs:
            key += kwargs
            values += tuple(kwargs.values())
        try:
            is_plain = _describe(values, key, storages, starts, numbers, most)
        except (AttributeError, RuntimeError):
            is_plain = False
        if not is_plain or Trace.current():
            return kernel(*args, **kwargs)
        length, variables = len(key), []
        for x in numbers:
            if type(x) is float and (takes_lists or (passes_floats and 0 < abs(x) <= LARGEST_HALF and x != 1)):
                key.append(None)
                variables.append(x)
            else:
                key.append(x or repr(x))  # The two zeros are equal.
        if len(storages) > 1 and len(set(storages)) < len(storages):
            firsts: dict[Storage, int] = {}
            for at, storage in enumerate(storages):
                first = firsts.setdefault(storage, at)
                key += first, starts[at] - starts[first]
        replay = plans.get(tuple(key))
        if replay is None:
            if not _is_due(key, length):
                return kernel(*args, **kwargs)
            call = functools.partial(kernel, *args, **kwargs)
            return _record(call, values, variables, (tuple(key[:length]), tuple(key[length:])), reads_target)
        executor, results, is_tuple, overwritten, has_checks = replay
        for slot in overwritten:
            if storages[slot].faults:  # Only the kernel knows whether it mends this tensor.
                return kernel(*args, **kwargs)
        checks = checks_queued() if has_checks else 0
        try:
            storages = executor.run(
                storages, starts if any(starts) else None, variables and executor.convert(variables)
            )
        except RudaError as error:
            raise translated(op, error) from error
        finally:
            if has_checks:
                name_checks(runtime(), f"{op} on ruda", checks)
        made = []
        for slot, form, constant in results:
            made.append(new_tensor(storages[slot], form) if form else constant if slot is None else values[slot])
        return tuple(made) if is_tuple else made[0]

    return run


def _is_due(key: list[Any], length: int) -> bool:
    """Whether to record a call that has missed. The first `length` entries of its key are common to its variants."""
    if len(_sightings) >= _MOST_SIGHTINGS:
        _sightings.clear()
    variants, variant = _sightings.setdefault(tuple(key[:length]), {}), tuple(key[length:])
    if variant in variants:
        return variants[variant] and Recording.current() is None
    if len(variants) < _MOST_VARIANTS:
        variants[variant] = True
    return False


def _tensors_among(values: Iterable[Any]) -> list[torch.Tensor]:
    members = (x for value in values for x in (_tensors_among(value) if type(value) is list else (value,)))
    return [x for x in members if isinstance(x, torch.Tensor)]


def _record(
    call: Callable[[], Any], values: tuple[Any, ...], variables: list[float], key: tuple[Any, Any], reads_target: bool
) -> Any:
    """Make the call, and keep its plan under the two parts of `key`, or else remember that it has none."""
    operands = _tensors_among(values)
    inputs = [raw(x) for x in operands]
    recording = Recording(runtime(), inputs, variables)
    returned = recording.run(call)
    parts = returned if type(returned) is tuple else (returned,)
    positions = {id(x): at for at, x in enumerate(values) if isinstance(x, torch.Tensor)}
    fresh = [x for x in parts if type(x) not in (type(None), bool, int) and id(x) not in positions]
    plan = None
    if all(type(x) is _TENSOR and x.device == DEVICE and not (x.is_conj() or x.is_neg()) for x in fresh):
        outputs, after = [raw(x) for x in fresh], [raw(x) for x in operands]
        is_unmoved = [(storage_of(x), x.layout) for x in inputs] == [(storage_of(x), x.layout) for x in after]
        if is_unmoved and len({*map(storage_of, outputs)} - {*map(storage_of, inputs)}) == len(outputs):
            plan = recording.finish(outputs)
    if plan is None or len(plan.calls) > max(_MOST_LAUNCHES, len(operands)):
        _sightings.setdefault(key[0], {})[key[1]] = False
    else:
        plans.add(key[0] + key[1], _replay_of(plan, returned, positions, reads_target), plan)
    return returned


def _replay_of(plan: Plan, returned: Any, positions: dict[int, int], reads_target: bool) -> _Replay:
    """`positions` has each tensor argument's, by its id."""
    executor = Executor(plan)
    fresh = ((at.slot, form_of(at.view), None) for at in executor.results)
    results = tuple(
        (positions[id(x)], None, None) if id(x) in positions else next(fresh) if torch.is_tensor(x) else (None, None, x)
        for x in (returned if type(returned) is tuple else (returned,))
    )
    written = set() if reads_target else {ref.array for call in plan.calls for ref in call.writes}
    overwritten = tuple(slot for slot, array in enumerate(plan.inputs) if array in written)
    return _Replay(executor, results, type(returned) is tuple, overwritten, any(x.check for x in plan.arrays()))
