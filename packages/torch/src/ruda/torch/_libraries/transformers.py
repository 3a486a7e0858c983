"""Transformers has a branch for each device that it knows, in `Trainer` and `pipeline`, and takes the CPU otherwise."""

from pathlib import Path
from typing import Any

import torch

from ruda.torch import _device
from ruda.torch._libraries.choice import is_default, is_ours
from ruda.torch._libraries.patching import Args, Kwargs, bind, on_import, wrap
from ruda.torch._libraries.warm_up import skip_our_device
from ruda.torch._tensors import DEVICE

wrap("caching_allocator_warmup", "transformers.modeling_utils")(skip_our_device)


@wrap("TrainingArguments._setup_devices.func", "transformers.training_args")
def _follow_accelerate(set_up: Any, _: None, args: Args, kwargs: Kwargs) -> Any:
    """The model must go where Accelerate puts the batches."""
    device, arguments = set_up(*args, **kwargs), args[0]
    if arguments.use_cpu or not is_ours(getattr(arguments.distributed_state, "device", None)):
        return device
    arguments._n_gpu = 1
    return DEVICE


@wrap("is_torch_bf16_gpu_available", "transformers.utils.import_utils", everywhere=True)
def _has_bfloat16(others_have: Any, _: None, args: Args, kwargs: Kwargs) -> bool:
    return others_have(*args, **kwargs) or is_default()


def _generator_file(trainer: Any, checkpoint: str) -> Path:
    return Path(checkpoint, f"rng_state_ruda_{trainer.args.process_index}.pth")


@wrap("Trainer._save_rng_state", "transformers.trainer")
def _save_generator(save: Any, trainer: Any, args: Args, kwargs: Kwargs) -> None:
    save(*args, **kwargs)
    if is_ours(trainer.args.device):
        torch.save(_device.get_rng_state(), _generator_file(trainer, *args, *kwargs.values()))


@wrap("Trainer._load_rng_state", "transformers.trainer")
def _load_generator(load: Any, trainer: Any, args: Args, kwargs: Kwargs) -> None:
    load(*args, **kwargs)
    if is_ours(trainer.args.device):
        (checkpoint,) = *args, *kwargs.values()
        if checkpoint is not None and (file := _generator_file(trainer, checkpoint)).is_file():
            _device.set_rng_state(torch.load(file, weights_only=True))


def _our_stream(default_stream: Any, _: None, args: Args, kwargs: Kwargs) -> Any:
    return _device.default_stream() if args == (DEVICE,) else default_stream(*args, **kwargs)


@on_import("transformers.cache_utils")
def _offloaded_cache(_: Any) -> None:
    """It asks CUDA for the stream of any device. Wrapping its `update` would slow every other cache."""
    wrap("default_stream", "torch.cuda")(_our_stream)


@wrap("Pipeline.__init__", "transformers.pipelines.base")
def _place_pipeline(initialize: Any, pipeline: Any, args: Args, kwargs: Kwargs) -> None:
    """With no `device`, or an index, a pipeline wants an accelerator. A model that is on ours stays there."""
    call = bind(initialize, args, kwargs)
    model, device = call.arguments.get("model"), call.arguments.get("device")
    device_map = getattr(model, "hf_device_map", None)
    if device is None and device_map is None:
        if is_ours(getattr(model, "device", None)) or is_default():
            call.arguments["device"] = DEVICE
    elif isinstance(device, int) and device >= 0 and is_default():
        call.arguments["device"] = torch.device(DEVICE.type, device)
    initialize(*call.args, **call.kwargs)
    if device_map and is_ours(next(iter(device_map.values()))):
        pipeline.device = DEVICE
