"""Loads a ResNet checkpoint from Hugging Face, or from a folder."""

from pathlib import Path
from typing import Any, NamedTuple

import hub
import resnet

DEFAULT = "microsoft/resnet-50"
_PREPROCESSING = "preprocessor_config.json"


class Checkpoint(NamedTuple):
    model: resnet.ResNet
    labels: dict[int, str]
    preprocessing: dict[str, Any]


def download() -> Path:
    return hub.download(DEFAULT, (hub.CONFIG, _PREPROCESSING, hub.WEIGHTS))


def load(folder: Path) -> Checkpoint:
    hub.require(folder, (hub.CONFIG, hub.WEIGHTS))
    config = hub.read_json(folder / hub.CONFIG)
    preprocessing = hub.read_json(folder / _PREPROCESSING) if (folder / _PREPROCESSING).exists() else {}
    weights = hub.read_weights(folder)
    try:
        model = resnet.ResNet(config, weights)
        labels = {int(number): str(label) for number, label in config.get("id2label", {}).items()}
    except KeyError as error:
        raise hub.CheckpointError(f"{folder} is not a Hugging Face ResNet classifier: it has no {error}") from None
    except (TypeError, ValueError) as error:
        raise hub.CheckpointError(f"cannot use the model in {folder}: {error}") from None
    return Checkpoint(model, labels, preprocessing)
