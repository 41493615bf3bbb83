"""Writes the fixture of each format that has none. Never change or delete one that exists.

Run it from the tests directory: PYTHONPATH=support python -m checkpoints.add
"""

import copy
from pathlib import Path

import torch

from harness import ADAMW, LAMB, MOMENTUM, parameters, step_together

FIXTURES = {
    "adamw-plain": (ADAMW, torch.float32, 40, {}),
    "sgd-plain": (MOMENTUM, torch.float32, 40, {}),
    "lamb-plain": (LAMB, torch.float32, 40, {"weight_decay": 0.0, "max_grad_norm": None}),
    "low16v1": (ADAMW, torch.bfloat16, 40, {"master_weights": True}),
    "fp32v1": (ADAMW, torch.float16, 40, {"master_weights": True}),
    "bf16v1": (ADAMW, torch.float32, 40, {"state_dtype": "bfloat16"}),
    "philoxv1": (ADAMW, torch.bfloat16, 40, {"stochastic_rounding": True, "seed": 9}),
    "q8v1": (ADAMW, torch.bfloat16, 4100, {"master_weights": True, "state_dtype": "int8"}),
    "q4v1": (ADAMW, torch.bfloat16, 4101, {"master_weights": True, "state_dtype": "int4"}),
    "q4clv1": (ADAMW, torch.float32, (15, 32, 3, 3), {"state_dtype": "int4"}),
    "average-fp32v1": (ADAMW, torch.bfloat16, 40, {"master_weights": True, "ema_decay": 0.75}),
    "average-countv1": (ADAMW, torch.float32, 40, {"ema_decay": 0.75, "ema_warmup": True}),
    "q8clv1": (ADAMW, torch.float32, (13, 35, 3, 3), {"state_dtype": "int8"}),
}


def make(kind, dtype, size, options):
    torch.manual_seed(0)
    [param] = parameters("cpu", dtype, [size])
    if param.ndim == 4:
        param.data = param.data.contiguous(memory_format=torch.channels_last)
    optimizer = kind([param], **options)
    step_together(optimizer, steps=3)
    fixture = {
        "kind": kind.name,
        "options": options,
        "weights": param.detach().clone(),
        "optimizer": copy.deepcopy(optimizer.state_dict()),
        "plain state": optimizer.torch_state_dict()["state"],
        "master": optimizer.master_weight(param),
    }
    param.grad = param.detach().flip(0)
    optimizer.step()
    return {**fixture, "next weights": param.detach()}


if __name__ == "__main__":
    for name, recipe in FIXTURES.items():
        if not (file := Path(__file__).with_name(f"{name}.pt")).exists():
            torch.save(make(*recipe), file)
