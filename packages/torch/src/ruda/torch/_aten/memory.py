"""Allocation, views, copies and fills."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ruda import prim
from ruda.core import Metadata, NumberOverflowError, ShapeError
from ruda.core.dtypes import COMPLEX_PART, HALVES, DType, bool_, category, float16, float32, float64, int64
from ruda.core.metadata import channels_last_order, dense, extent, memory_order
from ruda.kernels import Tensor, arange, operator
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.map import emit_copy
from ruda.kernels.storage import allocate, tensor_over
from ruda.torch import _tensors
from ruda.torch._aten.scalars import check_convertible
from ruda.torch._dispatch import by_position, composite, native, operators, register, rerouted
from ruda.torch._replay import replayed
from ruda.torch._tensors import DEVICE, ON_CPU, download, our_dtype, raw, runtime, to_ruda, to_torch, upload

# The CPU's kernels for these touch only metadata.
for _op in operators("as_strided view _reshape_alias unfold view_as_real view_as_complex is_set_to"):
    register(_op, functools.partial(_op._handle.redispatch_boxed, ON_CPU))


def _nbytes(meta: Metadata) -> int:
    if min((*meta.shape, *meta.strides, meta.offset)) < 0:
        raise ShapeError(f"a size or a stride is negative in {meta.shape} and {meta.strides}")
    return extent(meta)[1] * meta.dtype.itemsize if meta.size else 0


def _formatted(shape: Sequence[int], dtype: DType, memory_format: Any) -> Metadata:
    rank = {torch.channels_last: 4, torch.channels_last_3d: 5}.get(memory_format)
    if rank not in (None, len(shape)):
        raise RuntimeError(f"required rank {rank} tensor to use {memory_format} format")
    return dense(shape, dtype, channels_last_order(rank) if rank else None)


def _allocated(meta: Metadata, device: torch.device | None) -> torch.Tensor:
    _tensors.check_device(device)
    storage = allocate(runtime(), _nbytes(meta) // meta.dtype.itemsize, meta.dtype)
    return to_torch(tensor_over(runtime(), storage, meta))


@composite("empty.memory_format", is_replayed=True)
def empty(size: list[int], dtype: Any, layout: Any, device: Any, pinned: Any, memory_format: Any) -> torch.Tensor:
    return _allocated(_formatted(size, our_dtype(dtype or torch.get_default_dtype()), memory_format), device)


@composite("empty_strided", is_replayed=True)
def empty_strided(size: list[int], stride: list[int], dtype: Any, layout: Any, device: Any, pinned: Any) -> Any:
    return _allocated(Metadata(tuple(size), tuple(stride), 0, our_dtype(dtype or torch.get_default_dtype())), device)


def _placed(tensor: torch.Tensor, storage: Any, meta: Metadata) -> torch.Tensor:
    if storage.device != DEVICE:
        raise RuntimeError(f"set_: the tensor is on {DEVICE}, but the storage is on {storage.device}")
    if _nbytes(meta) > storage.nbytes():
        _tensors.resize_storage(storage, _nbytes(meta))
    return _tensors.place(tensor, storage, meta)


@composite("set_.source_Storage_storage_offset")
def set_view(self: torch.Tensor, storage: Any, offset: int, size: list[int], stride: list[int]) -> torch.Tensor:
    meta = dense(size, our_dtype(self.dtype))
    return _placed(self, storage, meta._replace(offset=offset, strides=tuple(stride) or meta.strides))


@composite("set_.source_Storage")
def set_storage(self: torch.Tensor, storage: Any) -> torch.Tensor:
    return set_view(self, storage, 0, [storage.nbytes() // self.element_size()], [])


@composite("set_.source_Tensor set_")
def set_tensor(self: torch.Tensor, source: torch.Tensor | None = None) -> torch.Tensor:
    source = self.new_empty(0) if source is None else source
    return set_view(self, source.untyped_storage(), int(source.storage_offset()), [*source.shape], [*source.stride()])


@composite("resize_")
def resize(self: torch.Tensor, size: list[int], memory_format: Any) -> torch.Tensor:
    if list(self.shape) == size and memory_format is None:
        return self
    meta = _formatted(size, our_dtype(self.dtype), memory_format)._replace(offset=int(self.storage_offset()))
    return _placed(self, self.untyped_storage(), meta)


def castable(x: Tensor, dtype: DType) -> Tensor:
    """PyTorch lets a cast drop the imaginary part, and takes a double to float16 by way of float32."""
    x = x.real if dtype not in COMPLEX_PART and dtype != bool_ else x
    return x.astype(float32) if dtype == float16 and x.dtype == float64 else x


def _on_device(source: torch.Tensor, dtype: torch.dtype) -> Tensor:
    """The host does the cast if the device may lack the source's type."""
    if source.device == DEVICE:
        return castable(to_ruda(source), our_dtype(dtype))
    return upload(source.detach().to("cpu", dtype))


@composite("copy_", is_replayed=True)
def copy(self: torch.Tensor, source: Any, non_blocking: bool) -> torch.Tensor:
    if not isinstance(source, torch.Tensor):
        source = torch.from_numpy(np.array(source))
    if self.device != DEVICE:
        return self if self.is_meta else self.copy_(download(to_ruda(source)))
    target, x = raw(self), _on_device(source, self.dtype)
    x = prim.conj(x) if self.is_conj() else x
    if x.ndim > target.ndim:
        raise ShapeError(f"shape {x.shape} cannot be broadcast to {target.shape}")
    target[...] = -x if self.is_neg() else x
    return self


@operator(name="to")
def _converted(plan: Builder, x: Ref, dtype: DType, order: Sequence[int]) -> Ref:
    out = plan.empty(dense(x.shape, dtype, order))
    emit_copy(plan, out, x)
    return out


@composite("_to_copy", is_replayed=True)
def to_copy(
    self: torch.Tensor, dtype: Any, layout: Any, device: Any, pinned: Any, non_blocking: bool, memory_format: Any
) -> torch.Tensor:
    dtype, device = dtype or self.dtype, device or self.device
    keeps_order = memory_format in (None, torch.preserve_format)
    if layout not in (None, torch.strided):
        raise NotImplementedError(f"the ruda device has no {layout} tensors")
    if device.type != DEVICE.type:
        return copy(torch.empty_like(self, dtype=dtype, device=device, memory_format=memory_format), self, False)
    _tensors.check_device(device)
    x = _on_device(self, dtype)
    order = memory_order(x.layout if keeps_order else _formatted(x.shape, x.dtype, memory_format))
    return to_torch(x if keeps_order and self.device != DEVICE else _converted(x, our_dtype(dtype), order))


@composite("clone", is_replayed=True)
def clone(self: torch.Tensor, memory_format: Any) -> torch.Tensor:
    """PyTorch's own, whose allocation and copy become one dispatch."""
    composed = torch._C.DispatchKey.CompositeExplicitAutograd
    return torch.ops.aten.clone.default._op_dk(composed, self, memory_format=memory_format)  # type: ignore[no-any-return]


@composite("_local_scalar_dense")
def item(x: torch.Tensor) -> Any:
    return to_ruda(x).item()


def as_element(number: Any, dtype: DType) -> Any:
    """A number or a 0-d tensor, as an element of `dtype`. A number that does not fit is an error."""
    if isinstance(number, Tensor):
        return number if number.dtype == dtype else castable(number, dtype).astype(dtype)
    check_convertible(number, dtype)
    kind = category(dtype)
    number = (bool, int, float, complex)[kind](number.real if kind in (1, 2) else number)
    return number % 2 ** (8 * dtype.itemsize) if dtype.kind == "u" else number


@native("fill_.Scalar fill_.Tensor zero_")
def fill(x: Tensor, value: Any = 0) -> None:
    if isinstance(value, Tensor) and value.ndim:
        raise ShapeError(f"the value must have no dimensions, got shape {value.shape}")
    if x.size == 1 and x.dtype in HALVES and type(value) in (int, float):
        # The CPU lets a single half overflow, which `where(mask, x, -1e9)` relies on.
        with np.errstate(over="ignore"):
            value = float(x.dtype.type(float(value)))
    # PyTorch allows a fill of an expanded tensor.
    x = x[tuple(slice(None) if stride else slice(1) for stride in x.strides)]
    x[...] = as_element(value, x.dtype)


def fill_out(out: torch.Tensor, vector: torch.Tensor) -> torch.Tensor:
    """An `out` that has the right number of elements keeps its shape."""
    if out.numel() != len(vector):
        out.resize_(len(vector))
    return out.copy_(vector.view(out.shape))


def _arange(start: Any, end: Any, step: Any, dtype: DType) -> torch.Tensor:
    if dtype == int64:
        start, end, step = int(start), int(end), int(step)
    elif step and category(dtype) != 2:
        count, start, step = math.ceil((end - start) / step), int(start), int(step)
        end = start + count * step
    if not step or (end - start) * step < 0:
        raise RuntimeError(f"arange: a step of {step} does not lead from {start} to {end}")
    try:
        values = arange(start, end, step, dtype, runtime=runtime())
    except NumberOverflowError:  # PyTorch lets integers wrap around, and floats become infinite.
        wide = int64 if category(dtype) < 2 else float64 if runtime().limits.float64 else float32
        values = arange(start, end, step, wide, runtime=runtime()).astype(dtype)
    return to_torch(values)


def _arange_into(start: Any, end: Any, step: Any = 1, *, out: torch.Tensor) -> torch.Tensor:
    return fill_out(out, _arange(start, end, step, our_dtype(out.dtype)))


def _new_arange(*arguments: Any) -> torch.Tensor:
    """PyTorch's own allocates, resizes and copies, and a language model makes several ranges for each token."""
    *numbers, dtype, layout, device, _ = arguments
    if layout not in (None, torch.strided):
        raise NotImplementedError(f"the ruda device has no {layout} tensors")
    _tensors.check_device(device)
    start, end, step = (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    usual = torch.int64 if all(isinstance(x, int) for x in numbers) else torch.get_default_dtype()
    return _arange(start, end, step, our_dtype(dtype or usual))


for _op in operators("arange arange.start arange.start_step"):
    register(_op, replayed(_op, by_position(_op, _new_arange)))
register(torch.ops.aten.arange.start_out, _arange_into)
register(torch.ops.aten.record_stream.default, lambda tensor, stream: None)


@rerouted("_has_compatible_shallow_copy_type")
def may_swap_data(a: torch.Tensor, b: torch.Tensor) -> bool | None:
    """Otherwise `Module.to` would make new parameters, and untie those that layers share."""
    is_plain = all(x.layout == torch.strided and not (x.is_meta or x.is_quantized or x.is_nested) for x in (a, b))
    return True if is_plain and {a.device.type, b.device.type} == {"cpu", DEVICE.type} else None
