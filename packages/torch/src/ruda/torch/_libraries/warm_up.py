"""Before they load weights, Transformers and Diffusers allocate one buffer of a whole model's size and free it.

CUDA's allocator would divide it among the weights. Our pool does not, and OpenCL may limit one buffer to a quarter of
the device's memory, so a model that fits would be refused.
"""

from typing import Any

from ruda.torch._libraries.choice import is_ours
from ruda.torch._libraries.patching import Args, Kwargs


def skip_our_device(warm_up: Any, _: None, args: Args, kwargs: Kwargs) -> Any:
    """The device of each weight is in the one argument that is a dictionary."""

    def without_ours(x: Any) -> Any:
        return {name: device for name, device in x.items() if not is_ours(device)} if isinstance(x, dict) else x

    return warm_up(*map(without_ours, args), **{name: without_ours(x) for name, x in kwargs.items()})
