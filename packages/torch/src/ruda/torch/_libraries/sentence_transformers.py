"""Sentence Transformers chooses its default from a fixed list of devices."""

from typing import Any

from ruda.torch._libraries.choice import is_default
from ruda.torch._libraries.patching import Args, Kwargs, wrap
from ruda.torch._tensors import DEVICE


@wrap("get_device_name", "sentence_transformers.util", everywhere=True)
def _default_device(choose: Any, _: None, args: Args, kwargs: Kwargs) -> Any:
    name = choose(*args, **kwargs)
    return str(DEVICE) if name == "cpu" and is_default() else name
