"""Reads a photo as a person sees it, and turns it into a network's input."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError
from skimage.data import chelsea


class PhotoError(Exception):
    """A file cannot be read as a photo. The message names the cause."""


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow would clip deep grey at 255 instead of scaling it.
        grey = np.nan_to_num(np.asarray(image, np.float32))
        white = 1 if image.mode == "F" and grey.max() <= 1 else 65535 if "16" in image.mode or grey.max() > 255 else 255
        image = Image.fromarray(np.clip(grey * (255 / white) + 0.5, 0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def read(path: Path) -> Image.Image:
    """The photo in RGB, turned as its EXIF data says, with white behind any transparency."""
    try:
        with Image.open(path) as image:
            image.load()
            return _as_rgb(ImageOps.exif_transpose(image))
    except FileNotFoundError:
        raise PhotoError("there is no such file") from None
    except IsADirectoryError:
        raise PhotoError("it is a folder, not an image file") from None
    except PermissionError:
        raise PhotoError("permission denied") from None
    except UnidentifiedImageError:
        empty = path.stat().st_size == 0
        raise PhotoError(
            "the file is empty" if empty else "it is not an image in a known format; use PNG or JPEG"
        ) from None
    except Image.DecompressionBombError as error:
        raise PhotoError(f"it is too large: {error}") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise PhotoError(f"the file is damaged: {error}") from None


def sample() -> Image.Image:
    """Chelsea the cat, by Stefan van der Walt (CC0), from scikit-image."""
    return Image.fromarray(chelsea())


def to_input(image: Image.Image, settings: Mapping[str, Any]) -> NDArray[np.float32]:
    """Scale, crop the centre and normalise, as a `preprocessor_config.json` says: `[1, 3, H, W]`, channels-last."""
    size = settings.get("size", 224)
    size = size if isinstance(size, int) else size.get("shortest_edge") or size["height"]
    short = int(size / (settings.get("crop_pct") or 0.875))
    width, height = (max(short * side // min(image.size), short) for side in image.size)
    left, top = (width - size) // 2, (height - size) // 2
    # Only the part that the crop keeps is scaled, so a very long strip costs no more than a square.
    x, y = image.width / width, image.height / height
    box = left * x, top * y, (left + size) * x, (top + size) * y
    pixels = np.asarray(image.resize((size, size), Image.Resampling.BICUBIC, box), np.float32) / 255
    mean = np.asarray(settings.get("image_mean", (0.485, 0.456, 0.406)), np.float32)
    deviation = np.asarray(settings.get("image_std", (0.229, 0.224, 0.225)), np.float32)
    return ((pixels - mean) / deviation).astype(np.float32).transpose(2, 0, 1)[None]
