import logging

import pytest
import torch

from tests.support.modules import check_with_gradients

pytestmark = [pytest.mark.torchvision, pytest.mark.filterwarnings("ignore:.*runs on the CPU")]
BOXES = torch.tensor([[0, 0, 4, 4], [0.5, 0, 4, 4.5], [2, 3, 6, 5]])


@pytest.fixture
def ops():
    import torchvision

    return torchvision.ops


def test_nms(ops):
    scores = torch.tensor([0.5, 0.9, 0.1])
    for dtype in (torch.float32, torch.float16):
        kept = ops.nms(BOXES.to("ruda", dtype), scores.to("ruda", dtype), 0.5)
        assert (kept.device.type, kept.tolist()) == ("ruda", [1, 2])


@pytest.mark.parametrize("name", ["roi_align", "roi_pool", "ps_roi_align"])
def test_pooling_of_regions_has_gradients(ops, name):
    check_with_gradients(lambda x: getattr(ops, name)(x, [BOXES.to(x)], 2), torch.randn(1, 4, 6, 7))


def test_autocast_pools_half_features_with_float32_boxes(ops):
    x = torch.randn(1, 4, 6, 7).bfloat16()
    with torch.autocast("ruda", torch.bfloat16):
        got = ops.roi_align(x.to("ruda"), [BOXES.to("ruda")], 2)
    assert torch.equal(got.cpu(), ops.roi_align(x.float(), [BOXES], 2).bfloat16())


def test_a_compiled_graph_pools_regions(ops):
    def pooled(x):
        return ops.roi_align(x * 2, [BOXES.to(x)], 2) * 2

    compiled = torch.compile(pooled, fullgraph=True)
    check_with_gradients(lambda x: pooled(x) if x.is_cpu else compiled(x), torch.randn(1, 4, 6, 7))


@pytest.mark.parametrize("has_mask", [False, True])
def test_deformable_convolution_runs_on_the_device(ops, has_mask, caplog):
    def convolved(x, offset, weight, bias, mask=None):
        return ops.deform_conv2d(x, offset, weight, bias, (1, 2), (1, 0), mask=mask)

    caplog.set_level(logging.DEBUG, "ruda.host")
    shapes = [(2, 4, 6, 7), (2, 18, 6, 3), (3, 4, 3, 3), (3,), (2, 9, 6, 3)][: 4 + has_mask]
    check_with_gradients(convolved, *map(torch.randn, shapes))
    assert not [each for each in caplog.records if each.name == "ruda.host"]
