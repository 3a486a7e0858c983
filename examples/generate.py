"""Continue a text with GPT-2. Every layer runs on ruda's own kernels; PyTorch is not needed."""

import argparse
import io
import itertools
import math
import sys
import time
from pathlib import Path
from typing import Any

from ruda.core import RudaError
from ruda.kernels import get_runtime

try:
    from tokenizers import Tokenizer

    import hub
    from gpt2 import GPT2
except ModuleNotFoundError as error:
    sys.exit(f'generate: {error.name} is missing; run pip install ".[examples]" in ruda\'s source folder')

DEFAULT = "openai-community/gpt2"
_TOKENIZER = "tokenizer.json"
FILES = (hub.CONFIG, _TOKENIZER, hub.WEIGHTS)


def load(folder: Path) -> tuple[GPT2, Any]:
    """The model, and a tokenizer with `encode` and `decode`."""
    hub.require(folder, FILES)
    try:
        tokenizer = Tokenizer.from_str((folder / _TOKENIZER).read_text(encoding="utf-8-sig"))
        # From tokenizers 1.0 on, only a compiled one encodes. Beside transformers the version is older.
        tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:  # The library raises plain exceptions.
        raise hub.CheckpointError(f"cannot read {folder / _TOKENIZER}: {error}") from None
    config, weights = hub.read_json(folder / hub.CONFIG), hub.read_weights(folder)
    try:
        return GPT2(config, weights), tokenizer
    except KeyError as error:
        raise hub.CheckpointError(f"{folder} is not a Hugging Face GPT-2: it has no {error}") from None
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise hub.CheckpointError(f"cannot use the model in {folder}: {error}") from None


def generate(prompt: str, count: int, temperature: float, seed: int, folder: Path | None) -> int:
    device = get_runtime().device
    print(f"Device: {device.name} ({device.spec}, {device.driver})\nLoading {folder or DEFAULT}...", file=sys.stderr)
    model, tokenizer = load(folder or hub.download(DEFAULT, FILES))
    given = tokenizer.encode(prompt).ids
    if not 0 < len(given) <= model.context - count:
        print(
            f"generate: the prompt has {len(given)} tokens; it needs at least 1, and with the {count} new ones at most "
            f"{model.context}",
            file=sys.stderr,
        )
        return 1
    print("The first run compiles its kernels, which are cached for next time.\n", file=sys.stderr)
    print(prompt, end="", flush=True)
    tokens, times, shown = [], [], 0
    for token in model.generate(given, count, temperature, seed):
        tokens.append(token)
        times.append(time.perf_counter())
        # A character may take several tokens, and reads as U+FFFD until it has them all.
        text = tokenizer.decode(tokens).rstrip("\ufffd")
        print(text[shown:], end="", flush=True)
        shown = len(text)
    print(tokenizer.decode(tokens)[shown:])
    if gaps := sorted(later - earlier for earlier, later in itertools.pairwise(times)):
        print(f"\n{len(tokens)} tokens, typically {1e3 * gaps[len(gaps) // 2]:.1f} ms each", file=sys.stderr)
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The lighthouse keeper opened the door and")
    parser.add_argument("--tokens", type=int, default=40, metavar="N", help="how many to add at most (default: 40)")
    parser.add_argument(
        "--temperature", type=float, default=0, help="above 0, tokens are drawn (default: the likeliest)"
    )
    parser.add_argument("--seed", type=int, default=0, help="for the draws (default: 0)")
    parser.add_argument(
        "--model", type=Path, metavar="FOLDER", help=f"a folder with {', '.join(FILES)} (default: download {DEFAULT})"
    )
    args = parser.parse_args()
    if args.tokens < 1 or not 0 <= args.temperature < math.inf or not 0 <= args.seed < 2**64:
        parser.error("--tokens must be positive, --temperature finite and not negative, and --seed from 0 to 2**64 - 1")
    if any("\ud800" <= character <= "\udfff" for character in args.prompt):
        parser.error("the prompt is not valid text in this terminal's encoding")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        return generate(args.prompt, args.tokens, args.temperature, args.seed, args.model)
    except (RudaError, hub.CheckpointError) as error:
        print(f"generate: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
