import pytest
import torch
import torch.nn.functional as F
from one_process import Net, assert_close, assert_trains_alike, cluster, momentum
from small_models import floats

import shardwright

# diffusers computes its time steps' embedding in float32, whatever the model's dtype.
TOLERANCE = 1e-6
SIZES = {"sample_size": 8, "block_out_channels": (8, 16), "layers_per_block": 1}
SIZES |= {"in_channels": 2, "out_channels": 2, "norm_num_groups": 4, "attention_head_dim": 4}


def denoiser(conditioned):
    """A stock UNet under a module that returns its loss."""
    import diffusers

    torch.manual_seed(0)
    attention = "CrossAttn" if conditioned else "Attn"
    blocks = {
        "down_block_types": ("DownBlock2D", f"{attention}DownBlock2D"),
        "up_block_types": (f"{attention}UpBlock2D", "UpBlock2D"),
    }
    unet = (
        diffusers.UNet2DConditionModel(**SIZES, **blocks, cross_attention_dim=8)
        if conditioned
        else diffusers.UNet2DModel(**SIZES, **blocks)
    )
    return Net(lambda net, noise, *inputs: F.mse_loss(net.unet(*inputs).sample, noise), unet=unet)


def noisy_images(conditioned):
    batch = floats(4, 2, 8, 8), floats(4, 2, 8, 8), torch.randint(1000, (4,))
    return (*batch, floats(4, 3, 8)) if conditioned else batch


@pytest.mark.parametrize(
    ("conditioned", "options"),
    [
        (False, {"mode": "fsdp"}),
        (False, {"mode": "random", "seed": 0}),
        (True, {"mode": "tensor"}),
        (True, {"mode": "fsdp", "stages": 2}),
    ],
)
def test_a_unet_trains_as_one_process_and_keeps_its_config(ranks, conditioned, options):
    def work():
        model = denoiser(conditioned)
        config = dict(model.unet.config)
        batches = [noisy_images(conditioned) for _ in range(3)]
        parallel = assert_trains_alike(model, batches, tolerance=TOLERANCE, **options)
        assert dict(model.unet.config) == config
        assert len(parallel._runner.variants._entries) == 1

    ranks(2).run(work)


@pytest.mark.parametrize("foreach", [False, True])
def test_diffusers_own_ema_survives_a_checkpoint_under_another_plan(ranks, tmp_path, foreach):
    def started(**options):
        from diffusers.training_utils import EMAModel

        model = denoiser(False).double()
        example = noisy_images(False)
        parallel = options and shardwright.parallelize(model, example, cluster=cluster(), **options)
        ema = EMAModel(model.parameters(), foreach=foreach)
        return model, parallel, momentum(model.parameters()), ema

    def train(model, parallel, optimizer, ema, batches):
        for batch in batches:
            optimizer.zero_grad()
            parallel.forward_backward(batch) if parallel else model(*batch).backward()
            optimizer.step()
            ema.step(model.parameters())

    def work():
        reference, *plain = started()
        batches = [noisy_images(False) for _ in range(3)]
        train(reference, *plain, batches)
        plain[-1].copy_to(reference.parameters())

        model, parallel, optimizer, ema = started(mode="fsdp", stages=1 + foreach)
        train(model, parallel, optimizer, ema, batches[:2])
        parallel.save_checkpoint(tmp_path, optimizer, {"ema": ema.state_dict()})
        model, parallel, optimizer, ema = started(mode="fsdp", stages=2 - foreach)
        ema.load_state_dict(parallel.load_checkpoint(tmp_path, optimizer)["ema"])
        train(model, parallel, optimizer, ema, batches[2:])
        ema.copy_to(model.parameters())
        assert_close(parallel.full_state_dict(), dict(reference.state_dict()), TOLERANCE)

    ranks(2).run(work)
