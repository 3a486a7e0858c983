"""What holds for every shim."""

import importlib
import sys

import pytest

from ruda.core import DeviceError
from tests.support.processes import script

pytestmark = pytest.mark.host


def test_our_import_reaches_a_library_that_has_chosen_its_device_and_loads_no_other():
    code = """
        import sys
        sys.modules.update(dict.fromkeys(["accelerate", "kernels", "peft", "transformers"]))
        from diffusers.pipelines.pipeline_utils import SUPPORTED_DEVICE_MAP, get_device
        print(get_device() == "ruda", "ruda" in SUPPORTED_DEVICE_MAP)
        before = set(sys.modules)
        import ruda.torch
        loaded = {name.partition(".")[0] for name in sys.modules.keys() - before}
        print(loaded & {"diffusers", "lightning", "safetensors", "sentence_transformers", "pyopencl"})
        print(get_device() == "ruda", "ruda" in SUPPORTED_DEVICE_MAP)
    """
    assert script(code).splitlines() == ["False False", "set()", "True True"]


@pytest.mark.parametrize("imported_first", [True, False])
def test_a_shim_that_does_not_fit_is_left_out_with_a_warning(imported_first, monkeypatch, tmp_path, caplog):
    from ruda.torch._libraries.patching import wrap

    name = f"library_{imported_first}"
    (tmp_path / f"{name}.py").write_text("def kept(): return 1")
    monkeypatch.syspath_prepend(tmp_path)
    if imported_first:
        importlib.import_module(name)
    for function in ("removed", "kept"):
        wrap(function, name)(lambda original, _, args, kwargs: original() + 1)
    assert importlib.import_module(name).kept() == 2
    assert f"shim for removed does not fit this version of {name}" in caplog.text
    del sys.modules[name]


def test_without_a_usable_device_the_libraries_take_the_cpu(transformers, lightning, llama, monkeypatch):
    def no_runtime():
        raise DeviceError("no usable device")

    monkeypatch.setattr("ruda.torch._device.runtime", no_runtime)
    assert transformers.TrainingArguments("out").device.type == "cpu"
    assert transformers.pipeline("text-generation", llama).device.type == "cpu"
    assert transformers.AutoModel.from_pretrained(llama, device_map="auto").device.type == "cpu"
    assert lightning.Trainer().strategy.root_device.type == lightning.Fabric().device.type == "cpu"
