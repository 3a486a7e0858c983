"""Shows benchmark rows as text, as Markdown and as a chart."""

import statistics
from collections.abc import Sequence
from pathlib import Path

from benchmarks.method import Row

HEADER = ("Workload", "ruda", "Peer", "Speed ratio", "Share of limit")
_WITH_NUMPY = "PyTorch or NumPy"
# Each group's title and its peer, in the order of the manual. Of several peers, the fastest counts.
_GROUPS = {
    "compiled": ("Compiled inference", "ONNX Runtime or OpenVINO"),
    "training": ("Compiled training steps", "Eager PyTorch"),
    "decoding": ("Decoding", "llama.cpp, if installed, or eager PyTorch"),
    "start": ("First compiled call", "Inductor"),
    "eager": ("Hugging Face models, eager", "PyTorch"),
    "pytorch": ("PyTorch modules, eager", "PyTorch"),
    "arrays": ("NumPy programs under `jit`", "NumPy, with SciPy's FFT"),
    "arrays beside JAX": ("NumPy programs beside JAX", "JAX's `jit`"),
    "arrays without jit": ("NumPy programs without `jit`", "NumPy, with SciPy's FFT"),
    "matmul": ("Matrix products", "PyTorch"),
    "conv": ("Convolution", "PyTorch"),
    "dgrad": ("Convolution, data gradient", "PyTorch"),
    "wgrad": ("Convolution, weight gradient", "PyTorch"),
    "conv_transpose": ("Transposed convolution", "PyTorch"),
    "deform": ("Deformable convolution", "torchvision, or PyTorch's `grid_sample`"),
    "attention": ("Attention", "PyTorch"),
    "attention backward": ("Attention, backward", "PyTorch"),
    "layers": ("Pooling, resampling, norms, losses", "PyTorch"),
    "prim": ("Elementwise, reductions, scans", _WITH_NUMPY),
    "sort": ("Sorts and top-k", _WITH_NUMPY),
    "fft": ("FFTs", "PyTorch or SciPy"),
    "sweep": ("Random shapes of all these", _WITH_NUMPY),
    "tensor_cores": ("Tensor cores", "PyTorch"),
    "dispatch": ("Host time of a small PyTorch operator", "PyTorch"),
    "overhead": ("Host time of a small call", "A bare launch"),
}


def title(group: str) -> str:
    """A group's name may go on after a comma, as in "conv, bfloat16"."""
    name, comma, variant = group.partition(",")
    return _GROUPS.get(name, (name,))[0] + comma + variant


def peer(group: str) -> str:
    return _GROUPS.get(group.partition(",")[0], ("", ""))[1]


def rank(group: str) -> tuple[int, str]:
    name = group.partition(",")[0]
    return [*_GROUPS, name].index(name), group


def _duration(seconds: float | None, as_rate: bool) -> str:
    if seconds is None:
        return ""
    if as_rate:
        return f"{1 / seconds:.1f}/s"
    scale, unit = (1, "s") if seconds >= 0.5 else (1e3, "ms") if seconds >= 1e-4 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def cells(row: Row) -> tuple[str, ...]:
    """The columns of `HEADER`, and one more if the peers have names."""
    ratio = "" if row.ratio is None else f"{row.ratio:.2f}"
    share = "" if row.share is None else f"{row.share:.0%}"
    each = "; ".join(f"{name}: {_duration(seconds, row.as_rate)}" for name, seconds in row.peers.items())
    ours, theirs = (_duration(seconds, row.as_rate) for seconds in (row.ours, row.peer))
    return (row.name, ours, theirs, ratio, share, *([each] if each else []))


def line(columns: Sequence[str]) -> str:
    """One row of a Markdown table that also lines up in a terminal."""
    name, *numbers = columns[: len(HEADER)]
    aligned = (f"{n:>{max(len(h), 8)}}" for n, h in zip(numbers, HEADER[1:], strict=True))
    return "| " + " | ".join([f"{name:<44}", *aligned, *columns[len(HEADER) :]]) + " |"


def heading(first: Row) -> str:
    """What goes above a group's first row."""
    more = ["Each peer"] if first.peers else []
    rule = ["-" * 44, *("-" * (max(len(title), 8) - 1) + ":" for title in HEADER[1:]), *("-" * len(t) for t in more)]
    return f"\n### {first.group}\n\n{line([*HEADER, *more])}\n{line(rule)}"


def summary(rows: Sequence[Row]) -> str:
    ratios = [row.ratio for row in rows if row.ratio is not None]
    return f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}."


def chart(rows: Sequence[Row], machine: str, path: Path, source: str = "") -> None:
    """A dot for each workload, on a line for each group. `source` goes into the file's metadata."""
    from matplotlib.figure import Figure

    groups: dict[str, list[float]] = {}
    for row in rows:
        if row.group not in ("overhead", "dispatch") and row.ratio is not None:
            groups.setdefault(title(row.group), []).append(row.ratio)
    means = [statistics.geometric_mean(ratios) for ratios in groups.values()]
    figure = Figure(figsize=(8, 1.1 + 0.26 * len(groups)), layout="constrained")
    axes = figure.subplots()
    for place, ratios in enumerate(groups.values()):
        colours = ["#3572b0" if ratio >= 1 else "#d9730d" for ratio in ratios]
        axes.scatter(ratios, [place] * len(ratios), s=24, color=colours, alpha=0.55, linewidths=0)
    places = range(len(groups))
    axes.scatter(means, places, color="black", marker="|", s=190)
    axes.axvline(1, color="grey", linewidth=1, zorder=0)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}×")
    figure.suptitle(machine, fontsize="medium", wrap=True)
    axes.set_xlabel("Speed, with the peer's as 1 (dots: workloads; bars: geometric means)")
    axes.set_yticks(places, list(groups))
    axes.set_ylim(len(groups) - 0.5, -0.5)
    beside = axes.secondary_yaxis("right")
    beside.set_yticks(places, [f"{mean:.1f}×" for mean in means])
    beside.tick_params(length=0)
    beside.spines["right"].set_visible(False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110, metadata={"Source": source} if source else None)
