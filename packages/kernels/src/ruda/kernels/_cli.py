"""The `ruda` command."""

import argparse
import dataclasses
import itertools
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ruda.core import OptionError, RudaError, __version__
from ruda.kernels._runtime import cache
from ruda.kernels._runtime.checker import PATIENCE_SECONDS
from ruda.kernels._runtime.opencl import advice
from ruda.kernels._runtime.selection import choose_device, devices
from ruda.kernels.check._command import check
from ruda.kernels.tune import _store


def _devices(as_json: bool) -> int:
    found, chosen, problem = devices(), None, None
    try:
        chosen = choose_device(None)
    except RudaError as error:
        problem = str(error)
    if as_json:
        rows = [{**dataclasses.asdict(d), "spec": d.spec, "usable": d.usable, "default": d == chosen} for d in found]
        print(json.dumps(rows, indent=2))
    else:
        table = Table("RUDA_RUNTIME", "Device", "Kind", "Driver", "Status", box=None, pad_edge=False)
        for device in found:
            status = "default" if device == chosen else "usable" if device.usable else "not usable"
            table.add_row(*map(Text, (device.spec, device.name, device.kind, device.driver, status)))
        Console().print(table)
        for device in found:
            if device.reason:
                print(f"\n{device.spec}: {device.reason}")
        for line in advice.for_missing_gpus(found):
            print(f"\n{line}")
    if problem:
        # The rest of the message lists the devices, which are shown already.
        print(f"\nruda: {problem.splitlines()[0]}", file=sys.stderr)
    return 1 if problem else 0


def _show_winners() -> None:
    # Not a table: keys and lists of times are too long for columns.
    for (tuner, device, driver, schedule), group in itertools.groupby(_store.entries(), lambda e: e.problem[:4]):
        print(f"\n{tuner} on {device} ({driver}, {schedule} schedule)")
        for entry in group:
            print(f"  {entry.problem.key}: {entry.winner}\n    {entry.times()}")


def _cache(action: str) -> int:
    files = cache.entries()
    if action == "clear":
        failed = [file for file in files if not cache.discard(file)]
        print(f"Removed {len(files) - len(failed)} entries from {cache.folder()}")
        if failed:
            print(f"ruda: {len(failed)} entries could not be removed; check the permissions", file=sys.stderr)
        return 1 if failed else 0
    print(f"{cache.folder()}: {len(files)} entries, {sum(files.values()) / 2**20:.1f} MiB")
    _show_winners()
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="ruda", description="List and check ruda's devices, and inspect its cache.")
    parser.add_argument("--version", action="version", version=f"ruda {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    listing = commands.add_parser("devices", help="list what is usable, and the fix for what is not")
    listing.add_argument("--json", action="store_true", help="print JSON instead of a table")
    caching = commands.add_parser("cache", help="show or clear the compiled kernels and tuning winners")
    caching.add_argument("action", choices=("show", "clear"))
    checking = commands.add_parser("check", help="run the operators against NumPy, time some, and write a report")
    option = checking.add_argument
    option("families", nargs="*", metavar="FAMILY", help="such as attention, sorts, dnn or speed; by default all")
    option("--device", metavar="SPEC", help="as in RUDA_RUNTIME, such as opencl:1")
    option("--quick", action="store_true", help="only the cases that a new driver must pass")
    option("--output", type=Path, metavar="FILE", help="write the report here, and not to a new ruda-check.md")
    option("--timeout", type=float, default=PATIENCE_SECONDS, metavar="SECONDS", help="how long a silence is a hang")
    args = parser.parse_args(argv)
    try:
        if args.command == "check":
            status = check(args.device, args.families, args.output, args.timeout, args.quick)
        else:
            status = _devices(args.json) if args.command == "devices" else _cache(args.action)
        sys.stdout.flush()
    except OptionError as error:
        parser.error(str(error))
    except BrokenPipeError:
        # A reader such as `head` has left. Python flushes again at exit, which must not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return status
