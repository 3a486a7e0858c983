import pytest
import torch

import generate
import hub
from tests.support.processes import example

pytestmark = pytest.mark.host


@pytest.mark.model
def test_gpt2s_greedy_tokens_are_those_of_transformers():
    import transformers  # Slow to import, and every environment collects this file.

    folder = hub.download(generate.DEFAULT, generate.FILES)
    model, tokenizer = generate.load(folder)
    peer = transformers.GPT2LMHeadModel.from_pretrained(folder).eval()
    for prompt in ("A short history of the café: in", "One"):
        given = tokenizer.encode(prompt).ids
        expected = peer.generate(torch.tensor([given]), max_new_tokens=20, do_sample=False, pad_token_id=0)
        assert list(model.generate(given, 20)) == expected[0, len(given) :].tolist()
    draws = [list(model.generate(given, 6, temperature=1, seed=seed)) for seed in (1, 1, 2)]
    assert draws[0] == draws[1] != draws[2]


@pytest.mark.model
def test_a_prompt_that_cannot_fit_is_refused_without_pytorch():
    run = example("generate", "word", "--tokens", 1024)
    assert run.returncode == 1
    assert "generate: the prompt has 1 tokens" in run.stderr


def test_a_folder_without_a_model_is_named(tmp_path):
    with pytest.raises(hub.CheckpointError, match=r"has no config\.json"):
        generate.load(tmp_path)
    for name in generate.FILES:
        (tmp_path / name).write_text("{}")
    with pytest.raises(hub.CheckpointError, match=r"cannot read .*tokenizer\.json"):
        generate.load(tmp_path)
