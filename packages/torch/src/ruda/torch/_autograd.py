"""Runs backward passes on the calling thread, and keeps an exception in a hook from aborting the process."""

from typing import Any

import torch

from ruda.torch._guard import held
from ruda.torch._tensors import is_initialized
from ruda.torch._tracing import hide_from_dynamo

_run_backward = torch.autograd.graph._engine_run_backward


@hide_from_dynamo
def _backward(*args: Any, **kwargs: Any) -> Any:
    """PyTorch would have no thread for the device if any backward pass had run before our import."""
    if not is_initialized():
        return _run_backward(*args, **kwargs)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            return _run_backward(*args, **kwargs)
    except SystemError:
        if (error := held.error) is None:
            raise
    finally:
        held.error = None
    raise error


torch.autograd._engine_run_backward = _backward  # type: ignore[attr-defined]
