"""Moving a schedule-free optimizer's parameters between the weights to train and those to evaluate.

The weights to train lie a share betas[0] of the way from `z` to those to evaluate. That relation
cannot be inverted exactly, so in evaluation mode the state keeps a copy of the first.
"""

import collections
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from .._options.groups import Group
from .._options.tables import Tables
from .._runtime import interrupts
from .._state import formats, masters
from .._tensors import shards
from . import averages
from .core import Core

MODE, BACKUP = "train_mode", "train_weights"


def to_evaluation(core: Core, tables: Tables) -> None:
    if not tables.groups[0][MODE]:
        return
    started = _check(core, tables, "eval")
    # If memory runs out here, nothing has changed.
    backups = [
        averages.backup_of(p, shards.local_part(tables.state[p]["z"]).device) for p, _ in started
    ]
    with interrupts.deferred():
        for (param, _), backup in zip(started, backups, strict=True):
            tables.state[param][BACKUP] = shards.spread_like(param, backup)
        _set_mode(tables, False)
        averages.overwrite(
            [p for p, _ in started], (_to_evaluate(tables, *each) for each in started)
        )


def to_training(core: Core, tables: Tables) -> None:
    if tables.groups[0][MODE]:
        return
    started = _check(core, tables, "train")
    with interrupts.deferred():
        averages.overwrite([p for p, _ in started], (_to_train(tables, *each) for each in started))
        for param, _ in started:
            tables.state[param].pop(BACKUP, None)
        _set_mode(tables, True)


def _set_mode(tables: Tables, trains: bool) -> None:
    for group in tables.groups:
        group[MODE] = trains


def _check(core: Core, tables: Tables, caller: str) -> list[tuple[Tensor, Group]]:
    """Returns the parameters that have had an update. The others are the same in both modes."""
    core.check_access(caller)
    started = list(_started(tables))
    averages.check_reach(core, [param for param, _ in started], f"{caller}()")
    return started


def _started(tables: Tables) -> Iterator[tuple[Tensor, Group]]:
    """It waits for each GPU once."""
    by_device = collections.defaultdict(list)
    for group in tables.groups:
        for param in group["params"]:
            if "z" in (entry := tables.state.get(param, {})):
                count = torch.as_tensor(entry["step"]).reshape(())
                by_device[count.device].append((count, (param, group)))
    for pairs in by_device.values():
        counts, members = zip(*pairs, strict=True)
        yield from itertools.compress(members, torch.stack(counts).tolist())


def _z_of(tables: Tables, param: Tensor) -> Tensor:
    return shards.own_part(tables.state[param]["z"], param)


def _to_evaluate(tables: Tables, param: Tensor, group: Group) -> Tensor:
    """From the backup, and with any master's further bits."""
    entry = tables.state[param]
    backup = shards.own_part(entry[BACKUP], param).to(param.dtype)
    master = next((entry[key] for key in formats.MASTER_KEYS if key in entry), None)
    exact = masters.read(backup, None if master is None else shards.own_part(master, param))
    return _towards(exact, _z_of(tables, param), 1 - 1 / float(group["betas"][0])).to(param.dtype)


def _to_train(tables: Tables, param: Tensor, group: Group) -> Tensor:
    """The backup, wherever nobody has given the parameter other weights in the meantime."""
    z = _z_of(tables, param)
    held = shards.local_part(param).detach().to(z.device)
    inverted = _towards(held.to(z.dtype), z, 1 - float(group["betas"][0])).to(param.dtype)
    if BACKUP not in tables.state[param]:
        return inverted
    backup = shards.own_part(tables.state[param][BACKUP], param).to(held)
    is_untouched = (held == _to_evaluate(tables, param, group).to(z.device)) | (held == backup)
    return torch.where(is_untouched, backup, inverted)


def _towards(weights: Tensor, z: Tensor, share: float) -> Tensor:
    """With one rounding for each operation, so that all devices agree. A mask's infinity stays."""
    weights = weights.to(z.device)
    return torch.where(weights.isinf(), weights, weights + (z - weights) * share)
