import functools
import json

import numpy as np
import pytest
import torch
from PIL import Image

import checkpoint
import hub
import photos
import resnet
from ruda.kernels import asarray
from tests.support.processes import example

pytestmark = pytest.mark.host


classify = functools.partial(example, "classify")


def relative_error(folder, pixels):
    import transformers  # Slow to import, and every environment collects this file.

    peer = transformers.ResNetForImageClassification.from_pretrained(folder).double().eval()
    with torch.inference_mode():
        expected = peer(torch.from_numpy(pixels).double()).logits.numpy()
    logits = resnet.ResNet(checkpoint.load(folder).layers)(asarray(pixels)).numpy()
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
