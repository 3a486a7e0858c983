"""What `torch.ruda` tells of the device and its memory. Before the device is in use, no count opens it."""

from typing import Any, NamedTuple

from ruda.kernels import Stats
from ruda.torch._streams import check
from ruda.torch._tensors import is_initialized, runtime
from ruda.torch._tracing import hide_from_dynamo

__all__ = [
    "empty_cache",
    "get_device_capability",
    "get_device_name",
    "get_device_properties",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "memory_stats_as_nested_dict",
    "memory_summary",
    "reset_accumulated_memory_stats",
    "reset_peak_memory_stats",
]


class DeviceProperties(NamedTuple):
    """`major` and `minor` are CUDA's compute capability, and 0 on OpenCL."""

    name: str
    total_memory: int
    multi_processor_count: int
    major: int
    minor: int
    max_threads_per_block: int
    shared_memory_per_block: int
    driver_version: str


@hide_from_dynamo
def get_device_properties(device: Any = None) -> DeviceProperties:
    check(device)
    found, limits = runtime().device, runtime().limits
    return DeviceProperties(
        name=found.name,
        total_memory=limits.memory_bytes,
        multi_processor_count=limits.compute_units,
        major=limits.capability // 10,
        minor=limits.capability % 10,
        max_threads_per_block=limits.group_items,
        shared_memory_per_block=limits.local_bytes,
        driver_version=found.driver,
    )


def get_device_name(device: Any = None) -> str:
    return get_device_properties(device).name


def get_device_capability(device: Any = None) -> tuple[int, int]:
    properties = get_device_properties(device)
    return properties.major, properties.minor


@hide_from_dynamo
def _stats() -> Stats:
    return runtime().stats() if is_initialized() else Stats(0, 0, 0, 0, 0, 0)


@hide_from_dynamo
def memory_allocated(device: Any = None) -> int:
    return _stats().bytes_in_use


@hide_from_dynamo
def max_memory_allocated(device: Any = None) -> int:
    return _stats().peak_bytes


@hide_from_dynamo
def memory_reserved(device: Any = None) -> int:
    stats = _stats()
    return stats.bytes_in_use + stats.cached_bytes


@hide_from_dynamo
def max_memory_reserved(device: Any = None) -> int:
    return _stats().peak_reserved_bytes


@hide_from_dynamo
def mem_get_info(device: Any = None) -> tuple[int, int]:
    """The free and the total bytes. What other processes use counts as free."""
    total = get_device_properties(device).total_memory
    return total - memory_reserved(), total


def memory_stats_as_nested_dict(device: Any = None) -> dict[str, Any]:
    allocated = {"all": {"current": memory_allocated(), "peak": max_memory_allocated()}}
    reserved = {"all": {"current": memory_reserved(), "peak": max_memory_reserved()}}
    return {"active_bytes": allocated, "allocated_bytes": allocated, "reserved_bytes": reserved}


def memory_stats(device: Any = None) -> dict[str, int]:
    nested = memory_stats_as_nested_dict().items()
    return {f"{kind}.all.{when}": count for kind, pools in nested for when, count in pools["all"].items()}


def memory_summary(device: Any = None, abbreviated: bool = False) -> str:
    lines = [f"{name:<28}{count / 2**20:>12,.1f} MiB" for name, count in memory_stats().items()]
    return "\n".join([get_device_name(device), *lines])


@hide_from_dynamo
def reset_peak_memory_stats(device: Any = None) -> None:
    if is_initialized():
        runtime().reset_peak()


def reset_accumulated_memory_stats(device: Any = None) -> None:
    """There are none."""


@hide_from_dynamo
def empty_cache() -> None:
    if is_initialized():
        runtime().empty_cache()
