"""What users stored under the defaults of release 0.2.0, kept in release-0.2.0/.

Never change or delete a file there. Release 0.2.0 wrote them, from the tests directory, with:
PYTHONPATH=support python -m checkpoints.earlier_defaults
"""

import copy
import functools
import pickle
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import fused_optim
from checkpoints.sharded import known_values, train

FOLDER = Path(__file__).with_name("release-0.2.0")
SAVED_STEPS = 3


def over_parameters(cls, **usual):
    return lambda model, **options: cls(model.parameters(), lr=0.01, **usual, **options)


def muon(model, groups=fused_optim.muon_groups, **options):
    return fused_optim.FusedMuon(groups(model), lr=0.02, ns_steps=0, **options)


RECIPES = {
    "adamw": over_parameters(fused_optim.FusedAdamW),
    "adafactor": over_parameters(fused_optim.FusedAdafactor),
    "offloaded-adafactor": over_parameters(fused_optim.FusedAdafactor, offload="state"),
    "lion": over_parameters(fused_optim.FusedLion, seed=5, ema_decay=0.5),
    "stable-adamw": over_parameters(fused_optim.extras.StableAdamW),
    "muon": muon,
}


def untrained():
    depthwise = functools.partial(nn.Conv1d, 4, 4, 3, groups=4)
    layers = [nn.Embedding(6, 4), nn.Linear(4, 4), depthwise(), nn.LayerNorm(4), nn.Linear(4, 6)]
    model = nn.Sequential(*layers).bfloat16()
    for param in model.parameters():
        param.data.copy_(known_values(param, 0))
    return model


def write(name, make):
    optimizer = make(model := untrained())
    train(model, optimizer, range(SAVED_STEPS))
    fixture = {
        "model": copy.deepcopy(model.state_dict()),
        "state dict": copy.deepcopy(optimizer.state_dict()),
        "pickle": pickle.dumps((model, optimizer)),
        "plain state": optimizer.torch_state_dict()["state"],
        "masters": [optimizer.master_weight(param) for param in model.parameters()],
    }
    # The folder's metadata records this path, so it is a relative one.
    folder = (FOLDER / name).relative_to(Path.cwd())
    dcp.save({"optimizer": get_optimizer_state_dict(model, optimizer)}, checkpoint_id=folder)
    train(model, optimizer, [SAVED_STEPS])
    torch.save({**fixture, "next model": model.state_dict()}, FOLDER / f"{name}.pt")


def write_unstarted_average():
    """The state was made before the weights were set, so its average is stale and unused."""
    weight = torch.zeros(3, requires_grad=True)
    optimizer = fused_optim.FusedSGD([weight], lr=1.0, ema_decay=0.5)
    optimizer.init_state()
    weight.data.fill_(8)
    fixture = {"state dict": optimizer.state_dict(), "pickle": pickle.dumps(optimizer)}
    torch.save(fixture, FOLDER / "unstarted-average.pt")


if __name__ == "__main__" and not FOLDER.exists():
    FOLDER.mkdir()
    for name, make in RECIPES.items():
        write(name, make)
    write_unstarted_average()
