"""The optimizers whose pickles are kept in pickles/, and the writer of those that are missing.

Never change or delete a pickle that exists. From the tests directory:
PYTHONPATH=support python -m checkpoints.whole_objects
"""

import functools
import pickle
from pathlib import Path

import torch

import fused_optim
import rules
from fused_optim.compat import apex, colossalai, deepspeed

FOLDER = Path(__file__).with_name("pickles")


def muon(params):
    groups = [{"params": params[:1]}, {"params": params[1:], "use_muon": False}]
    return fused_optim.FusedMuon(groups, lr=0.02, ns_steps=0, master_weights=True)


def having(cls, **options):
    return functools.partial(cls, lr=0.05, **options)


# The options differ from the defaults, so that a loader which lost one would step otherwise.
RECIPES = {
    "FusedAdam": having(fused_optim.FusedAdam, amsgrad=True, master_weights=True),
    "FusedAdamW": having(fused_optim.FusedAdamW, stochastic_rounding=True, max_grad_norm=0.5),
    "CPUAdam": having(fused_optim.CPUAdam, offload_compute="gpu", state_dtype="bfloat16"),
    "CPUAdamW": having(fused_optim.CPUAdamW, state_dir="/tmp", num_threads=3),
    "HybridAdam": having(fused_optim.HybridAdam, gpu_state_bytes=99, skip_nonfinite=True),
    "FusedSGD": having(fused_optim.FusedSGD, momentum=0.9, nesterov=True, master_weights=True),
    "FusedLAMB": having(fused_optim.FusedLAMB, use_nvlamb=True, master_weights=True),
    "FusedLion": having(fused_optim.FusedLion, maximize=True, stochastic_rounding=True, seed=7),
    "FusedAdagrad": having(fused_optim.FusedAdagrad, lr_decay=0.5, master_weights=True),
    "FusedMuon": muon,
    "FusedAdafactor": having(fused_optim.FusedAdafactor, d=1.5, master_weights=True, ema_decay=0.5),
    "rule": having(rules.AdamW, state_dtype=torch.bfloat16, master_weights=True),
    "apex.FusedAdam": having(apex.FusedAdam, capturable=True, set_grad_none=False),
    "apex.FusedLAMB": having(apex.FusedLAMB, max_grad_norm=0.25),
    "apex.FusedSGD": having(apex.FusedSGD, momentum=0.5, wd_after_momentum=True, weight_decay=0.5),
    "apex.FusedAdagrad": having(apex.FusedAdagrad, weight_decay=0.5, adagrad_w_mode=True),
    "colossalai.FusedAdam": having(colossalai.FusedAdam, bias_correction=False),
    "colossalai.FusedSGD": having(colossalai.FusedSGD, momentum=0.5),
    "colossalai.CPUAdam": having(colossalai.CPUAdam, adamw_mode=False, weight_decay=0.5),
    "colossalai.HybridAdam": having(colossalai.HybridAdam),
    "deepspeed.FusedAdam": having(deepspeed.FusedAdam),
    "deepspeed.DeepSpeedCPUAdam": having(deepspeed.DeepSpeedCPUAdam, fp32_optimizer_states=False),
    "deepspeed.FusedLamb": having(deepspeed.FusedLamb, max_coeff=0.5),
    "deepspeed.FusedLion": having(deepspeed.FusedLion, set_grad_none=False),
    "deepspeed.DeepSpeedCPULion": having(deepspeed.DeepSpeedCPULion, fp32_optimizer_states=False),
    "deepspeed.DeepSpeedCPUAdagrad": having(deepspeed.DeepSpeedCPUAdagrad, eps=0.5),
}


def params_in(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def go_on(optimizer, params):
    """Takes two steps on gradients that need no random numbers, and returns the weights."""
    for _ in range(2):
        for param in params:
            param.grad = param.detach().flip(0) - 0.25
        optimizer.step()
        optimizer.zero_grad()
    return [param.detach().clone() for param in params]


def optimizer_fixture(make):
    """The last parameter gets its state, and its random id, only after the pickle is loaded."""
    torch.manual_seed(0)
    params = [torch.randn(shape).bfloat16().requires_grad_() for shape in [(4, 6), (5,), (3,)]]
    go_on(optimizer := make(params), params[:-1])
    return {"pickle": pickle.dumps(optimizer), "next weights": go_on(optimizer, params)}


def scaled_step(scaler, factor):
    weight = torch.ones(2, requires_grad=True)
    scaler.scale(weight.sum() * factor).backward()
    scaler.step(fused_optim.FusedSGD([weight], lr=0.25))
    scaler.update()
    return weight.detach()


def scaler_fixture():
    scaler = fused_optim.GradScaler("cpu", init_scale=64.0, growth_interval=2)
    scaled_step(scaler, float("inf"))
    scaled_step(scaler, 1.0)
    return {"pickle": pickle.dumps(scaler)}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    makers = {name: functools.partial(optimizer_fixture, make) for name, make in RECIPES.items()}
    for name, make in {**makers, "GradScaler": scaler_fixture}.items():
        if not (file := FOLDER / f"{name}.pt").exists():
            torch.save(make(), file)
