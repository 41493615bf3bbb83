"""Reading the averaged weights, and lending them to the model."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from .._options.groups import describe_among
from .._options.tables import Tables
from .._runtime import interrupts, torch_internals
from .._runtime.entry import entry_point
from .._state import checks, formats
from .._state.counts import is_unstarted
from .._tensors import layouts, shards
from . import by_hand
from .core import Core


def ema_weight(core: Core, tables: Tables, param: Tensor) -> Tensor:
    group = core.index.group_of(param, tables.groups)
    if group is None:
        raise ValueError("ema_weight was given a tensor that this optimizer does not have")
    if (average := _average_of(tables, param)) is not None:
        local = shards.local_part(param).detach()
        copy = torch.empty_like(local, dtype=formats.plain_dtype(param)).copy_(average)
        return shards.spread_like(param, copy)
    if not core.store.precision_of(group, tables).averages:
        what = describe_among(tables.groups, param)
        raise ValueError(f"{what} has no average, because its group has no ema_decay")
    return by_hand.master_weight(core, tables, param)


@contextlib.contextmanager
def ema_weights(core: Core, tables: Tables) -> Iterator[None]:
    """The masters are never touched, so only the parameters have to be put back."""
    core.check_access("ema_weights")
    averages = _all_averages(core, tables)
    check_reach(
        core,
        [param for param, _ in averages],
        "ema_weights",
        ", or read each average with ema_weight",
    )
    backups: list[tuple[Tensor, Tensor]] = []
    try:
        with core.status.lending_averages():
            _swap_in(averages, backups)
            yield
    finally:
        overwrite([param for param, _ in backups], (weights for _, weights in backups))


def _all_averages(core: Core, tables: Tables) -> list[tuple[Tensor, Tensor]]:
    found = [(p, each) for p in tables.params() if (each := _average_of(tables, p)) is not None]
    if not (found or any(core.store.precision_of(g, tables).averages for g in tables.groups)):
        raise ValueError("ema_weights needs an optimizer with ema_decay, and no group has one")
    return found


def check_reach(core: Core, params: list[Tensor], caller: str, alternative: str = "") -> None:
    """Raises unless writing to the parameters changes what the model computes with."""
    if core.partition:
        raise RuntimeError(
            f"{caller} cannot reach the whole model, because {core.partition.wrapper} gives "
            f"this rank a part of it. Use fully_shard{alternative}"
        )
    for param in params:
        if shards.is_under_fsdp1(param):
            raise RuntimeError(
                f"{caller} cannot reach the copies of the weights that FullyShardedDataParallel "
                f"keeps. Use fully_shard{alternative}"
            )
        layouts.check_writable(shards.local_part(param), "a parameter", anywhere=True)


def _average_of(tables: Tables, param: Tensor) -> Tensor | None:
    """This rank's part. None until the first update, before which the weights are their average."""
    entry = tables.state.get(param, {})
    if formats.AVERAGE not in entry or is_unstarted(entry.get("step")):
        return None
    checks.check_like_param(entry[formats.AVERAGE], param, "the average of a parameter")
    return shards.own_part(entry[formats.AVERAGE], param)


@entry_point
def _swap_in(averages: list[tuple[Tensor, Tensor]], backups: list[tuple[Tensor, Tensor]]) -> None:
    for param, average in averages:
        backups.append((param, backup_of(param, average.device)))
    overwrite([param for param, _ in averages], (average for _, average in averages))


def backup_of(param: Tensor, device_of_state: torch.device) -> Tensor:
    """The weights wait beside their state, so offload needs no more room on the GPU."""
    backup: Tensor = shards.local_part(param).detach().to(device_of_state, copy=True)
    return backup


@entry_point
def overwrite(params: list[Tensor], weights: Iterable[Tensor]) -> None:
    """Gives each parameter this rank's part of other weights, and leaves any master as it is."""
    with interrupts.deferred():
        torch_internals.drop_gathered_weights(params)
        for param, values in zip(params, weights, strict=True):
            shards.part_to_write(param).data.copy_(values)
        torch.autograd.graph.increment_version(params)
        torch.clear_autocast_cache()
