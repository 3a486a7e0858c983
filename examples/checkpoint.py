"""Loads a ResNet checkpoint from Hugging Face, or from a folder."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
from safetensors import SafetensorError
from safetensors.numpy import load_file

import resnet

DEFAULT = "microsoft/resnet-50"
_CONFIG, _WEIGHTS, _PREPROCESSING = "config.json", "model.safetensors", "preprocessor_config.json"


class CheckpointError(Exception):
    """A model cannot be loaded. The message names the cause."""


class Checkpoint(NamedTuple):
    layers: resnet.Layers
    labels: dict[int, str]
    preprocessing: dict[str, Any]


def download() -> Path:
    """The folder of the default model. Only the first call needs the network; it shows progress bars."""

    def fetch(name: str) -> str:
        cached = huggingface_hub.try_to_load_from_cache(DEFAULT, name)
        return cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(DEFAULT, name)

    try:
        return [Path(fetch(name)) for name in (_CONFIG, _PREPROCESSING, _WEIGHTS)][-1].parent
    except Exception as error:  # The client raises its HTTP library's errors as well as its own.
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise CheckpointError(f"cannot download {DEFAULT} ({cause}); if you have a copy, pass --model FOLDER") from None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise CheckpointError(f"cannot read {path}: {error}") from None
    if not isinstance(data, dict):
        raise CheckpointError(f"cannot read {path}: it does not hold a JSON object")
    return data


def load(folder: Path) -> Checkpoint:
    if not folder.is_dir():
        raise CheckpointError(f"{folder} is not a folder; give the one that holds {_CONFIG} and {_WEIGHTS}")
    for name in (_CONFIG, _WEIGHTS):
        if not (folder / name).is_file():
            raise CheckpointError(f"{folder} has no {name}")
    config = _read_json(folder / _CONFIG)
    preprocessing = _read_json(folder / _PREPROCESSING) if (folder / _PREPROCESSING).exists() else {}
    try:
        weights = load_file(folder / _WEIGHTS)
    except (OSError, SafetensorError, TypeError) as error:
        raise CheckpointError(f"cannot read {folder / _WEIGHTS}: {error}") from None
    try:
        layers = resnet.fold(config, weights)
        labels = {int(number): str(label) for number, label in config.get("id2label", {}).items()}
    except KeyError as error:
        raise CheckpointError(f"{folder} is not a Hugging Face ResNet classifier: it has no {error}") from None
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"cannot use the model in {folder}: {error}") from None
    return Checkpoint(layers, labels, preprocessing)
