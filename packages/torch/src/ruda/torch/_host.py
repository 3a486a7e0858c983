"""Runs an operator's CPU kernel on copies of its operands, as if it had run on the device."""

import logging
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from ruda.core import DTypeError, Metadata, OutOfMemoryError, RudaError, UnsupportedError
from ruda.core.dtypes import uint8
from ruda.core.metadata import extent
from ruda.kernels.graph import Trace, TraceError
from ruda.kernels.plan import Recording
from ruda.kernels.storage import DeferredError
from ruda.torch._device import _next_seed
from ruda.torch._errors import translated
from ruda.torch._tensors import DEVICE, download, our_dtype, raw, to_torch, upload, viewed

_log = logging.getLogger("ruda.host")
_warned: set[str] = set()
_WIDEST_ELEMENT = 16
_LACKS_HALF = re.compile("not implemented for '(Half|BFloat16)'")


def _is_on_device(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.device == DEVICE


def _byte_range(x: torch.Tensor) -> tuple[int, int]:
    start, stop = extent(raw(x).layout)
    return start * x.element_size(), stop * x.element_size()


def _marked_like(x: torch.Tensor, model: torch.Tensor) -> torch.Tensor:
    torch._C._set_conj(x, model.is_conj())
    torch._C._set_neg(x, model.is_neg())
    return x


def _packed(x: torch.Tensor) -> torch.Tensor:
    """A copy that still has gaps. `det` factorises a contiguous matrix transposed, and its gradient counts on that."""
    strides = torch.empty_like(x, device="meta").stride()
    return x.new_empty_strided(x.shape, [2 * each for each in strides]).copy_(x)


class _Mirror:
    """The bytes that some tensors on one storage span, on the host. Their copies overlap just as they do."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        starts, stops = zip(*map(_byte_range, tensors), strict=True)
        self._owner, self._start = tensors[0], min(starts) - min(starts) % _WIDEST_ELEMENT
        self._window = viewed(raw(self._owner), Metadata((max(stops) - self._start,), (1,), self._start, uint8))
        self._before = download(self._window)
        self.bytes = self._before.clone()

    def on_host(self, x: torch.Tensor) -> torch.Tensor:
        offset = int(x.storage_offset()) - self._start // x.element_size()
        view = self.bytes.new_empty(0, dtype=x.dtype).set_(self.bytes.untyped_storage(), offset, x.shape, x.stride())
        return _marked_like(view, x)

    def on_device(self, x: torch.Tensor) -> torch.Tensor:
        offset = int(x.storage_offset()) + self._start // x.element_size()
        view = self._owner.new_empty(0, dtype=x.dtype)
        return _marked_like(view.set_(self._owner.untyped_storage(), offset, x.shape, x.stride()), x)

    def write_back(self) -> bool:
        """Whether the bytes had changed. Schemas cannot tell: batch norm's and many an extension's hide a write."""
        if has_changed := not torch.equal(self.bytes, self._before):
            self._window[...] = upload(self.bytes)
        return has_changed


class _Operands:
    """A call's tensors on the device, each with a twin on the host."""

    def __init__(self, tensors: Sequence[torch.Tensor], may_pack: bool) -> None:
        sharing = defaultdict(list)
        for x in {id(x): x for x in tensors}.values():
            sharing[x.untyped_storage() if x.numel() else id(x)].append(x)
        self._twins: dict[int, torch.Tensor] = {}
        self._originals = {id(x): x for x in tensors}
        self._mirrors: dict[Any, _Mirror] = {}
        self._packed: dict[_Mirror, tuple[torch.Tensor, torch.Tensor]] = {}
        for group in sharing.values():
            self._add(group, may_pack and len(group) == 1)

    def _add(self, group: list[torch.Tensor], may_pack: bool) -> None:
        first = group[0]
        if not first.numel():
            self._twins[id(first)] = torch.empty_strided(first.shape, first.stride(), dtype=first.dtype, device="cpu")
            return
        # A column of a matrix should not bring the whole matrix along.
        start, stop = _byte_range(first)
        sources = [_packed(first)] if may_pack and stop - start > 2 * first.nbytes + 2**16 else group
        mirror = _Mirror(sources)
        self._mirrors[mirror.bytes.untyped_storage()] = mirror
        self._twins |= {id(x): mirror.on_host(source) for x, source in zip(group, sources, strict=True)}
        if sources is not group:
            self._packed[mirror] = first, sources[0]

    def to_host(self, x: Any) -> Any:
        is_our_device = isinstance(x, torch.device) and x.type == DEVICE.type
        return torch.device("cpu") if is_our_device else self._twins.get(id(x), x)

    def write_back(self) -> None:
        for mirror in self._mirrors.values():
            if mirror.write_back() and mirror in self._packed:
                torch.Tensor.copy_(*self._packed[mirror])
        for key, twin in self._twins.items():
            if (x := self._originals[key]).shape != twin.shape:  # An `out` that was resized.
                x.set_(x.untyped_storage(), x.storage_offset(), twin.shape, twin.stride()).copy_(twin)

    def to_device(self, result: torch.Tensor) -> torch.Tensor:
        if result.layout != torch.strided:
            raise NotImplementedError(f"the ruda device has no {result.layout} tensors")
        our_dtype(result.dtype)
        for key, twin in self._twins.items():
            if twin is result:
                return self._originals[key]
        mirror = self._mirrors.get(result.untyped_storage())
        return mirror.on_device(result) if mirror else to_torch(upload(result))


def _by_name(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """The arguments, in the order of the schema. Where it has a tensor, the dispatcher may have given a number."""
    given: dict[str, Any] = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
    for each in op._schema.arguments:
        if isinstance(each.type, torch.TensorType) and isinstance(
            number := given.get(each.name), int | float | complex
        ):
            other = next((x for x in given.values() if isinstance(x, torch.Tensor)), number)
            given[each.name] = torch.tensor(number, dtype=torch.result_type(other, number), device="cpu")
    return given


def _call(op: Any, arguments: dict[str, Any]) -> Any:
    """A half type that the CPU's kernel lacks is computed in float32."""
    try:
        return op(**arguments)
    except RuntimeError as error:
        if not (lacking := _LACKS_HALF.search(str(error))):
            raise
    half = torch.float16 if lacking[1] == "Half" else torch.bfloat16
    halves = {id(x): x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor) and x.dtype == half}
    wide = {key: x.float() for key, x in halves.items()}
    results = op(**tree_map(lambda x: wide.get(id(x), x), arguments))
    for name in (each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write):
        for x in filter(lambda x: id(x) in wide, tree_leaves(arguments.get(name))):
            x.resize_(wide[id(x)].shape).copy_(wide[id(x)])
    narrow = {id(wide[key]): x for key, x in halves.items()}
    return tree_map_only(
        torch.Tensor, lambda x: narrow.get(id(x), x.to(half) if x.dtype == torch.float32 else x), results
    )


def _call_with_devices_seed(op: Any, arguments: dict[str, Any]) -> Any:
    """The numbers follow from one draw of the device's generator, and the CPU's generator is left as it was."""
    seed = _next_seed(arguments.get("generator"))
    if any(each.name == "generator" for each in op._schema.arguments):
        return _call(op, arguments | {"generator": torch.Generator("cpu").manual_seed(seed)})
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return _call(op, arguments)


def _round_trip(op: Any, arguments: dict[str, Any]) -> Any:
    call = _call_with_devices_seed if torch.Tag.nondeterministic_seeded in op.tags else _call
    returns_view = any(each.alias_info and not each.alias_info.is_write for each in op._schema.returns)
    operands = _Operands(list(filter(_is_on_device, tree_leaves(arguments))), may_pack=not returns_view)
    results = call(op, tree_map(operands.to_host, arguments))
    operands.write_back()
    # An `out` on the CPU is returned as it is.
    given = {id(x) for x in tree_leaves(arguments)} if op._schema.is_mutable else set()
    return tree_map_only(torch.Tensor, lambda x: x if id(x) in given else operands.to_device(x), results)


def run_on_host(op: Any, args: Any, kwargs: Any, place: str) -> Any:
    """The results of the CPU's kernel, on the device. The log's record has `place`, which is "lapack" or "cpu"."""
    if Trace.current():
        raise TraceError(f"{op.name()} runs on the host")
    Recording.abandon()
    # The caller's autograd, autocast and default device have had their say.
    with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast(), torch._C.DisableTorchFunction():
        try:
            results = _round_trip(op, _by_name(op, args, kwargs))
        except RudaError as error:
            raise translated(op, error) from error
    _log.debug("%s ran on the host", op.name(), extra={"place": place})
    return results


def _may_fall_back() -> bool:
    return os.environ.get("RUDA_TORCH_FALLBACK") != "0"


def _warn_once(op: Any, what: str) -> None:
    if (name := op._schema.name) not in _warned:
        _warned.add(name)
        warnings.warn(f"{name} {what} on the ruda device, and runs on the CPU", stacklevel=4)


def fall_back(op: Any, args: Any, kwargs: Any) -> Any:
    """Run an operator that has no kernel on the device."""
    missing = f"the operator {op.name()} is not implemented on the ruda device"
    if not torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), "CPU"):
        raise NotImplementedError(f"{missing}, nor on the CPU")
    if not _may_fall_back():
        raise NotImplementedError(f"{missing}, and RUDA_TORCH_FALLBACK=0 keeps it from running on the CPU")
    _warn_once(op, "is not implemented")
    return run_on_host(op, args, kwargs, "cpu")


def or_on_host(op: Any, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """`kernel`, and the CPU's for the types and options that only that one takes."""

    def either(*args: Any, **kwargs: Any) -> Any:
        try:
            return kernel(*args, **kwargs)
        except RuntimeError as error:
            if not (isinstance(error.__cause__, DTypeError | UnsupportedError) and _may_fall_back()):
                raise
            try:
                results = run_on_host(op, args, kwargs, "cpu")
            except (RuntimeError, TraceError) as other:
                if isinstance(other.__cause__, DeferredError | OutOfMemoryError):
                    raise
                raise error from error.__cause__
            _warn_once(op, f"does not take these arguments ({error.__cause__})")
            return results

    return either
