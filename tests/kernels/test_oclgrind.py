import pytest

import ruda.kernels as rk
from tests.support import planted

pytestmark = pytest.mark.oclgrind


def test_the_device_is_small(runtime):
    assert (runtime.limits.group_items, runtime.limits.local_bytes) == (64, 16384)


@pytest.mark.parametrize(
    ("faulty", "report"), [(planted.missing_barrier, "data race"), (planted.one_too_far, "Invalid write")]
)
def test_a_planted_bug_is_reported(faulty, report, capfd):
    faulty.launch(rk.zeros(8), grid=1, group=8)
    rk.synchronize()
    assert report in capfd.readouterr().err
