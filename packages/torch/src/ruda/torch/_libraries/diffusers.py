"""Diffusers asks `torch.accelerator` for its device once, which may be before ours is registered."""

from typing import Any

from ruda.torch._libraries.choice import builtin_accelerator, is_default
from ruda.torch._libraries.patching import Args, Kwargs, on_import, wrap
from ruda.torch._libraries.warm_up import skip_our_device
from ruda.torch._tensors import DEVICE

wrap("_caching_allocator_warmup", "diffusers.models.model_loading_utils", everywhere=True)(skip_our_device)


@wrap("TorchDeviceBackend._detect_device_type", "diffusers.utils.torch_utils")
def _default_device(detect: Any, _: None, args: Args, kwargs: Kwargs) -> Any:
    return DEVICE.type if is_default() else builtin_accelerator() or detect(*args, **kwargs)


@on_import("diffusers.pipelines.pipeline_utils")
def _device_maps(pipelines: Any) -> None:
    if DEVICE.type not in pipelines.SUPPORTED_DEVICE_MAP:
        pipelines.SUPPORTED_DEVICE_MAP.append(DEVICE.type)
