"""The manual's data file of benchmark rows, and what is made from it: a summary, the README's figures and the chart.

`python -m benchmarks --publish` updates them all. Run as a program, this module makes the others from the file again.
"""

import collections
import csv
import dataclasses
import hashlib
import re
import statistics
from collections.abc import Sequence
from pathlib import Path

from benchmarks import report
from benchmarks.method import Row

ROOT = Path(__file__).parents[1]
DATA, CHART = "docs/data/benchmarks.csv", "docs/speed.png"
_COLUMNS = ("group", "workload", "ruda_seconds", "peer_seconds", "ratio", "share_of_limit", "each_peer", "machine")
_HEADLINE = {
    "compiled": "compiled inference {} the faster of ONNX Runtime and OpenVINO",
    "training": "compiled training {} eager PyTorch",
    "arrays": "NumPy programs under `jit` {} NumPy",
    "conv": "convolutions {} PyTorch",
    "matmul": "matrix products {} PyTorch",
    "attention": "attention {} PyTorch",
}
_BLOCK = re.compile(r"(?<=<!-- summary -->\n).*(?=<!-- /summary -->)", re.DOTALL)


@dataclasses.dataclass(frozen=True)
class Group:
    """The rows of one group, which were all measured on one machine."""

    machine: str
    rows: Sequence[Row]

    @property
    def ratios(self) -> list[float]:
        return [row.ratio for row in self.rows if row.ratio is not None]

    @property
    def mean(self) -> float:
        return statistics.geometric_mean(self.ratios)


def _record(row: Row, machine: str) -> list[str]:
    """The ratio is that of the times as they are written."""
    ours, peer, share = (f"{x:.4g}" if x else "" for x in (row.ours, row.peer, row.share))
    each = "; ".join(f"{name}={seconds:.4g}" for name, seconds in row.peers.items())
    return [row.group, row.name, ours, peer, peer and f"{float(peer) / float(ours):.4g}", share, each, machine]


def _records(root: Path) -> list[list[str]]:
    with (root / DATA).open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))[1:]


def read(root: Path = ROOT) -> dict[str, Group]:
    rows: dict[tuple[str, str], list[Row]] = {}
    for group, name, ours, peer, ratio, *_, machine in _records(root):
        rows.setdefault((group, machine), []).append(Row(group, name, float(ours), float(peer), float(ratio)))
    return {group: Group(machine, found) for (group, machine), found in rows.items()}


def _on_one_machine(groups: dict[str, Group]) -> tuple[str, dict[str, Group]]:
    """The machine that has the most groups, and those."""
    ((machine, _),) = collections.Counter(group.machine for group in groups.values()).most_common(1)
    return machine, {name: group for name, group in groups.items() if group.machine == machine}


def _summary(groups: dict[str, Group]) -> str:
    machine, shown = _on_one_machine(groups)
    lines = [f"\nMeasured on {machine}.\n", "| Group | Peer | Workloads | Speed | Slowest |", "|---|---|--:|--:|--:|"]
    for name, group in shown.items():
        cells = report.title(name), report.peer(name), len(group.rows), f"{group.mean:.2f}", f"{min(group.ratios):.2f}"
        lines.append(f"| {' | '.join(map(str, cells))} |")
    if others := [f"`{name}`" for name in groups if name not in shown]:
        lines.append(f"\nThe data file also has these groups, from other machines: {', '.join(others)}.")
    return "\n".join(lines) + "\n\n"


def _headline(groups: dict[str, Group]) -> str:
    figures: dict[str, list[str]] = {}
    for name, words in _HEADLINE.items():
        if group := groups.get(name):
            figures.setdefault(group.machine, []).append(words.format(f"**{group.mean:.2f}×**"))
    return "\n" + "".join(f"- On {machine}: {'; '.join(found)}.\n" for machine, found in figures.items()) + "\n"


def pages(root: Path = ROOT) -> dict[Path, str]:
    """The text that each page should have."""
    groups = read(root)
    blocks = {root / "docs/users/performance.md": _summary(groups), root / "README.md": _headline(groups)}
    return {path: block.join(_BLOCK.split(path.read_text(encoding="utf-8"))) for path, block in blocks.items()}


def digest(root: Path = ROOT) -> str:
    """Of the data. The chart holds it, which shows whether that is current."""
    return hashlib.sha256(repr(_records(root)).encode()).hexdigest()


def redraw(root: Path = ROOT) -> None:
    for path, text in pages(root).items():
        path.write_text(text, encoding="utf-8")
    machine, shown = _on_one_machine(read(root))
    report.chart([row for group in shown.values() for row in group.rows], machine, root / CHART, digest(root))


def update(rows: Sequence[Row], machine: str, root: Path = ROOT) -> None:
    """Replaces the groups that `rows` belong to, and keeps the others as they are."""
    new = [_record(row, machine) for row in rows if row.peer]
    records = [record for record in _records(root) if record[0] not in {row.group for row in rows}] + new
    with (root / DATA).open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([_COLUMNS, *sorted(records, key=lambda x: report.rank(x[0]))])
    redraw(root)


if __name__ == "__main__":
    redraw()
