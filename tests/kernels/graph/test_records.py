import numpy as np
import pytest

import ruda.kernels as rk
from ruda import prim
from tests.support.arrays import assert_same


@pytest.mark.parametrize("culprit", [0, 5, 11])
def test_any_of_many_like_checks_spoils_its_own_result_and_no_later_call(culprit):
    @rk.jit
    def pick(x, indices):
        return [prim.take(x, each) for each in indices], x + 1

    x, good = np.arange(12, dtype=np.float32), np.arange(12)[:, None]
    bad = np.where(good == culprit, 40, good)
    for _ in range(2):
        picked, unrelated = pick(x, list(bad))
        for _ in range(2):
            with pytest.raises(IndexError, match="40"):
                picked[culprit].numpy()
        assert_same(unrelated, x + 1)
        assert [each.item() for each in pick(x, list(good))[0]] == list(x)
