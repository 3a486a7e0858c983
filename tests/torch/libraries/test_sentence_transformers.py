import importlib

import pytest

pytestmark = pytest.mark.host


@pytest.fixture
def load(llama):
    def model(**options):
        loaded = importlib.import_module("sentence_transformers").SentenceTransformer(str(llama), **options)
        loaded.tokenizer.pad_token = "end"
        return loaded

    return model


def test_the_default_device_gives_the_cpus_embeddings(load):
    model, on_cpu, texts = load(), load(device="cpu"), ["1 2 3 4 5 6 7 8"] * 3 + ["8 7 6 5 4 3 2 1"]
    assert (model.device.type, on_cpu.device.type) == ("ruda", "cpu")
    assert model.encode(texts) == pytest.approx(on_cpu.encode(texts), abs=1e-4)


def test_the_shim_is_needed(load, unshim):
    unshim("sentence_transformers.base.model.get_device_name")
    assert load().device.type == "cpu"
