"""Run PyTorch's own OpInfo samples on the ruda device and on the CPU, and write docs/data/pytorch-operators.csv.

Samples are in float32, or else the operator's first type. One agrees if its results and its gradients have the CPU's
shapes, types and values, to within 2e-4 plus twice the CPU's own distance from float64. Of random and uninitialised
results, only the shapes and types are compared. Each sample runs three times on the device, and the last results, which
come from a recorded plan, must also agree with the first. One that raises an error is refused.

With `--layouts` it runs no kernel, and compares each dispatched operator's results with those of PyTorch's meta kernel.
It needs expecttest. Each worker is a process, so that a crash costs only the operator that caused it.
With `--results`, each operator's counts are kept in a folder, so a run can be resumed, or repeated for some names.
"""

import argparse
import collections
import contextlib
import importlib
import itertools
import json
import logging
import random
import re
import subprocess
import sys
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

sys.path.insert(0, str(Path(__file__).parents[1]))
from tools.layouts import LayoutCheck, without_kernels

# Their values are random or uninitialised, so only shapes and types are compared.
_UNREPEATABLE = re.compile(
    r"empty|^rand|dropout|bernoulli|multinomial|normal$|normal\.|uniform|cauchy|exponential|geometric|rrelu|resize|"
    r"fractional_max_pool|_lowrank"
)
_TOLERANCES = {torch.float16: 2e-2, torch.bfloat16: 6e-2}
# A sample that agrees is counted under the last of these that it has used.
PLACES = ("device", "lapack", "cpu")
KINDS = (*PLACES, "refused", "differs")


def database() -> dict[str, Any]:
    infos = importlib.import_module("torch.testing._internal.common_methods_invocations").op_db
    importlib.import_module("ruda.torch")
    return {f"{info.name}.{info.variant_test_name}".rstrip("."): info for info in infos}


def _moved(value: Any, device: str, wide: bool) -> Any:
    """A tensor keeps its strides and its offset."""
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        dtype = torch.float64 if wide and value.is_floating_point() else value.dtype
        storage = torch.empty(0, dtype=value.dtype).set_(value.untyped_storage()).to(device, dtype, copy=True)
        view = storage.as_strided(value.shape, value.stride(), value.storage_offset())
        return (view.conj() if value.is_conj() else view).detach().requires_grad_(value.requires_grad)
    if isinstance(value, torch.Tensor):
        return value.to(device)
    return device if isinstance(value, str | torch.device) and str(value) == "cpu" else value


def _gradient(x: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Every precision holds it exactly."""
    drawn = torch.randn(x.shape, dtype=torch.cfloat if x.is_complex() else None, generator=generator)
    return (drawn.to(x.dtype) if x.is_complex() else drawn.bfloat16().to(x.dtype)).to(x.device)


def _results(info: Any, sample: Any, device: str, wide: bool = False, watch: Any = None) -> list[Any]:
    """The outputs and the gradients. `watch` is a context around the calls that compute them."""
    watch = watch or contextlib.nullcontext()
    first, args, kwargs = tree_map(lambda x: _moved(x, device, wide), (sample.input, sample.args, sample.kwargs))
    if "tensor_split" in info.name:
        args = sample.args  # PyTorch wants these on the CPU.
    with watch:
        outputs = tree_leaves(info.op(first, *args, **kwargs))
    leaves = [x for x in tree_leaves((first, args, kwargs)) if isinstance(x, torch.Tensor) and x.requires_grad]
    roots = [x for x in outputs if isinstance(x, torch.Tensor) and x.requires_grad]
    if leaves and roots:
        generator = torch.Generator().manual_seed(0)
        grads = [_gradient(x, generator) for x in roots]
        with watch:
            outputs += torch.autograd.grad(roots, leaves, grads, materialize_grads=True)
    return [x.detach().cpu() if isinstance(x, torch.Tensor) else x for x in outputs]


def _is_repeatable(name: str, sample: Any) -> bool:
    drops = sample.args[9] if name.endswith("multi_head_attention_forward") else sample.kwargs.get("dropout_p")
    return not (drops or _UNREPEATABLE.search(name))


def _rounding(info: Any, sample: Any, expected: list[Any]) -> list[float]:
    """How far each of the CPU's results is from what it gives in float64."""
    pairs = zip(expected, _results(info, sample, "cpu", wide=True), strict=True)
    gaps = [x - exact if torch.is_tensor(x) and x.is_floating_point() else torch.zeros(0) for x, exact in pairs]
    return [float(gap.abs().nan_to_num(0, 0, 0).max()) if gap.numel() else 0 for gap in gaps]


def _difference(got: list[Any], expected: list[Any], is_repeatable: bool, rounding: list[float]) -> str:
    try:
        _compare(got, expected, is_repeatable, rounding)
    except AssertionError as error:
        return str(error)
    return ""


def _change(first: list[Any], later: list[Any], is_repeatable: bool) -> str:
    """How two calls on the device differ, if their results do not have the same strides and values."""
    try:
        _compare(later, first, is_repeatable, [0] * len(first))
        for a, b in zip(first, later, strict=True):
            assert not torch.is_tensor(a) or a.layout != torch.strided or a.stride() == b.stride(), "other strides"
    except AssertionError as error:
        return str(error)
    return ""


def _compare(got: list[Any], expected: list[Any], is_repeatable: bool, rounding: list[float]) -> None:
    assert len(got) == len(expected), "another number of results"
    for ours, theirs, slack in zip(got, expected, rounding, strict=True):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs or (ours != ours and theirs != theirs), f"{ours} is not {theirs}"
        elif not is_repeatable:
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), "another shape or type"
        else:
            inexact = theirs.is_floating_point() or theirs.is_complex()
            tolerance = _TOLERANCES.get(theirs.dtype, 2e-4) * inexact
            scale = float(theirs.abs().nan_to_num(0, 0, 0).mean()) if inexact and theirs.numel() else 0
            allowed = tolerance * max(scale, 0.1) + 2 * slack
            torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=allowed, equal_nan=True)


def _samples(info: Any, dtype: torch.dtype | None) -> Iterator[Any]:
    supported = info.supported_dtypes("cpu")
    if dtype is None:
        dtype = torch.float32 if torch.float32 in supported else min(supported, key=str, default=None)
    if dtype not in supported:
        return
    torch.manual_seed(0)
    differentiable = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    yield from info.sample_inputs("cpu", dtype, requires_grad=differentiable)


@contextlib.contextmanager
def _places() -> Iterator[set[str]]:
    """Those of `PLACES` in which operators run meanwhile."""
    places, log = {"device"}, logging.getLogger("ruda.host")
    level = log.level

    def note(record: Any) -> bool:
        places.add(record.place)
        return False

    log.setLevel(logging.DEBUG)
    log.addFilter(note)
    try:
        yield places
    finally:
        log.removeFilter(note)
        log.setLevel(level)


def outcomes(name: str, info: Any, dtype: torch.dtype | None = None) -> Iterator[tuple[str, str]]:
    """For each sample that the CPU takes: one of `PLACES` if it agrees, or "refused" or "differs", and why."""
    for sample in _samples(info, dtype):
        try:
            expected = _results(info, sample, "cpu")
        except Exception:
            continue
        try:
            # The kernel runs, then it is recorded, and then the recorded plan runs.
            with _places() as places:
                runs = [_results(info, sample, "ruda") for _ in range(3)]
        except Exception as error:
            yield "refused", f"{type(error).__name__}: {error}"
            continue
        got, is_repeatable = runs[-1], _is_repeatable(name, sample)
        if change := _change(runs[0], got, is_repeatable):
            yield "differs", f"a later call gives another result: {change} {sample.summary()}"
            continue
        difference = _difference(got, expected, is_repeatable, [0] * len(expected))
        if difference:
            with contextlib.suppress(RuntimeError):  # The operator may have no float64 form.
                difference = _difference(got, expected, is_repeatable, _rounding(info, sample, expected))
        yield ("differs", f"{difference} {sample.summary()}") if difference else (max(places, key=PLACES.index), "")


def _long_axes(sample: Any) -> int:
    shapes = [x.shape for x in tree_leaves((sample.input, sample.args)) if torch.is_tensor(x) and x.numel()]
    return sum(n > 1 for shape in shapes for n in shape)


def layout_outcomes(check: LayoutCheck, info: Any, dtype: torch.dtype | None, most: int | None) -> list[Any]:
    """Those of `check`, for `most` samples. They are drawn at random, and those with more long axes are preferred."""
    chance, start = random.Random(0), len(check.outcomes)
    for sample in sorted(_samples(info, dtype), key=lambda each: -_long_axes(each) * chance.uniform(1, 3))[:most]:
        with contextlib.suppress(Exception):  # The device may refuse it, or the zeros that it has computed.
            _results(info, sample, "ruda", watch=check)
    return check.outcomes[start:]


def _work(args: argparse.Namespace) -> None:
    warnings.simplefilter("ignore")
    infos, dtype = database(), args.dtype and getattr(torch, args.dtype)
    check = LayoutCheck(rearranges=True, repeats=2)
    with without_kernels() if args.layouts else contextlib.nullcontext():
        for name in args.names:
            if args.layouts:
                found = layout_outcomes(check, infos[name], dtype, args.samples)
            else:
                found = list(itertools.islice(outcomes(name, infos[name], dtype), args.samples))
            reasons = {kind: " ".join(reason.split())[:600] for kind, reason in reversed(found) if reason}
            print(json.dumps([name, collections.Counter(kind for kind, _ in found), reasons]), flush=True)


def _supervise(names: list[str], options: list[str], results: Path | None) -> dict[str, dict[str, int]]:
    counts: dict[str, dict[str, int]] = {}
    while left := [name for name in names if name not in counts]:
        command = [sys.executable, __file__, *options, "--worker", "--", *left]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as worker:
            for line in worker.stdout or ():
                name, counts[name], reasons = json.loads(line)
                if results:
                    (results / f"{name}.json").write_text(line, encoding="utf-8")
                for kind, reason in reasons.items():
                    print(f"{name}: {counts[name][kind]} {kind}: {reason}", flush=True)
        if crashed := next((name for name in left if name not in counts), None):
            print(f"{crashed}: the process ended with status {worker.returncode}", flush=True)
            counts[crashed] = {"differs": 1}
    return counts


def _kept(results: Path | None) -> dict[str, dict[str, int]]:
    return dict(json.loads(path.read_bytes())[:2] for path in (results.glob("*.json") if results else ()))


def table(counts: dict[str, dict[str, int]]) -> str:
    """As CSV. An operator that has no samples for the CPU has a row of zeros."""
    rows = [(name, *(found.get(kind, 0) for kind in KINDS)) for name, found in sorted(counts.items())]
    return "".join(",".join(map(str, row)) + "\n" for row in [("operator", *KINDS), *rows])


def summary(counts: dict[str, dict[str, int]]) -> str:
    """The sentences that docs/users/pytorch.md quotes."""
    device, lapack, cpu, refused, differs = (sum(found.get(kind, 0) for found in counts.values()) for kind in KINDS)
    agree = device + lapack + cpu
    total = agree + refused + differs
    return (
        f"Of {total} samples, {agree} agree ({agree / max(total, 1):.1%}), {refused} are refused and {differs} "
        f"differ.\nOf those that agree, {device} run wholly on the device, {lapack} use the host's LAPACK and {cpu} "
        "fall back to the CPU."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="OPERATOR", help="such as nn.functional.conv2d (default: all)")
    parser.add_argument("--dtype", help="such as int64, instead of float32")
    parser.add_argument("--layouts", action="store_true", help="check shapes, types and strides, and no values")
    parser.add_argument("--samples", type=int, metavar="N", help="at most so many for each operator")
    parser.add_argument("--jobs", type=int, default=2, help="how many workers run at once")
    parser.add_argument("--output", type=Path, metavar="FILE", help="where to write the table")
    parser.add_argument("--results", type=Path, metavar="FOLDER", help="run only what is named or is not yet kept here")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.dtype and not isinstance(getattr(torch, args.dtype, None), torch.dtype):
        parser.error(f"PyTorch has no dtype {args.dtype!r}")
    if (args.output or args.results) and (args.layouts or args.samples):
        parser.error("--output and --results count all samples' values, and go with neither --layouts nor --samples")
    if unknown := sorted(set(args.names) - set(database())):
        parser.error(f"PyTorch's tests have no operator {unknown[0]!r}")
    if args.worker:
        return _work(args)
    if results := args.results and args.results / (args.dtype or "float32"):
        results.mkdir(parents=True, exist_ok=True)
    kept = _kept(results)
    names, options = args.names or [name for name in database() if name not in kept], ["--layouts"] * args.layouts
    options += [f"--{name}={value}" for name in ("dtype", "samples") if (value := getattr(args, name))]
    with ThreadPoolExecutor(args.jobs) as pool:
        shares = pool.map(lambda job: _supervise(names[job :: args.jobs], options, results), range(args.jobs))
        counts = kept | {name: found for share in shares for name, found in share.items()}
    if args.layouts:
        totals = sum(map(collections.Counter, counts.values()), collections.Counter[str]())
        print(f"Of {totals.total()} calls, {totals['differs']} differ from their meta kernel's.")
        sys.exit(totals["differs"] > 0)
    print(summary(counts))
    if args.output:
        args.output.write_text(table(counts), encoding="utf-8")


if __name__ == "__main__":
    main()
