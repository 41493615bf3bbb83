"""The torch.distributed.checkpoint folder in sharded-low16v1/, and the run that wrote it.

Never change or delete that folder. It was written from the tests directory by:
torchrun --nproc-per-node=2 -m checkpoints.sharded
"""

from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from fused_optim import FusedAdamW

FOLDER = Path(__file__).with_name("sharded-low16v1")
SAVED_STEPS = 3


def untrained(is_sharded):
    """On two ranks, the first layer's shards are uneven and one of the second's is empty."""
    model = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Linear(5, 1)).bfloat16()
    for param in model.parameters():
        param.data.copy_(known_values(param, 0))
    model = fully_shard(model) if is_sharded else model
    return model, FusedAdamW(model.parameters(), lr=0.01, master_weights=True)


def known_values(param, step):
    return ((torch.arange(param.numel()) * (7 + step) % 11 - 4.5) / 8).view(param.shape).bfloat16()


def train(model, optimizer, steps):
    for step in steps:
        for param in model.parameters():
            grad = known_values(param, step + 1)
            if isinstance(param, DTensor):
                grad = distribute_tensor(grad, param.device_mesh, param.placements)
            param.grad = grad
        optimizer.step()
        optimizer.zero_grad()


def contents_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def resume(model, optimizer):
    dcp.load(loaded := contents_of(model, optimizer), checkpoint_id=FOLDER)
    set_state_dict(
        model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
    )


if __name__ == "__main__" and not FOLDER.exists():
    torch.distributed.init_process_group("gloo")
    model, optimizer = untrained(is_sharded=True)
    train(model, optimizer, range(SAVED_STEPS))
    # The folder's metadata records this path, so it is a relative one.
    dcp.save(contents_of(model, optimizer), checkpoint_id=FOLDER.relative_to(Path.cwd()))
    torch.distributed.destroy_process_group()
