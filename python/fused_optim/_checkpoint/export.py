"""State dicts: our own, and one for torch.optim."""

import copy
from typing import Any

import torch
from torch import Tensor

from .._options.common import PRECISION_KEYS
from .._options.groups import Group
from .._options.plain_values import plain
from .._options.tables import Tables
from .._state import formats
from .._state.builder import Builder, Entry
from .._state.location import Location
from .._step.core import Core


def complete(saved: dict[str, Any], core: Core, tables: Tables) -> None:
    """Mends a new state dict, which holds whatever schedulers and trainers last wrote."""
    for group in saved["param_groups"]:
        group.update({key: plain(value) for key, value in group.items() if key != "params"})
    buffers = core.spec.buffers
    for key, entry in saved["state"].items():
        if isinstance(entry, dict):
            saved["state"][key] = formats.without_replaced(entry, buffers)
    core.counts.complete_saved(saved, tables)


def for_torch(
    saved: dict[str, Any], core: Core, tables: Tables, device: torch.device | str | None
) -> dict[str, Any]:
    """A copy of one of our state dicts, with plain buffers and none of our precision options."""
    state, groups = dict(saved["state"]), copy.deepcopy(saved["param_groups"])

    def plain_entry(param: Tensor, group: Group, entry: Entry) -> Entry:
        schema = core.spec.schema.for_group(group)
        ours = formats.keys_of(schema.buffers)
        exported = copy.deepcopy({key: value for key, value in entry.items() if key not in ours})
        if "step" in entry:
            exported["step"] = torch.tensor(float(entry["step"]), dtype=torch.float32, device="cpu")
        location = Location(core.store.locate(param, group, tables).device)
        builder = Builder(param, entry, schema, lambda _: False, location)
        for name in formats.buffers_in(entry, schema.buffers):
            [buffer] = builder.buffer(name, formats.encodings_of(name)[0]).values()
            exported[name] = buffer if device is None else buffer.to(device)
        return core.counts.export(exported)

    for group, live in zip(groups, tables.groups, strict=True):
        for key in (*PRECISION_KEYS, "seed"):
            group.pop(key, None)
        for key, param in zip(group["params"], live["params"], strict=True):
            if key in state:
                state[key] = plain_entry(param, live, state[key])
    return {**saved, "state": state, "param_groups": groups}
