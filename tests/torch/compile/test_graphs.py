"""What a graph may hold, against the same function on the CPU."""

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from tests.support.modules import assert_near, moved, twins
from tests.support.processes import script

pytestmark = [pytest.mark.host, pytest.mark.filterwarnings("ignore")]


def stats():
    from ruda.torch._tensors import runtime

    return runtime().stats()


def check(function, *shapes, calls=3, **options):
    """The results, and the arguments afterwards, of a first call and of replays."""
    compiled = torch.compile(function, **options)
    for _ in range(calls):
        ours, theirs = moved([torch.randn(shape) for shape in shapes])
        got, expected = tree_leaves((compiled(*ours), ours)), tree_leaves((function(*theirs), theirs))
        for each, wanted in zip(got, expected, strict=True):
            assert_near(each, wanted)


def chain(x):
    return (x * 2 + 1).tanh() * x


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"backend": "ruda"},
        {"backend": "ruda", "mode": "max-autotune", "fullgraph": True},
        {"backend": "inductor", "mode": "reduce-overhead", "dynamic": False},
        {"options": {"epilogue_fusion": False}},
    ],
    ids=str,
)
def test_pointwise_operators_become_one_launch(options, recordings):
    compiled, x = torch.compile(chain, **options), torch.randn(4, 8)
    ours = x.to("ruda")
    assert_near(compiled(ours), chain(x.double()))
    before = stats().launches
    compiled(ours)
    assert stats().launches == before + 1
    (explained,) = recordings
    assert "1 launch" in explained
    assert "tanh" in explained


@pytest.mark.parametrize("backend", ["inductor", "ruda"])
def test_a_graph_on_the_cpu_goes_to_inductor_with_its_options(backend, monkeypatch, recordings):
    given = []

    def inductor(wrapper, graph, inputs):
        given.append(wrapper.config)
        return graph

    monkeypatch.setattr("ruda.torch._compile._with_inductor", inductor)
    torch.compile(chain, backend=backend, options={"epilogue_fusion": False})(torch.ones(2))
    assert (given, recordings) == ([{"epilogue_fusion": False}], [])


def test_the_import_leaves_dynamo_drivers_and_other_libraries_unimported():
    loaded = set(script("import sys, ruda.torch; print(*sys.modules)").split())
    libraries = {"accelerate", "diffusers", "lightning", "safetensors", "sentence_transformers", "transformers"}
    assert loaded & {"torch", "torch._dynamo", "pyopencl", *libraries} == {"torch"}


def test_inputs_are_mutated_through_views():
    def function(x, y):
        x[1:].mul_(2)
        y.t().add_(x.t())
        return x + y

    check(function, (4, 8), (4, 8))


@pytest.mark.parametrize("starts", [[(0, 32), (0, 0), (0, 16), (32, 0)], [(16, 0), (0, 16), (0, 32)]], ids=str)
def test_a_written_input_may_overlap_another_differently_at_each_call(starts):
    def function(x, y):
        x.add_(1)
        return x * y

    compiled = torch.compile(function)
    for first, second in starts:
        ours, theirs = moved(torch.randn(64))
        got, expected = (f(x[first:][:32], x[second:][:32]) for f, x in ((compiled, ours), (function, theirs)))
        assert_near(got, expected)
        assert_near(ours, theirs)


def test_outputs_alias_what_they_do_in_eager_mode():
    def function(x):
        y = x * 2
        return x[1:], y, y.t(), y[2].view(torch.int32), x * 2, x.clone()

    compiled, base = torch.compile(function), torch.randn(20, 8, device="ruda")
    for x in (base[:4], base[8:12]):
        got, expected = compiled(x), function(x)
        torch.testing.assert_close(got, expected)
        got_at, expected_at = ([y.untyped_storage().data_ptr() for y in (x, *each)] for each in (got, expected))
        assert [*map(got_at.index, got_at)] == [*map(expected_at.index, expected_at)]


@pytest.mark.parametrize("is_recorded", [True, False])
def test_views_hold_where_a_kernel_lays_its_result_out_otherwise_than_was_traced(is_recorded, monkeypatch):
    from ruda.torch._compile import grouping
    from ruda.torch._dispatch import KERNELS

    def function(x):
        y = x.cosh()
        return (x * 2).cosh()[1:].view(-1) + 1, (x / 2).cosh()[1].as_strided((2, 2), (1, 3)) + 1, y, y.view(-1)

    def transposed(x):
        return KERNELS[torch.ops.aten.cosh.default](x.T.contiguous()).T

    if not is_recorded:
        monkeypatch.setattr(grouping, "_may_be_recorded", lambda node: False)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("cosh", transposed, "PrivateUse1", allow_override=True)
        check(function, (4, 8), fullgraph=True)


def test_as_strided_counts_from_the_start_of_the_storage_wherever_an_input_lies():
    compiled, x = torch.compile(lambda x: x.as_strided((2,), (1,), 3) * 2), torch.arange(64.0, device="ruda")
    for start in (0, 16, 16, 32, 0):
        assert compiled(x[start : start + 8]).tolist() == [6, 8]


def test_conjugated_views_pass_in_and_out():
    def function(x):
        return (x * 2).conj(), x + 1

    compiled, x = torch.compile(function), torch.randn(8, dtype=torch.complex64)
    for ours, theirs in [(x.to("ruda"), x), (x.to("ruda").conj(), x.conj())]:
        torch.testing.assert_close([y.cpu() for y in compiled(ours)], function(theirs))


def test_dynamo_compiles_none_of_our_kernels_at_a_graph_break():
    def function(x):
        y = chain(x)
        torch.ruda.synchronize()
        return y + 1 if len(y.t().contiguous().tolist()) > y.sum().item() else y - 1

    check(function, (4, 8), calls=1)
    compiled = torch._dynamo.convert_frame.input_codes.seen
    assert not [code for each in compiled if (code := each()) and "/src/ruda/" in code.co_filename]


def test_data_dependent_shapes_run_between_recorded_parts(recordings):
    def function(x):
        y = chain(x)
        return chain(y[y > 0.5]), y + (y > 0).sum().item()

    check(function, (4, 8), fullgraph=True)
    assert len(recordings) >= 2


def test_a_custom_operator_runs_once_a_call(recordings):
    seen = []

    @torch.library.custom_op("ruda_tests::noted", mutates_args=("x",))
    def noted(x: torch.Tensor) -> torch.Tensor:
        seen.append(x.device.type)
        return x.add_(1) * 2

    noted.register_fake(torch.empty_like)
    check(lambda x: chain(noted(y := chain(x))) + y, (4, 8), fullgraph=True)
    assert (seen.count("ruda"), len(recordings)) == (3, 2)


def test_an_operator_without_a_kernel_falls_back_at_each_call():
    check(lambda x: chain(torch.special.airy_ai(chain(x))), (4, 8), fullgraph=True)


def test_tensors_on_the_cpu_are_read_and_written_at_each_call(recordings):
    def function(x, scale, count, offsets):
        count.add_(1)
        return chain(x) * scale.exp() + count + offsets.sin().to(x.device) + x[:, [1, 0] * 4], offsets * 2

    compiled, counts = torch.compile(function, fullgraph=True), torch.zeros(2)
    for _ in range(3):
        x, scale, offsets = torch.randn(4, 8), torch.randn(()), torch.randn(8)
        got, doubled = compiled(x.to("ruda"), scale, counts[0], offsets)
        assert_near(got, function(x.double(), scale, counts[1], offsets)[0])
        assert torch.equal(doubled, offsets * 2)
    assert (counts.tolist(), len(recordings)) == ([3, 3], 1)


def test_a_bad_index_names_its_operator_and_the_next_call_works():
    compiled, table = torch.compile(lambda ids, table: functional.embedding(ids, table) * 2), torch.randn(4, 8)
    for _ in range(2):
        with pytest.raises(IndexError, match=r"aten\.embedding\.default on ruda.*7"):
            compiled(torch.tensor([1, 7], device="ruda"), table.to("ruda")).cpu()
        assert_near(compiled(torch.tensor([1, 2], device="ruda"), table.to("ruda")), table[1:3] * 2)


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_resizing_keeps_its_kernel(mode, recordings):
    check(lambda x: functional.interpolate(x, scale_factor=2, mode=mode), (2, 3, 4, 5), dynamic=True)
    assert "1 launch" in recordings[0]
    assert "interpolate" in recordings[0]


def test_autocast_gives_the_types_and_the_values_of_eager_mode():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Softmax(-1)).to("ruda"), torch.randn(4, 8, device="ruda")
    compiled = torch.compile(model)
    with torch.no_grad():
        with torch.autocast("ruda", torch.bfloat16):
            halved = compiled(x)
            torch.testing.assert_close(halved, model(x), atol=4e-3, rtol=0)
        torch.testing.assert_close(compiled(x), model(x))
        assert not torch.equal(halved, compiled(x))


def test_a_change_of_precision_is_recorded_anew(recordings):
    compiled, x = torch.compile(lambda x: x @ x.t()), torch.randn(4, 8, device="ruda")
    try:
        for precision in ["highest", "high", "high", "highest"]:
            torch.set_float32_matmul_precision(precision)
            torch.testing.assert_close(compiled(x), x @ x.t())
    finally:
        torch.set_float32_matmul_precision("highest")
    assert len(recordings) == 2


def test_shapes_that_keep_changing_are_not_recorded_but_one_that_stays_is(recordings):
    (ours, theirs), graphs = twins(nn.Sequential(nn.LayerNorm(8), nn.Tanh())), counters["stats"]["unique_graphs"]
    compiled, in_use = torch.compile(ours, dynamic=True), []
    with torch.no_grad():
        for length in [*range(2, 42), *range(2, 42)]:
            x = torch.randn(length, 8)
            assert_near(compiled(x.to("ruda")), theirs(x.double()))
            in_use.append(torch.ruda.memory_allocated())
        assert len(recordings) == 1
        assert max(in_use[40:]) <= max(in_use[:40])
        for _ in range(3):
            assert_near(compiled(x.to("ruda")), theirs(x.double()))
    assert (len(recordings), counters["stats"]["unique_graphs"]) == (2, graphs + 1)


def test_recordings_are_few_beside_the_calls_even_if_each_shape_comes_twice(recordings):
    compiled = torch.compile(chain, dynamic=True)
    for length in range(2, 102):
        for _ in range(2):
            compiled(torch.empty(length, device="ruda"))
    assert 2 < len(recordings) <= 12
