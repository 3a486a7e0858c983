"""What is known about a device, before and after it is opened."""

import math
from dataclasses import dataclass
from typing import Literal

Kind = Literal["gpu", "cpu", "other", "none"]

# The multiply-adds that a core of an integrated GPU does in half a second: 64 lanes at 1 GHz, busy 40% of the time.
# A display's watchdog resets a GPU that is held for two seconds.
CORE_LAUNCH_WORK = 1.25e10


@dataclass(frozen=True)
class Device:
    """A device that a back end found or, with no `index`, the reason why it found none.

    `reason` says why the device is not usable, and how to fix that. Among devices of one kind, the lowest
    `rank` is the default; one with no rank is used only when it is named.
    """

    backend: str
    index: int | None = None
    name: str = "(none)"
    kind: Kind = "none"
    driver: str = ""
    reason: str | None = None
    rank: int | None = 0

    @property
    def usable(self) -> bool:
        return self.reason is None

    @property
    def spec(self) -> str:
        """What selects this device in `get_runtime` or `RUDA_RUNTIME`."""
        return self.backend if self.index is None else f"{self.backend}:{self.index}"


@dataclass(frozen=True)
class Limits:
    """The properties that schedules adapt to. `capability` is CUDA's, such as 86 for 8.6, or 0 without CUDA.

    `item_registers` is how many 32-bit registers a GPU's work-item can fill with values of its own before it spills, or
    leaves too few items running to hide their waits. `sub_group_items` is how many items of an OpenCL work-group are
    expected to exchange values without local memory, or 0 if none can. A kernel that the driver gives smaller
    sub-groups notices, and uses local memory.

    `launch_work` is the most `work` that one launch should have, or one list of launches. `argument_bytes` is what
    the parameters of a kernel may take together. `cache_bytes` is about what a GPU's last level of cache holds, or 0
    if that is unknown. `atomics64` is whether there are atomic operations on 64-bit types.

    `launch_work` is what a slow integrated GPU with as many cores does in half a second, and a CPU has no such limit.

    With `bfloat16_pairs`, a CPU multiplies and adds a pair of bfloat16s in each lane as fast as it does one float32.
    Products, convolutions and attention then use that instruction, which takes denormal factors and sums as zero.
    """

    compute_units: int
    vector_bytes: int
    vector_registers: int
    group_items: int
    group_shape: tuple[int, int, int]
    grid_shape: tuple[int, int, int]
    local_bytes: int
    allocation_bytes: int
    memory_bytes: int
    float64: bool
    capability: int = 0
    item_registers: int = 255
    sub_group_items: int = 0
    launch_work: float = math.inf
    argument_bytes: int = 1024
    cache_bytes: int = 0
    bfloat16_pairs: bool = False
    atomics64: bool = True
