import copy

import numpy as np
import pytest
import torch

pytestmark = pytest.mark.host
SAMPLING = dict(batch_size=2, num_inference_steps=2, output_type="np")


@pytest.fixture
def unet(diffusers):
    blocks = dict(down_block_types=["DownBlock2D"], up_block_types=["UpBlock2D"], block_out_channels=[8])
    blocks |= dict(layers_per_block=1, add_attention=False)
    return diffusers.UNet2DModel(sample_size=8, in_channels=8, out_channels=8, norm_num_groups=2, **blocks)


def test_the_training_tutorial_has_the_cpus_losses(diffusers, accelerate, unet):
    images, noise, steps = torch.rand(2, 8, 8, 8), torch.randn(2, 8, 8, 8), torch.tensor([10, 700])
    scheduler = diffusers.DDPMScheduler()

    def losses(cpu):
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        accelerator, model = accelerate.Accelerator(cpu=cpu), copy.deepcopy(unet)
        batches = torch.utils.data.DataLoader([(images, noise, steps)] * 3, batch_size=None)
        model, optimizer, batches = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), batches)
        assert model.device.type == ("cpu" if cpu else "ruda")
        for clean, added, timesteps in batches:
            with accelerator.accumulate(model):
                predicted = model(scheduler.add_noise(clean, added, timesteps), timesteps).sample
                accelerator.backward(loss := torch.nn.functional.mse_loss(predicted, added))
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
            yield loss.item()

    assert list(losses(cpu=False)) == pytest.approx(list(losses(cpu=True)), rel=1e-4)


@pytest.mark.parametrize("placement", ["to", "ruda", "balanced", "enable_model_cpu_offload"])
def test_a_pipeline_draws_the_cpus_images(placement, diffusers, unet):
    on_cpu = diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler())
    on_cpu.save_pretrained("pipeline")
    options = {"device_map": placement} if placement in ("ruda", "balanced") else {}
    pipeline, seen = diffusers.DiffusionPipeline.from_pretrained("pipeline", **options), set()
    if not options:
        getattr(pipeline, placement)(*["ruda"] * (placement == "to"))
    pipeline.unet.conv_out.register_forward_hook(lambda module, inputs, y: seen.add(y.device.type))
    got, expected = (p(generator=torch.Generator().manual_seed(0), **SAMPLING).images for p in (pipeline, on_cpu))
    assert seen == {"ruda"}
    np.testing.assert_allclose(got, expected, atol=1e-3)


@pytest.mark.parametrize("shimmed", [True, False])
def test_loading_allocates_no_buffer_of_the_whole_models_size(shimmed, unet, unshim, largest_empty):
    if not shimmed:
        unshim("diffusers.models.modeling_utils._caching_allocator_warmup")
    unet.save_pretrained("unet")
    sizes = [p.nbytes for p in unet.from_pretrained("unet", device_map="ruda").parameters()]
    assert (largest_empty() <= max(sizes)) == shimmed


def test_cuda_stays_the_default(diffusers, with_cuda, unshim):
    assert diffusers.utils.torch_utils.get_device() == "cuda"
    unshim("diffusers.utils.torch_utils.TorchDeviceBackend._detect_device_type")
    assert diffusers.utils.torch_utils.get_device() == "ruda"
