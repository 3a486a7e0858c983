import json
import os
import re
import sys
import threading
from types import SimpleNamespace

import pytest

import ruda.kernels as rk
from ruda.core import DeviceError
from ruda.kernels import Device, _cli
from ruda.kernels._runtime import selection
from ruda.kernels._runtime.opencl import advice, devices
from tests.support.processes import python, ruda, script

pytestmark = pytest.mark.host


@pytest.fixture
def machine(monkeypatch):
    found = {
        "cuda": [Device("cuda", reason="no driver")],
        "opencl": [
            Device("opencl", 0, "pip cpu", "cpu", rank=2),
            Device("opencl", 1, "llvmpipe", "gpu", rank=None),
            Device("opencl", 2, "system cpu", "cpu", rank=1),
            Device("opencl", 3, "Broken Arc", "gpu", reason="update the driver", rank=1),
            Device("opencl", 4, "AMD Radeon", "gpu", rank=1),
        ],
    }
    monkeypatch.setattr(selection, "_discover", found.get)
    monkeypatch.setattr(selection, "_verified", lambda device: device)
    return found


@pytest.mark.parametrize(
    ("spec", "index"),
    [("", 4), ("opencl", 4), (" OpenCL:RADEON ", 4), ("opencl:0", 0), ("opencl:cpu", 2), ("opencl:llvmpipe", 1)],
)
def test_a_spec_picks_the_best_match(spec, index, machine, monkeypatch):
    monkeypatch.setenv("RUDA_RUNTIME", spec)
    assert selection.choose_device(None).index == index


def test_llvmpipe_is_never_the_default(machine):
    del machine["opencl"][4]
    assert selection.choose_device("").name == "system cpu"


@pytest.mark.parametrize("spec", ["cuda", "opencl:3", "opencl:9", "opencl:-1", "opencl:", ":0", "opencl:tpu", "metal"])
def test_a_spec_that_cannot_be_met_lists_what_there_is(spec, machine, monkeypatch):
    monkeypatch.setenv("RUDA_RUNTIME", spec)
    with pytest.raises(DeviceError, match=f"RUDA_RUNTIME='{spec}' names no usable device") as caught:
        selection.choose_device(None)
    assert "opencl:4: AMD Radeon" in str(caught.value)
    assert "update the driver" in str(caught.value)


def test_one_device_has_one_runtime(runtime):
    assert rk.get_runtime(runtime.device.spec.upper()) is runtime
    assert runtime.device in rk.devices()


def test_use_is_local_to_a_thread_and_operands_must_share_a_queue(runtime):
    other, seen = type(runtime).open(runtime.device), []
    with rk.use(other):
        x = rk.ones(2)
        thread = threading.Thread(target=lambda: seen.append(rk.get_runtime()))
        thread.start()
        thread.join()
    assert (x.runtime, seen, rk.get_runtime(), (x + [1.0, 2]).runtime) == (other, [runtime], runtime, other)  # noqa: RUF005
    with pytest.raises(DeviceError, match="add: operands are on different queues"):
        x + rk.ones(2)
    assert (x.to(runtime) + rk.ones(2)).numpy().tolist() == [2, 2]


def test_importing_opens_no_driver():
    code = "import sys, ruda.dnn, ruda.prim; print([m for m in ('pyopencl', 'pycuda', 'torch') if m in sys.modules])"
    assert script(code) == "[]"


def test_the_devices_command(runtime):
    rows = json.loads(ruda("devices", "--json").stdout)
    assert [row["spec"] for row in rows if row["default"] and row["usable"]] == [runtime.device.spec]
    assert runtime.device.spec in ruda("devices").stdout


def test_a_machine_with_no_device_is_told_what_to_install(tmp_path):
    nothing = {"OCL_ICD_VENDORS": tmp_path / "none", "CUDA_VISIBLE_DEVICES": "", "RUDA_RUNTIME": None}
    listing, use = ruda("devices", **nothing), python("-c", "import ruda.kernels as rk; rk.zeros(1)", **nothing)
    assert listing.returncode == 1
    assert "Traceback" not in listing.stderr
    assert "DeviceError: No usable device was found." in use.stderr
    assert all("pocl-opencl-icd" in text for text in (listing.stdout, use.stderr))


def test_a_radeon_under_clover_is_told_to_enable_rusticl():
    card = SimpleNamespace(
        platform=SimpleNamespace(name="Clover", version="OpenCL 1.1 Mesa 25.0.7"),
        name="AMD Radeon RX 6800 (radeonsi, navi21)",
        type=devices.pyopencl().device_type.GPU,
        version="OpenCL 1.1 Mesa 25.0.7",
        driver_version="25.0.7",
        **dict.fromkeys(("available", "compiler_available", "endian_little"), True),
        host_unified_memory=False,
    )
    assert "set RUSTICL_ENABLE=radeonsi" in devices.describe(card, 0).reason


def test_the_devices_command_names_the_driver_of_a_gpu_that_has_none(machine, tmp_path, monkeypatch, capsys):
    # Graphics from AMD, Intel and a server's console, and a sound card of NVIDIA's.
    for slot, card in enumerate([(0x30000, 0x1002), (0x38000, 0x8086), (0x30000, 0x1A03), (0x40300, 0x10DE)]):
        (tmp_path / str(slot)).mkdir()
        (tmp_path / str(slot) / "class").write_text(f"{card[0]:#08x}\n")
        (tmp_path / str(slot) / "vendor").write_text(f"{card[1]:#06x}\n")
    monkeypatch.setattr(advice, "_PCI_DEVICES", tmp_path)

    def advised():
        assert _cli.main(["devices"]) == 0
        return re.findall(r"has an (\w+) GPU(?:.*RUSTICL_ENABLE=(\w+))?", capsys.readouterr().out)

    assert advised() == [("Intel", "iris")]
    del machine["opencl"][4]
    assert advised() == [("AMD", "radeonsi"), ("Intel", "iris")]


def test_a_bad_schedule_is_refused():
    assert "RUDA_SCHEDULE must be" in python("-c", "import ruda.kernels as rk; rk.zeros(1)", RUDA_SCHEDULE="tpu").stderr


def test_back_ends_are_found_by_entry_point_and_checked_for_their_version(tmp_path):
    (tmp_path / "toy.py").write_text(
        "from ruda.kernels import Device\n"
        "class Current:\n"
        "    api_version = 1\n"
        "    discover = staticmethod(lambda: [Device('current', 0, 'Toy', 'other')])\n"
        "    verify = staticmethod(lambda device: device)\n"
        "class Old:\n"
        "    api_version = 0\n"
    )
    info = tmp_path / "toy-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: toy\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[ruda.runtimes]\ncurrent = toy:Current\nold = toy:Old\ngone = toy:Gone\n")
    listing = ruda("devices", "--json", PYTHONPATH=os.pathsep.join([str(tmp_path), *sys.path]))
    reasons = {row["backend"]: row["reason"] for row in json.loads(listing.stdout)}
    assert reasons["current"] is None
    assert "api_version 0" in reasons["old"]
    assert "does not load" in reasons["gone"]
