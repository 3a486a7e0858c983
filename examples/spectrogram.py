"""Draw the spectrogram of a WAV file: time from left to right, and frequency from the bottom up.

The samples go into a PyOpenCL array on this program's own queue, and only the finished pixels come back.
"""

import argparse
import io
import os
import struct
import sys
import warnings
from pathlib import Path

import numpy as np
import pyopencl as cl
import pyopencl.array
from numpy.typing import NDArray

import ruda.kernels as rk
from ruda import fft, prim
from ruda.core import RudaError
from ruda.kernels.dsl import Value

try:
    from PIL import Image
    from scipy.io import wavfile
except ModuleNotFoundError as error:
    sys.exit(f'spectrogram: {error.name} is missing; run pip install ".[examples]" in ruda\'s source folder')

DECIBELS = 100
_POINTS_AT_ONCE = 2**22
_COLOURS = np.array([(0, 0, 0), (60, 15, 110), (185, 55, 110), (250, 140, 50), (255, 255, 200)])
# What a program writes for the size when it sends a recording down a pipe.
_UNKNOWN_SIZE = b"\xff\xff\xff\xff"


class SoundError(Exception):
    """A file cannot be drawn. The message names the cause."""


def _decode(raw: bytes) -> tuple[int, NDArray[np.generic]]:
    if not raw:
        raise SoundError("the file is empty")
    if raw[:4] not in (b"RIFF", b"RIFX", b"RF64") or not b"WAVE".startswith(raw[8:12]):
        raise SoundError("it is not a WAV file; convert it to one")
    promised = 8 + int.from_bytes(raw[4:8], "big" if raw[:4] == b"RIFX" else "little")
    # Some programs count a last byte of padding that they do not write.
    if raw[4:8] != _UNKNOWN_SIZE and len(raw) + 1 < promised:
        raise SoundError(f"it is truncated: its header promises {promised} bytes, but it has {len(raw)}")
    try:
        with warnings.catch_warnings(action="ignore", category=wavfile.WavFileWarning):
            rate, samples = wavfile.read(io.BytesIO(raw))
    except ValueError as error:
        raise SoundError(f"it is damaged, or is not plain integer or float samples ({error})") from None
    except (struct.error, ArithmeticError, TypeError, UnboundLocalError):
        raise SoundError("its header is damaged or incomplete") from None
    return rate, samples


def read(path: Path) -> tuple[int, NDArray[np.float32]]:
    """The sample rate, and the samples `[channels, time]`, with full scale at 1."""
    try:
        rate, samples = _decode(path.read_bytes())
    except OSError as error:
        raise SoundError(error.strerror) from None
    if not samples.size:
        raise SoundError("it has no samples")
    signal = samples.reshape(len(samples), -1).T.astype(np.float32, order="C")
    if samples.dtype.kind != "f":
        signal /= 2.0 ** (8 * samples.itemsize - 1)
        signal -= samples.dtype.kind == "u"
    if not np.isfinite(signal).all():
        raise SoundError("some of its samples are NaN or infinite")
    return rate, signal


@prim.elementwise
def _power(real: Value, imag: Value) -> Value:
    return real * real + imag * imag


def spectrogram(signal: cl.array.Array, window: int, width: int) -> cl.array.Array:
    """Levels `[window // 2 + 1, columns]`, from 0 to 255 for the loudest, on the queue of `signal`.

    Frames overlap by half. A column is the mean power of all channels, over as many frames as keep within `width`.
    """
    samples, hop = rk.asarray(signal), window // 2
    channels, length = samples.shape
    if length < window:
        raise SoundError(f"it has {length} samples, fewer than one window of {window}; pass a smaller --window")
    frames = (length - window) // hop + 1
    merged = -(-frames // width)
    columns = frames // merged
    framed = samples.as_strided((columns, channels, merged, window), (merged * hop, length, hop, 1))
    hann = prim.sin(rk.arange(window, dtype=np.float32, runtime=samples.runtime) * (np.pi / window)) ** 2
    power = rk.empty((columns, window // 2 + 1), runtime=samples.runtime)
    step = max(_POINTS_AT_ONCE // (channels * merged * window), 1)
    for first in range(0, columns, step):
        real, imag = fft.rfft_split(framed[first : first + step] * hann)
        power[first : first + step] = prim.mean(_power(real, imag), axis=(1, 2))
    level = 10 * prim.log10(power / prim.maximum(prim.max(power), 1e-30))
    pixels = cl.array.empty(signal.queue, power.shape[::-1], np.uint8)
    rk.asarray(pixels)[::-1] = prim.clip(255.5 + level * (255 / DECIBELS), 0, 255).swapaxes(0, 1)
    return pixels


def draw(sound: Path, picture: Path, window: int, width: int, overwrite: bool = False) -> str:
    rate, signal = read(sound)
    context = cl.Context([rk.get_runtime("opencl").queue.device])  # type: ignore[attr-defined]
    queue = cl.CommandQueue(context)
    image = Image.fromarray(spectrogram(cl.array.to_device(queue, signal), window, width).get())
    shades = np.linspace(0, len(_COLOURS) - 1, 256)
    image.putpalette(
        np.array([np.interp(shades, range(len(_COLOURS)), part) for part in _COLOURS.T], np.uint8).T.tobytes()
    )
    with picture.open("wb" if overwrite else "xb") as file:
        image.save(file, "PNG")
    return f"{picture}: {image.width} × {image.height}, {signal.shape[1] / max(rate, 1):.2f} s, 0 to {rate / 2:g} Hz"


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sound", type=Path, metavar="WAV", help="integer or float samples, in any number of channels")
    parser.add_argument("picture", type=Path, nargs="?", metavar="PNG", help="default: the WAV's name, with .png")
    parser.add_argument("--window", type=int, default=1024, metavar="N", help="samples to a frame (default: 1024)")
    parser.add_argument("--width", type=int, default=2000, metavar="N", help="the most columns (default: 2000)")
    parser.add_argument("--overwrite", action="store_true", help="replace the PNG if it exists")
    args = parser.parse_args(arguments)
    if args.window < 2 or args.width < 1:
        parser.error("--window must be at least 2, and --width at least 1")
    picture = args.picture or args.sound.parent / f"{args.sound.stem}.png"
    if picture.suffix.lower() != ".png":
        parser.error(f"it draws one sound, and {picture} would be the picture; give that a name that ends in .png")
    if os.path.exists(picture) and os.path.exists(args.sound) and picture.samefile(args.sound):
        parser.error(f"{picture} is the sound itself; give the picture another name")
    if os.path.lexists(picture) and not args.overwrite:
        parser.error(f"{picture} exists; give the picture another name, or pass --overwrite")
    try:
        print(draw(args.sound, picture, args.window, args.width, args.overwrite))
    except SoundError as error:
        print(f"spectrogram: cannot draw {args.sound}: {error}", file=sys.stderr)
    except (RudaError, OSError) as error:
        print(f"spectrogram: {error}", file=sys.stderr)
    else:
        return 0
    return 1


if __name__ == "__main__":
    sys.exit(main())
