"""Reads a photo as a person sees it, and turns it into a network's input."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, TiffImagePlugin, UnidentifiedImageError
from skimage.data import chelsea

# Black and white, in the conventions that images of more than 8 bits follow. A file does not say which.
_SCALES = ((0, 1), (-1, 1), (0, 255), (0, 65535), (-32768, 32767))
# Filtering and resampling take values past the ends of a scale, by up to this share of it.
_OVERSHOOT = 0.2
_LEAST_CONTRAST = 0.2
_UNSIGNED, _SIGNED, _WHITE_IS_ZERO = 1, 2, 0


class PhotoError(Exception):
    """A file cannot be read as a photo. The message names the cause."""


def _black_and_white(samples: NDArray[np.float64]) -> tuple[float, float]:
    """The ends of the usual scale that the values fill; if there is none, their own ends."""
    values = samples[np.isfinite(samples)]
    if not values.size:
        raise PhotoError("all of its pixels are NaN or infinite")
    # Neither a few hot pixels nor a marker for missing data, such as -9999, may set the scale.
    inner = values[(values > values.min()) & (values < values.max())]
    low, high = np.percentile(inner, (0.5, 99.5)) if inner.size and np.ptp(inner) else (values.min(), values.max())
    for black, white in _SCALES:
        slack = _OVERSHOOT * (white - black)
        fits = black - slack <= low and high <= white + slack
        if fits and (low == high or high - low >= _LEAST_CONTRAST * (white - black)):
            return black, white
    return (low, high) if low < high else (low - abs(low), low)


def _deep_samples(image: Image.Image, tags: Any) -> NDArray[Any] | None:
    """An image's samples, unless they are plain bytes. A TIFF's `tags` tell what Pillow has made of them."""
    kind = tags.get(TiffImagePlugin.SAMPLEFORMAT, (_UNSIGNED,))[0]
    if image.mode == "L" and kind == _SIGNED:
        return np.asarray(image).view(np.int8)
    if image.mode == "RGB" and 16 in tags.get(TiffImagePlugin.BITSPERSAMPLE, ()):
        return np.asarray(image, np.uint16) * 257
    if image.mode in ("I", "F") and tags.get(TiffImagePlugin.COMPRESSION, 1) != 1 and tags.prefix == b"MM":
        raise PhotoError("Pillow misreads compressed big-endian TIFFs of signed or float samples; use PNG or JPEG")
    if image.mode == "I" and tags and kind == _UNSIGNED:
        return np.asarray(image).view(np.uint32)
    return np.asarray(image) if image.mode.startswith(("I", "F")) else None


def _as_rgb(image: Image.Image, tags: Any) -> Image.Image:
    if (deep := _deep_samples(image, tags)) is not None:
        # Pillow would clip them at 255 instead of scaling them.
        samples = deep.astype(np.float64)
        black, white = _black_and_white(samples)
        if tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO:
            black, white = white, black
        levels = np.nan_to_num(np.clip((samples - black) / (white - black), 0, 1))
        image = Image.fromarray(np.rint(255 * levels).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _why_unknown(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(4)
    if start in TiffImagePlugin.PREFIXES:
        return (
            "it is a damaged TIFF, or one that Pillow cannot read, as with float or signed colour samples, "
            "or floats of 16 or 64 bits; use PNG or JPEG"
        )
    return "it is not an image in a known format; use PNG or JPEG" if start else "the file is empty"


def read(path: Path) -> Image.Image:
    """The photo in RGB, turned as its EXIF data says, with white behind any transparency."""
    try:
        with Image.open(path) as image:
            image.load()
            return _as_rgb(ImageOps.exif_transpose(image), getattr(image, "tag_v2", {}))
    except FileNotFoundError:
        raise PhotoError("there is no such file") from None
    except IsADirectoryError:
        raise PhotoError("it is a folder, not an image file") from None
    except PermissionError:
        raise PhotoError("permission denied") from None
    except UnidentifiedImageError:
        raise PhotoError(_why_unknown(path)) from None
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
