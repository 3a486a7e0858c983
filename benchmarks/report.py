"""Shows benchmark rows as text, as Markdown and as a chart."""

import statistics
from collections.abc import Sequence
from pathlib import Path

from benchmarks.method import Row

HEADER = ("Workload", "ruda", "Peer", "Speed ratio", "Share of limit")


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    scale, unit = (1, "s") if seconds >= 0.5 else (1e3, "ms") if seconds >= 1e-4 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def cells(row: Row) -> tuple[str, ...]:
    ratio = "" if row.ratio is None else f"{row.ratio:.2f}"
    return (
        row.name,
        _duration(row.ours),
        _duration(row.peer),
        ratio,
        "" if row.share is None else f"{row.share:.0%}",
    )


def line(columns: Sequence[str]) -> str:
    """One row of a Markdown table that also lines up in a terminal."""
    name, *numbers = columns
    return (
        f"| {name:<44} | "
        + " | ".join(f"{n:>{max(len(h), 8)}}" for n, h in zip(numbers, HEADER[1:], strict=True))
        + " |"
    )


def heading(group: str) -> str:
    rule = ["-" * 44, *("-" * (max(len(title), 8) - 1) + ":" for title in HEADER[1:])]
    return f"\n### {group}\n\n{line(HEADER)}\n{line(rule)}"


def summary(rows: Sequence[Row]) -> str:
    ratios = [row.ratio for row in rows if row.ratio is not None]
    return f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}."


def chart(rows: Sequence[Row], title: str, path: Path) -> None:
    """A dot for each workload, on a line for each group."""
    from matplotlib.figure import Figure

    groups = list(dict.fromkeys(row.group for row in rows if row.group != "overhead"))
    figure = Figure(figsize=(7, 1.2 + 0.45 * len(groups)), layout="constrained")
    axes = figure.subplots()
    for place, group in enumerate(groups):
        ratios = [row.ratio for row in rows if row.group == group and row.ratio is not None]
        axes.scatter(ratios, [place] * len(ratios), color="#3572b0", alpha=0.55, linewidths=0)
        axes.scatter([statistics.geometric_mean(ratios)], [place], color="black", marker="|", s=400)
    axes.axvline(1, color="grey", linewidth=1, zorder=0)
    axes.set(title=title, xlabel="speed against PyTorch (dots: workloads, bar: geometric mean)", xlim=(0, None))
    axes.set(yticks=range(len(groups)), yticklabels=groups, ylim=(len(groups) - 0.5, -0.5))
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)
