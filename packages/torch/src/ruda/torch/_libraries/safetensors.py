"""safetensors knows a fixed list of device names, but hands a bare index on to PyTorch, to which it means ours."""

from typing import Any

import torch

from ruda.torch._libraries.choice import is_ours
from ruda.torch._libraries.patching import Args, Kwargs, wrap


def _as_index(device: Any) -> Any:
    return torch.device(device).index or 0 if is_ours(device) else device


# `load_file`, `load_model` and PEFT all come this way.
@wrap("safe_open", "safetensors", everywhere=True)
def _open(safe_open: Any, _: None, args: Args, kwargs: Kwargs) -> Any:
    if "device" in kwargs:
        kwargs = kwargs | {"device": _as_index(kwargs["device"])}
    return safe_open(*args[:2], *map(_as_index, args[2:]), **kwargs)
