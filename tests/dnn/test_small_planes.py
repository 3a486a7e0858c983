"""The CPU schedule's ways with narrow planes, few channels and few images, in vectors of AVX2 and of AVX-512."""

import math

import numpy as np
import pytest
from torch.nn import functional as F

import ruda.kernels as rk
from ruda import dnn
from ruda.dnn._pooling import cpu as routing
from ruda.kernels.skeletons.window import cpu as windows
from tests.support.arrays import assert_close, assert_same, differentiated, exact, normal, on_device
from tests.support.runtimes import twin

pytestmark = pytest.mark.opencl


@pytest.fixture(scope="module", params=[32, pytest.param(64, marks=pytest.mark.large)], ids=["AVX2", "AVX-512"])
def processor(request):
    return twin(rk.get_runtime(), "cpu", vector_bytes=request.param, compute_units=3)


@pytest.fixture(autouse=True)
def _on_processor(processor):
    with rk.use(processor):
        yield


def test_maxima_of_rows_of_any_width_have_pytorchs_positions(monkeypatch, rng):
    for other in ("_direct_cost", "_planar_cost"):
        monkeypatch.setattr(windows, other, lambda *_: 1e18)
    for width in (4, 5, 7, 8, 11, 14, 16, 19, 30):
        x = rng.choice(np.float32([0, 1, 1, -np.inf, -np.inf, np.nan]), (1, 5, 3, width))
        expected, positions = F.max_pool2d(exact(x), 3, 1, 1, return_indices=True)
        output, indices = dnn.max_pool2d_with_indices(x, 3, stride=1, padding=1)
        assert_same(output, expected.float())
        assert_same(indices, positions)


@pytest.mark.parametrize(("channels", "kernel", "stride"), [(21, 5, 2), (21, 2, 1)], ids=["in bands", "gathered"])
def test_cores_share_the_gradient_of_one_image(channels, kernel, stride, monkeypatch, rng):
    monkeypatch.setattr(routing, "_LEAST_ELEMENTS", 64)
    x, options = normal(rng, 1, channels, 11, 6), {"kernel_size": kernel, "stride": stride, "padding": 1}
    _, grad, (expected,) = differentiated(lambda x: F.max_pool2d(x, **options), rng, x)
    indices = F.max_pool2d(exact(x), **options, return_indices=True)[1].numpy()

    def backward():
        return dnn.max_pool2d_with_indices_backward(
            *(on_device(a, "channels_last") for a in (x, grad, indices)), **options
        )

    assert_close(backward(), expected)
    indices[0, -1, -1, -1] = math.prod(x.shape[2:])
    with pytest.raises(IndexError, match="index 66 is out of range"):
        backward().numpy()


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_a_photo_is_sampled_up_to_its_edges(layout, rng):
    x, grid = normal(rng, 2, 3, 3, 2), rng.uniform(-1.5, 1.5, (2, 5, 9, 2)).astype(np.float32)
    expected = F.grid_sample(exact(x), exact(grid), align_corners=False)
    assert_close(dnn.grid_sample(on_device(x, layout), grid), expected)
