"""The manual's figures are those of its data file."""

import csv
import shutil

import pytest
from PIL import Image

from benchmarks import published
from benchmarks.method import Row, row_of
from tests.support.processes import ROOT

pytestmark = pytest.mark.host


def test_the_pages_and_the_chart_are_made_from_the_data_file():
    """If not, run `python -m benchmarks.published`."""
    for path, text in published.pages().items():
        assert path.read_text(encoding="utf-8") == text
    with Image.open(ROOT / published.CHART) as chart:
        assert chart.info["Source"] == published.digest()


def test_each_ratio_is_that_of_the_times_beside_it():
    rows = list(csv.DictReader((ROOT / published.DATA).read_text(encoding="utf-8").splitlines()))
    assert rows
    for row in rows:
        assert float(row["ratio"]) == pytest.approx(float(row["peer_seconds"]) / float(row["ruda_seconds"]), rel=1e-3)
    measured = row_of("conv", "drifting", [1, 2, 9], {"": [8, 3, 4]})
    assert (measured.ours, measured.peer, measured.ratio) == (2, 3, 1.5)


def test_a_run_replaces_only_its_own_groups(tmp_path):
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    shutil.copy(ROOT / "README.md", tmp_path)
    (tmp_path / published.DATA).write_text("")
    published.update([Row("conv", "a", 1, 9), Row("fft", "b", 2, 1), Row("sort", "c", 1, 3)], "one", tmp_path)
    published.update([Row("conv", "d", 1, 2), Row("conv", "e", 1, 8)], "another", tmp_path)
    found = {name: (group.machine, group.ratios) for name, group in published.read(tmp_path).items()}
    assert found == {"conv": ("another", [2, 8]), "fft": ("one", [0.5]), "sort": ("one", [3])}
    page = (tmp_path / "docs/users/performance.md").read_text(encoding="utf-8")
    assert "Measured on one." in page
    assert "| FFTs | PyTorch or SciPy | 1 | 0.50 | 0.50 |" in page
    assert "| Convolution |" not in page
    assert "On another: convolutions **4.00×** PyTorch." in (tmp_path / "README.md").read_text(encoding="utf-8")
