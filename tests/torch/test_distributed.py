import pytest

from tests.support.processes import torchrun


@pytest.mark.host
def test_two_ranks_have_the_gradients_of_one_process(tmp_path):
    run = torchrun("tests/torch/ranks.py", tmp_path)
    assert run.stdout.splitlines() == ["[1.0, 2.0]"] * 2, run.stderr
    assert run.returncode == 0
