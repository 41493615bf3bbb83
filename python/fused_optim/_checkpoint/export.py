"""State dicts: our own, and one for torch.optim."""

import copy
from typing import Any

import torch
from torch import Tensor

from .._options.common import INERT_KEYS, PRECISION_KEYS
from .._options.groups import OPTIONAL, Group
from .._options.plain_values import plain, unsaved
from .._options.settings import RANK_GROUP_KEYS
from .._options.tables import Tables
from .._state import formats
from .._state.builder import Entry
from .._state.counts import count_on_cpu
from .._step.by_hand import plain_buffers
from .._step.core import Core
from .._tensors import shards
from . import notes
from .collectives import gatherable

# No load reads these. `master_weights` may be spelled out or implied, for the very same state.
_UNSAVED = ("master_weights", "replicated", *RANK_GROUP_KEYS)


def complete(saved: dict[str, Any], core: Core, tables: Tables) -> None:
    """Mends a new state dict, which holds whatever schedulers and trainers last wrote."""
    always = set(core.spec.always_saved)
    left_out = {*_UNSAVED, *INERT_KEYS} - always - {notes.KEY}
    noted = {*core.spec.optional, *OPTIONAL} - always - {*_UNSAVED, *PRECISION_KEYS, *INERT_KEYS}
    for index, group in enumerate(saved["param_groups"]):
        group.update({key: plain(value) for key, value in group.items() if key != "params"})
        group.update(
            {key: float(group[key]) for key in (core.spec.shared.keys if core.spec.shared else ())}
        )
        group.update({key: unsaved() for key in left_out & group.keys()})
        options = {key: group[key] for key in sorted(noted & group.keys())}
        entries = (saved["state"].get(key) for key in group["params"])
        has_averages = any(isinstance(each, dict) and formats.AVERAGE in each for each in entries)
        skips = core.skips.saved() if index == 0 else None
        notes.write(group, notes.Notes(options, has_averages, core.status.unfinished, skips))
    for key, entry in saved["state"].items():
        if isinstance(entry, dict):
            saved["state"][key] = formats.without_replaced(entry, core.spec.buffers)
    if any(shards.is_sharded(p) or shards.is_under_fsdp1(p) for p in tables.params()):
        _fit_for_collectives(saved, core, tables)
    core.counts.complete_saved(saved, tables)


def _fit_for_collectives(saved: dict[str, Any], core: Core, tables: Tables) -> None:
    ours = formats.keys_of(core.spec.buffers).union(core.spec.other_arrays)
    # torch loads a full state dict only into one whose arrays are all on one device.
    is_split = core.placement.is_split
    keys = (key for group in saved["param_groups"] for key in group["params"])
    for key, param in zip(keys, tables.params(), strict=True):
        if isinstance(entry := saved["state"].get(key), dict):
            saved["state"][key] = entry | {
                name: gatherable(array.cpu() if is_split else array, param)
                for name, array in entry.items()
                if name in ours and isinstance(array, Tensor) and array.ndim > 0
            }


def for_torch(
    saved: dict[str, Any], core: Core, tables: Tables, device: torch.device | str | None
) -> dict[str, Any]:
    """A copy of one of our state dicts, with plain buffers and none of our own options."""
    state, groups = dict(saved["state"]), copy.deepcopy(saved["param_groups"])

    def plain_entry(param: Tensor, group: Group, entry: Entry) -> Entry:
        ours = formats.keys_of(core.spec.schema.for_group(group).buffers)
        exported = copy.deepcopy({key: value for key, value in entry.items() if key not in ours})
        if "step" in entry:
            exported["step"] = count_on_cpu(entry["step"])
        return core.counts.export(
            exported | plain_buffers(core, tables, param, group, entry, device)
        )

    for group, live in zip(groups, tables.groups, strict=True):
        notes.take(group)
        for key in (
            *PRECISION_KEYS,
            "seed",
            *{"ema_decay", "ema_warmup"} - {*core.spec.always_saved},
        ):
            group.pop(key, None)
        for key, param in zip(group["params"], live["params"], strict=True):
            if key in state:
                state[key] = plain_entry(param, live, state[key])
    return {**saved, "state": state, "param_groups": groups}
