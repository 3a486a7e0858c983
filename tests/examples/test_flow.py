import numpy as np
import pytest
from PIL import Image

import flow
import ruda.array as xp
from ruda.kernels import jit
from tests.support.numpy_twin import assert_agrees

pytestmark = [pytest.mark.host, pytest.mark.float64]
N = 32


def test_taylor_and_green_s_vortices_decay_as_the_exact_solution_does():
    solver, angles = flow.Flow(xp, N, 0.01, "float64"), np.arange(N) * 2 * np.pi / N
    start = np.outer(np.sin(2 * angles), np.sin(3 * angles))
    vorticity, now = flow.simulate(solver, jit(solver.step), start, 12)
    assert now > 0.1
    assert_agrees(vorticity, start * np.exp(-0.01 * 13 * now))


def test_turbulence_agrees_with_numpy_s_and_keeps_its_enstrophy_without_friction():
    start, (ours, theirs) = flow.eddies(N, 1), (flow.Flow(each, N, 0.0, "float64") for each in (xp, np))
    got, _ = flow.simulate(ours, jit(ours.step), start, 25)
    before, after = (flow.simulate(theirs, theirs.step, start, steps)[0] for steps in (0, 25))
    assert_agrees(got, after)
    assert abs(after - before).max() > 1
    assert after.std() == pytest.approx(before.std(), rel=1e-4)


def test_both_back_ends_draw_the_same_picture_and_none_is_overwritten_unasked(tmp_path, capsys):
    def arguments(backend):
        return [str(tmp_path / f"{backend}.png"), "--backend", backend, "--size", str(N), "--steps", "3"]

    assert flow.main(arguments("ruda")) == flow.main(arguments("numpy")) == 0
    ours, theirs = (np.asarray(Image.open(tmp_path / f"{each}.png"), int) for each in ("ruda", "numpy"))
    assert ours.shape == (N, N, 3)
    assert abs(ours - theirs).max() <= 1 < ours.std()
    with pytest.raises(SystemExit):
        flow.main(arguments("numpy"))
    assert "--overwrite" in capsys.readouterr().err
    assert flow.main([*arguments("numpy"), "--overwrite"]) == 0
