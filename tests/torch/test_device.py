"""`torch.ruda` and `torch.accelerator`, the releases of PyTorch, and programs that stay on the CPU."""

import copy
import math
import pickle

import pytest
import torch
from torch import nn

from tests.support.processes import python, script

pytestmark = pytest.mark.host


def busy():
    """Queues work that outlasts the call."""
    x = torch.ones(1024, 1024, device="ruda")
    for _ in range(4):
        x = x @ x


@pytest.mark.parametrize(
    "event",
    [
        lambda **options: torch.ruda.Event(**options),
        lambda **options: torch.Event(**options),
        lambda **options: torch.Event("ruda", **options),
    ],
)
def test_events_time_the_work_between_them(event):
    start, middle, end, untimed = *(event(enable_timing=True) for _ in range(3)), event()
    assert isinstance(start, torch.Event)
    assert start.query()
    with pytest.raises(ValueError, match="must be recorded"):
        start.elapsed_time(end)
    start.record()
    busy()
    torch.accelerator.current_stream().record_event(middle)
    busy()
    end.record(torch.ruda.current_stream())
    untimed.record()
    end.synchronize()
    assert middle.query()
    assert 0 < start.elapsed_time(middle) < start.elapsed_time(end) < math.inf
    assert start.elapsed_time(middle) + middle.elapsed_time(end) == pytest.approx(start.elapsed_time(end), abs=0.01)
    with pytest.raises(ValueError, match="enable_timing"):
        start.elapsed_time(untimed)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ruda.Stream(),
        lambda: torch.Stream(),
        lambda: torch.Stream(device="ruda", priority=-1),
        lambda: torch.ruda.default_stream(),
        lambda: torch.accelerator.current_stream(),
    ],
)
def test_a_stream_waits(make):
    stream = make()
    assert isinstance(stream, torch.Stream)
    assert stream.device == torch.device("ruda", 0)
    stream.wait_stream(torch.ruda.current_stream())
    with stream, torch.ruda.stream(stream):
        busy()
        event = stream.record_event()
    stream.synchronize()
    assert event.query()


def test_the_properties_are_the_runtime_s(runtime):
    properties = torch.ruda.get_device_properties(0)
    assert (properties.name, properties.total_memory) == (runtime.device.name, runtime.limits.memory_bytes)
    assert properties.multi_processor_count == runtime.limits.compute_units
    assert torch.bfloat16 in torch.accelerator.get_device_capability()["supported_dtypes"]
    with pytest.raises(RuntimeError, match="there is no ruda:1"):
        torch.ruda.get_device_properties(1)


@pytest.mark.parametrize("module", ["ruda", "accelerator"])
def test_memory_is_counted(module):
    module, size = getattr(torch, module), 2**22
    module.empty_cache()
    module.reset_peak_memory_stats()
    allocated, reserved = module.memory_allocated(), module.memory_reserved()
    torch.empty(size, dtype=torch.uint8, device="ruda")
    assert (module.memory_allocated(), module.memory_reserved()) == (allocated, reserved + size)
    free, total = torch.ruda.mem_get_info()
    assert total - free == reserved + size
    module.empty_cache()
    assert (module.max_memory_allocated(), module.max_memory_reserved()) == (allocated + size, reserved + size)
    assert module.memory_stats()["reserved_bytes.all.current"] == reserved


def test_running_out_of_memory_is_recognised():
    with pytest.raises(torch.OutOfMemoryError, match=r"cannot allocate.*CUDA out of memory\.") as caught:
        torch.empty(2**50, device="ruda")
    assert len(caught.value.args) == 1


def draw(generator=None):
    return torch.rand(5, device="ruda", generator=generator).tolist()


def test_a_generator_has_the_numbers_of_its_seed_and_leaves_the_default_one_alone():
    generator = torch.Generator(device="ruda").manual_seed(7)
    assert isinstance(generator, torch.Generator)
    assert (generator.device.type, generator.initial_seed()) == ("ruda", 7)
    torch.manual_seed(7)
    first, second = draw(generator), draw(generator)
    assert first != second
    assert [draw(), draw()] == [first, second]
    assert draw(generator.manual_seed(7)) == first != draw(generator.manual_seed(-7))
    assert generator.seed() == generator.initial_seed()


@pytest.mark.parametrize(
    "duplicate",
    [
        lambda x: x.clone_state(),
        copy.deepcopy,
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: torch.Generator("ruda").set_state(x.get_state()),
    ],
)
def test_a_copy_of_a_generator_goes_on_from_the_same_state(duplicate):
    generator = torch.Generator("ruda").manual_seed(2**63 + 1)
    draw(generator)
    other = duplicate(generator)
    assert (other.device, other.initial_seed()) == (generator.device, 2**63 + 1)
    assert [draw(other), draw(other)] == [draw(generator), draw(generator)]


@pytest.mark.parametrize("device", [None, "cpu", "ruda"])
def test_a_checkpoint_may_hold_a_generator_if_its_class_is_allowed(device, tmp_path):
    torch.save(torch.Generator(device=device).manual_seed(3), path := tmp_path / "generator")
    # The CPU's is stored as by PyTorch alone.
    name = "torch.Generator" if device == "ruda" else "torch._C.Generator"
    assert torch.serialization.get_unsafe_globals_in_checkpoint(path) == [name]
    for allowed in (torch.Generator, torch._C.Generator):
        with torch.serialization.safe_globals([allowed]):
            loaded = torch.load(path)
        assert (loaded.device.type, loaded.initial_seed()) == (device or "cpu", 3)
    with pytest.raises(pickle.UnpicklingError):
        torch.load(path)


def test_a_compiled_function_may_use_generators_and_events():
    @torch.compile
    def noisy(x, generator):
        event = torch.Event()
        event.record()
        event.synchronize()
        return x + torch.rand(5, device="ruda", generator=generator)

    generator, twin = (torch.Generator("ruda").manual_seed(1) for _ in range(2))
    for _ in range(2):
        assert noisy(torch.zeros(5, device="ruda"), generator).tolist() == draw(twin)


def test_a_stored_state_is_the_seed_and_the_count_of_draws():
    torch.manual_seed(258)
    _, second = draw(), draw()
    stored = torch.tensor([2, 1, *[0] * 6, 1, *[0] * 7], dtype=torch.uint8)
    torch.ruda.set_rng_state(stored)
    assert draw() == draw(torch.Generator("ruda").set_state(stored)) == second


def test_a_generator_refuses_the_state_of_another_device():
    with pytest.raises(RuntimeError, match="is 16 bytes"):
        torch.Generator("ruda").set_state(torch.get_rng_state())


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(2, 3, pin_memory=True),
        lambda: torch.tensor([[1.0] * 3] * 2, pin_memory=True),
        lambda: torch.ones(1, 3).expand(2, 3).pin_memory(),
        lambda: next(iter(torch.utils.data.DataLoader(torch.ones(2, 3), batch_size=2, pin_memory=True))),
    ],
)
def test_memory_can_be_pinned(make):
    x = make()
    assert (x.is_pinned(), x[1].is_pinned(), x.clone().is_pinned()) == (True, True, False)
    assert x.to("ruda", non_blocking=True).tolist() == [[1] * 3] * 2
    assert (x._lazy_clone().add_(1).sum(), x.add_(2).sum()) == (12, 18)


def test_data_parallel_leaves_a_model_where_it_is():
    model, x = nn.Linear(6, 8), torch.randn(5, 6)
    expected, parallel = model(x), nn.DataParallel(model)
    torch.testing.assert_close(parallel(x), expected)
    torch.testing.assert_close(parallel.to("ruda")(x), expected.to("ruda"))


def test_a_program_on_the_cpu_is_as_it_was(tmp_path):
    run = python("tests/torch/on_the_cpu.py", tmp_path, GLOO_SOCKET_IFNAME="lo")
    assert run.returncode == 0, run.stderr


def test_an_older_release_of_pytorch_is_refused():
    run = python("-c", "import torch; torch.__version__ = '2.9.1+cpu'; import ruda.torch")
    assert "ImportError: ruda.torch supports PyTorch 2.11 to 2.14, but this is 2.9.1+cpu" in run.stderr


def test_a_newer_release_gets_a_warning_and_a_check_and_its_memory_is_left_alone():
    found = script("""
        import importlib, sys, torch, warnings
        torch.__version__ = "3.0.0a0+git"
        with warnings.catch_warnings(record=True) as caught:
            import ruda.torch
        print(*[each.message for each in caught])
        x = torch.ones(3, device="ruda", requires_grad=True)
        (x * x).sum().backward()
        print(x.grad.tolist(), ruda.torch._native._library.cache_info().misses)
        ruda.torch._tensors.restrided = lambda tensor, *layout: tensor
        try:
            importlib.reload(ruda.torch._self_check)
        except ImportError as error:
            print(error)
    """).splitlines()
    assert found[0].startswith("ruda.torch has been tested with PyTorch 2.11 to 2.14, but this is 3.0.0a0+git.")
    assert found[1] == "[2.0, 2.0, 2.0] 0"
    assert found[2].startswith("ruda.torch does not work with PyTorch 3.0.0a0+git")
