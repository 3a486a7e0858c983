"""Lets `torch.Generator`, `torch.Stream` and `torch.Event` make objects of ours for our device.

They are C++ types, whose constructors ask hooks that a device written in Python cannot fill, and they cannot be
patched. So each name in `torch` becomes a subclass that passes for the original, and for other devices gives it.
"""

from typing import Any

import torch

from ruda.torch._tensors import DEVICE
from ruda.torch._tracing import hide_methods

_STAND_INS: dict[type, type] = {}
_script_type = torch.jit.annotations.try_ann_to_type


def _is_ours(device: Any) -> bool:
    """An index means the current accelerator."""
    return isinstance(device, int) or torch.device(device).type == DEVICE.type


def stand_in(ours: type, default_device: str = DEVICE.type) -> None:
    """`ours` is a direct subclass of one of those types, and takes the device first."""
    original: Any = ours.__base__
    kind: Any = type(original)

    @hide_methods
    class Passing(kind):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is not replacement:
                return super().__call__(*args, **kwargs)
            # PyTorch's C++ names a stream by three numbers.
            is_numbered = len(args) > 2 or "stream_id" in kwargs
            device = args[0] if args else kwargs.get("device")
            is_ours = not is_numbered and _is_ours(default_device if device is None else device)
            return (ours if is_ours else original)(*args, **kwargs)

        def __instancecheck__(cls, x: Any) -> bool:
            return isinstance(x, original) if cls is replacement else bool(super().__instancecheck__(x))

        def __subclasscheck__(cls, other: type) -> bool:
            return issubclass(other, original) if cls is replacement else bool(super().__subclasscheck__(other))

        def __eq__(cls, other: object) -> bool:
            return other is cls or (cls is replacement and other is original)

        def __hash__(cls) -> int:
            return id(cls) if "_original" not in vars(cls) else hash(original)

    members = {"__module__": "torch", "__doc__": original.__doc__, "__slots__": (), "_original": original}
    replacement = _STAND_INS[original] = Passing(original.__name__, (original,), members)
    setattr(torch, original.__name__, replacement)


def _script_type_of_either(annotation: Any, *args: Any, **kwargs: Any) -> Any:
    """TorchScript compares by identity, and the functions that were defined before our import name the originals."""
    named = next((new for old, new in _STAND_INS.items() if annotation is old), annotation)
    return _script_type(named, *args, **kwargs)


torch.jit.annotations.try_ann_to_type = _script_type_of_either  # type: ignore[assignment]
