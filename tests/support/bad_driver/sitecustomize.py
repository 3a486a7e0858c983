"""Spoils the OpenCL driver of each Python that has this folder on its path, as the variables below say.

`BAD_KERNELS` is JSON, which gives a kernel's name a fault: "crash", "hang", "freeze", or a text of its source and what
replaces it. With `BAD_GPU`, the device is first listed as a GPU whose driver has that version. With `BAD_FAMILY`, only
that family has cases, and with `BAD_SUB_GROUPS` sub-groups have that many items.
"""

import ctypes
import dataclasses
import json
import os
import signal
import sys
import threading


def spoil_kernels(faults):
    from ruda.kernels._runtime.opencl.runtime import OpenCLRuntime

    make_printer = OpenCLRuntime._printer

    def printer(runtime, function):
        made, fault = make_printer(runtime, function), faults.get(function.name)
        if fault == "crash":
            ctypes.string_at(0)
        elif fault == "hang":
            threading.Event().wait()
        elif fault == "freeze":  # As when the whole machine stops, `ruda check` can do no more.
            os.kill(os.getppid(), signal.SIGKILL)
            os._exit(1)
        elif fault:
            source = made.render()
            assert fault[0] in source, f"{function.name} has no {fault[0]!r} to replace"
            made.render = lambda: source.replace(*fault)
        return made

    OpenCLRuntime._printer = printer


def add_gpu(version):
    from ruda.kernels._runtime.opencl import devices, pocl_compiler
    from ruda.kernels._runtime.opencl.runtime import OpenCLRuntime

    handles, describe, probe = devices.handles, devices.describe, pocl_compiler.probe
    gpu = {"name": "Doubtful GPU", "kind": "gpu", "driver": f"Doubtful {version}"}
    devices.handles = lambda: [next(filter(devices.is_pocl_cpu, handles()))] * 2
    devices.describe = lambda handle, index: dataclasses.replace(describe(handle, index), **({} if index else gpu))
    # Its worker has the real list.
    pocl_compiler.probe = lambda _, *rest: probe(handles().index(devices.handles()[0]), *rest)
    OpenCLRuntime._identity = classmethod(lambda _, device: device.driver)


def set_sub_groups(items):
    from ruda.kernels._runtime.opencl import devices

    devices.sub_group_items = lambda _: int(items)


def keep_family(family):
    from ruda.kernels.check import _catalogue

    entries = _catalogue.entries
    _catalogue.entries = lambda: [entry for entry in entries() if entry.family == family]


if not any(word.endswith("pocl_worker") for word in sys.orig_argv):
    spoil_kernels(json.loads(os.environ.get("BAD_KERNELS", "{}")))
    for name, spoil in {"BAD_GPU": add_gpu, "BAD_FAMILY": keep_family, "BAD_SUB_GROUPS": set_sub_groups}.items():
        if name in os.environ:
            spoil(os.environ[name])
