"""What to install or set, so that a GPU has an OpenCL driver that ruda can use."""

import os
from collections.abc import Iterable
from pathlib import Path

from ruda.kernels._runtime.device import Device

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_DISPLAY_CLASS = "0x03"
_MESA = "Mesa's OpenCL (mesa-opencl-icd on Debian and Ubuntu, mesa-libOpenCL on Fedora, opencl-mesa on Arch)"
# By the vendor's number on the PCI bus: its name, the words by which its devices are known, and its drivers.
_VENDORS = {
    "0x1002": (
        "AMD",
        ("amd", "radeon"),
        f"install {_MESA} and set RUSTICL_ENABLE=radeonsi or, if ROCm supports the card, install rocm-opencl-runtime",
    ),
    "0x8086": (
        "Intel",
        ("intel",),
        "install intel-opencl-icd (intel-compute-runtime on Fedora and Arch) or, on Debian 13 or for a GPU from before "
        f"Tiger Lake, install {_MESA} and set RUSTICL_ENABLE=iris",
    ),
    "0x10de": (
        "NVIDIA",
        ("nvidia", "cuda"),
        "install NVIDIA's own driver, with its OpenCL (nvidia-opencl-icd on Debian, opencl-nvidia on Arch)",
    ),
}


def for_old_driver(platform: str, version: str) -> str:
    """For a device of a `version` before OpenCL 1.2."""
    fix = "update the driver"
    if platform == "Clover":
        fix = "set RUSTICL_ENABLE=radeonsi, and Mesa 23.1 or later lists the card again under rusticl, its newer driver"
    return f"it has {version} and ruda needs 1.2; {fix}"


def for_missing_gpus(found: Iterable[Device]) -> list[str]:
    """A line for each vendor with a GPU that Linux knows of, if `found` has no usable one of that vendor's."""
    usable = " ".join(f"{x.backend} {x.name} {x.driver}".lower() for x in found if x.usable and x.kind == "gpu")
    lines = {}
    for card in sorted(_PCI_DEVICES.glob("*")):
        kind, vendor = ((card / name).read_text().strip() for name in ("class", "vendor"))
        if not kind.startswith(_DISPLAY_CLASS) or vendor not in _VENDORS:
            continue
        name, words, fix = _VENDORS[vendor]
        nodes = [Path("/dev/dri", node.name) for node in card.glob("drm/renderD*")]
        if any(node.exists() and not os.access(node, os.R_OK | os.W_OK) for node in nodes):
            fix = f"join the groups render and video and log in again, then if need be {fix}"
        if not any(word in usable for word in words):
            lines[name] = f"This machine has an {name} GPU, for which there is no usable driver: {fix}."
    return list(lines.values())
