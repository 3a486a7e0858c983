"""The reason that a card cannot be used through CUDA names the fix."""

import pytest

from ruda.kernels._runtime.cuda import devices, nvrtc

pytestmark = pytest.mark.host
ARCHITECTURES = {12: [50, 61, 70, 75, 90, 120], 13: [75, 90, 120]}


@pytest.mark.parametrize(
    ("capability", "driver", "installed", "fix"),
    [
        ((6, 1), 13, 13, 'uninstall nvidia-cuda-nvrtc, and then pip install ".[cuda12]"'),
        ((7, 0), 13, None, '".[cuda12]"'),
        ((9, 0), 12, 13, '".[cuda12]"'),
        ((9, 0), 13, None, '".[cuda]"'),
        ((3, 5), 11, 12, "through OpenCL"),
        ((7, 5), 11, 12, "update it"),
        ((13, 0), 13, 13, "a newer one"),
        ((6, 1), 13, 12, None),
        ((7, 5), 13, 13, None),
    ],
)
def test_the_advice_fits_the_card_and_the_driver(monkeypatch, capability, driver, installed, fix):
    def version():
        if installed is None:
            raise ImportError("No module named 'cuda'")
        return installed, 0

    monkeypatch.setattr(nvrtc, "version", version)
    monkeypatch.setattr(nvrtc, "architectures", lambda: ARCHITECTURES[installed])
    reason = devices._cannot_compile(capability, driver)
    assert reason is None if fix is None else fix in reason
