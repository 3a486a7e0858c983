"""Without the CPU fallback, whole models agree with the CPU in their outputs and gradients."""

import importlib

import pytest
import torch
from torch import nn
from torch.nn import functional

import generate
import hub
from benchmarks.pytorch import resnet18
from tests.support.modules import assert_near, check_step, moved, twins

pytestmark = [pytest.mark.host, pytest.mark.usefixtures("without_fallback")]
SMALL = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}


@pytest.fixture
def transformers():
    """Slow to import, and every environment collects this file."""
    return importlib.import_module("transformers")


def test_resnet18():
    check_step(resnet18(width=4), torch.randn(4, 3, 64, 64), tolerance=1e-3)


def test_a_mobilenet_block():
    block = nn.Sequential(
        nn.Conv2d(4, 16, 1),
        nn.BatchNorm2d(16),
        nn.ReLU6(True),
        nn.Conv2d(16, 16, 3, 2, 1, groups=16),
        nn.BatchNorm2d(16),
        nn.Hardswish(True),
        nn.AdaptiveAvgPool2d(1),
        nn.Conv2d(16, 4, 1),
        nn.Hardsigmoid(),
    )
    check_step(block, torch.randn(4, 4, 16, 16))


class UNet3d(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv3d(1, 4, 3, padding=1), nn.InstanceNorm3d(4, affine=True), nn.PReLU())
        self.bottom = nn.Sequential(nn.MaxPool3d(2), nn.Conv3d(4, 4, 3, padding=1), nn.GroupNorm(2, 4))
        self.up, self.head = nn.ConvTranspose3d(4, 4, 2, 2), nn.Conv3d(12, 3, 1)

    def forward(self, x, labels):
        coarse = self.bottom(skip := self.down(x))
        parts = skip, self.up(coarse), functional.interpolate(coarse, scale_factor=2, mode="trilinear")
        logits = self.head(torch.cat(parts, 1))
        return logits, functional.cross_entropy(logits, labels)


def test_a_3d_unet():
    check_step(UNet3d(), torch.randn(2, 1, 8, 8, 8), torch.randint(3, (2, 8, 8, 8)))


def test_bert(transformers):
    tokens, mask = torch.randint(99, (2, 12)), torch.arange(12) < torch.tensor([[12], [9]])
    check_step(
        transformers.BertForMaskedLM(transformers.BertConfig(**SMALL)).eval(), tokens, mask.long(), labels=tokens
    )


def test_wav2vec2_with_its_ctc_loss(transformers):
    config = transformers.Wav2Vec2Config(
        **SMALL,
        conv_dim=(16, 16),
        conv_stride=(5, 2),
        conv_kernel=(10, 3),
        num_conv_pos_embeddings=16,
        num_conv_pos_embedding_groups=2,
    )
    check_step(transformers.Wav2Vec2ForCTC(config).eval(), torch.randn(2, 600), labels=torch.randint(1, 99, (2, 5)))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers(kind):
    check_step(kind(5, 7, 2, bidirectional=True), torch.randn(4, 3, 5))


def test_the_encoders_path_for_inference():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 48, batch_first=True), 2).eval()
    padding = torch.arange(12) >= torch.tensor([[12], [9]])
    with torch.no_grad():
        pairs = zip(twins(encoder), moved((torch.randn(2, 12, 32), None, padding)), strict=True)
        assert_near(*(model(*inputs)[:, :9] for model, inputs in pairs))


@pytest.mark.model
def test_gpt2_generates_the_cpus_tokens(transformers):
    model = transformers.GPT2LMHeadModel.from_pretrained(hub.download(generate.DEFAULT, generate.FILES))
    prompt, options = torch.tensor([[32, 1790, 2106, 286]]), {"max_new_tokens": 10, "pad_token_id": 0}
    expected = model.generate(prompt, **options)
    assert model.to("ruda").generate(prompt.to("ruda"), **options).tolist() == expected.tolist()
