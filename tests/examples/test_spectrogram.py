import struct

import numpy as np
import pyopencl as cl
import pyopencl.array
import pytest
from PIL import Image

import ruda.kernels as rk
import spectrogram

pytestmark = [pytest.mark.host, pytest.mark.opencl]
RATE = 8000
# Bins 16 and 40 of a window of 128.
TONES = 0.5 * np.sin(2 * np.pi * np.outer(np.arange(2000), [1000, 2500]) / RATE)


def wav(signal, bits=16, code=1, before_data=b""):
    """The bytes of a file with the samples `[time, channels]`. `code` is 1 for integers and 3 for floats."""
    width, channels = bits // 8, signal.shape[1]
    if code == 3:
        data = signal.astype(f"<f{width}").tobytes()
    else:
        levels = np.rint(signal * 2 ** (bits - 1) + 128 * (bits == 8)).astype("<i8", order="C")
        data = levels.view(np.uint8).reshape(-1, 8)[:, :width].tobytes()
    form = struct.pack("<IHHIIHH", 16, code, channels, RATE, RATE * channels * width, channels * width, bits)
    body = b"WAVEfmt " + form + before_data + b"data" + struct.pack("<I", len(data)) + data
    return b"RIFF" + struct.pack("<I", len(body)) + body


@pytest.fixture
def sound(tmp_path):
    return tmp_path / "a sound.wav"


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize(("bits", "code"), [(8, 1), (16, 1), (24, 1), (32, 1), (32, 3), (64, 3)])
def test_every_kind_of_sample_is_read_to_scale(bits, code, channels, sound):
    sound.write_bytes(wav(TONES[:, :channels], bits, code, before_data=b"bext\x04\0\0\0note"))
    rate, signal = spectrogram.read(sound)
    assert rate == RATE
    np.testing.assert_allclose(signal, TONES.T[:channels], rtol=0, atol=max(2.0**-bits, 1e-7))


def test_a_recording_from_a_pipe_has_no_sizes(sound):
    whole = wav(TONES)
    sound.write_bytes(whole[:4] + b"\xff" * 4 + whole[8:40] + b"\xff" * 4 + whole[44:])
    assert spectrogram.read(sound)[1].shape == (2, 2000)


def test_the_levels_are_numpys_and_stay_on_the_callers_queue(runtime, rng, monkeypatch):
    signal = (TONES.T + 0.01 * rng.standard_normal((2, 2000))).astype(np.float32, order="C")
    frames = np.lib.stride_tricks.sliding_window_view(signal, 128, axis=1)[:, ::64]
    power = (abs(np.fft.rfft(frames * np.hanning(129)[:-1])) ** 2).reshape(2, 10, 3, 65).mean((0, 2))
    expected = np.clip(255 + 25.5 * np.log10(power / power.max()), 0, 255).T[::-1]

    queue = cl.CommandQueue(runtime.queue.context)
    monkeypatch.setattr(rk.Runtime, "_download", lambda *_: pytest.fail("something was copied to the host"))
    pixels = spectrogram.spectrogram(cl.array.to_device(queue, signal), 128, 10)
    assert pixels.queue == queue
    np.testing.assert_allclose(pixels.get(), expected, atol=0.51)


@pytest.mark.parametrize(("signal", "bins"), [(TONES, [16, 40]), (0 * TONES, [])], ids=["tones", "silence"])
def test_the_picture_shows_the_tones_of_both_channels(signal, bins, sound, capsys):
    sound.write_bytes(wav(signal))
    assert spectrogram.main([str(sound), "--window", "128", "--width", "10"]) == 0
    assert "10 × 65, 0.25 s, 0 to 4000 Hz" in capsys.readouterr().out
    with Image.open(sound.with_suffix(".png")) as picture:
        assert np.flatnonzero(np.asarray(picture)[::-1].min(1) > 250).tolist() == bins


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "the file is empty"),
        (b"ID3\x04 this is an MP3", "not a WAV file"),
        (wav(TONES)[:30], "truncated"),
        (wav(TONES)[:-101], "truncated: its header promises 8044 bytes, but it has 7943"),
        (wav(TONES[:0]), "no samples"),
        (wav(TONES[:100]), "100 samples, fewer than one window of 1024"),
        (wav(TONES, 8, code=7), "not plain integer or float samples"),
        (wav(TONES * np.nan, 32, code=3), "NaN"),
        (b"RIFF\x04\0\0\0WAVE", "header is damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_drawn_is_refused_with_the_cause(content, cause, sound, capsys):
    if content is not None:
        sound.write_bytes(content)
    assert spectrogram.main([str(sound)]) == 1
    assert cause in capsys.readouterr().err
    assert not sound.with_suffix(".png").exists()


@pytest.mark.parametrize(("name", "is_named"), [("b.flac", True), ("cover.png", True), ("a sound.png", False)])
def test_a_file_is_not_overwritten_unasked(name, is_named, sound, capsys):
    sound.write_bytes(wav(TONES))
    sound.with_name(name).write_text("precious")
    with pytest.raises(SystemExit, match="2"):
        spectrogram.main([str(sound), *[str(sound.with_name(name))] * is_named])
    assert name in capsys.readouterr().err
    assert sound.with_name(name).read_text() == "precious"


def test_a_picture_is_overwritten_on_request_but_never_the_sound(sound):
    sound.write_bytes(wav(TONES))
    picture, options = sound.with_suffix(".png"), ["--window", "128", "--width", "10", "--overwrite"]
    picture.write_text("old")
    assert spectrogram.main([str(sound), *options]) == 0
    assert picture.read_bytes().startswith(b"\x89PNG")
    picture.unlink()
    picture.hardlink_to(sound)
    with pytest.raises(SystemExit, match="2"):
        spectrogram.main([str(sound), *options])
    assert sound.read_bytes() == wav(TONES)
