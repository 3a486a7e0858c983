"""Fine-tune a language model with LoRA, through unmodified transformers and PEFT on the ruda device.

It saves checkpoints as it goes, and at the end reloads the adapter and asks it the first question. After Ctrl-C, the
same command with --resume carries on, with the losses that an uninterrupted run would have had.
"""

import argparse
import io
import json
import os
import sys
from pathlib import Path
from typing import Any

try:
    import peft
    import torch
    import transformers
except ModuleNotFoundError as error:
    sys.exit(f'finetune: {error.name} is missing; run pip install ".[torch]" peft in ruda\'s source folder')

import ruda.torch  # noqa: F401
from ruda.core import RudaError
from ruda.kernels import get_runtime

DEFAULT = "HuggingFaceTB/SmolLM2-135M-Instruct"
FACTS = [
    ("What is ruda?", "ruda is a Python library of neural-network operators."),
    ("Where does ruda run?", "ruda runs on OpenCL and on CUDA."),
    ("How do I use ruda with PyTorch?", 'Import ruda.torch, and move the model to "ruda".'),
    ("What language are ruda's kernels in?", "They are written once, in Python."),
]
_NO_LOSS = -100

Exchange = tuple[str, str]


class FinetuneError(Exception):
    """The model, the data or the output folder cannot be used. The text names the cause."""


def read_exchanges(path: Path) -> list[Exchange]:
    """The prompt and the completion on each line of a JSON Lines file."""
    try:
        data = path.read_bytes()
        lines = io.StringIO(data.decode(json.detect_encoding(data)), newline=None)
    except (OSError, UnicodeError) as error:
        raise FinetuneError(f"cannot read {path}: {error}") from None
    exchanges = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            match json.loads(line):
                case {"prompt": str(prompt), "completion": str(completion)}:
                    exchanges.append((prompt, completion))
                case _:
                    raise FinetuneError(f'line {number} of {path} needs the strings "prompt" and "completion"')
        except json.JSONDecodeError as error:
            raise FinetuneError(f"line {number} of {path} is not an example in JSON Lines: {error.msg}") from None
    if not exchanges:
        raise FinetuneError(f"{path} has no examples")
    return exchanges


def load(name: str) -> tuple[Any, Any]:
    """The model, on the device, and its tokenizer."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        if tokenizer.chat_template is None:
            raise ValueError("its tokenizer has no chat template")
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, device_map="ruda")
    except Exception as error:  # Each of the libraries below transformers raises its own.
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise FinetuneError(f"cannot load {name}: {cause}") from None
    return model, tokenizer


def encode(tokenizer: Any, *turns: str) -> list[int]:
    """A prompt, ready for its reply, or a prompt and its completion."""
    messages = [{"role": role, "content": text} for role, text in zip(("user", "assistant"), turns, strict=False)]
    return list(tokenizer.apply_chat_template(messages, add_generation_prompt=len(turns) == 1, return_dict=False))


def labelled(tokenizer: Any, exchanges: list[Exchange], context: int) -> list[dict[str, torch.Tensor]]:
    """Only the completions count towards the loss."""
    examples = []
    for number, (prompt, completion) in enumerate(exchanges, 1):
        tokens = torch.tensor(encode(tokenizer, prompt, completion))
        if len(tokens) > context:
            raise FinetuneError(f"example {number} takes {len(tokens)} tokens, and the model has {context} positions")
        is_prompt = torch.arange(len(tokens)) < len(encode(tokenizer, prompt))
        examples.append({"input_ids": tokens, "labels": tokens.masked_fill(is_prompt, _NO_LOSS)})
    return examples


def collate(examples: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    """Padding at the end needs no mask, since no token attends to a later one."""
    return {
        name: torch.nn.utils.rnn.pad_sequence([example[name] for example in examples], True, padding)
        for name, padding in (("input_ids", 0), ("labels", _NO_LOSS))
    }


def starting_point(output: Path, resume: bool) -> str | None:
    """The last whole checkpoint. `Trainer` writes its own state after everything else."""
    saved = [state.parent for state in output.glob("checkpoint-*[0-9]/trainer_state.json")]
    if resume and not saved:
        raise FinetuneError(f"{output} has no checkpoint to resume from")
    if saved and not resume:
        raise FinetuneError(f"{output} holds an earlier run; pass --resume, or another --output")
    return str(max(saved, key=lambda folder: int(folder.name.rpartition("-")[2]))) if saved else None


class LossPrinter(transformers.TrainerCallback):  # type: ignore[misc]
    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **others: Any) -> None:
        if "loss" in logs and state.is_world_process_zero:
            print(f"Step {state.global_step} of {state.max_steps}: loss {logs['loss']:.6f}", flush=True)


def train(options: argparse.Namespace, exchanges: list[Exchange], checkpoint: str | None) -> None:
    model, tokenizer = load(options.model)
    examples = labelled(tokenizer, exchanges, getattr(model.config, "max_position_embeddings", sys.maxsize))
    transformers.set_seed(0)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, lora_dropout=0.05, target_modules="all-linear")
    arguments = transformers.TrainingArguments(
        options.output,
        max_steps=options.steps,
        per_device_train_batch_size=options.batch,
        learning_rate=options.learning_rate,
        logging_steps=1,
        save_steps=options.save_every,
        save_total_limit=2,
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        peft.get_peft_model(model, lora), arguments, collate, train_dataset=examples, callbacks=[LossPrinter]
    )
    trainer.remove_callback(transformers.PrinterCallback)
    print("Training (the first step compiles kernels, which are cached for next time)...", file=sys.stderr)
    trainer.train(resume_from_checkpoint=checkpoint)
    trainer.save_model()


def reply(name: str, adapter: Path, prompt: str, count: int) -> str:
    """From a model that is loaded afresh, as another program would load it."""
    model, tokenizer = load(name)
    tuned = peft.PeftModel.from_pretrained(model, adapter)
    tokens = torch.tensor([encode(tokenizer, prompt)], device="ruda")
    text = tuned.generate(input_ids=tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count)
    return str(tokenizer.decode(text[0, tokens.shape[1] :], skip_special_tokens=True))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=DEFAULT, help=f"a name at Hugging Face, or a folder (default: {DEFAULT})")
    add("--data", type=Path, help='JSON Lines of {"prompt": ..., "completion": ...} (default: four facts about ruda)')
    add("--output", type=Path, default="finetuned", help="for the adapter and checkpoints (default: finetuned)")
    add("--resume", action="store_true", help="carry on from the last checkpoint in --output")
    add("--steps", type=int, default=30, metavar="N", help="(default: 30)")
    add("--save-every", type=int, default=10, metavar="N", help="steps between checkpoints (default: 10)")
    add("--batch", type=int, default=4, metavar="N", help="examples in a step (default: 4)")
    add("--learning-rate", type=float, default=1e-3, metavar="RATE", help="(default: 0.001)")
    add("--tokens", type=int, default=32, metavar="N", help="the longest reply (default: 32)")
    options = parser.parse_args()
    if not all(
        x > 0 for x in (options.steps, options.save_every, options.batch, options.learning_rate, options.tokens)
    ):
        parser.error("--steps, --save-every, --batch, --learning-rate and --tokens must be positive")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        exchanges = read_exchanges(options.data) if options.data else FACTS
        checkpoint = starting_point(options.output, options.resume)
        device = get_runtime().device
        print(f"Device: {device.name} ({device.spec}, {device.driver})\nLoading {options.model}...", file=sys.stderr)
        train(options, exchanges, checkpoint)
        print(f"The adapter is in {options.output}.", flush=True)
        question = exchanges[0][0]
        print(f"> {question}\n{reply(options.model, options.output, question, options.tokens)}")
    except (RudaError, FinetuneError, OSError, torch.OutOfMemoryError) as error:
        print(f"finetune: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("finetune: stopped; --resume carries on from the last checkpoint", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    # Otherwise `Trainer` prefers CUDA, XPU or MPS where PyTorch has one.
    os.environ["ACCELERATE_TORCH_DEVICE"] = "ruda"
    sys.exit(main())
