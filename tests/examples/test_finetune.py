import gc
import importlib
import json
import re
import sys

import pytest
import torch

from tests.support.chat_models import save_tiny_chat_model

pytestmark = pytest.mark.host
EXCHANGES = [("1 2", "3"), ("4", "5 6"), ("7 8", "9"), ("10", "11"), ("12 13", "14"), ("15", "16 17")]
LINES = "".join(json.dumps({"prompt": prompt, "completion": text}) + "\n" for prompt, text in EXCHANGES)


@pytest.fixture(scope="module")
def finetune():
    return importlib.import_module("finetune")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_chat_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def run(finetune, folder, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(gc, "collect", lambda *generation: 0)  # `Trainer`'s would take longer than the training.
    (tmp_path / "data.jsonl").write_text(LINES)

    def main(*args):
        options = ["--data=data.jsonl", "--steps=5", "--save-every=1", "--tokens=2", "--learning-rate=0.01"]
        monkeypatch.setattr(sys, "argv", ["finetune", f"--model={folder}", *options, *args])
        status, (out, err) = finetune.main(), capsys.readouterr()
        return status, re.findall(r"Step (\d) of 5: loss (.*)", out), out if status == 0 else err

    yield main
    importlib.import_module("accelerate").state.AcceleratorState._reset_state(reset_partial_state=True)


def test_a_resumed_run_has_the_uninterrupted_losses_and_its_adapter_reloads(finetune, folder, run, monkeypatch):
    status, losses, out = run("--output=whole")
    assert (status, len(losses)) == (0, 5)
    assert float(losses[-1][1]) < float(losses[0][1])
    model = finetune.peft.PeftModel.from_pretrained(
        finetune.transformers.AutoModelForCausalLM.from_pretrained(folder).double(), "whole"
    )
    tokens = [100, 1, 2, 102, 101]
    for _ in range(2):
        tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    assert out.splitlines()[-2:] == [
        "> 1 2",
        finetune.transformers.AutoTokenizer.from_pretrained(folder).decode(tokens[5:]),
    ]

    def interrupt(self, args, state, control, **others):
        if state.global_step == 3:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(finetune.LossPrinter, "on_step_begin", interrupt)
        assert run()[:2] == (130, losses[:3])
    assert run() == (1, [], "finetune: finetuned holds an earlier run; pass --resume, or another --output\n")
    assert run("--resume")[:2] == (0, losses[3:])


def test_only_completions_count_towards_the_loss(finetune, folder):
    tokenizer = finetune.transformers.AutoTokenizer.from_pretrained(folder)
    batch = finetune.collate(finetune.labelled(tokenizer, EXCHANGES[1:4:2], 8))
    assert batch["labels"].tolist() == [[-100] * 4 + [5, 6, 102], [-100] * 4 + [11, 102, -100]]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\r"), ("utf-8-sig", "\n"), ("utf-16", "\r\n")])
def test_data_is_read_as_editors_save_it(encoding, newline, finetune, tmp_path):
    (path := tmp_path / "data.jsonl").write_text(f"\n{LINES}\n".replace("10", "é\u2028"), encoding, newline=newline)
    assert finetune.read_exchanges(path) == [(prompt.replace("10", "é\u2028"), text) for prompt, text in EXCHANGES]


@pytest.mark.parametrize(
    ("data", "args", "message"),
    [
        ("\n", [], "data.jsonl has no examples"),
        (LINES + "prompt,completion", [], "line 7 of data.jsonl is not an example in JSON Lines"),
        ('{"prompt": "1", "completion": 2}', [], 'line 1 .* needs the strings "prompt" and "completion"'),
        (json.dumps({"prompt": "1 " * 3000, "completion": "2"}), [], "example 1 takes 3005 tokens"),
        (LINES, ["--data=absent"], "cannot read absent"),
        (LINES, ["--model=."], "cannot load ."),
        (LINES, ["--resume"], "finetuned has no checkpoint"),
    ],
    ids=["empty", "not JSON", "a number", "too long", "no file", "no model", "no checkpoint"],
)
def test_bad_input_is_named(data, args, message, run, tmp_path):
    (tmp_path / "data.jsonl").write_text(data)
    status, _, err = run(*args)
    assert status == 1
    assert re.search(f"finetune: .*{message}", err)
