"""The torch.distributed.checkpoint folder in unsharded-q8v1/, and the run that wrote it.

Never change or delete that folder. Release 0.1.0 wrote it from the tests directory by:
python -m checkpoints.channels_last
"""

from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

from fused_optim import FusedAdamW

FOLDER = Path(__file__).with_name("unsharded-q8v1")


def untrained():
    layers = [torch.nn.Conv2d(32, 16, 3, bias=False), torch.nn.Linear(64, 64, bias=False)]
    model = torch.nn.Sequential(*layers).to(memory_format=torch.channels_last)
    return model, FusedAdamW(model.parameters(), state_dtype=torch.int8)


if __name__ == "__main__" and not FOLDER.exists():
    torch.manual_seed(0)
    model, optimizer = untrained()
    for param in model.parameters():
        param.grad = torch.randn_like(param)
    optimizer.step()
    plain = optimizer.torch_state_dict()["state"]
    contents = {"optimizer": get_optimizer_state_dict(model, optimizer), "plain": plain}
    # The folder's metadata records this path, so it is a relative one.
    dcp.save(contents, checkpoint_id=FOLDER.relative_to(Path.cwd()))
