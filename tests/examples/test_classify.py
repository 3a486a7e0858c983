import functools
import json

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import checkpoint
import hub
import photos
from ruda.kernels import asarray, jit
from tests.support.processes import example

pytestmark = pytest.mark.host


classify = functools.partial(example, "classify")


def relative_error(folder, pixels):
    import transformers  # Slow to import, and every environment collects this file.

    peer = transformers.ResNetForImageClassification.from_pretrained(folder).double().eval()
    with torch.inference_mode():
        expected = peer(torch.from_numpy(pixels).double()).logits.numpy()
    logits = jit(checkpoint.load(folder).model)(asarray(pixels)).numpy()
    return np.linalg.norm(logits - expected) / np.linalg.norm(expected)


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    import transformers

    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 1], num_labels=7)
    model, folder = transformers.ResNetForImageClassification(config), tmp_path_factory.mktemp("model")
    for name, tensor in model.state_dict().items():
        if "normalization" in name and tensor.ndim:
            tensor.uniform_(0.5, 1.5)
    model.save_pretrained(folder)
    return folder


def test_a_checkpoint_gives_what_transformers_does(small_model, rng):
    assert relative_error(small_model, rng.standard_normal((2, 33, 40, 3), np.float32).transpose(0, 3, 1, 2)) < 1e-5


@pytest.mark.model
def test_resnet50s_logits_are_pytorchs():
    folder = checkpoint.download()
    assert relative_error(folder, photos.to_input(photos.sample(), checkpoint.load(folder).preprocessing)) < 1e-4


@pytest.mark.model
def test_the_demo_sees_a_cat_without_pytorch(runtime):
    run = classify()
    assert run.returncode == 0, run.stderr
    labels = [line for line in run.stdout.splitlines() if "%" in line]
    assert len(labels) == 5
    assert "Egyptian cat" in labels[0] or "tabby" in labels[0]
    assert runtime.device.name in run.stdout


class TestFiles:
    def test_every_form_of_a_photo_reads_the_same(self, tmp_path):
        upright = photos.sample().convert("L")
        turned = Image.Exif()
        turned[0x0112] = 6
        forms = {
            "grey.png": (upright, {}),
            "rgba.png": (upright.convert("RGBA"), {}),
            "palette.png": (upright.convert("P"), {}),
            "deep.png": (Image.fromarray(np.asarray(upright).astype(np.uint16) * 257), {}),
            "cmyk.jpg": (upright.convert("CMYK"), {"quality": 95}),
            "turned é.jpg": (upright.rotate(90, expand=True).convert("RGB"), {"exif": turned, "quality": 95}),
        }
        for name, (image, options) in forms.items():
            image.save(tmp_path / name, **options)
            difference = np.asarray(photos.read(tmp_path / name), int) - np.asarray(upright.convert("RGB"))
            assert np.abs(difference).mean() < 2, name

    @pytest.mark.parametrize(
        ("dtype", "black", "white", "options"),
        [
            ("float32", 0, 1.02, {}),
            ("float32", -1, 1, {"byteorder": ">"}),
            ("float32", 0, 3, {"compression": "zlib"}),
            ("float32", 273, 293, {}),
            ("float32", 1, 0, {"photometric": "miniswhite"}),
            ("int16", -32768, 32767, {}),
            ("int16", -1000, 1000, {}),
            ("int8", -128, 127, {}),
            ("uint16", 0, 4095, {}),
            ("uint32", 0, 4e9, {}),
        ],
    )
    def test_a_deep_tiff_shows_the_photo_on_any_scale(self, dtype, black, white, options, tmp_path):
        grey = np.asarray(photos.sample().convert("L"), float)
        grey = (grey - grey.min()) / np.ptp(grey)
        tifffile.imwrite(tmp_path / "deep.tif", (black + grey * (white - black)).astype(dtype), **options)
        seen = np.asarray(photos.read(tmp_path / "deep.tif").convert("L"))
        assert np.abs(seen - 255 * grey).mean() < 8

    def test_hot_and_missing_pixels_do_not_set_the_scale(self, tmp_path):
        grey = np.asarray(photos.sample().convert("L"))
        samples = grey.astype(np.float32) / 255
        samples[:20], samples[0, :4] = -9999, [1e9, 1e8, np.inf, np.nan]
        tifffile.imwrite(tmp_path / "deep.tif", samples)
        np.testing.assert_array_equal(np.asarray(photos.read(tmp_path / "deep.tif").convert("L"))[20:], grey[20:])

    @pytest.mark.parametrize(
        ("samples", "options", "cause"),
        [
            (np.ones((8, 8, 3), np.float32), {"photometric": "rgb"}, "float or signed colour"),
            (np.ones((8, 8), np.int16), {"byteorder": ">", "compression": "zlib"}, "compressed big-endian"),
            (np.full((8, 8), np.nan, np.float32), {}, "NaN"),
        ],
    )
    def test_a_tiff_that_cannot_be_shown_is_refused_with_the_cause(self, samples, options, cause, tmp_path):
        tifffile.imwrite(tmp_path / "deep.tif", samples, **options)
        with pytest.raises(photos.PhotoError, match=cause):
            photos.read(tmp_path / "deep.tif")

    def test_transparency_is_white(self, tmp_path):
        Image.new("RGBA", (2, 2), (255, 0, 0, 0)).save(tmp_path / "clear.png")
        assert photos.read(tmp_path / "clear.png").getpixel((0, 0)) == (255, 255, 255)

    def test_the_input_is_the_centre_of_the_scaled_photo(self):
        photo = photos.sample()
        expected = np.asarray(photo.resize((384, 256), Image.Resampling.BICUBIC))[16:240, 80:304] / 255
        pixels = photos.to_input(photo, {"image_mean": [0.5] * 3, "image_std": [2] * 3})
        np.testing.assert_allclose(pixels[0].transpose(1, 2, 0), (expected - 0.5) / 2, atol=1.5 / 255)
        assert photos.to_input(Image.new("RGB", (1, 30000)), {}).shape == (1, 3, 224, 224)

    def test_unreadable_files_are_named_and_the_rest_classified(self, small_model, tmp_path):
        photos.sample().save(tmp_path / "cat.jpg")
        contents = {"empty.png": b"", "text.png": b"hello", "cut.jpg": (tmp_path / "cat.jpg").read_bytes()[:4000]}
        for name, data in contents.items():
            (tmp_path / name).write_bytes(data)
        run = classify("--model", small_model, *(tmp_path / name for name in (*contents, "gone.png", ".", "cat.jpg")))
        causes = ["the file is empty", "not an image", "damaged", "no such file", "a folder"]
        complaints = [line for line in run.stderr.splitlines() if "cannot read" in line]
        assert all(cause in line for cause, line in zip(causes, complaints, strict=True))
        assert (run.returncode, run.stdout.count("LABEL_")) == (1, 5)

    def test_a_bad_model_folder_is_named(self, small_model, tmp_path):
        def complaint():
            with pytest.raises(hub.CheckpointError) as caught:
                checkpoint.load(tmp_path)
            return str(caught.value)

        assert "has no config.json" in complaint()
        (tmp_path / "config.json").write_text("{")
        (tmp_path / "model.safetensors").write_bytes(b"junk")
        assert "config.json: Expecting" in complaint()
        (tmp_path / "config.json").write_text(json.dumps({"depths": [9]}))
        assert "cannot read" in complaint()
        (tmp_path / "model.safetensors").write_bytes((small_model / "model.safetensors").read_bytes())
        assert "is not a Hugging Face ResNet classifier" in complaint()

    def test_a_bad_runtime_is_one_error(self):
        run = classify(RUDA_RUNTIME="abacus")
        assert run.returncode == 1
        assert run.stderr.startswith("classify: RUDA_RUNTIME='abacus' names no usable device")
