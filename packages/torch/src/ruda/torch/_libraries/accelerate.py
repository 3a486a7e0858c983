"""Accelerate finds our device through `torch.accelerator`, but joins processes only for devices that it knows."""

import os
from typing import Any

import torch
import wrapt

from ruda.torch._libraries.choice import builtin_accelerator, is_default, is_ours
from ruda.torch._libraries.patching import Args, Kwargs, bind, wrap
from ruda.torch._tensors import DEVICE


@wrap("PartialState._prepare_backend", "accelerate.state")
def _join_ranks(prepare: Any, state: Any, args: Args, kwargs: Kwargs) -> Any:
    """Our ranks work as Accelerate's CPU ranks do: over gloo, and with no device index of their own."""
    backend, kind = prepare(*args, **kwargs)
    if kind != "NO" or state._cpu or not (is_default() if state.device is None else is_ours(state.device)):
        return backend, kind
    state.device = DEVICE
    return (backend or "gloo", type(kind).MULTI_CPU) if int(os.environ.get("LOCAL_RANK", -1)) >= 0 else (backend, kind)


def _has_our_ranks(accelerator: Any) -> bool:
    return accelerator.distributed_type == "MULTI_CPU" and is_ours(accelerator.device)


@wrap("Accelerator.prepare_model", "accelerate.accelerator")
def _leave_frozen_models_unwrapped(prepare: Any, accelerator: Any, args: Args, kwargs: Kwargs) -> Any:
    """`DistributedDataParallel` refuses them, which Accelerate allows for on GPUs but not among CPU ranks."""
    if not _has_our_ranks(accelerator):
        return prepare(*args, **kwargs)
    call = bind(prepare, args, kwargs)
    call.arguments["evaluation_mode"] |= not any(p.requires_grad for p in call.arguments["model"].parameters())
    return prepare(*call.args, **call.kwargs)


class _AsOnGpus(wrapt.ObjectProxy):  # type: ignore[type-arg]
    multi_device = True


@wrap("Accelerator.join_uneven_inputs", "accelerate.accelerator")
def _join_uneven_inputs(join: Any, accelerator: Any, args: Args, kwargs: Kwargs) -> Any:
    """Among CPU ranks it does nothing, and the rank with more batches waits for ever."""
    if _has_our_ranks(accelerator):
        return join.__func__(_AsOnGpus(accelerator), *args, **kwargs)
    return join(*args, **kwargs)


# Device maps are left out, since they are made of bare indices, which to PyTorch mean our device.
@wrap("get_torch_accelerator_backend", "accelerate.state", "accelerate.checkpointing", "accelerate.utils.random")
def _keep_builtin_accelerator(detect: Any, _: None, args: Args, kwargs: Kwargs) -> Any:
    """Importing `ruda.torch` must not take training away from CUDA, unless Accelerate's own variable asks for it."""
    if not is_ours(os.environ.get("ACCELERATE_TORCH_DEVICE")) and (name := builtin_accelerator()):
        return name, torch.get_device_module(name)
    return detect(*args, **kwargs)
