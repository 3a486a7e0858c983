"""Chat with a language model, through unmodified transformers and `torch.compile` on the ruda device.

Ctrl-C stops a reply. At the prompt it ends the chat, as does the end of input (Ctrl-D).
"""

import argparse
import functools
import io
import sys
import time
from typing import Any

try:
    import torch
    import transformers
except ModuleNotFoundError as error:
    sys.exit(f'chat: {error.name} is missing; run pip install ".[torch]" transformers in ruda\'s source folder')

import ruda.torch  # noqa: F401
from ruda.core import RudaError
from ruda.kernels import get_runtime

DEFAULT = "HuggingFaceTB/SmolLM2-135M-Instruct"


class ChatError(Exception):
    """A model or a message cannot be used. The text names the cause."""


class Reply:
    """A streamer for `generate`, which prints the tokens as they come, and keeps them and their times."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokens: list[int] = []
        self._tokenizer, self._shown = tokenizer, 0
        self._times: list[float] = []
        self._has_prompt = False

    @property
    def text(self) -> str:
        return str(self._tokenizer.decode(self.tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def put(self, tokens: torch.Tensor) -> None:
        if self._has_prompt:
            self._times.append(time.perf_counter())
            self.tokens += tokens.flatten().tolist()
            # A character may take several tokens, and reads as U+FFFD until it has them all.
            text = self.text.rstrip("\ufffd")
            new, self._shown = text[self._shown :], len(text)
            print(new, end="", flush=True)
        self._has_prompt = True

    def end(self) -> None:
        print(self.text[self._shown :], flush=True)

    def speed(self) -> str:
        """The rate leaves out the first token, whose time is the prompt's."""
        if len(self._times) < 2:
            return f"{len(self.tokens)} token{'s' * (len(self.tokens) != 1)}"
        rate = (len(self._times) - 1) / (self._times[-1] - self._times[0])
        return f"{len(self.tokens)} tokens, {rate:.1f} tokens a second"


class Chat:
    """A conversation. Its keys and values stay in a static cache of `context` tokens, and a reply has up to `count`."""

    def __init__(self, model: Any, tokenizer: Any, context: int, count: int) -> None:
        self.messages: list[dict[str, str]] = []
        self._model, self._tokenizer, self._room, self._count = model, tokenizer, context - count, count
        self._cache = transformers.StaticCache(model.config, context)
        self._cached: list[int] = []

    def _generate(self, prompt: list[int], **options: Any) -> None:
        """Only the part of `prompt` that the cache lacks goes through the model."""
        # Until `generate` returns, the cache counts as empty: Ctrl-C may leave its layers at different lengths.
        cached, self._cached = self._cached, []
        if not cached or prompt[:-1][: len(cached)] != cached:
            self._cache.reset()
        tokens = torch.tensor([prompt], device=self._model.device)
        text = self._model.generate(tokens, attention_mask=torch.ones_like(tokens), cache=self._cache, **options)
        self._cached = text[0, :-1].tolist()

    def _encode(self, messages: list[dict[str, str]]) -> list[int]:
        return list(self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False))

    def warm_up(self) -> None:
        """Compiles the model, so that the first reply's speed is like the others'."""
        prompt = self._encode([{"role": "user", "content": "Hello"}])[: self._room]
        self._generate(prompt, min_new_tokens=min(self._count, 3), max_new_tokens=min(self._count, 3))

    def answer(self, message: str) -> Reply:
        """Prints the reply. The oldest exchanges are forgotten if the cache has no room for them."""
        messages = [*self.messages, {"role": "user", "content": message}]
        while len(prompt := self._encode(messages)) > self._room:
            if len(messages) == 1:
                raise ChatError(f"that message takes {len(prompt)} tokens, and {self._room} fit; raise --context")
            del messages[:2]
        if len(messages) <= len(self.messages):
            print("[The cache is full, so the oldest messages are forgotten.]", file=sys.stderr)
        reply = Reply(self._tokenizer)
        try:
            self._generate(prompt, max_new_tokens=self._count, streamer=reply)
        except KeyboardInterrupt:
            reply.end()
        if reply.tokens:
            self.messages = [*messages, {"role": "assistant", "content": reply.text}]
        return reply


def load(name: str, dtype: torch.dtype) -> tuple[Any, Any]:
    """The model, on the device and compiled, and its tokenizer."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        if tokenizer.chat_template is None:
            raise ValueError("its tokenizer has no chat template")
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    except Exception as error:  # Each of the libraries below transformers raises its own.
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise ChatError(f"cannot load {name}: {cause}") from None
    eager, compiled = model.forward, torch.compile(model.forward)

    # Every step of a reply has the same shapes. A prompt is read once, too seldom to repay compiling for its length.
    @functools.wraps(eager)
    def forward(input_ids: torch.Tensor, **others: Any) -> Any:
        return (compiled if input_ids.shape[1] == 1 else eager)(input_ids, **others)

    model.forward = forward
    return model.to("ruda"), tokenizer


def converse(chat: Chat) -> None:
    """Answers each line of the input, until its end."""
    while True:
        try:
            message = input("> " if sys.stdin.isatty() else "").strip()
            if message:
                print(f"[{chat.answer(message).speed()}]", file=sys.stderr)
        except ChatError as error:
            print(f"chat: {error}", file=sys.stderr)
        except EOFError:
            return


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT, help=f"a name at Hugging Face, or a folder (default: {DEFAULT})")
    parser.add_argument(
        "--dtype", choices=("float32", "bfloat16", "float16"), default="float32", help="(default: float32)"
    )
    parser.add_argument("--tokens", type=int, default=256, metavar="N", help="the longest reply (default: 256)")
    parser.add_argument("--context", type=int, default=1024, metavar="N", help="tokens in the cache (default: 1024)")
    args = parser.parse_args()
    if not 0 < args.tokens < args.context:
        parser.error("--tokens must be positive, and less than --context")
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    try:
        device = get_runtime().device
        print(f"Device: {device.name} ({device.spec}, {device.driver})\nLoading {args.model}...", file=sys.stderr)
        model, tokenizer = load(args.model, getattr(torch, args.dtype))
        if args.context > (most := getattr(model.config, "max_position_embeddings", args.context)):
            raise ChatError(f"{args.model} has only {most} positions; lower --context")
        chat = Chat(model, tokenizer, args.context, args.tokens)
        print("Compiling (the kernels are cached for next time)...", file=sys.stderr)
        chat.warm_up()
        print("Ready. Ctrl-C stops a reply, and Ctrl-D ends the chat.", file=sys.stderr)
        converse(chat)
    except (RudaError, ChatError, torch.OutOfMemoryError) as error:
        print(f"chat: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
