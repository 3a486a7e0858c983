"""Classify photos with ResNet-50. Every layer runs on ruda's own kernels; PyTorch is not needed."""

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from rich.console import Console

from ruda import dnn
from ruda.core import RudaError
from ruda.kernels import Tensor, asarray, get_runtime, jit

try:
    import checkpoint
    import hub
    import photos
except ModuleNotFoundError as error:
    sys.exit(f'classify: {error.name} is missing; run pip install ".[examples]" in ruda\'s source folder')


def _warm_up(model: Callable[[Tensor], Tensor], example: Tensor) -> None:
    """The first call records the model, packs its weights and compiles its kernels."""
    began = time.perf_counter()
    print("Preparing the weights and compiling kernels (cached for next time)...", file=sys.stderr)
    with Console(stderr=True).status("Compiling"):
        model(example).numpy()
    print(f"First inference, with preparation: {time.perf_counter() - began:.1f} s")


def classify(paths: list[Path], folder: Path | None) -> int:
    images = []
    for path in paths:
        try:
            images.append((str(path), photos.read(path)))
        except photos.PhotoError as error:
            print(f"classify: cannot read {path}: {error}", file=sys.stderr)
    if not paths:
        images.append(("chelsea (scikit-image's cat)", photos.sample()))
    if not images:
        return 1

    device = get_runtime().device
    print(f"Device: {device.name} ({device.spec}, {device.driver})")
    print(f"Loading {folder or checkpoint.DEFAULT}...", file=sys.stderr)
    loaded = checkpoint.load(folder or checkpoint.download())
    model = jit(lambda pixels: dnn.softmax(loaded.model(pixels)))
    for index, (name, image) in enumerate(images):
        pixels = asarray(photos.to_input(image, loaded.preprocessing))
        if index == 0:
            _warm_up(model, pixels)
        began = time.perf_counter()
        probabilities = model(pixels).numpy()[0]
        print(f"\n{name}: {1e3 * (time.perf_counter() - began):.1f} ms")
        for number in np.argsort(-probabilities)[:5]:
            print(f"  {probabilities[number]:6.1%}  {loaded.labels.get(int(number), f'class {number}')}")
    return int(len(images) < len(paths))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="*", type=Path, metavar="IMAGE", help="PNG or JPEG files (default: a cat)")
    parser.add_argument(
        "--model",
        type=Path,
        metavar="FOLDER",
        help=f"a folder with config.json and model.safetensors (default: download {checkpoint.DEFAULT})",
    )
    args = parser.parse_args()
    try:
        return classify(args.images, args.model)
    except (RudaError, hub.CheckpointError) as error:
        print(f"classify: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
