"""What holds for every shim."""

import importlib
import sys

import pytest

pytestmark = pytest.mark.host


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
    monkeypatch.setenv("RUDA_RUNTIME", "opencl:absent")
    monkeypatch.setattr("ruda.torch._device.is_initialized", lambda: False)
    assert transformers.TrainingArguments("out").device.type == "cpu"
    assert transformers.pipeline("text-generation", llama).device.type == "cpu"
    assert transformers.AutoModel.from_pretrained(llama, device_map="auto").device.type == "cpu"
    assert lightning.Trainer().strategy.root_device.type == lightning.Fabric().device.type == "cpu"
