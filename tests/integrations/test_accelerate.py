"""A plain loop under accelerate, whose wrapper stands between the user and the optimizer."""

import math

import pytest
import torch

accelerate = pytest.importorskip("accelerate")

import fused_optim

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("fresh_accelerate")]


@pytest.mark.parametrize("scaler", [None, fused_optim.GradScaler, torch.amp.GradScaler])
def test_a_skipped_step_holds_the_schedule_and_the_wrapper_has_the_norm(device, scaler):
    accelerator, model = accelerate.Accelerator(cpu=device == "cpu"), torch.nn.Linear(1, 1)
    accelerator.scaler = scaler and scaler(device, init_scale=4.0)
    optimizer = fused_optim.FusedSGD(model.parameters(), 1.0, skip_nonfinite=True)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    model, optimizer, schedule = accelerator.prepare(model, optimizer, schedule)
    seen = []
    for factor in (3.0, math.inf, 2.0):
        accelerator.backward(factor * model.weight.sum())
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        seen.append((optimizer.step_was_skipped, *schedule.get_last_lr()))
    assert seen == [(False, 0.5), (True, 0.5), (False, 0.25)]
    assert (optimizer.grad_norm, optimizer.step_skipped) == (2.0, False)


def test_the_wrapper_forgets_a_skip_when_skipping_is_turned_off():
    model = torch.nn.Linear(1, 1)
    ours = fused_optim.FusedSGD(model.parameters(), skip_nonfinite=True)
    wrapper, seen = accelerate.Accelerator(cpu=True).prepare(ours), []
    for gradient in (math.inf, 1.0):
        model.bias.grad = torch.tensor([gradient])
        wrapper.step()
        seen.append(wrapper.step_was_skipped)
        ours.skip_nonfinite = False
    assert seen == [True, False]


def test_a_diffusers_loop_with_a_converted_optimizer_follows_torchs_and_resumes(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    noises, results = torch.randn(8, 2, 3, 8, 8, dtype=torch.float64), []
    for converts in (False, True):
        torch.manual_seed(0)
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        unet = diffusers.UNet2DModel(block_out_channels=[32], layers_per_block=1, **blocks).double()
        optimizer = torch.optim.AdamW(unet.parameters(), lr=1e-3)
        if converts:
            optimizer = fused_optim.convert(optimizer, max_grad_norm=0.1, skip_nonfinite=True)
        schedule = diffusers.get_scheduler("cosine", optimizer, None, 0, 4)
        unet, optimizer, schedule = accelerator.prepare(unet, optimizer, schedule)
        for at, noise in enumerate(noises):
            if converts and at == 4:
                accelerator.save_state(tmp_path)
                optimizer.state.clear()
                accelerator.load_state(tmp_path)
            with accelerator.accumulate(unet):
                accelerator.backward(torch.nn.functional.mse_loss(unet(noise, 10).sample, noise))
                if accelerator.sync_gradients and not converts:
                    accelerator.clip_grad_norm_(unet.parameters(), 0.1)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
        results.append(unet.state_dict())
    torch.testing.assert_close(*results)
