import importlib
import io
import re
import sys

import pytest
import torch

from tests.support.chat_models import save_tiny_chat_model

pytestmark = pytest.mark.host
CONTEXT, COUNT = 32, 5


@pytest.fixture(scope="module")
def chat():
    return importlib.import_module("chat")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_chat_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def loaded(chat, folder):
    return chat.load(str(folder), torch.float32)


@pytest.fixture(scope="module")
def expected(chat, folder, loaded):
    """The reply to a conversation's turns, from PyTorch in float64 and with no cache."""
    model, (_, tokenizer) = chat.transformers.AutoModelForCausalLM.from_pretrained(folder).double(), loaded

    def reply(*turns):
        messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]
        tokens = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        for _ in range(COUNT):
            tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
        return tokenizer.decode(tokens[-COUNT:])

    return reply


@pytest.fixture
def conversation(chat, loaded):
    return chat.Chat(*loaded, CONTEXT, COUNT)


def run(chat, monkeypatch, typed, *args):
    monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
    monkeypatch.setattr(sys, "argv", ["chat.py", *map(str, args)])
    return chat.main()


def test_each_line_is_answered_until_the_input_ends(chat, folder, expected, monkeypatch, capsys):
    typed = f"1 2 3\n\n{'7 ' * CONTEXT}\n4 5"
    assert run(chat, monkeypatch, typed, "--model", folder, "--context", CONTEXT, "--tokens", COUNT) == 0
    printed, first = capsys.readouterr(), expected("1 2 3")
    assert printed.out.splitlines() == [first, expected("1 2 3", first, "4 5")]
    assert len(re.findall(r"\[5 tokens, [\d.]+ tokens a second\]", printed.err)) == 2
    assert "chat: that message takes 35 tokens, and 27 fit" in printed.err


def test_a_later_turn_reads_only_what_the_cache_lacks(conversation, loaded, expected):
    first, lengths = conversation.answer("1 2 3").text, []
    hook = loaded[0].register_forward_pre_hook(
        lambda _, args, named: lengths.append(named["input_ids"].shape[1]), with_kwargs=True
    )
    with hook:
        second = conversation.answer("4 5").text
    assert second == expected("1 2 3", first, "4 5") != expected("4 5")
    # The reply's last token, then "end user 4 5 end assistant".
    assert lengths == [7, 1, 1, 1, 1]


def test_a_full_cache_forgets_the_oldest_exchange(conversation, expected, capsys):
    _, second, third = (conversation.answer(message).text for message in ("1 2 3", "4 5", "6 7 8"))
    assert third == expected("4 5", second, "6 7 8")
    assert capsys.readouterr().err.count("The cache is full") == 1


def interrupted(model, step):
    """A context in which Ctrl-C comes once the model has written that step to the cache."""
    steps = iter(range(COUNT))

    def interrupt(*_):
        if next(steps) == step:
            raise KeyboardInterrupt

    return model.register_forward_hook(interrupt)


def test_a_message_that_ctrl_c_left_unanswered_is_forgotten(conversation, loaded, expected):
    with interrupted(loaded[0], 0):
        conversation.answer("1 2")
    assert conversation.answer("3").text == expected("3")


def test_ctrl_c_stops_a_reply_and_the_chat_goes_on(conversation, loaded, expected):
    first = conversation.answer("1 2").text
    with interrupted(loaded[0], 2):
        cut = conversation.answer("3").text
    assert cut.split() == expected("1 2", first, "3").split()[:2]
    assert conversation.answer("4").text == expected("1 2", first, "3", cut, "4")


def test_ctrl_c_at_the_prompt_ends_the_chat(chat, loaded, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(chat, "load", lambda *_: loaded)
    monkeypatch.setattr("builtins.input", interrupt)
    assert run(chat, monkeypatch, "", "--context", CONTEXT, "--tokens", COUNT) == 130


def test_the_weights_have_the_type_that_is_asked_for(chat, folder):
    model, _ = chat.load(str(folder), torch.bfloat16)
    assert {(each.dtype, each.device.type) for each in model.parameters()} == {(torch.bfloat16, "ruda")}


def test_a_model_that_cannot_serve_is_named(chat, folder, tmp_path, monkeypatch, capsys):
    assert run(chat, monkeypatch, "", "--model", tmp_path) == 1
    assert f"chat: cannot load {tmp_path}: " in capsys.readouterr().err
    assert run(chat, monkeypatch, "", "--model", folder, "--context", 4096) == 1
    assert "has only 2048 positions" in capsys.readouterr().err
