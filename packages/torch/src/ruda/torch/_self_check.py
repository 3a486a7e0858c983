"""On a release of PyTorch that is newer than those tested, tries the private functions that tensors are made with.

It opens no device, since a program may yet choose one, or fork.
"""

import torch

from ruda.core import Metadata
from ruda.core.dtypes import float32
from ruda.kernels.storage import Storage
from ruda.torch._requirement import FIX, IS_KNOWN
from ruda.torch._tensors import DEVICE, form_of, new_tensor, view_of


def _check() -> None:
    memory, layout = Storage(None, 64), Metadata((2, 3), (1, 2), 4, float32)
    x = new_tensor(memory, form_of(layout))
    views = {
        "a new tensor": (x, layout),
        "a parameter": (torch.nn.Parameter(x), layout),
        "a view": (x.t()[1:], Metadata((2, 2), (2, 1), 6, float32)),
        "a view of ruda's": (view_of(x, layout._replace(offset=1)), layout._replace(offset=1)),
    }
    for name, (view, expected) in views.items():
        found = view.shape, view.stride(), view.storage_offset(), view.device, view.untyped_storage().nbytes()
        if found != (*expected[:3], DEVICE, memory.nbytes) or view.untyped_storage()._ruda is not memory:  # type: ignore[attr-defined]
            raise RuntimeError(f"{name} has the wrong layout or memory")


if not IS_KNOWN:
    try:
        _check()
    except Exception as error:
        raise ImportError(f"ruda.torch does not work with PyTorch {torch.__version__}: {error}; {FIX}") from error
