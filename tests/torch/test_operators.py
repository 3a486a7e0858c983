"""A few of PyTorch's OpInfo operators from each module of kernels. tools/opinfo.py runs them all."""

import collections
import csv
import itertools

import pytest
import scipy.special
import torch
from torch.nn import functional

from tests.support.modules import assert_near, moved
from tests.support.processes import ROOT
from tools import opinfo

pytestmark = pytest.mark.host
NAMES = """
    addmm arange cdist cumsum div.floor_rounding fft.irfft gather index_put max.reduction_with_dim
    nn.functional.embedding_bag nn.functional.gelu nn.functional.pad.reflect topk tril unique_consecutive var
"""
IN_BFLOAT16 = """
    addmm cumsum gather log_softmax mean nn.functional.cross_entropy nn.functional.gelu nn.functional.silu var
"""


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", NAMES.split())
def test_opinfo_samples_agree(name):
    assert set(itertools.islice(opinfo.outcomes(name, opinfo.database()[name]), 8)) == {("device", "")}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", IN_BFLOAT16.split())
def test_opinfo_samples_agree_in_bfloat16(name):
    found = opinfo.outcomes(name, opinfo.database()[name], torch.bfloat16)
    assert set(itertools.islice(found, 3)) == {("device", "")}


@pytest.mark.filterwarnings("ignore")
def test_the_manuals_table_of_operators_is_current():
    """Running them all takes hours. So this tries one that runs in each place, and one that is refused."""
    text = (ROOT / "docs/data/pytorch-operators.csv").read_text()
    counts = {row.pop("operator"): row for row in csv.DictReader(text.splitlines())}
    counts = {name: {kind: int(count) for kind, count in row.items()} for name, row in counts.items()}
    database = opinfo.database()
    assert counts.keys() == database.keys()
    assert opinfo.summary(counts) in (ROOT / "docs/users/pytorch.md").read_text()
    for name in ("tril", "linalg.tensorinv", "frexp", "to_sparse"):
        counts[name] = collections.Counter(kind for kind, _ in opinfo.outcomes(name, database[name]))
    assert opinfo.table(counts) == text


def test_the_comparison_notices_a_wrong_answer(monkeypatch):
    info = opinfo.database()["neg"]
    monkeypatch.setattr(info, "op", lambda x: x * (1.001 if x.is_cpu else 1))
    assert {kind for kind, _ in opinfo.outcomes("neg", info)} == {"differs"}


@pytest.mark.parametrize("name", ["gammaln", "digamma", "i0", "i1e"])
@pytest.mark.float64
def test_special_functions_have_float64s_digits(name):
    x = torch.cat([torch.linspace(-40.3, 40, 200), torch.logspace(-30, 2, 50)]).double()
    expected = torch.from_numpy(getattr(scipy.special, name)(x.numpy()))
    torch.testing.assert_close(getattr(torch.special, name)(x.to("ruda")).cpu(), expected, rtol=1e-12, atol=1e-13)


def test_attention_stores_no_matrix_of_scores():
    query = torch.randn(1, 1, 2048, 16, device="ruda", requires_grad=True)
    before = torch.ruda.memory_allocated()
    torch.ruda.reset_peak_memory_stats()
    functional.scaled_dot_product_attention(query, query, query, is_causal=True).sum().backward()
    assert torch.ruda.max_memory_allocated() - before < 2048 * 2048


def test_deformable_convolution_by_whole_pixels_is_a_shifted_convolution():
    from ruda.torch import deform_conv2d

    ours, theirs = moved([torch.randn(2, 4, 6, 7), torch.randn(3, 4, 3, 3), torch.randn(3)])
    (x, weight, bias), (their_x, *their_filters) = ([each.requires_grad_() for each in side] for side in (ours, theirs))
    offset, grad = torch.ones(2, 18, 4, 5, device="ruda"), torch.randn(2, 3, 4, 5)
    got = deform_conv2d(x, offset, weight, bias)
    expected = functional.conv2d(functional.pad(their_x, (-1, 1, -1, 1)), *their_filters)
    assert_near(got, expected)
    torch.autograd.backward([got, expected], [grad.to(got), grad.to(expected)])
    for mine, other in zip(ours, theirs, strict=True):
        assert_near(mine.grad, other.grad)
