"""ruda's errors as the types that code written for PyTorch catches."""

import torch

from ruda.core import OutOfMemoryError, RudaError
from ruda.kernels.storage import DeferredError


def translated(op: object, error: RudaError) -> Exception:
    if isinstance(error, OutOfMemoryError):
        # Libraries retry with a smaller batch only after CUDA's words, with their full stop.
        return torch.OutOfMemoryError(f'ruda is out of memory: {error}. Treat this as "CUDA out of memory."')
    kind = IndexError if isinstance(error, IndexError) else RuntimeError
    # A deferred error names its own operator, which is not the one that happens to read.
    return kind(str(error) if isinstance(error, DeferredError) else f"{op} on ruda: {error}")
