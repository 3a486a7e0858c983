"""Fetches a model's files from Hugging Face, and reads them from a folder."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file

CONFIG, WEIGHTS = "config.json", "model.safetensors"


class CheckpointError(Exception):
    """A model cannot be loaded. The message names the cause."""


def download(model: str, names: Sequence[str]) -> Path:
    """The folder with these files. Only the first call needs the network; it shows progress bars."""

    def fetch(name: str) -> str:
        cached = huggingface_hub.try_to_load_from_cache(model, name)
        return cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(model, name)

    try:
        return [Path(fetch(name)) for name in names][-1].parent
    except Exception as error:  # The client raises its HTTP library's errors as well as its own.
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise CheckpointError(f"cannot download {model} ({cause}); if you have a copy, pass --model FOLDER") from None


def require(folder: Path, names: Sequence[str]) -> None:
    if not folder.is_dir():
        raise CheckpointError(f"{folder} is not a folder; give the one that holds {' and '.join(names)}")
    for name in names:
        if not (folder / name).is_file():
            raise CheckpointError(f"{folder} has no {name}")


def read_json(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise CheckpointError(f"cannot read {path}: {error}") from None
    if not isinstance(data, dict):
        raise CheckpointError(f"cannot read {path}: it does not hold a JSON object")
    return data


def read_weights(folder: Path) -> dict[str, NDArray[Any]]:
    try:
        return load_file(folder / WEIGHTS)
    except (OSError, SafetensorError, TypeError) as error:
        raise CheckpointError(f"cannot read {folder / WEIGHTS}: {error}") from None
