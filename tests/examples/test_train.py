import re

import pytest

from tests.support.processes import example, python

pytestmark = pytest.mark.host


def test_it_passes_97_percent_on_held_out_digits():
    run = python("examples/train.py")
    assert run.returncode == 0, run.stderr
    assert float(re.search(r"held-out digits: ([\d.]+)%", run.stdout)[1]) > 97


def test_it_says_how_to_get_pytorch():
    run = example("train")
    assert run.returncode == 1
    assert "train: torch is missing; run pip install" in run.stderr
