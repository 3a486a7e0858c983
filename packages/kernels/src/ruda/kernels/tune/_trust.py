"""A kernel of special instructions must match a plain one on a small problem, on this very device, to be chosen."""

import warnings

from ruda.core import DeviceError, KernelError
from ruda.kernels._runtime import cache
from ruda.kernels.plan import Builder
from ruda.kernels.tune._agreement import disagreement
from ruda.kernels.tune._select import Choice, Rehearsal
from ruda.kernels.tune._source import source_hash

# What is wrong with each kernel that this process has asked about, or "" if nothing is.
_faults: dict[str, str] = {}


def is_trusted(plan: Builder, trial: Choice) -> bool:
    """Whether the second of two candidates agrees with the first. Its name must tell it from other kernels.

    The verdict is kept on disk, for this device, driver and generated source. A bad one warns once a process.
    """
    if plan.is_dry:
        return True
    (_, name), runtime = trial.candidates, plan.runtime
    key = cache.key("verdict", name, runtime.device.name, runtime.device.driver, runtime.limits)
    if key not in _faults:
        try:
            _faults[key] = _verdict(Rehearsal(plan, trial), key)
        except KernelError as error:
            _faults[key] = str(error)  # Another compiler may succeed, so this verdict is not kept.
        if _faults[key]:
            message = f"the tensor-core kernel {name} failed its check on {runtime.device.name} ({_faults[key]})"
            warnings.warn(f"{message}; using another", RuntimeWarning, stacklevel=1)
    return not _faults[key]


def _verdict(rehearsal: Rehearsal, subject: str) -> str:
    plain, candidate = rehearsal.choice.candidates
    key = source_hash(rehearsal.runtime, rehearsal.kernels(candidate), subject, rehearsal.choice.tolerance)
    if (stored := cache.load(key)) is not None:
        return stored.decode(errors="replace")
    expected = [x.numpy() for x in rehearsal.run(plain, rehearsal.tensors())]
    try:
        found = [x.numpy() for x in rehearsal.run(candidate, rehearsal.tensors())]
    except DeviceError as error:
        # The device is lost to this process, but the next one will know.
        cache.store(key, str(error).encode())
        raise
    fault = disagreement(found, expected, rehearsal.choice.tolerance) or ""
    cache.store(key, fault.encode())
    return fault
