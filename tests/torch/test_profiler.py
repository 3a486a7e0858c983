"""Device time in `torch.profiler`."""

import gzip
import inspect
import itertools
import json

import pytest
import torch
from torch.profiler import ProfilerActivity, profile, record_function, schedule

pytestmark = pytest.mark.host


@pytest.fixture
def work():
    x = torch.ones(64, 64, device="ruda", requires_grad=True)

    def run():
        with record_function("forward"):
            y = (x @ x).tanh()
        y.backward(y.detach())

    run()
    return run


@pytest.mark.parametrize(
    "activities", [None, [ProfilerActivity.PrivateUse1], [ProfilerActivity.CPU, ProfilerActivity.CUDA]]
)
def test_the_table_gives_each_launch_to_its_operator(activities, work, runtime):
    before = runtime.stats().launches
    with profile(activities=activities, record_shapes=True) as profiler:
        work()
    kernels = [event for event in profiler.events() if event.device_type != torch.autograd.DeviceType.CPU]
    assert len(kernels) == runtime.stats().launches - before
    rows = {row.key: row for row in profiler.key_averages()}
    operators = [row for key, row in rows.items() if key.startswith("aten::")]
    assert sum(row.self_device_time_total for row in operators) == pytest.approx(sum(x.device_time for x in kernels))
    assert min(rows[name].self_device_time_total for name in ("aten::mm", "aten::tanh", "aten::tanh_backward")) > 0
    assert rows["aten::t"].device_time_total == 0
    forward = rows["aten::matmul"].device_time_total + rows["aten::tanh"].device_time_total
    assert rows["forward"].device_time_total == pytest.approx(forward)
    table = profiler.key_averages(group_by_input_shape=True).table(sort_by="self_device_time_total")
    assert "Self RUDA time total" in table


def test_the_host_alone_can_be_profiled(work):
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        work()
    assert "RUDA" not in profiler.key_averages().table()


def test_a_trace_that_pytorch_has_compressed_gets_the_kernels(work, tmp_path):
    with profile() as profiler:
        work()
    export = profiler.export_chrome_trace
    options = {"use_python_export": True} if "use_python_export" in inspect.signature(export).parameters else {}
    export(path := str(tmp_path / "trace.json.gz"), **options)
    with gzip.open(path) as file:
        assert "kernel" in [event.get("cat") for event in json.load(file)["traceEvents"]]


def test_a_chrome_trace_has_the_kernels_of_the_active_steps(work, runtime, tmp_path):
    path = str(tmp_path / "trace.json.gz")
    steps = schedule(wait=1, warmup=1, active=2, repeat=1)
    with profile(schedule=steps, with_stack=True, on_trace_ready=lambda x: x.export_chrome_trace(path)) as profiler:
        for _ in range(5):
            before = runtime.stats().launches
            work()
            profiler.step()
    with gzip.open(path) as file:
        kernels = [event for event in json.load(file)["traceEvents"] if event.get("cat") == "kernel"]
    assert len(kernels) == 2 * (runtime.stats().launches - before)
    assert [event["args"]["operator"] for event in kernels].count("aten::tanh") == 2
    assert all(a["ts"] < a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(kernels))
    assert {row.key: row.self_device_time_total for row in profiler.key_averages()}["aten::tanh"] > 0
