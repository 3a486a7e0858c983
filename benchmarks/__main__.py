"""Time ruda beside its peers, on the device that RUDA_RUNTIME selects."""

import argparse
import dataclasses
import functools
import json
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

# Without these, glibc returns PyTorch's memory to the system and the peer is timed on page faults.
_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "17179869184"}
if sys.platform == "linux" and not _ALLOCATOR.keys() <= os.environ.keys():
    os.execve(sys.executable, [sys.executable, "-m", "benchmarks", *sys.argv[1:]], {**_ALLOCATOR, **os.environ})
# PyTorch reads these as it loads.
if "--avx2" in sys.argv:
    os.environ.update(ATEN_CPU_CAPABILITY="avx2", ONEDNN_MAX_CPU_ISA="AVX2", MKL_ENABLE_INSTRUCTIONS="AVX2")

import torch

from benchmarks import (
    arrays,
    attention,
    compiled,
    conv,
    decoding,
    deform,
    dispatch,
    eager,
    fft,
    headline,
    indexing,
    matmul,
    norms,
    overhead,
    pooling,
    prim,
    published,
    pytorch,
    report,
    sampling,
    sort,
    start,
    sweep,
    tensor_cores,
    training,
)
from benchmarks.method import ROUNDS, Row, Setting, Workload, failures, measure_each
from ruda.core import DeviceError, RudaError
from ruda.kernels import Runtime, get_runtime, use
from ruda.kernels._runtime.opencl.runtime import OpenCLRuntime
from ruda.kernels.check import Roofline, measure_roofline

Workloads = Callable[[Setting], Iterator[Workload]]


def _joined(*parts: Workloads) -> Workloads:
    return lambda setting: (workload for part in parts for workload in part(setting))


_SECTIONS: dict[str, dict[str, Workloads]] = {
    "headline": {"headline": headline.workloads},
    "matmul": {"matmul": matmul.workloads},
    "conv": {"conv": conv.workloads(conv.LAYERS)},
    "dgrad": {"dgrad": conv.workloads(conv.LAYERS, "x")},
    "wgrad": {"wgrad": conv.workloads(conv.LAYERS, "weight")},
    "conv_transpose": {"conv_transpose": conv.workloads(conv.TRANSPOSED_LAYERS)},
    "deform": {"deform": deform.workloads},
    "attention": {"attention": attention.forward, "attention backward": attention.backward},
    "layers": {"layers": _joined(pooling.workloads, sampling.workloads, norms.workloads)},
    "prim": {"prim": _joined(prim.workloads, indexing.workloads)},
    "sort": {"sort": sort.workloads},
    "fft": {"fft": fft.workloads},
    "sweep": {"sweep": sweep.workloads},
    "tensor_cores": {"tensor_cores": tensor_cores.workloads},
    "pytorch": {"pytorch": pytorch.workloads},
    "eager": {"eager": eager.workloads},
    "compiled": {"compiled": compiled.workloads},
    "training": {"training": training.workloads},
}
# These time a part of a call, so they make their own rows.
_SELF_TIMED: dict[str, list[Callable[[Setting], Iterator[Row]]]] = {
    "arrays": [functools.partial(arrays.rows, group) for group in arrays.GROUPS],
    "decoding": [decoding.rows],
    "start": [start.rows],
}
# These time the host, and have no workloads.
_HOST = {"dispatch": dispatch.rows, "overhead": overhead.rows}
_GROUPS = [*_SECTIONS, *_SELF_TIMED, *_HOST]
# The headline repeats rows of the others.
_USUAL_GROUPS = [group for group in _GROUPS if group != "headline"]
# Measuring the machine's limits takes seconds, and these have no use for them.
_WITHOUT_LIMITS = {"eager", "compiled", "training", *_SELF_TIMED}
# On a CPU, these groups are timed in other types than float32 too.
_OTHER_TYPES = {torch.float64: {"matmul", "fft"}, torch.bfloat16: {"matmul", "conv", "dgrad", "wgrad", "attention"}}


def _settings(only: str | None) -> list[Setting]:
    device = get_runtime().device
    on_cpu = device.kind == "cpu" or not torch.cuda.is_available()
    others = [dtype for dtype in _OTHER_TYPES if dtype != torch.float64 or get_runtime().limits.float64]
    usual = [torch.float32, *others] if on_cpu else [torch.bfloat16, torch.float32]
    dtypes = [getattr(torch, only)] if only else usual
    if on_cpu:
        if device.kind != "cpu":
            print("PyTorch sees no GPU, so the peer runs on the CPU.")
        return [Setting(torch.device("cpu"), dtype) for dtype in dtypes]
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    names = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    same_name = names.index(device.name) if device.name in names else 0
    peer = torch.device("cuda", (device.index or 0) if device.backend == "cuda" else same_name)
    return [Setting(peer, dtype, scale=16) for dtype in dtypes]


def _sections(groups: list[str], limits: Roofline | None, args: argparse.Namespace) -> Iterator[Iterator[Row]]:
    pattern, rounds = args.k, args.rounds
    settings = [setting._replace(pattern=pattern, rounds=rounds, seed=args.seed) for setting in _settings(args.dtype)]
    for setting in settings:
        dtype, on_cpu = setting.dtype, setting.device.type == "cpu"
        suffix = f", {dtype}".replace("torch.", "") * (dtype != torch.float32)
        suffix += ", tuned" * (os.environ.get("RUDA_AUTOTUNE") == "1")
        # A CPU's vectors hold half as many doubles.
        bounds = limits._replace(flops=limits.flops / 2) if limits and on_cpu and dtype == torch.float64 else limits
        for group in groups:
            if args.dtype or not on_cpu or group in _OTHER_TYPES.get(dtype, groups):
                for title, make in _SECTIONS.get(group, {}).items():
                    yield measure_each(title + suffix, (w for w in make(setting) if pattern in w.name), bounds, rounds)
    single = next((setting for setting in settings if setting.dtype == torch.float32), settings[0])
    yield from (rows(single) for group, sections in _SELF_TIMED.items() if group in groups for rows in sections)
    yield from (rows() for group, rows in _HOST.items() if group in groups)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__, allow_abbrev=False)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(_GROUPS)} (default: all)")
    parser.add_argument("-k", default="", metavar="TEXT", help="only the workloads with this in their name")
    parser.add_argument("--dtype", choices=("bfloat16", "float32", "float64"), help="default: those of each group")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="of the sweep's problems (default: 0)")
    parser.add_argument("--rounds", type=int, default=ROUNDS, metavar="N", help=f"of each side (default: {ROUNDS})")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows as JSON")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw a chart (needs matplotlib)")
    parser.add_argument("--avx2", action="store_true", help="keep both sides to AVX2, on a CPU that has more")
    parser.add_argument("--publish", action="store_true", help=f"replace these groups in {published.DATA}, and redraw")
    parser.add_argument("--machine", metavar="TEXT", help="what to call this machine (default: its device and driver)")
    args = parser.parse_args()
    if args.publish and (args.k or args.seed or args.avx2 or "headline" in args.groups):
        parser.error("--publish takes whole groups on the device as it is: not -k, --seed, --avx2 or headline")
    if unknown := [group for group in args.groups if group not in _GROUPS]:
        parser.error(f"there is no group {unknown[0]!r}; choose from {', '.join(_GROUPS)}")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    with use(_narrowed() if args.avx2 else get_runtime()):
        _run(args)


def _narrowed() -> Runtime:
    runtime = get_runtime()
    if runtime.device.kind != "cpu" or runtime.device.index is None or runtime.limits.vector_bytes < 32:
        raise DeviceError(f"--avx2 needs a CPU that has it, not {runtime.device.name}")
    return OpenCLRuntime._unprobed(runtime.device.index, 32)


def _run(args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    runtime, groups = get_runtime(), args.groups or _USUAL_GROUPS
    limits = None if _WITHOUT_LIMITS.issuperset(groups) else measure_roofline(seconds=6)
    device = f"{runtime.device.name}, {runtime.limits.compute_units} compute units, {runtime.device.driver}"
    machine = args.machine or f"{device}, with PyTorch {torch.__version__}"
    print(machine)
    if limits:
        print(f"Limits: {limits.flops / 1e9:.0f} GFLOP/s in float32, {limits.bandwidth / 1e9:.0f} GB/s copying")
    rows: list[Row] = []
    for section in _sections(groups, limits, args):
        first, failed = len(rows), len(failures)
        for row in section:
            if len(rows) == first:
                print(report.heading(row))
            print(report.line(report.cells(row)), flush=True)
            rows.append(row)
            if args.json:
                measured = limits._asdict() if limits else {}
                data = {"machine": machine, **measured, "rows": list(map(dataclasses.asdict, rows))}
                args.json.write_text(json.dumps(data, indent=1) + "\n")
        if rows[first:] and rows[first].group != "overhead":
            print(report.summary(rows[first:]))
        # A group that has lost a row would have a false mean.
        if args.publish and rows[first:] and len(failures) == failed:
            published.update(rows[first:], machine)
    if args.chart:
        report.chart(rows, machine, args.chart)
    if failures:
        sys.exit(f"benchmarks: these failed: {'; '.join(failures)}")


if __name__ == "__main__":
    try:
        main()
    except RudaError as error:
        sys.exit(f"benchmarks: {error}")
