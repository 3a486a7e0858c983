"""Matrix products and convolutions through the tuner."""

import numpy as np
import pytest

from ruda import dnn
from ruda.core import float32
from ruda.dnn._matmul import plan as matmul
from ruda.dnn.convolution import _plan as convolution
from ruda.kernels.plan import plans
from ruda.kernels.skeletons.gemm import tilings
from ruda.kernels.tune import LocalTuner, _store
from tests.support.arrays import assert_close, normal
from tests.support.convolutions import Problem
from tests.support.processes import ruda, script


@pytest.fixture
def untuned(monkeypatch):
    """What these tests tune reaches no other test."""
    monkeypatch.setattr(_store, "load", lambda problem: None)
    monkeypatch.setattr(_store, "save", lambda entry: None)
    monkeypatch.setattr(matmul, "_TUNER", LocalTuner("matmul", seconds=600))
    monkeypatch.setattr(convolution, "_TUNERS", {name: LocalTuner(name, seconds=600) for name in convolution._TUNERS})
    plans.clear()
    yield
    plans.clear()


@pytest.mark.large
@pytest.mark.usefixtures("untuned")
def test_every_tiling_of_a_product_agrees_with_the_heuristic(runtime, rng, monkeypatch, caplog):
    monkeypatch.setenv("RUDA_AUTOTUNE", "1")
    a, b, before = normal(rng, 70, 300), normal(rng, 300, 136), runtime.stats().tunings
    with caplog.at_level("DEBUG", "ruda"):
        for rows in (70, 69):
            assert_close(dnn.matmul(a[:rows], b), a[:rows].astype(np.float64) @ b)
    assert runtime.stats().tunings == before + 1
    (verdict,) = (record.getMessage() for record in caplog.records if "tuned to" in record.getMessage())
    assert all(name in verdict for name in tilings(runtime, float32))


@pytest.mark.host
@pytest.mark.usefixtures("untuned")
@pytest.mark.parametrize("which", ["x", "weight"])
def test_autotune_tunes_once_and_no_candidate_is_wrong(which, runtime, rng, caplog):
    problem, before = Problem((2, 16, 9, 9), (16, 16, 3, 3), {"padding": 1}), runtime.stats().tunings
    for strategy in ("autotune", "autotune", None):
        problem.check(rng, which, strategy)
    assert runtime.stats().tunings == before + 1
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


NEIGHBOURS = """
    from ruda import dnn
    for inputs, outputs in ((128, 8), (126, 7)):
        print(*np.unique(dnn.conv1d(rk.ones((1, inputs, 5)), rk.ones((outputs, inputs, 1))).numpy()))
    print(rk.get_runtime().stats().tunings)
"""


@pytest.mark.host
def test_a_winner_suits_a_neighbouring_shape_and_serves_a_later_process(tmp_path):
    first, second = (script(NEIGHBOURS, RUDA_CACHE_DIR=tmp_path, RUDA_AUTOTUNE=1).split() for _ in range(2))
    assert first[:2] == second[:2] == ["128.0", "126.0"]
    assert int(first[2]) > 0 == int(second[2])
    assert "convolution" in ruda("cache", "show", RUDA_CACHE_DIR=tmp_path).stdout
