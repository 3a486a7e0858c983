"""A tensor-core kernel must match the plain one on a small problem, on this very device, before it is chosen."""

import warnings
from collections.abc import Callable, Sequence

from ruda.core import DeviceError, KernelError, Metadata
from ruda.core._dtypes import float32
from ruda.dnn._operands import Plan
from ruda.dnn._tuning import TF32_TOLERANCE, noise
from ruda.kernels import Runtime
from ruda.kernels._runtime import cache
from ruda.kernels._skeletons.steps import Step
from ruda.kernels.tune._agreement import disagreement
from ruda.kernels.tune._source import library_hash

# What is wrong with each kernel that this process has asked about, or "" if nothing is.
_faults: dict[str, str] = {}


def is_trusted(
    runtime: Runtime, name: str, operands: Sequence[Metadata | None], out: Metadata, plain: Callable[[], Step],
    candidate: Callable[[], Step],
) -> bool:  # fmt: skip
    """The verdict is kept on disk, for this device, driver and source. A bad one warns once in each process."""
    key = cache.key("verdict", name, runtime.device.name, runtime.device.driver, runtime.limits, library_hash())
    if key not in _faults:
        stored = cache.load(key)
        _faults[key] = (
            _try(runtime, key, operands, out, plain, candidate) if stored is None else stored.decode(errors="replace")
        )
        if _faults[key]:
            message = f"the tensor-core kernel {name} failed its check on {runtime.device.name} ({_faults[key]})"
            warnings.warn(f"{message}; using another", RuntimeWarning, stacklevel=1)
    return not _faults[key]


def _try(
    runtime: Runtime, key: str, operands: Sequence[Metadata | None], out: Metadata, plain: Callable[[], Step],
    candidate: Callable[[], Step],
) -> str:  # fmt: skip
    inputs = [layout and noise(runtime, layout, seed) for seed, layout in enumerate(operands)]
    # It is kept, so that the candidate's result cannot get this memory with the right answer in it.
    reference = Plan(runtime, out, plain())(*inputs)
    expected, tolerance = reference.numpy(), TF32_TOLERANCE if out.dtype == float32 else None
    try:
        fault = disagreement([Plan(runtime, out, candidate())(*inputs).numpy()], [expected], tolerance) or ""
    except KernelError as error:
        return str(error)  # Another compiler may succeed, so this verdict is not kept.
    except DeviceError as error:
        # The device is lost to this process, but the next one will know.
        cache.store(key, str(error).encode())
        raise
    cache.store(key, fault.encode())
    return fault
